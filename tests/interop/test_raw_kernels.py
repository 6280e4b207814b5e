"""Kernels from hand-written CUDA and WGSL."""

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy import kernel
from kernelpy.testing import NothingCompared, ParityError, array, check_parity, fuzz, output, scalar
from tests.support.devices import only_on
from tests.support.nvrtc import complaint

on_gpus = only_on("cuda", "webgpu")

CUDA = """
extern "C" __global__ void saxpy(float a, const float* __restrict__ x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + SIGN * y[i];
}
"""
WGSL = """
@compute fn saxpy(@builtin(global_invocation_id) id: vec3u) {
    if (i32(id.x) < args.n) { out[id.x] = args.a * x[id.x] + SIGN * y[id.x]; }
}
"""


def make_saxpy(*edits, **options):
    texts = {"cuda": CUDA, "wgsl": WGSL}
    for edit in edits:
        texts = {language: text.replace(*edit) for language, text in texts.items()}

    @kp.raw_kernel(**{**texts, "writes": "out", "workgroup": 64, **options})
    def saxpy(a: kp.f32, x: kp.Array[kp.f32], y: kp.Array[kp.f32], out: kp.Array[kp.f32], n, SIGN: kp.Const = 1): ...

    return saxpy


saxpy = make_saxpy()


@kernel
def python_saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


@kp.raw_kernel(
    cuda="""
    extern "C" __global__ void count(const V* values, int rows, int columns, int* counts) {
        __shared__ V seen[WORKGROUP_Y][WORKGROUP_X];
        int row = blockIdx.y * WORKGROUP_Y + threadIdx.y, column = blockIdx.x * WORKGROUP_X + threadIdx.x;
        bool inside = row < rows && column < columns;
        if (inside) seen[threadIdx.y][threadIdx.x] = values[row * columns + column];
        __syncthreads();
        if (inside && (seen[threadIdx.y][threadIdx.x] > LIMIT) == ABOVE) atomicAdd(&counts[row], 1);
    }""",
    wgsl="""
    var<workgroup> seen: array<array<V, WORKGROUP_X>, WORKGROUP_Y>;
    @compute fn count(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_id) at: vec3u) {
        let inside = i32(id.y) < args.rows && i32(id.x) < args.columns;
        if (inside) { seen[at.y][at.x] = values[id.y * u32(args.columns) + id.x]; }
        workgroupBarrier();
        if (inside && (f32(seen[at.y][at.x]) > LIMIT) == ABOVE) { atomicAdd(&counts[id.y], 1); }
    }""",
    entry="count",
    updates="counts",
)
def count_by_row(values, rows, columns, counts, V: kp.Const, LIMIT: kp.Const, ABOVE: kp.Const):
    """Counts the elements on one side of a limit."""


X, Y = np.arange(200, dtype=np.float32).reshape(2, 100)


def on(device, *arrays):
    return [kp.asarray(each, device=device) for each in arrays]


@on_gpus
def test_it_runs_on_numpy_arrays_device_arrays_and_tensors(device):
    out = np.zeros(200, np.float32)[::2]
    saxpy[100](2, X, Y, out, 100, device=device)
    assert np.array_equal(out, 2 * X + Y)
    x, y, out = on(device, X, Y, out)
    for a, sign in [(3.0, 1), (4.0, 1), (5.0, -1)]:  # the second takes the fast path
        saxpy[100](a, x, y, out, 100, SIGN=sign)
        assert np.array_equal(out.numpy(), a * X + sign * Y)
    x, y = T.asarray(X, device=device), T.asarray(Y, device=device)
    saxpy[100](2.0, x, y, y, 100)
    assert np.array_equal(y.numpy(), 2 * X + Y)


@on_gpus
def test_views_of_one_allocation_and_empty_arrays_are_arguments(device):
    values = np.arange(192, dtype=np.float32).reshape(3, 64)
    rows, empty = on(device, values, X[:0])
    saxpy[64](2.0, rows[2], rows[0], rows[1], 64)
    saxpy[1](2.0, empty, empty, rows[0], 0)
    assert np.array_equal(rows.numpy(), [values[0], 2 * values[2] + values[0], values[2]])


