"""A GPU thread takes several elements where it can move them 16 bytes at a time."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda.emitter import TARGET
from kernelpy.ir import ops
from kernelpy.passes.pipeline import lower
from tests.support.compiling import count, translation


@kp.kernel
def double(x, out):
    i = kp.global_id()
    if i < len(out):
        out[i] = x[i] + x[i]


@kp.kernel
def double_rows(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] + x[i, j]


def lowered(kernel, *arguments, grid=1):
    translated = translation(kernel, *arguments, grid=grid, for_gpu=True)
    return lower(translated.optimised, TARGET, translated.library)


@pytest.mark.parametrize("dtype", [kp.u8, kp.f16, kp.f32, kp.i64], ids=str)
def test_a_plain_kernel_moves_16_bytes(dtype):
    program = lowered(double, np.zeros(5, dtype), np.zeros(5, dtype))
    assert program.coarsening * dtype.itemsize == 16
    assert count(program, ops.LOAD_PACK) == count(program, ops.STORE_PACK) == 1


@pytest.mark.parametrize(("width", "factor"), [(8, 4), (7, 1)])
def test_rows_are_coarsened_only_if_each_is_aligned(width, factor):
    x, out = np.zeros((2, 3, width), np.float32)
    assert lowered(double_rows, x, out, grid=x.shape).coarsening == factor


def test_a_misaligned_view_is_not_read_in_packs():
    program = lowered(double, kp.zeros(9)[1:], kp.zeros(8))
    assert (count(program, ops.LOAD_PACK), count(program, ops.STORE_PACK)) == (0, 1)
