"""NumPy's functions of arrays, and the attributes and methods that an array has in a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.types import bool_
from kernelpy.lang import streams
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.missing_functions import name_of
from kernelpy.lang.operators import binary, is_traced
from kernelpy.lang.rows import creation, numerical, ordering, reductions
from kernelpy.lang.rows.assignment import assign
from kernelpy.lang.scalars import cast, constant, constant_int, describe
from kernelpy.lang.structs import like
from kernelpy.lang.tracer import current, intrinsic
from kernelpy.lang.vectors import MAX_LENGTH, Compound, each, of_shape
from kernelpy.lang.views import parts
from kernelpy.lang.views.allocation import pinned
from kernelpy.lang.views.computed import computed
from kernelpy.lang.views.shapes import Offsets, equal, holes, is_array, transposed, with_new_axes

Function = Callable[..., Any]


def _along(array: ArrayView, axis: int, offsets: Offsets) -> ArrayView:
    """The row along `axis`, at these offsets along the others."""
    picks, others = list(array.picks), iter(offsets)
    for place, (own, span) in enumerate(array.spans.items()):
        picks[own] = span if place == axis else span.index(next(others))
    return ArrayView(array.buffer, tuple(picks), array.handle)


def _reduce(loop: Function, array: ArrayView, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    call, keepdims = current().call, constant(keepdims, "keepdims=")
    if axis is None and not keepdims:
        return call(loop, [array], options)
    if (
        not -array.ndim
        <= (axis := constant_int(0 if axis is None and array.ndim == 1 else axis, "the axis"))
        < array.ndim
    ):
        raise CompileError(f"axis {axis} is out of range for an array with {array.ndim} axes")
    axis %= array.ndim
    if array.ndim == 1:
        return call(loop, [array], options)
    lengths = array.lengths[:axis] + array.lengths[axis + 1 :]
    result = computed(lengths, lambda at: call(loop, [_along(array, axis, at)], options), [array], is_costly=True)
    return with_new_axes(result, (*[slice(None)] * axis, None)) if keepdims else result


def matmul(left: Any, right: Any) -> Any:
    """`left @ right`, where one is an array."""
    call = current().call
    left, right = (creation.array(x) if isinstance(x, Compound) else x for x in (left, right))
    if not all(is_array(x) and x.ndim <= 2 for x in (left, right)):
        shown = (f"an array with {x.ndim} axes" if is_array(x) else describe(x) for x in (left, right))
        raise CompileError(f"cannot multiply {' by '.join(shown)}", "A product takes rows and matrices.")
    problem = f"arrays of shapes {holes(left.lengths)} and {holes(right.lengths)} have no product"
    equal(left.lengths[-1], right.lengths[0], problem, (*left.lengths, *right.lengths))

    def element(offsets: Offsets) -> Any:
        row, column = _along(left, left.ndim - 1, offsets[: left.ndim - 1]), _along(right, 0, offsets[left.ndim - 1 :])
        op = ops.AND if left.dtype is right.dtype is bool_ else ops.MUL
        return call(reductions.inner, [binary(op, row, column)], {})

    lengths = left.lengths[:-1] + right.lengths[1:]
    return computed(lengths, element, [left, right], is_costly=True) if lengths else element(())


def _dot(left: Any, right: Any) -> Any:
    return matmul(left, right) if all(getattr(x, "ndim", 0) for x in (left, right)) else binary(ops.MUL, left, right)


def _outer(left: ArrayView, right: ArrayView) -> Any:
    return binary(ops.MUL, with_new_axes(_row(left, "np.outer"), (slice(None), None)), _row(right, "np.outer"))


def _row(given: Any, user: str) -> Any:
    given = creation.array(given) if isinstance(given, tuple) else given
    if not is_array(given) or given.ndim != 1:
        raise CompileError(f"{user}() in a kernel takes an array with one axis", "Loop over the rows.")
    return given


def _of_row(loop: Function, user: str) -> Function:
    return lambda array: current().call(loop, [_row(array, user)], {})


def _searchsorted(array: ArrayView, values: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise CompileError(f"side= is 'left' or 'right', and not {side!r}")
    call, row = current().call, _row(array, "np.searchsorted")
    return each(lambda value: call(ordering.searchsorted, [row, value, side == "right"], {}), values)


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    call, rows = current().call, [_row(each, "np.interp") for each in (xp, fp)]
    return each(lambda number: call(numerical.interp, [number, *rows], {}), x)


def _inlined(function: Function, *args: Any, **keywords: Any) -> Any:
    return current().call(function, [*args], keywords)


def _diff(array: ArrayView) -> Any:
    return binary(ops.XOR if array.dtype is bool_ else ops.SUB, array[..., 1:], array[..., :-1])


_REDUCTIONS: dict[str, Function] = {
    "sum": reductions.total,
    "prod": reductions.prod,
    "mean": reductions.mean,
    "var": reductions.var,
    "std": reductions.std,
    "min": reductions.least,
    "max": reductions.greatest,
    "argmin": reductions.argmin,
    "argmax": reductions.argmax,
    "any": reductions.has_any,
    "all": reductions.has_all,
}
_SHARED: dict[str, Function] = {  # those that are both methods and functions
    **{name: partial(_reduce, loop) for name, loop in _REDUCTIONS.items()},
    "dot": _dot,
    "copy": creation.copy,
    "transpose": transposed,
    "reshape": creation.reshape,
    "ravel": lambda array: creation.reshape(array, -1),
    "cumsum": _of_row(ordering.cumsum, "cumsum"),
    "argsort": _of_row(ordering.argsort, "argsort"),
    "searchsorted": _searchsorted,
}
_METHODS: dict[str, Function] = _SHARED | {
    "astype": creation.astype,
    "flatten": lambda array: creation.copy(creation.flat_view(array)),
    "fill": lambda array, value: assign(array, cast(value, array.dtype)),
    "sort": _of_row(ordering.sort_in_place, "sort"),
    **{
        name: lambda *args, name=name: current().call(getattr(np, name), [*args], {})
        for name in ("clip", "conj", "conjugate")
    },
}
_PROPERTIES: dict[str, Function] = {"T": transposed, "flat": streams.flat, "real": parts.real, "imag": parts.imag}

# Each is used where one of its arguments is an array.
FUNCTIONS: dict[Any, Function] = {
    **{getattr(np, name): function for name, function in _SHARED.items()},
    np.amin: _SHARED["min"],
    np.amax: _SHARED["max"],
    np.ptp: partial(_reduce, reductions.ptp),
    np.count_nonzero: partial(_reduce, reductions.count_nonzero),
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: _reduce(
        reductions.norm, x, axis, keepdims=keepdims, ord=ord
    ),
    np.matmul: matmul,
    np.inner: lambda left, right: _dot(left, transposed(right) if is_array(right) else right),
    np.outer: _outer,
    np.vdot: lambda left, right: _dot(maths.conj(_row(left, "np.vdot")), _row(right, "np.vdot")),
    np.diff: _diff,
    np.sort: _of_row(ordering.sort, "np.sort"),
    np.median: partial(_reduce, ordering.median),
    **{
        getattr(np, name): partial(_reduce, getattr(numerical, name))
        for name in ("nansum", "nanmean", "nanmin", "nanmax")
    },
    np.flip: lambda array: array[(slice(None, None, -1),) * array.ndim],
    np.roll: lambda array, shift: current().call(numerical.roll, [_row(array, "np.roll"), shift], {}),
    np.interp: _interp,
}


# These take numbers too.
_OF_ANYTHING: dict[Any, Function] = {
    np.isclose: partial(_inlined, numerical.isclose),
    np.allclose: partial(_inlined, numerical.allclose),
    np.array_equal: partial(_inlined, numerical.array_equal),
    math.isclose: partial(_inlined, numerical.math_isclose),
    math.gcd: partial(_inlined, numerical.gcd),
    np.shape: lambda x: getattr(x, "shape", ()) if not isinstance(x, tuple) else creation.array(x).shape,
    np.ndim: lambda x: len(_OF_ANYTHING[np.shape](x)),
    np.size: lambda x: math.prod(_OF_ANYTHING[np.shape](x)),
}


def implementation(
    function: Any, args: list[Any], keywords: dict[str, Any], of_vectors: Function | None
) -> Function | None:
    """What one of NumPy's functions does with these arguments. `of_vectors` is its version for vectors, if any."""
    history, has_array = current().history, any(map(is_array, args))
    if function in _OF_ANYTHING:
        return _OF_ANYTHING[function] if is_traced(tuple(args)) or function not in (math.gcd, math.isclose) else None
    if function in creation.CREATION and not (
        of_vectors and history.uses_vectors and creation.makes_vector(function, args)
    ):
        return creation.CREATION[function]
    has_options = function is np.linalg.norm and len(args) + len(keywords) > 1
    if function in FUNCTIONS and (has_array or has_options or not of_vectors):
        return partial(_on_arrays, function)
    return of_vectors and partial(_on_vectors, of_vectors)


