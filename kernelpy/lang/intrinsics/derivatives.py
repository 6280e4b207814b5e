"""What a kernel says about its own gradient. None of it changes the forward kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from kernelpy import reflection
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.traversal import instructions
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.complex.parts import with_slope
from kernelpy.lang.scalars import Scalar, describe, is_complex, is_number
from kernelpy.lang.tracer import F, current, intrinsic, is_tracing

Call = Callable[[list[Any], dict[str, Any]], Any]


def derivative(slopes: Callable[..., Any]) -> Callable[[F], F]:
    """Declares the derivative of a helper, which `kp.vjp` then uses in place of that of its body.

    `slopes(result, *arguments)` gives the partial derivative of the result by each argument, or None for one that
    has none. For a tuple of results it gives such a row for each.
    """

    def declare(helper: F) -> F:
        if not isinstance(helper, FunctionType) or not callable(slopes):
            raise TypeError("write @kp.derivative(slopes) above a plain Python function, where slopes is another")
        helper.__dict__["kernelpy_derivative"] = slopes
        return helper

    return declare


def declared_derivative(helper: FunctionType) -> Any:
    # `functools.wraps` copies the attribute to a wrapper, which may compute something else.
    slopes = helper.__dict__.get("kernelpy_derivative")
    return None if slopes is getattr(getattr(helper, "__wrapped__", None), "kernelpy_derivative", None) else slopes


@intrinsic
def detach(x: Any) -> Any:
    """`x`, through which no gradient passes."""
    if not is_differentiating():
        return x
    if any(isinstance(item, ArrayView) for item in _leaves(x)):
        raise CompileError("kp.detach() takes numbers, and not arrays", "Detach each element, as in kp.detach(x[i]).")
    return _detached(x)


def is_differentiating() -> bool:
    return is_tracing() and current().program.marks_derivatives


def varying_as(change: Any, value: Any, slope: Any) -> Any:
    """`value`, whose gradient goes to `change` alone, times `slope`. The value of `change` is never computed."""
    return with_slope(_detached(value), change, slope) if is_differentiating() and _is_float(change) else value


def is_active(*numbers: Scalar) -> Any:
    """Whether a gradient passes through any of these. The answer is a constant by the time that code is generated."""
    return sum(Scalar(current().emit(ops.IF_ACTIVE, 0, 1, number.value)) for number in numbers) > 0


def flat_at_zero(x: Any) -> Any:
    """`x`, through which no gradient passes where it is 0."""
    if not (_is_float(x) and current().program.marks_derivatives):
        return x
    b = current()
    return Scalar(b.emit(ops.SELECT, (x == 0).value, _detached(x).value, x.value), x.provisional)


def _detached(x: Any) -> Any:
    return _map(lambda number: Scalar(current().emit(ops.DETACH, number.value), number.provisional), x)


def with_derivative(helper: FunctionType, body: Call, slopes: Call, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Inlines a helper, and ties its result to its arguments by the declared slopes alone."""
    b, name = current(), helper.__name__
    where, start = b.where, len(b.block)
    result = body(list(map(_detached, args)), {key: _detached(value) for key, value in keywords.items()})
    bound = reflection.signature(helper, follow_wrapped=False).bind(*args, **keywords)
    bound.apply_defaults()
    given = (*bound.args, *bound.kwargs.values())
    rows = slopes(list(map(_detached, (result, *bound.args))), {k: _detached(v) for k, v in bound.kwargs.items()})
    b.where = where
    arrays = {item.buffer for item in _leaves(given) if isinstance(item, ArrayView)}
    for instr in instructions(b.block[start:]):
        if instr.target in arrays and instr.op is not ops.LOAD:
            reason = f"{name}() declares its derivative, so it cannot write {instr.buffer.name}"
            raise CompileError(reason, "Return the value, and store it in the caller.", instr.where)

    subject = f"the derivative of {name}()"

    def slopes_in(row: Any) -> list[tuple[Scalar, Any]]:
        is_bare = len(given) == 1 and not (isinstance(row, tuple) and len(row) == 1)
        return list(_pairs(given, (row,) if is_bare else row, subject))

    def tied(number: Scalar, row: Any) -> Scalar:
        for x, slope in slopes_in(row):
            if not number.dtype.is_complex and (x.dtype.is_complex or is_complex(slope)):
                reason = f"{subject} gives a complex slope for a real result, which is not analytic"
                raise CompileError(reason, "Pass .real and .imag as two arguments, and give a real slope for each.")
            number = with_slope(number, x, slope)
        return number

    parts = list(_pairs(result, rows, subject, are_rows=True))
    for part, row in parts:
        if not _is_float(part) and slopes_in(row):
            reason = f"{subject} gives a slope for {describe(part)}, but only a run-time float carries a gradient"
            raise CompileError(reason, "Return a float, as in kp.rint(x) or float(x > 0), or give None as its row.")
    rows_in_order = iter([row for part, row in parts if _is_float(part)])
    return _map(lambda number: tied(number, next(rows_in_order)), result)


def _is_float(thing: object) -> bool:
    return isinstance(thing, Scalar) and thing.dtype.is_inexact


def _map(function: Callable[[Scalar], Scalar], thing: Any) -> Any:
    """`thing`, with each run-time float in it replaced."""
    if isinstance(thing, tuple) and any(map(_is_float, _leaves(thing))):
        return getattr(type(thing), "_make", tuple)(_map(function, item) for item in thing)
    return function(thing) if _is_float(thing) else thing


def _leaves(thing: Any) -> Iterator[Any]:
    if isinstance(thing, tuple):
        for item in thing:
            yield from _leaves(item)
    else:
        yield thing


def _pairs(values: Any, slopes: Any, subject: str, are_rows: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each run-time float in `values`, or each part for rows, with what stands in its place in `slopes`."""
    if slopes is None and not are_rows:
        return
    if isinstance(values, tuple):
        if not isinstance(slopes, tuple) or len(slopes) != len(values):
            found = len(slopes) if isinstance(slopes, tuple) else describe(slopes)
            reason = f"{subject} must give {len(values)} {'rows' if are_rows else 'slopes'} here, but gives {found}"
            raise CompileError(reason, "Give one for each argument, or None, and a row of them for each result.")
        for pair in zip(values, slopes, strict=True):
            yield from _pairs(*pair, subject, are_rows)
    elif are_rows:
        yield values, slopes
    elif isinstance(values, ArrayView):
        reason = f"{subject} gives a slope for the array {values.name}"
        raise CompileError(reason, "Give None: the gradient of an array is derived from the helper's body.")
    elif _is_float(values):
        if not is_number(slopes):
            raise CompileError(f"{subject} must give a number as a slope, but gives {describe(slopes)}")
        yield values, slopes
