"""Simple kernels whose grid has no long last axis that is contiguous in memory."""

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.kernels import stencil
from benchmarks.thread_kernels.case import Case, uniform


def stencil_fortran(height: int, width: int) -> Case:
    """Both arrays are in Fortran order. Transposed views of two arrays in C order have these same strides."""
    x, out = np.asfortranarray(uniform(height, width, dtype=np.float32)), np.asfortranarray(poisoned(height, width))
    return Case(stencil, (height, width), (x,), out, "layouts.stencil_by_columns")


def stencil_transposed(height: int, width: int) -> Case:
    """From a transposed view to an array in C order, so that no order of the loops suits both."""
    x = uniform(width, height, dtype=np.float32).T
    return Case(stencil, (height, width), (x,), poisoned(height, width), "layouts.stencil_by_rows")


@kp.kernel
def brighten(image, gain, offset, out):
    y, x, channel = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    out[y, x, channel] = gain * image[y, x, channel] + offset


def short_last_axis(*shape: int) -> Case:
    inputs = uniform(*shape, dtype=np.float32), np.float32(1.2), np.float32(0.05)
    return Case(brighten, shape, inputs, poisoned(*shape), "layouts.brighten")