def _on_vectors(function: Function, *args: Any, **keywords: Any) -> Any:
    """An array that is small in this launch is loaded as a vector or a matrix."""

    def loaded(array: ArrayView) -> Compound:
        shape: Any = tuple(map(pinned, array.lengths))
        if not all(shape) or array.ndim > 2:
            problem = f"this takes a vector or a matrix, with at most {MAX_LENGTH} elements along each axis"
            raise CompileError(
                f"{problem}, but is given an array that is not known to be one", "Use kp.vec3(x[i]) or the like."
            )
        return of_shape(*shape)(array)

    def stored(result: Any) -> Any:
        if isinstance(result, Compound):
            return creation.array(result)
        return like(result, map(stored, result)) if isinstance(result, tuple) else result

    history, result = current().history, function(*(loaded(x) if is_array(x) else x for x in args), **keywords)
    history.has_made_vectors = True
    return result if history.uses_vectors else stored(result)


def _on_arrays(function: Any, *args: Any, **keywords: Any) -> Any:
    if args and not any(map(is_array, args)):
        args = _as_array(args[0], name_of(function)), *args[1:]
    return FUNCTIONS[function](*args, **keywords)


def _as_array(given: Any, user: str) -> ArrayView:
    if not isinstance(given, ArrayView | tuple | list):
        hint = "For a tile, use the functions of kp.tile." * bool(getattr(given, "shape", ()))
        raise CompileError(f"{user}() in a kernel takes an array, but this is {describe(given)}", hint)
    return given if isinstance(given, ArrayView) else creation.array(given)


ATTRIBUTES = (*_PROPERTIES, *_METHODS)


class _Method:
    _DESCRIPTION = "a method of an array"

    def __init__(self, array: ArrayView, name: str) -> None:
        self.array, self.name = array, name

    @intrinsic
    def call(self, *args: Any, **keywords: Any) -> Any:
        return _METHODS[self.name](self.array, *args, **keywords)


def attribute(owner: ArrayView | Compound, name: str) -> Any:
    if isinstance(owner, Compound) and name in ("fill", "sort"):
        raise CompileError(
            f"{describe(owner)} has no .{name} in a kernel", "Assign the result, as in v[:] = np.sort(v)."
        )
    array = _as_array(owner, name)
    return _PROPERTIES[name](array) if name in _PROPERTIES else _Method(array, name).call
