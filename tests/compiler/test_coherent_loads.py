"""A load sees an array as it is at that point, though CUDA reads read-only arrays through a non-coherent cache."""

import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda.emitter import options
from kernelpy.testing.programs.generator import generate
from tests.support.devices import require
from tests.support.nvrtc import read_non_coherently, run_nvrtc, written


def load_then_store(x, y, out, n):
    i = kp.global_id()
    v = x[i + n] if i + n < len(x) else y[i]
    y[i] = i
    out[i] = v


def store_then_load(x, y, out, n):
    i = kp.global_id()
    y[i ^ n] = i
    kp.barrier()
    out[i] = x[i + n] if i + n < len(x) else y[i]


def needless_store(x, y, out, n):
    i = kp.global_id()
    v = x[i + n] if i + n < len(x) else y[i]
    y[i] = i
    out[i] = v
    x[i + 64] = x[i + 64]


def non_coherent_reads(source):
    pytest.importorskip("cuda.bindings.nvrtc")
    ptx, _ = run_nvrtc(source, ("--gpu-architecture=compute_90", *options(False)))
    return read_non_coherently(source, ptx)


def restricting_what_is_read_only(source):
    """The usual advice for CUDA, which is unsound."""
    return re.sub(r"^    (const \w+\*) (\w+,?)$", r"    \1 __restrict__ \2", source, flags=re.MULTILINE)


@pytest.mark.parametrize("dtype", [kp.i8, kp.f16, kp.f32, kp.i64], ids=str)
@pytest.mark.parametrize("workgroup", [None, 8])
def test_a_load_from_either_of_two_arrays_comes_before_a_store_to_one(device, dtype, workgroup):
    require(device, dtype)
    x, y, out = np.arange(-48, 0).astype(dtype.dtype), np.full(48, 100, dtype.dtype), np.zeros(48, dtype.dtype)
    kp.kernel(load_then_store, workgroup=workgroup, checked=False)[48](x, y, out, 24, device=device)
    assert out.tolist() == [*range(-24, 0), *[100] * 24]
    assert y.tolist() == list(range(48))


def test_a_load_from_either_of_two_arrays_sees_what_was_stored_before_a_barrier(device):
    x, y, out = np.full(24, -1, np.float32), np.zeros(48, np.float32), np.zeros(48, np.float32)
    kp.kernel(store_then_load, workgroup=8, checked=False)[48](x, y, out, 7, device=device)
    assert out.tolist() == [-1] * 17 + [i ^ 7 for i in range(17, 48)]


@pytest.mark.parametrize("dtype", [kp.u8, kp.f32], ids=str)
@pytest.mark.parametrize(
    ("function", "workgroup"), [(load_then_store, None), (store_then_load, 8), (needless_store, 8)]
)
def test_an_array_that_is_written_is_never_read_non_coherently(function, workgroup, dtype):
    arrays = np.zeros((3, 48), dtype.dtype)
    source = kp.kernel(function, workgroup=workgroup, checked=False).source("cuda", *arrays, 7)
    assert not re.search(r"const \w+\* __restrict__", source)
    assert "y" in written(source) - non_coherent_reads(source)


def test_a_kernel_that_loads_nothing_that_it_writes_reads_non_coherently():
    @kp.kernel
    def choose(x, y, out):
        i = kp.global_id()
        out[i] = x[i] if i < len(x) else y[i]

    source = choose.source("cuda", *np.zeros((3, 48), np.float32))
    assert source.count("* __restrict__") == 3
    assert non_coherent_reads(source) >= {"x", "y"}


def test_the_fuzzer_soon_writes_code_whose_loads_nvrtc_merges():
    programs = (generate(0, number).program() for number in range(30))
    sources = (p.kernel.source("cuda", *p.bound_to(p.blocks()), grid=p.grid) for p in programs)
    source = next(text for text in sources if non_coherent_reads(restricting_what_is_read_only(text)) & written(text))
    assert not non_coherent_reads(source) & written(source)
