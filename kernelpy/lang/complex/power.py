"""Complex powers. As in NumPy, a small whole exponent multiplies, which is exact where the products are."""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, const
from kernelpy.ir.types import i32
from kernelpy.lang.complex.exponential import exp, log, sqrt
from kernelpy.lang.complex.parts import analytic, defines, fabs, where
from kernelpy.lang.scalars import Scalar, apply, cast
from kernelpy.lang.tracer import current

_MAX_MULTIPLIED = 100


@defines(ops.POW)
def power(z: Scalar, w: Scalar) -> Scalar:
    if not isinstance(w.value, Const):
        return _any_power(z, w)
    if (count := w.value.value) == 0.5:
        return sqrt(z)
    if count.imag or not abs(count) < _MAX_MULTIPLIED or not count.real.is_integer():
        return _by_logarithm(z, w)
    product = _whole_power(z, abs(int(count.real)))
    return product if count.real >= 0 else 1 / product


def _whole_power(z: Scalar, count: int) -> Scalar:
    if count < 2:
        return z if count else cast(1, z.value.dtype)
    even = _whole_power(z * z, count // 2)
    return z * even if count % 2 else even


def _slopes(result: Scalar, z: Scalar, w: Scalar) -> tuple[Scalar, Scalar]:
    return where(w == 0, 0, w * where(z == 0, where(w == 1, 1, result), result / z)), where(z == 0, 0, result * log(z))


@analytic(_slopes)
def _by_logarithm(z: Scalar, w: Scalar) -> Scalar:
    of_zero = where(w.real > 0, cast(0, z.value.dtype), complex(math.nan, math.nan))
    result: Scalar = where(z == 0, of_zero, exp(w * log(z)))
    return result


@analytic(_slopes)
def _any_power(z: Scalar, w: Scalar) -> Scalar:
    b, dtype = current(), z.value.dtype
    is_whole = (w.imag == 0) & (fabs(w.real) < _MAX_MULTIPLIED) & (apply(ops.RINT, w.real) == w.real)
    result = b.declare("power", const(dtype, 0))
    with b.when(is_whole.value) as branch:
        count, square, product = cast(fabs(w.real), i32), z, cast(1, dtype)
        for bit in range(_MAX_MULTIPLIED.bit_length()):
            product, square = where(count & (1 << bit), product * square, product), square * square
        b.write(result, where(w.real < 0, 1 / product, product).value)
    with b.inside(branch.otherwise):
        b.write(result, _by_logarithm(z, w).value)
    return Scalar(b.read(result))
