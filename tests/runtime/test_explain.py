"""`Kernel.explain`."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda.architectures import HOPPER, Architecture
from kernelpy.backends.cuda.emitter import emit
from kernelpy.backends.gpu.explaining import explain
from tests.support.compiling import translation
from tests.support.devices import only_on


def doubled(x, i):
    return 2 * x[i]


@kp.kernel
def shuffle(x, where, out, counts):
    i = kp.global_id()
    near = doubled(x, i)
    far = x[where[i]]
    out[3 * i] = near + far
    kp.atomic_add(counts, where[i], 1)


def arguments(n=100):
    return np.ones(n, np.float32), np.zeros(n, np.int32), np.zeros(3 * n, np.float32), np.zeros(n, np.int32)


def remarks_on(text, source):
    return text.split(f": {source}\n")[1].split("\nline ")[0]


@only_on("cpu", "webgpu", "vulkan", "cuda")
def test_each_line_has_its_own_accesses_and_checks(device):
    given = arguments()
    text = shuffle.explain(*given, grid=100, device=device)
    assert text.startswith(f"shuffle[100] on {kp.device(device)}\n")
    assert "registers: " in text
    assert ", in doubled: " in text
    assert "x: contiguous load" in remarks_on(text, "return 2 * x[i]")
    assert "x: gather" in remarks_on(text, "far = x[where[i]]")
    assert "check remains: the index for axis 0 of x" in remarks_on(text, "far = x[where[i]]")
    assert "out: strided store (stride 3" in remarks_on(text, "out[3 * i] = near + far")
    assert "update" in remarks_on(text, "kp.atomic_add(counts, where[i], 1)")
    assert not given[2].any()


@kp.kernel(workgroup=64)
def reverse(x, out):
    part, t = kp.shared(64, x.dtype), kp.local_id()
    part[t] = x[kp.global_id()]
    kp.barrier()
    out[kp.global_id()] = part[63 - t]


@only_on("cpu", "webgpu", "vulkan", "cuda")
def test_it_counts_shared_memory(device):
    text = reverse.explain(np.ones(128, np.float32), np.ones(128, np.float32), grid=128, device=device)
    assert "shared part: contiguous store" in text
    assert int(text.split("shared memory: ")[1].split()[0]) >= 256


@only_on("webgpu", "vulkan", "cuda")
def test_a_gpu_says_how_wide_its_accesses_are(device):
    @kp.kernel
    def copy(x, out):
        out[kp.global_id(0), kp.global_id(1)] = x[kp.global_id(0), kp.global_id(1)]

    x, out = (kp.zeros((2, 1024), kp.f32, device=device) for _ in range(2))
    text = copy.explain(x, out, grid=x.shape)
    assert "x: loaded 16 bytes at a time" in text
    assert "out: stored 16 bytes at a time" in text


def test_an_empty_grid_can_be_explained():
    assert "line " in shuffle.explain(*arguments(0), grid=0, device="cpu")


def test_the_interpreter_has_nothing_to_explain():
    with pytest.raises(kp.DeviceError, match="compiles nothing"):
        shuffle.explain(*arguments(), grid=100, device="reference")


@kp.kernel
def product(a, b, out, width: kp.Const):
    total = kp.tile.dot(kp.tile.load(a, (0, 0), (64, 64)), kp.tile.load(b, (0, 0), (64, width)))
    kp.tile.store(out, (0, 0), total)


@pytest.mark.parametrize(
    ("dtype", "width", "architecture", "expected"),
    [
        (np.float16, 8, HOPPER, "product: on tensor cores"),
        (np.float32, 64, HOPPER, "not on tensor cores, since they do not multiply f32, unless tf32=True"),
        (np.float16, 1, HOPPER, "a factor is a single row or column"),
        (np.float16, 1024, HOPPER, "its result would take 512 registers, and the limit is 128"),
        (np.float16, 64, Architecture("sm_80", 1000), "bytes of shared memory, and the limit is 1000"),
        (np.float16, 64, Architecture("sm_70", 96 << 10), "they do not multiply f16"),
    ],
)
def test_cuda_says_why_a_product_misses_the_tensor_cores(dtype, width, architecture, expected):
    given = np.zeros((64, 64), dtype), np.zeros((64, width), dtype), np.zeros((64, width), np.float32), width
    translated = translation(product, *given, for_gpu=True)
    source = emit(translated, architecture)
    assert expected in explain(translated.optimised, source.printed.program, b"", source.obstacles).text("")


@only_on("cpu", "webgpu")
def test_other_devices_say_how_they_multiply_tiles(device):
    text = product.explain(*np.zeros((3, 64, 64), np.float32), 64, grid=1, device=device)
    assert ("by vector multiply-adds" if device == "cpu" else "not on tensor cores") in text
