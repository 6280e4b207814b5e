"""Evaluates the derivatives in the op table. They are Python expressions, whose operators here emit instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Const, Value
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.types import DType, f32


def gradient_type(dtype: DType) -> DType:
    return f32 if dtype.is_narrow_float else dtype


def pull_back(b: Builder, op: Op, gradient: Value, result: Value, args: list[Value]) -> Iterator[Value | None]:
    """The gradient of each operand, given that of the result."""
    assert op.derivative is not None
    wide = [b.cast(arg, gradient_type(arg.dtype)) for arg in args]
    if result.dtype.is_narrow_float:  # a slope that is computed from the result needs more of its digits
        result = b.emit(op, *wide) if op.rule is ops.Rule.SAME else b.cast(result, f32)
    terms = op.derivative(_Gradient(b, gradient), _Term(b, result), *(_Term(b, arg) for arg in wide))
    for term, arg in zip(terms if isinstance(terms, tuple) else (terms,), wide, strict=True):
        yield term and b.cast(term.value, arg.dtype)


def _operator(op: Op) -> Callable[[_Term, _Term | float], _Term]:
    return lambda a, b: a.apply(op, a, b)


class _Term:
    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    def apply(self, op: Op, *terms: _Term | float) -> _Term:
        value = self.b.emit(op, *(term.value if isinstance(term, _Term) else term for term in terms))
        is_gradient = any(isinstance(term, _Gradient) for term in terms)
        if is_gradient and op in (ops.MUL, ops.DIV) and not _is_finite_and_nonzero(terms[1]):
            # Otherwise `0 * inf` from the untaken side of a select would make the sum NaN.
            value = self.b.emit(ops.SELECT, self.b.emit(ops.EQ, self.value, 0), self.value, value)
        return (_Gradient if is_gradient and op.effect is Effect.NONE else _Term)(self.b, value)

    def like(self, other: _Term) -> _Term:
        return _Term(self.b, self.b.cast(self.value, other.value.dtype))

    __add__, __sub__, __mul__, __truediv__ = map(_operator, (ops.ADD, ops.SUB, ops.MUL, ops.DIV))
    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> _Term:
        return self.apply(ops.SUB, other, self)

    def __rtruediv__(self, other: float) -> _Term:
        return self.apply(ops.DIV, other, self)

    def __neg__(self) -> _Term:
        return self.apply(ops.NEG, self)


class _Gradient(_Term):
    """Where it is 0, so is its product with anything."""


def _is_finite_and_nonzero(factor: _Term | float) -> bool:
    if not isinstance(factor, _Term):
        return True
    return isinstance(factor.value, Const) and math.isfinite(factor.value.value) and factor.value.value != 0
