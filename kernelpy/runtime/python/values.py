"""Converts between what the front end works on, what a variable holds, and what plain Python takes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from kernelpy.ir.nodes import Buffer, Const, Space, Value
from kernelpy.ir.types import DType
from kernelpy.lang import scalars
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.components import Box
from kernelpy.lang.iterables import RuntimeRange
from kernelpy.lang.scalars import Scalar, as_number, convert, is_number
from kernelpy.lang.tracer import current, is_tracing
from kernelpy.lang.vectors import Compound
from kernelpy.lang.views.computed import Computed
from kernelpy.lang.views.shapes import element_of, every_element
from kernelpy.runtime.python.arithmetic import Both, Data, data_of
from kernelpy.runtime.python.executing import Thread, memories, real_buffer, results, spread
from kernelpy.runtime.python.joins import is_joined


def this_thread() -> Thread:
    if not (is_tracing() and isinstance(thread := current(), Thread)):
        raise RuntimeError("this function was made in a kernel, and works only while that is running")
    return thread


def variable(dtype: DType, data: Data, shape: tuple[int, ...] = ()) -> Scalar:
    """A number that the front end does not take for a constant."""
    results[value := Value(dtype, shape=shape)] = spread(data, shape)
    return Scalar(value)


def joined(value: Any, model: Any, in_place: bool = False) -> Any:
    """`value` in the type that the compiler gives it, of which `model` is."""
    if not is_joined(model):
        return value
    if isinstance(model, Scalar):
        if not is_number(value):
            return value
        thread, dtype = this_thread(), model.value.dtype
        new = convert(as_number(value), dtype)
        thread.catch_up()
        return variable(dtype, thread.data(new), model.shape)
    if not isinstance(value, tuple | list) or len(value) != len(model):
        return value
    items = [joined(item, part, in_place) for item, part in zip(value, model, strict=True)]
    if in_place and isinstance(value, Compound) and _is_boxed(value):
        for box, item in zip(tuple.__iter__(value), items, strict=True):
            box.held = item
        return value
    return items if isinstance(value, list) else changeable(_rebuilt(value, items))


def evaluated(value: Any) -> Any:
    """As in NumPy, an expression on arrays is computed at once. A compiled kernel may put that off."""
    if isinstance(value, ArrayView) and isinstance(value.buffer, Computed):
        copy = ArrayView(Buffer(value.dtype, Space.LOCAL.value, Space.LOCAL, value.lengths, ()))
        with every_element(value.lengths) as offsets:
            copy.store(offsets, element_of(value, offsets))
        return copy
    if not isinstance(value, tuple) or isinstance(value, Compound):
        return value
    items = list(map(evaluated, value))
    return value if all(map(operator.is_, items, value)) else _rebuilt(value, items)


def changeable(value: Any) -> Any:
    """`value`, with its vectors in the form that they have outside kernels, in which a component can be assigned."""
    if not isinstance(value, tuple) or _is_boxed(value):
        return value
    items = list(map(changeable, value))
    if isinstance(value, Compound):
        return _rebuilt(value, list(map(Box, items)))
    return value if all(map(operator.is_, items, value)) else _rebuilt(value, items)


def _is_boxed(value: Any) -> bool:
    return isinstance(value, Compound) and type(tuple.__getitem__(value, 0)) is Box


def _rebuilt(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    made = tuple.__new__(type(model), items)
    if isinstance(model, Compound):
        vars(made).update(_origins=model._origins, _is_ndarray=model._is_ndarray)
    return made


def assign_components(vector: Any, index: Any, value: Any) -> None:
    """`vector[index] = value`, as in plain Python, but with the kernel's conversions."""
    if not _is_boxed(vector):
        raise TypeError(f"a kernel cannot change {vector._DESCRIPTION} that it did not make. Change its .copy()")
    index = plain(index if isinstance(index, tuple) else (index,))
    picks = vector._picks(index)
    new = changeable(vector._assigned(picks, value))
    if vector.ndim == 2 and len(index) == 1 and not picks[0].shape:
        tuple.__getitem__(vector, index[0]).held = new[index[0]]
    for row, numbers in zip(vector, new, strict=True) if vector.ndim == 2 else [(vector, new)]:
        for box, number in zip(tuple.__iter__(row), numbers, strict=True):
            box.held = number


def is_foreign(value: Any) -> bool:
    """Whether it is nothing that a kernel computes with, such as a list that collects results."""
    if isinstance(value, tuple):
        return any(map(is_foreign, value))
    return not (
        is_number(value) or isinstance(value, ArrayView | RuntimeRange | slice) or value is None or value is ...
    )


def plain(value: Any) -> Any:
    """What other Python code gets: numbers of NumPy or of Python, and NumPy's arrays."""
    if isinstance(value, Scalar | ArrayView):
        return value if (known := contents(value)) is None else known
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step)))
    if isinstance(value, RuntimeRange):
        return range(*plain((value.start, value.stop, value.step)))
    if not isinstance(value, tuple | list):
        return value
    items = list(map(plain, value))
    if all(map(operator.is_, items, value)):
        return value
    return items if isinstance(value, list) else changeable(_rebuilt(value, items))


def contents(thing: Scalar | ArrayView) -> Any:
    """None if they are not known, as while the front end is translating."""
    if is_tracing():
        if not isinstance(thread := current(), Thread) or thread.is_translating:
            return None
        thread.catch_up()
    return _number(thing.value) if isinstance(thing, Scalar) else _elements(thing)


def _number(value: Any) -> Any:
    if isinstance(value, Scalar):
        value = value.value
    if not isinstance(value, Value):
        return value
    if (data := data_of(value) if isinstance(value, Const) else results.get(value)) is None:
        return None
    if type(data) is Both:
        return data.narrow[()]
    assert isinstance(data, np.ndarray)
    return data.astype(np.int64) if data.ndim and data.dtype == object else data[()]


def _elements(view: ArrayView) -> Any:
    if (memory := memories.get(real_buffer(view.buffer))) is None:
        return _computed(view) if is_tracing() else None
    index: list[Any] = []
    for pick in view.picks:
        if isinstance(pick, Value):
            index.append(_number(pick))
        else:
            start, step, length = (int(_number(each)) for each in (pick.start, pick.step, pick.length))
            stop = start + step * length
            index.append(slice(start, None if stop < 0 else stop, step) if length else slice(0))
    return memory[(*index, ...)]


def _computed(view: ArrayView) -> Any:
    shape = plain(view.shape)
    return np.array([plain(view[at]) for at in np.ndindex(shape)], view.dtype.dtype).reshape(shape)


scalars.observers.append(contents)
