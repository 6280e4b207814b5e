"""NumPy's functions that make an array. Where no dtype is given, it has the kernel's default float or int."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Message, Space, Value, const
from kernelpy.ir.types import DType, as_dtype, fixed
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.iterables import items_of
from kernelpy.lang.rows.assignment import assign
from kernelpy.lang.scalars import Scalar, apply, as_number, as_python, cast, convert, describe, select, typed, unify
from kernelpy.lang.tracer import current
from kernelpy.lang.vectors import MAX_LENGTH
from kernelpy.lang.views.allocation import allocate
from kernelpy.lang.views.computed import SCRATCH_HINT, computed, elementwise, view_or_copy
from kernelpy.lang.views.shapes import holes, is_array, reshaped


def dtype_of(given: Any) -> DType:
    b = current()
    return b.default_float if given is None or given is float else b.default_int if given is int else as_dtype(given)


def _length(given: Any) -> Value:
    b, number = current(), as_number(given)
    if not (dtype := unify([number])[0]).is_integer or (isinstance(number, Scalar) and number.shape):
        raise CompileError(f"a length must be an integer, but this is {describe(given)}", "Cast it with int(...).")
    length = convert(as_python(typed(number)) if dtype.bits > 32 else number, b.default_int)
    if isinstance(length, Const) and length.value < 0:
        raise CompileError("an array cannot have a negative length")
    b.emit(ops.CHECK, b.emit(ops.LE, 0, length), target=Message("an array cannot have a negative length", ValueError))
    return length


def _local(lengths: tuple[Value, ...], dtype: DType) -> ArrayView:
    limits.RANK.check(len(lengths))
    return allocate(lengths, dtype, "this is a local array", SCRATCH_HINT)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
    dtype = dtype_of(dtype) if dtype is not None else getattr(fill_value, "dtype", None) or typed(fill_value).dtype
    made = _local(tuple(map(_length, shape if isinstance(shape, tuple) else (shape,))), as_dtype(dtype))
    assign(made, astype(fill_value, made.dtype))
    return made


def _filled(fill_value: int, shape: Any, dtype: Any = None) -> ArrayView:
    return full(shape, fill_value, dtype_of(dtype))


def full_like(model: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
    made = _local(
        array(model).lengths if not is_array(model) else model.lengths,
        dtype_of(model.dtype if dtype is None else dtype),
    )
    assign(made, astype(fill_value, made.dtype))
    return made


def astype(x: Any, dtype: Any) -> Any:
    return elementwise(partial(cast, dtype=dtype_of(dtype)), x) if is_array(x) else cast(x, dtype_of(dtype))


def copy(x: ArrayView) -> Any:
    return elementwise(lambda number: number, x)


def flat_view(x: ArrayView) -> ArrayView:
    return x if x.ndim == 1 else reshaped(x, [_length(x.size)])


def reshape(x: ArrayView, *shape: Any) -> ArrayView:
    given = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)
    if free := [at for at, length in enumerate(given) if isinstance(length, int) and length == -1]:
        given[free[0]] = 1
        given[free[0]] = x.size // apply(ops.MAX, math.prod(given), 1)
    lengths = tuple(map(_length, given))
    problem = f"an array of shape {holes(x.lengths)} cannot take the shape {holes(lengths)}"
    fits = typed(math.prod(map(as_python, lengths)) == x.size)
    current().emit(ops.CHECK, fits, *x.lengths, *lengths, target=Message(problem, ValueError))
    is_view = x.ndim == 1 or (x.is_whole and x.buffer.space is not Space.GLOBAL)
    return reshaped(x, lengths) if is_view else view_or_copy(reshaped(x, lengths), "reshaping")


def array(items: Any, dtype: Any = None) -> ArrayView:
    """A copy of an array, or of tuples of numbers."""
    if is_array(items):
        return copy(items) if dtype is None else astype(items, dtype)  # type: ignore[no-any-return]
    shape, numbers = [], [items]
    while any(isinstance(number, tuple | list) for number in numbers):
        rows = list(map(items_of, numbers))
        if len(set(map(len, rows))) > 1:
            raise CompileError("the rows of an array must have one length")
        shape.append(len(rows[0]))
        numbers = [number for row in rows for number in row]
    numbers = list(map(as_number, numbers))
    dtype = dtype_of(dtype) if dtype is not None or not numbers else fixed(unify(numbers)[0])
    index = partial(const, current().default_int)
    made = _local(tuple(map(index, shape)), dtype)
    for place, number in zip(np.ndindex(*shape), numbers, strict=True):
        made.store(tuple(map(index, place)), cast(number, dtype))
    return made


def asarray(items: Any, dtype: Any = None) -> ArrayView:
    return items if is_array(items) and (dtype is None or dtype_of(dtype) is items.dtype) else array(items, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> ArrayView:
    start, stop = (0, start) if stop is None else (start, stop)
    if not unify(list(map(as_number, (start, stop, step))))[0].is_integer:
        raise CompileError("np.arange() in a kernel takes integers", "Scale the result, or use np.linspace().")
    current().emit(ops.CHECK, typed(step != 0), target=Message("the step of np.arange() is zero", ValueError))
    count = stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step)
    made = computed([_length(apply(ops.MAX, count, 0))], lambda at: start + as_python(at[0]) * step, ())
    return made if dtype is None else astype(made, dtype)


def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> ArrayView:
    steps = apply(ops.MAX, num - bool(endpoint), 1)
    step = (stop - start) / steps

    def element(offsets: tuple[Value, ...]) -> Any:
        k = as_python(offsets[0])
        return select(k == steps, stop, k * step + start)

    return computed([_length(num)], element, ())


def eye(size: Any, dtype: Any = None) -> ArrayView:
    made = computed([_length(size)] * 2, lambda at: Scalar(at[0]) == Scalar(at[1]), ())
    return astype(made, dtype)  # type: ignore[no-any-return]


def makes_vector(function: Any, args: list[Any]) -> bool:
    """Whether this call of one of `CREATION` gives something small enough for a vector or a matrix."""
    if not args or function not in (np.zeros, np.empty, np.ones, np.full, np.eye, np.identity):
        return not args or _fits_vector(_shape_of(args[0]))
    return _fits_vector(args[0] if isinstance(args[0], tuple) else (args[0],))


def _shape_of(items: Any) -> tuple[Any, ...]:
    if isinstance(items, tuple | list):
        return len(items), *(_shape_of(items[0]) if len(items) else ())
    return (None,) if isinstance(items, ArrayView) else ()


def _fits_vector(shape: tuple[Any, ...]) -> bool:
    lengths = [n.value.value if isinstance(n, Scalar) and isinstance(n.value, Const) else n for n in shape]
    return len(shape) in (1, 2) and all(isinstance(n, int | np.integer) and 1 <= n <= MAX_LENGTH for n in lengths)


CREATION: dict[Any, Callable[..., Any]] = {
    np.zeros: partial(_filled, 0),
    np.empty: partial(_filled, 0),
    np.ones: partial(_filled, 1),
    np.full: full,
    np.zeros_like: lambda model, dtype=None: full_like(model, 0, dtype),
    np.empty_like: lambda model, dtype=None: full_like(model, 0, dtype),
    np.ones_like: lambda model, dtype=None: full_like(model, 1, dtype),
    np.full_like: full_like,
    np.array: array,
    np.asarray: asarray,
    np.arange: arange,
    np.linspace: linspace,
    np.eye: eye,
    np.identity: eye,
}
