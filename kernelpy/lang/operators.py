"""Python's operators, on run-time numbers and on compile-time things alike."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.ops import Op
from kernelpy.ir.types import c128, f64
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.costly_calls import check_range
from kernelpy.lang.iterables import RuntimeRange, items_of
from kernelpy.lang.messages import Text
from kernelpy.lang.scalars import (
    Scalar,
    apply,
    as_number,
    constant_int,
    describe,
    is_number,
    negate,
    operation_type,
    power,
    select,
)
from kernelpy.lang.streams import Stream
from kernelpy.lang.tracer import current
from kernelpy.lang.vectors import Compound, componentwise, each
from kernelpy.lang.views.shapes import is_array

_OPERATORS: list[tuple[type[ast.operator], Op, Callable[[Any, Any], Any], np.ufunc]] = [
    (ast.Add, ops.ADD, operator.add, np.add),
    (ast.Sub, ops.SUB, operator.sub, np.subtract),
    (ast.Mult, ops.MUL, operator.mul, np.multiply),
    (ast.Div, ops.DIV, operator.truediv, np.divide),
    (ast.FloorDiv, ops.FLOORDIV, operator.floordiv, np.floor_divide),
    (ast.Mod, ops.MOD, operator.mod, np.remainder),
    (ast.Pow, ops.POW, operator.pow, np.power),
    (ast.LShift, ops.SHL, operator.lshift, np.left_shift),
    (ast.RShift, ops.SHR, operator.rshift, np.right_shift),
    (ast.BitAnd, ops.AND, operator.and_, np.bitwise_and),
    (ast.BitOr, ops.OR, operator.or_, np.bitwise_or),
    (ast.BitXor, ops.XOR, operator.xor, np.bitwise_xor),
]
BINARY = {node: op for node, op, _, _ in _OPERATORS}
PYTHON_OPERATORS = {op: function for _, op, function, _ in _OPERATORS}
NUMPY_OPERATORS = {op: ufunc for _, op, _, ufunc in _OPERATORS}
UNARY: dict[type[ast.unaryop], Callable[[Any], Any]] = {
    ast.USub: componentwise(lambda x: -as_number(x)),
    ast.UAdd: componentwise(lambda x: +as_number(x)),
    ast.Invert: componentwise(lambda x: not x if isinstance(x, bool) else ~as_number(x)),  # type: ignore[operator]
    ast.Not: negate,
}
ORDERINGS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def binary(op: Op, left: Any, right: Any) -> Any:
    if _has_parts(left) or _has_parts(right):
        return each(partial(binary, op), left, right)
    if op is ops.MUL and isinstance(left, tuple) and type(left).__mul__ is tuple.__mul__:
        repeats = constant_int(right, "the number of repeats")
        limits.ITEMS.check(len(left) * repeats)
        return left * repeats
    if (
        op is ops.ADD
        and type(left) is type(right)
        and getattr(type(left), "__add__", None) in (tuple.__add__, str.__add__)
    ):
        limits.ITEMS.check(len(left) + len(right))
        return left + right
    a, b = as_number(left), as_number(right)
    if isinstance(a, Scalar) or isinstance(b, Scalar):
        return power(a, b) if op is ops.POW else apply(op, a, b)
    return _of_literals(op, a, b)


def _has_parts(operand: object) -> bool:
    return isinstance(operand, Compound) or is_array(operand)


def _of_literals(op: Op, a: Any, b: Any) -> Any:
    """Python's answer, or the kernel's where Python would raise."""
    if isinstance(a, complex) or isinstance(b, complex):
        operation_type(op, c128)
        with np.errstate(all="ignore"):
            return NUMPY_OPERATORS[op](complex(a), complex(b)).item()
    are_integers = isinstance(a, int) and isinstance(b, int)
    if are_integers:
        limits.LITERAL_BITS.check(_least_bits(op, a, b))
    try:
        return PYTHON_OPERATORS[op](a, b)
    except (ArithmeticError, ValueError):
        if are_integers and op not in (ops.DIV, ops.POW):
            return -1 if op is ops.SHR and a < 0 else 0
    return evaluate(op, [float(a), float(b)], f64).item()


def _least_bits(op: Op, a: int, b: int) -> int:
    """A lower bound on the size of a result that Python could take for ever to compute."""
    size = a.bit_length() - 1
    return {ops.POW: size * b, ops.SHL: size + b, ops.MUL: size + b.bit_length()}.get(op, 0) if a and b else 0


def compare(kind: type[ast.cmpop], left: Any, right: Any) -> Any:
    if kind in (ast.Is, ast.IsNot):
        if is_number(left) and is_number(right) and Scalar in (type(left), type(right)):
            raise CompileError("`is` cannot compare run-time numbers", "Use == or !=.")
        if isinstance(left, ArrayView) and isinstance(right, ArrayView):
            raise CompileError("`is` cannot compare arrays", "Compare them before the launch, and pass a flag.")
        return (left is right) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        found = _contains(right, left)
        return found if kind is ast.In else negate(found)
    if _has_parts(left) or _has_parts(right):
        return each(partial(compare, kind), left, right)
    if is_number(left) and is_number(right):
        return ORDERINGS[kind](as_number(left), as_number(right))
    if {type(left), type(right)} == {list, tuple}:  # a list that the kernel writes out is a tuple by now
        raise CompileError("cannot compare a list from outside the kernel", "Convert it with tuple(...).")
    if not (is_traced(left) or is_traced(right)):
        return current().guards.observe(ORDERINGS[kind], left, right)
    if kind in (ast.Eq, ast.NotEq) and isinstance(left, tuple) and isinstance(right, tuple):
        pairs = (_equal(a, b) for a, b in zip(left, right, strict=False))
        equal = reduce(operator.and_, pairs, True) if len(left) == len(right) else False
        return equal if kind is ast.Eq else negate(equal)
    if type(left) is type(right) is tuple and len(left) == len(right):  # the first pair that differs decides
        result: Any = kind in (ast.LtE, ast.GtE)
        for a, b in zip(left[::-1], right[::-1], strict=True):
            result = select(_equal(a, b), result, compare(kind, a, b))
        return result
    raise CompileError(f"cannot compare {describe(left)} with {describe(right)}", "Compare single numbers.")


def _equal(left: Any, right: Any) -> Any:
    """As Python compares the items of a container: it takes the truth of the result, which a vector refuses."""
    result = compare(ast.Eq, left, right)
    return bool(result) if _has_parts(result) else result


def _contains(container: Any, item: Any) -> Any:
    if is_array(container):
        return current().call(np.any, [compare(ast.Eq, container, item)], {})
    if not (is_traced(item) or is_traced(container)):
        if type(item) is not int:  # Python would go through a range item by item
            check_range(container)
        return current().guards.observe(operator.contains, container, item)
    return reduce(operator.or_, (_equal(item, other) for other in items_of(container)), False)


def is_traced(thing: object) -> bool:
    """Whether `thing` is, or holds, something of which Python cannot know the value."""
    if isinstance(thing, tuple):
        return any(map(is_traced, thing))
    return isinstance(thing, Scalar | ArrayView | RuntimeRange | Stream | Text)
