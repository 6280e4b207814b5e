"""The library's Fourier transforms against SciPy's. Most cases run on `reference`, where they compile nothing."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest
import scipy.fft

import kernelpy as kp
from kernelpy import lib
from kernelpy.lib.fourier import any_length, calls, factors, one_length, passes, plans, tables
from kernelpy.lib.operands import Place
from tests.support.devices import only_on

HOPPER = dict(shared_bytes=227 << 10, workgroup_threads=1024)


def numbers(*shape, dtype=np.complex64):
    z = np.random.default_rng(shape).normal(size=(*shape, 2)) @ [1, 1j]
    return (z if np.dtype(dtype).kind == "c" else z.real).astype(dtype)


def check(device, name, x, **options):
    """The RMS error is at most twice that of SciPy, plus a rounding."""
    actual, peer = getattr(lib, name)(x, **options, device=device), getattr(scipy.fft, name)(x, **options)
    exact = getattr(scipy.fft, name)(x.astype(np.promote_types(x.dtype, np.longdouble)), **options)
    assert (actual.shape, actual.dtype) == (peer.shape, peer.dtype)
    ours, theirs = (np.linalg.norm((each - exact).ravel()) for each in (actual, peer))
    assert ours <= 2 * theirs + np.finfo(peer.dtype).eps * np.linalg.norm(exact.ravel()), (name, x.shape, options)
    return actual


@pytest.fixture
def patch(monkeypatch):
    """Changes a choice of `plans`, and forgets the plans that were made without the change."""
    calls._call.cache_clear()
    yield lambda name, value: monkeypatch.setattr(plans, name, value)
    calls._call.cache_clear()


def launches(shape, capabilities, device="reference"):
    rows, length, inner = shape
    transform = plans.Transform(rows, length, inner, length, kp.c64)
    return plans.plan(transform, Place.among(device, [])._replace(capabilities=capabilities))


def test_rows_of_any_length(device):
    for n in (1, 2, 3, 8, 30, 31, 37, 77, 127, 131, 160):
        check(device, "fft", numbers(19, n))
    for n in (5, 131, 60):
        for norm in (None, "ortho", "forward"):
            check(device, "ifft", numbers(19, 40), n=n, norm=norm)


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_long_rows_take_several_passes(device):
    for n in (3000, 1031, 1 << 17, 100_003):
        check(device, "ifft", numbers(n))


@pytest.mark.slow
def test_real_transforms(device):
    for n in (1, 2, 9, 10, 131, 262):
        assert not check(device, "rfft", numbers(19, 40, dtype=np.float32), n=n)[:, [0, -1 + n % 2]].imag.any()
        check(device, "ihfft", numbers(19, 40, dtype=np.float32), n=n)
        check(device, "irfft", numbers(19, 20), n=n)
        check(device, "hfft", numbers(19, 20), n=n)


@pytest.mark.slow
@only_on("cpu", "cuda", "reference")
def test_double_precision_along_a_middle_axis(device):
    for n in (24, 131, 91):
        check(device, "fft", numbers(2, n, 19, dtype=np.complex128), axis=1)


@pytest.mark.slow
@only_on("cuda", "webgpu")
def test_a_gpu_compiles_for_the_length_of_a_large_array(device):
    check(device, "fftn", numbers(300, 256))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fft", (3, 1), {}),
        ("fft", (3, 7), {}),
        ("ifft", (3, 360), {}),  # its stages have unequal numbers of butterflies
        ("fft", (2, 34, 3), dict(axis=1, n=51)),
        ("fft", (2, 1280), {}),
        ("rfft", (3, 37), {}),
        ("irfft", (2, 1000), dict(n=2062)),
    ],
)
def test_kernels_for_one_length(patch, name, shape, options):
    patch("GPU_COMPILES_FROM", 0)
    check("reference", name, numbers(*shape, dtype=np.float32 if name == "rfft" else np.complex64), **options)


def test_a_gpu_allocates_only_the_result_of_a_square_and_leaves_the_operand_alone(patch):
    patch("GPU_COMPILES_FROM", 0)
    x = kp.asarray(host := numbers(20, 20), device="reference")
    lib.fftn(x)  # which makes the tables
    gc.collect()
    x.device.reset_peak_memory()
    before, result = x.device.memory_used, lib.fftn(x)
    assert x.device.peak_memory - before < 2 * x.nbytes
    np.testing.assert_allclose(result.numpy(), np.fft.fftn(host), rtol=0, atol=1e-4)
    np.testing.assert_array_equal(x.numpy(), host)


def test_three_passes_with_wide_indices(patch, monkeypatch):
    patch("index_dtype", lambda _: kp.i64)
    monkeypatch.setattr(any_length, "_GPU_SHARED_BYTES", 4 * 7 * kp.c64.itemsize)
    for n in (210, 67):
        check("reference", "fft", numbers(2, n, 2), axis=1)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn", "hfftn", "ihfftn"])
def test_several_axes(name):
    x = numbers(4, 5, 6, dtype=np.float32 if name in ("rfftn", "ihfftn") else np.complex64)
    check("reference", name, x)
    check("reference", name, x, s=(3, 7), axes=(2, 0), norm="ortho")
    check("reference", name, x, s=(-1, 4), norm="forward")


def test_any_strides():
    x = numbers(4, 5, 6)
    for view in (x.T, x.transpose(1, 2, 0), x[::-1, 1:, ::2], x[:, :1], np.broadcast_to(x[:1], x.shape)):
        for axis in range(3):
            check("reference", "fft", view, axis=axis, n=4)
    np.testing.assert_array_equal(lib.fftn(x, axes=(), device="reference"), x)
    assert lib.fftn(kp.asarray(x, device="reference").T).T.strides == x.strides


def test_empty_arrays(device):
    assert lib.fft(numbers(0, 8), device=device).shape == (0, 8)
    np.testing.assert_array_equal(lib.fft(numbers(19, 0), n=4, device=device), np.zeros((19, 4)))


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.float16])
def test_other_dtypes_are_transformed_in_single_precision(dtype):
    result = lib.fft(np.array([1, 0, 1, 1], dtype), device="reference")
    assert (result.dtype, result.tolist()) == (np.complex64, [3, 1j, 1, -1j])


def test_a_nan_stays_in_its_row(device):
    for n in (12, 131):
        x = numbers(19, n)
        x[3, 5] = np.nan
        assert np.isnan(lib.fft(x, device=device)).any(axis=1).tolist() == [row == 3 for row in range(19)]


def test_imaginary_parts_that_a_real_signal_cannot_have_are_ignored():
    for n in (8, 74):
        x = np.zeros(n // 2 + 1, np.complex64)
        x[0], x[-1] = complex(n, np.inf), 1e30j
        np.testing.assert_allclose(lib.irfft(x, device="reference"), np.ones(n), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lib.fft(x, n=-1), ValueError, "at least 1 point"),
        (lambda x: lib.fft(x[:0], axis=0), ValueError, "along axis 0 would have 0"),
        (lambda x: lib.irfft(x[:, :1]), ValueError, "along axis 1 would have 0"),
        (lambda x: lib.irfft(x[:, :0]), ValueError, "at least 1 point"),
        (lambda x: lib.fft(x, n=2.0), TypeError, "integer"),
        (lambda x: lib.fft(x, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: lib.fft(x, norm="unit"), ValueError, "not 'unit'"),
        (lambda x: lib.rfft(x), TypeError, "takes real numbers"),
        (lambda x: lib.fftn(x, axes=(1, -1)), ValueError, "repeated axis"),
        (lambda x: lib.fftn(x, s=(2,), axes=(0, 1)), ValueError, "a length for each axis"),
        (lambda x: lib.irfftn(x, axes=()), ValueError, "at least one axis"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(numbers(2, 4))


def test_a_capture_may_be_the_first_to_need_a_length(device):
    x = kp.asarray(host := numbers(19, 137), device=device)
    with kp.capture(device, reuse_memory=True) as graph:
        captured = lib.fft(x)
    eager = check(device, "fft", host)
    graph.replay()
    assert graph.launches == 1
    np.testing.assert_array_equal(captured.numpy(), eager)


def test_changing_lengths_compile_nothing_and_hold_steady_memory():
    device, held, kernels = kp.device("cpu"), [], set()
    for first in (1100, 1300, 1500):
        for n in range(first, first + 200):
            transform = plans.Transform(19, n, 1, n, kp.c64)
            kernels |= {launch.kernel for launch in plans.plan(transform, Place.among(device, []))}
        gc.collect()
        held.append(device.memory_used)
    assert len(kernels) == 1
    assert held[2] - held[1] < 1 << 20  # the tables of 200 lengths come to 7 MB


def test_roots_are_right_to_the_last_place():
    n = 1_000_003
    powers = np.arange(0, n, 997)
    exact = np.exp(-2j * np.arccos(np.longdouble(-1)) * powers / n)
    assert np.abs(tables.roots_of_unity(powers, n) - exact).max() < 2.3e-16 + 8 * np.finfo(np.longdouble).eps
    assert tables.roots_of_unity(range(4), 4).tolist() == [1, -1j, -1, 1j]


def test_factors_are_few_and_balanced():
    assert [factors.balanced(n, 16) for n in (1, 1000, 1024, 17 * 6)] == [(1,), (10, 10, 10), (16, 8, 8), (17, 6)]
    assert all(n <= factors.fast_length(n) <= 1.25 * n for n in range(1, 3000))


@pytest.mark.parametrize(
    ("shape", "radices"),
    [((4096, 1000, 1), [1000]), ((4096, 1009, 1), [2048]), ((1, 1024, 1024), [1024]), ((1, 1 << 20, 1), [1024, 1024])],
)
def test_passes_over_memory_are_few(shape, radices):
    gpu = dataclasses.replace(kp.device("reference").capabilities, **HOPPER)
    for capabilities in (gpu, kp.device("cpu").capabilities):
        assert [launch.arguments[0].radix for launch in launches(shape, capabilities)] == radices


@pytest.mark.parametrize("limits", [dict(shared_bytes=16 << 10, workgroup_threads=256), HOPPER])
def test_the_workgroup_of_every_radix_fits(limits):
    capabilities = dataclasses.replace(kp.device("reference").capabilities, **limits)
    for dtype, is_row in itertools.product((kp.c64, kp.c128), (False, True)):
        largest = (one_length.largest_row if is_row else one_length.largest_radix)(capabilities, dtype)
        for radix in (n for n in range(1, largest + 1) if factors.is_smooth(n, factors.largest_prime(capabilities))):
            group = one_length.Workgroup.of(capabilities, passes.Layout(dtype, False, is_row, is_row), radix)
            assert 0 < group.threads * group.columns <= capabilities.workgroup_threads
            assert group.pitch * group.columns * dtype.itemsize <= capabilities.shared_bytes


def test_the_cpu_moves_rows_in_blocks_and_fills_its_vectors():
    ((kernel, grid, arguments, size, *_),) = launches((64, 100, 1), kp.device("cpu").capabilities, "cpu")
    text = str(kernel.explain(numbers(size), numbers(size), *arguments, grid=grid))
    assert f"{max(8, kp.device('cpu').capabilities.vector_bits // 32)} lanes" in text
    assert "source: load of 16 elements for each lane" in text
    assert "target: store of 16 elements for each lane" in text