@on_gpus
@pytest.mark.parametrize(("dtype", "above", "workgroup"), [(kp.f32, True, (4, 16)), (kp.i32, False, (2, 8))])
def test_constants_shared_memory_and_atomics_work_on_a_grid_of_two_axes(device, dtype, above, workgroup):
    values, counts = np.random.default_rng(0).integers(0, 9, (7, 37)).astype(dtype), np.ones(7, np.int32)
    count_by_row[7, 37](values, 7, 37, counts, dtype, 4.5, above, device=device, workgroup=workgroup)
    assert np.array_equal(counts, 1 + ((values > 4.5) == above).sum(1))


@on_gpus
def test_it_is_captured_profiled_and_tuned(device):
    x, y = on(device, X, Y)
    with kp.capture(device) as graph:
        saxpy[100](1.0, x, y, y, 100)
        saxpy[100](2.0, x, y, y, 100)
    graph.replay()
    with kp.profile(quiet=True) as profile:
        graph.replay()
    assert np.array_equal(y.numpy(), 6 * X + Y)
    assert [(event.name, event.nbytes) for event in profile.events] == [("saxpy", 1200)] * 2
    kp.autotune(workgroup=[32, 64])(saxpy)[100](-6.0, x, y, y, 100)
    assert np.array_equal(y.numpy(), Y)


@on_gpus
def test_it_is_pickled_with_its_source(device):
    cloudpickle, out = pytest.importorskip("cloudpickle"), np.zeros_like(X)
    cloudpickle.loads(cloudpickle.dumps(saxpy))[100](2.0, X, Y, out, 100, device=device)
    assert np.array_equal(out, 2 * X + Y)


@on_gpus
def test_bad_arguments_are_refused_before_the_launch(device):
    x, y, out, ints, wide = on(device, X, Y, 0 * X, X.astype(np.int32), np.zeros((10, 20), np.float32))
    saxpy[100](1.0, wide[:5], y, kp.empty(100, device=device), 100)  # whose launcher takes any aligned rows
    for arguments, error, message in [
        ((1.0, x, y, out), TypeError, "missing 1 required"),
        ((1.0, ints, y, out, 100), TypeError, "x of kernel saxpy: expected an array of f32"),
        ((1.0, wide[:, :12], y, out, 100), ValueError, "x of kernel saxpy must be contiguous"),
        ((1.0, x, y[::-1], out, 100), ValueError, "y of kernel saxpy must be contiguous"),
        ((1.0, x, kp.asarray(Y), out, 100), ValueError, "y of kernel saxpy is on cpu"),
        ((1.0, x, out[1:], out, 100), ValueError, "overlaps"),
        ((1.0, x, y, out, 100, "one"), TypeError, "SIGN of kernel saxpy must be a bool"),
        ((1.0, x, y, out, 100, np.inf), ValueError, "no literal"),
    ]:
        with pytest.raises(error, match=message):
            saxpy[100](*arguments)
    with pytest.raises(kp.DeviceError, match="number of workgroups"):
        saxpy[70_000, 1](1.0, x, y, out, 0)
    with pytest.raises(kp.DeviceError, match="workgroup size"):
        saxpy[100](1.0, x, y, out, 0, workgroup=4096)
    assert not out.numpy().any()


@only_on("webgpu")
def test_webgpu_refuses_what_it_cannot_bind_and_a_second_workgroup_size(device):
    x, y, out = on(device, X, Y, X)
    with pytest.raises(ValueError, match="x of kernel saxpy starts 4 bytes into"):
        saxpy[99](1.0, x[1:], y, out, 99)
    with pytest.raises(kp.CompileError, match="workgroup= sets it"):
        make_saxpy(("@compute", "@compute @workgroup_size(8)"))[100](1.0, x, y, out, 100)


@on_gpus
def test_a_compile_error_has_the_line(device):
    arguments = 1.0, *on(device, X, Y, X), 100
    with pytest.raises(kp.CompileError, match=r"(?s)raw kernel saxpy.*(saxpy.cu\(4\)|:3:).*SINE"):
        make_saxpy(("SIGN", "SINE"))[100](*arguments)
    with pytest.raises(kp.CompileError, match=r"must take|not permitted"):
        make_saxpy(writes="y")[100](*arguments)
    with pytest.raises(kp.CompileError, match=r"exports no kernel|entry point"):
        make_saxpy(('extern "C"', ""), ("fn saxpy", "fn other"))[100](*arguments)


