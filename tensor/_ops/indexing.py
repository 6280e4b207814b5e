"""`x[key]`, to read and to assign, as in NumPy: integers and slices make a view, from which arrays then gather."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from tensor._core.dtypes import Number, common_dtype
from tensor._core.layouts import Layout, broadcast_shapes, can_broadcast
from tensor._core.oplog import logged_view
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.conversion import asarray
from tensor._ops.creation import full
from tensor._ops.elementwise import where
from tensor._ops.gather_kernels import GatherSpec
from tensor._ops.gathering import Indices, gather, scatter, take
from tensor._ops.mapping import cast
from tensor._ops.parts import Part
from tensor._ops.searching import true_positions
from tensor._ops.shaping import broadcast_to, reshape
from tensor._ops.views import assign, view

_ALL = slice(None)


class _Selection(NamedTuple):
    view: Tensor
    arrays: dict[int, Tensor]  # integers and masks, each by the first axis of the view that it indexes
    start: int = 0  # where their axes go in the result

    @property
    def only_mask(self) -> Tensor | None:
        first, *others = self.arrays.values()
        return first if first.dtype is kp.bool and not others else None


def get_item(x: Tensor, key: Any) -> Tensor:
    if type(key) is Tensor and key.dtype.is_integer and x.ndim:  # an embedding's rows, with less work on the host
        return take(x, key, axis=0)
    selection = _select(x, key)
    return gather(selection.view, *_gather_arguments(selection)) if selection.arrays else selection.view


def set_item(x: Tensor, key: Any, value: Any) -> None:
    selection, values = _select(x, key), _as_values(value, x)
    target = selection.view
    if not selection.arrays:
        return assign(target, _trimmed(values, target.ndim))
    if (mask := selection.only_mask) is not None and mask.size and [selection.start] == list(selection.arrays):
        after = target.shape[selection.start + mask.ndim :]
        if can_broadcast(values.shape, (1, *after)):  # the same for each position, so they need no counting
            mask = reshape(mask, mask.shape + (1,) * len(after))
            return assign(target, where(mask, _trimmed(values, len(after)), target), is_last_use=True)
    indices, spec = _gather_arguments(selection)
    values = _trimmed(values, len(spec.gathered_shape))
    if not can_broadcast(values.shape, spec.gathered_shape):
        raise ValueError(f"cannot write a tensor of shape {values.shape} into a selection of {spec.gathered_shape}")
    scatter(target, indices, spec, values, are_unique=mask is not None)


def _as_values(value: Any, x: Tensor) -> Tensor:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Number):
        given = common_dtype((), (value,))
    elif isinstance(value, Tensor):
        given = value.dtype
        if value.device is not x.device:
            raise ValueError(f"cannot write a tensor on {value.device} into one on {x.device}; move it with .to")
    else:
        raise TypeError(f"a tensor is assigned a tensor or a number, not {type(value).__name__}; use T.asarray")
    if given.is_complex and not x.dtype.is_complex:
        raise TypeError(f"cannot write complex numbers into a tensor of {x.dtype}; take T.real or T.abs of them")
    if given.is_float and not x.dtype.is_inexact:
        raise TypeError(f"cannot write floats into a tensor of {x.dtype}; cast them with astype, or int()")
    return cast(value, x.dtype) if isinstance(value, Tensor) else full((), value, dtype=x.dtype, device=x.device)


def _trimmed(values: Tensor, rank: int) -> Tensor:
    """Without the leading axes of length 1 that it has beyond this rank."""
    extra = values.ndim - rank
    return reshape(values, values.shape[extra:]) if extra > 0 and set(values.shape[:extra]) == {1} else values


def _select(x: Tensor, key: Any) -> _Selection:
    items = [_as_item(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    missing, ellipses = x.ndim - sum(map(_axes_taken, items)), sum(item is ... for item in items)
    if missing < 0:
        raise IndexError(f"a tensor of shape {x.shape} has {x.ndim} axes, but {x.ndim - missing} were indexed")
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    basic: list[Any] = []
    arrays: dict[int, Tensor] = {}
    rank = 0  # of the view so far
    for item in items if ellipses else (*items, ...):
        if isinstance(item, Tensor):
            is_new_axis = item.dtype is kp.bool and not item.ndim
            arrays[rank] = reshape(item, 1) if is_new_axis else item
            spelled = [None] if is_new_axis else [_ALL] * _axes_taken(item)
        else:
            spelled = [_ALL] * missing if item is ... else [item]
        basic += spelled
        rank += 0 if type(item) is int else len(spelled)
    if not arrays:
        return _Selection(_sliced(x, basic), arrays)
    sliced = x if all(item == _ALL for item in basic) else _sliced(x, basic)
    for axis, array in arrays.items():
        lengths = sliced.shape[axis : axis + array.ndim]
        if array.dtype is kp.bool and any(own not in (0, n) for own, n in zip(array.shape, lengths, strict=True)):
            raise IndexError(f"a mask of shape {array.shape} does not match the axes that it indexes, {lengths}")
    places = [place for place, item in enumerate(items) if isinstance(item, Tensor | int)]
    are_adjacent = places[-1] - places[0] < len(places)
    return _Selection(sliced, arrays, min(arrays) if are_adjacent else 0)


@logged_view
def _sliced(x: Tensor, key: list[Any]) -> Tensor:
    array = x._array()
    return view(x, Layout.of(array).indexed(key).view_of(array), Part, key)


def _as_item(item: Any, x: Tensor) -> Any:
    """None, an ellipsis, a slice, an int, or a tensor of integers or bools."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, bool | np.bool_):
        return full((), bool(item), device=x.device)
    if isinstance(item, list | tuple | range | np.ndarray):
        item = _uploaded(item, x)
    if not isinstance(item, Tensor):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexError(f"an index is an integer, a slice, None, ..., or an array of integers or bools, not {item!r}")
    require_tensors("indexing", x, item)
    if item.dtype.is_inexact:
        raise IndexError(f"an index tensor holds integers or bools, not {item.dtype}")
    return item


def _uploaded(item: Any, x: Tensor) -> Tensor:
    """Integers are narrowed if they fit, since the device may lack 64 bits."""
    if not isinstance(item, np.ndarray):
        array = asarray(item, device=x.device)
        return array if array.size else cast(array, kp.i32)
    if item.dtype.kind not in "biu":
        raise IndexError(f"an index array holds integers or bools, not {item.dtype}")
    narrows = item.itemsize == 8 and kp.i32.min <= item.min(initial=0) and item.max(initial=0) <= kp.i32.max
    return asarray(item, dtype=kp.i32 if narrows else None, device=x.device)


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype is kp.bool else 1
    return 0 if item is None or item is ... else 1


def _gather_arguments(selection: _Selection) -> tuple[Indices, GatherSpec]:
    by_axis: dict[int, Tensor] = {}
    for axis, array in selection.arrays.items():
        by_axis.update(enumerate(true_positions("a mask", array) if array.dtype is kp.bool else (array,), axis))
    shapes = [index.shape for index in by_axis.values()]
    try:
        lengths = broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"cannot broadcast indices of the shapes {' and '.join(map(str, shapes))}") from None
    indices = tuple([broadcast_to(index, lengths) for index in by_axis.values()])
    return indices, GatherSpec.of(selection.view.shape, tuple(by_axis), selection.start, lengths)
