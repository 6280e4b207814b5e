"""Ops that place values where an index tensor says. As in PyTorch, a negative index is an error."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import DEFAULT_INT, as_dtype, working_dtype
from tensor._core.modes import refuse_if_frozen
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, stored, unchanged
from tensor._ops.autocasting import autocast_widest
from tensor._ops.gather_kernels import grid_over, position_in
from tensor._ops.gathering import take_along_axis
from tensor._ops.mapping import cast, copy
from tensor._ops.shaping import reshape


@autocast_widest
def scatter_add(x: Tensor, /, axis: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy of `x` in which, for axis 0, `out[index[i, j], j] += src[i, j]` for each element of `index`."""
    require_tensors("scatter_add", x, index, src)
    if not index.dtype.is_integer:
        raise TypeError(f"scatter_add takes integers as indices, not {index.dtype}")
    if src.dtype is not x.dtype:
        raise TypeError(f"scatter_add cannot add {src.dtype} to {x.dtype}; cast with astype")
    along = normalize_axis_index(axis, x.ndim)
    if not index.ndim == src.ndim == x.ndim or any(
        length > src.shape[at] or (length > x.shape[at] and at != along) for at, length in enumerate(index.shape)
    ):
        raise ValueError(
            f"the index of scatter_add must fit within src, and within x but for axis {axis}; "
            f"the shapes are {index.shape}, {src.shape} and {x.shape}"
        )
    return cast(_scatter_add(x, along, index, _corner(src, index.shape)), x.dtype)


def _corner(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else x[tuple(map(slice, shape))]


@logged
def _scatter_add(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    sums = copy(x.detach(), working_dtype(x.dtype))
    _add_along[grid_over(index.shape)](sums, index._array(), src._array(), axis)
    return tape.derive(sums, (x, unchanged), (src, _gradient_of_source, axis, index))


def _gradient_of_source(grad: Tensor, axis: int, index: Tensor) -> Tensor:
    reached = *index.shape[:axis], grad.shape[axis], *index.shape[axis + 1 :]
    return take_along_axis(_corner(grad, reached), index, axis=axis)


@kp.kernel
def _add_along(x: Any, index: Any, src: Any, axis: kp.Const) -> None:
    here = position_in(index.shape)
    place = index[here]
    assert place >= 0, f"the index {place} of scatter_add is negative"
    x[*here[:axis], place, *here[axis + 1 :]] += x.dtype(src[here])


def one_hot(labels: Tensor, /, num_classes: int = -1, *, dtype: Any = None) -> Tensor:
    """A new last axis, with 1 at each label and 0 elsewhere. Without `num_classes`, it reads a label back."""
    require_tensors("one_hot", labels)
    if not labels.dtype.is_integer:
        raise TypeError(f"one_hot takes integers as labels, not {labels.dtype}")
    if (classes := operator.index(num_classes)) == -1:
        refuse_if_frozen("one_hot without num_classes, whose result's size depends on the data", "pass num_classes")
        if not labels.size:
            raise ValueError("one_hot needs num_classes when there are no labels")
        classes = max(0, int(labels.max())) + 1
    elif classes < 1:
        raise ValueError(f"one_hot needs at least 1 class, but num_classes is {classes}")
    flat = reshape(labels if labels.dtype.bits >= 32 else cast(labels, kp.i32), labels.size)
    return reshape(_one_hot(flat, classes, as_dtype(DEFAULT_INT if dtype is None else dtype)), (*labels.shape, classes))


@logged
def _one_hot(labels: Tensor, classes: int, dtype: kp.DType) -> Tensor:
    out = kp.zeros((labels.size, classes), dtype, labels.device)
    _mark_labels[labels.size](labels._array(), out)
    return Tensor(stored(out))


@kp.kernel
def _mark_labels(labels: Any, out: Any) -> None:
    row, classes = kp.global_id(), out.shape[1]
    label = labels[row]
    assert 0 <= label < label.dtype(classes), f"the label {label} is out of range for {classes} classes"
    out[row, label] = 1