def test_a_device_without_source_is_an_error(device):
    lacking = make_saxpy(**{"cuda" if device == "cuda" else "wgsl": None})
    with pytest.raises(kp.DeviceError, match=f"saxpy has no source for {device}"):
        lacking[100](1.0, X, Y, X.copy(), 100, device=device)


def test_a_bad_declaration_is_refused():
    for options, message in [
        (dict(cuda=None, wgsl=None), "needs its source"),
        (dict(writes="result"), "they name result"),
        (dict(writes=()), "they name none"),
    ]:
        with pytest.raises(TypeError, match=message):
            make_saxpy(**options)
    with pytest.raises(TypeError, match="would never run"):
        kp.raw_kernel(wgsl=WGSL, writes="out")(python_saxpy.python_function)
    with pytest.raises(TypeError, match="writes n, so it must be an array"):
        make_saxpy(writes="n").source("cuda", 1.0, X, Y, X, 100)
    with pytest.raises(TypeError, match="needs a workgroup="):
        make_saxpy(workgroup=None).source("cuda", 1.0, X, Y, X, 100)


def test_its_empty_body_is_never_taken_for_its_work():
    @kernel
    def caller(x):
        saxpy(1.0, x, x, x, 1)

    with pytest.raises(kp.CompileError, match="saxpy is a raw kernel"):
        caller[1](X.copy())


def test_nvrtc_holds_the_source_to_the_declaration():
    pytest.importorskip("cuda.bindings.nvrtc")

    def log(kernel, *arguments, **options):
        return complaint(kernel.source("cuda", *arguments, **options), ["-std=c++17", "-arch=sm_80"])

    arguments = 1.0, X, Y, X.copy(), 100
    assert log(saxpy, *arguments) is None
    assert log(count_by_row, X, 1, 100, np.ones(1, np.int32), kp.f32, 4.5, True, workgroup=(4, 16)) is None
    assert "saxpy.cu(4): error" in log(make_saxpy(("SIGN", "SINE")), *arguments)
    for edit in [("int n", "long long n"), ("const float* y", "float* y"), ("int n", "int n, int m")]:
        assert "saxpy must take (float /* a */, const float* /* x */" in log(make_saxpy(edit), *arguments)


DRAWN = dict(a=scalar(kp.f32), x=array(kp.f32, "n"), y=array(kp.f32, "n"), out=output(kp.f32, "n"), n="n")


@on_gpus
def test_the_parity_tools_hold_it_to_a_kernel(device):
    arguments = 2.0, X, Y, output(kp.f32, 100), 100
    assert check_parity(saxpy, 100, arguments, reference=python_saxpy, devices=device) == {device.name: 100}
    assert fuzz(saxpy, grid="n", args=DRAWN, reference=python_saxpy, devices=device, max_examples=10)[device.name] > 0
    with pytest.raises(ParityError, match=r"differ at out\[0\]"):
        check_parity(saxpy, 100, (*arguments, -1), reference=python_saxpy, devices=device)
    with pytest.raises(TypeError, match="give it a @kernel"):
        check_parity(saxpy, 100, arguments, reference=lambda a, x, y: a * x + y, devices=device)
    with pytest.raises(NothingCompared):
        check_parity(saxpy, 100, arguments, reference=python_saxpy, devices="reference")


@on_gpus
def test_fuzz_finds_a_missed_tail_and_its_snippet_repeats_that(device):
    careless = make_saxpy(("< n)", "< n - 1)"), ("< args.n)", "< args.n - 1)"))
    with pytest.raises(ParityError, match="may never have written it") as found:
        fuzz(careless, grid="n", args=DRAWN, reference=python_saxpy, devices=device, max_examples=10, sizes=dict(n=[3]))
    with pytest.raises(ParityError, match="may never have written it"):
        exec(str(found.value).partition("To reproduce:")[2], {})


@only_on("cuda")
def test_parity_sees_a_write_past_the_end(device):
    with pytest.raises(ParityError, match="in or beside out"):
        check_parity(saxpy, 100, (2.0, X, Y, output(kp.f32, 100), 101), reference=python_saxpy, devices=device)
