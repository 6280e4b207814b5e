"""What the definitions are written with: real functions of the parts, and a way to declare a derivative."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Value, is_const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import f32, f64
from kernelpy.lang.scalars import ON_COMPLEX, Scalar, apply, cast, pair, select
from kernelpy.lang.tracer import F, current

_DEEPEST_ZERO = 6  # in operations; one product of an imaginary number with a real one takes 4

where: Callable[[Any, Any, Any], Any] = select
sqrt, exp, expm1, log, log1p, sin, cos, sinh, cosh, asinh = (
    functools.partial(apply, op)
    for op in (ops.SQRT, ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P, ops.SIN, ops.COS, ops.SINH, ops.COSH, ops.ASINH)
)
fabs, isnan, minimum, maximum, copysign, hypot, atan2 = (
    functools.partial(apply, op) for op in (ops.ABS, ops.ISNAN, ops.MIN, ops.MAX, ops.COPYSIGN, ops.HYPOT, ops.ATAN2)
)


def isinf(x: Scalar) -> Scalar:
    return fabs(x) == math.inf


def isfinite(x: Scalar) -> Scalar:
    return fabs(x) < math.inf


def is_zero(x: Scalar) -> bool:
    """Whether it is known now to be a zero, of either sign."""
    return _is_zero(x.value)


def _is_zero(value: Value, depth: int = _DEEPEST_ZERO) -> bool:
    if not isinstance(value, Instr) or not depth:
        return is_const(value, 0)
    operands = {ops.COPYSIGN: value.args[:1], ops.TILE_FILL: value.args[-1:]}.get(value.op, value.args)
    keeps_zeros = value.op in (ops.ADD, ops.NEG, ops.CAST, ops.COPYSIGN, ops.TILE_FILL)
    return keeps_zeros and all(_is_zero(operand, depth - 1) for operand in operands)


def swapped(z: Scalar) -> Scalar:
    """The reflection in the diagonal. It turns an odd hyperbolic function into the circular one, and back."""
    return pair(z.imag, z.real)


def defines(op: Op) -> Callable[[F], F]:
    def register(definition: F) -> F:
        ON_COMPLEX[op] = definition
        return definition

    return register


def analytic(slopes: Callable[..., Any]) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Declares `slopes(result, *operands)`, the complex derivative by each operand, for `kp.vjp`.

    That of the definition would be lost in its scaling and its special cases.
    """

    def declare(definition: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @functools.wraps(definition)
        def function(*operands: Scalar) -> Scalar:
            if not current().program.marks_derivatives:
                return definition(*operands)
            fixed = [detached(z) for z in operands]
            with _unmarked():
                result = definition(*fixed)
                found = slopes(result, *fixed)
            for z, slope in zip(operands, found if isinstance(found, tuple) else (found,), strict=True):
                result = with_slope(result, z, slope)
            return result

        return function

    return declare


def detached(z: Scalar) -> Scalar:
    if isinstance(z.value, Const) or not current().program.marks_derivatives:
        return z
    return pair(detached(z.real), detached(z.imag)) if z.dtype.is_complex else apply(ops.DETACH, z)


def with_slope(result: Scalar, x: Scalar, slope: Any) -> Scalar:
    """`result`, marked to have this derivative by `x`. A complex one is analytic, which gives four real slopes."""
    if isinstance(x.value, Const):
        return result
    if not result.dtype.is_complex:
        b, wide = current(), f64 if f64 in (result.dtype, x.dtype) else f32
        operands = (cast(each, wide).value for each in (result, x, slope))
        return Scalar(b.cast(b.emit(ops.WITH_SLOPE, *operands), result.dtype))
    u, v = with_slope(result.real, x.real, slope.real), with_slope(result.imag, x.real, slope.imag)
    return pair(with_slope(u, x.imag, -slope.imag), with_slope(v, x.imag, slope.real))


@contextmanager
def _unmarked() -> Iterator[None]:
    program = current().program
    program.marks_derivatives = False
    try:
        yield
    finally:
        program.marks_derivatives = True
