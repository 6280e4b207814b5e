"""Views that divide a tensor along an axis. They share one node of the graph, so their gradient is one `concat`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from kernelpy.interop.traces import Descriptor
from tensor._core import tape
from tensor._core.oplog import logged_view
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, stored
from tensor._ops.parts import Key, Part, assembled
from tensor._ops.shaping import squeeze
from tensor._ops.views import make_view_of


def split(x: Tensor, /, split_size_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """Views of one length, of which the last may be shorter; or of each length in a list. This is not NumPy's split."""
    require_tensors("split", x)
    length = x.shape[along := normalize_axis_index(axis, x.ndim)]
    if isinstance(split_size_or_sections, Sequence):
        lengths = tuple(map(operator.index, split_size_or_sections))
        if sum(lengths) != length or min(lengths, default=0) < 0:
            raise ValueError(f"cannot split axis {axis} of a tensor of shape {x.shape} into the lengths {lengths}")
        return _pieces(x, along, lengths)
    if (size := operator.index(split_size_or_sections)) < min(1, length):
        raise ValueError(f"cannot split axis {axis} of a tensor of shape {x.shape} into pieces of length {size}")
    return _pieces(x, along, tuple(min(size, length - start) for start in range(0, length or 1, size or 1)))


def chunk(x: Tensor, /, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most so many views."""
    require_tensors("chunk", x)
    if operator.index(chunks) < 1:
        raise ValueError(f"chunk needs at least 1 chunk, but got {chunks}")
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    return split(x, -(-length // chunks) or [0] * chunks, axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis."""
    require_tensors("unstack", x)
    along = normalize_axis_index(axis, x.ndim)
    return tuple(squeeze(piece, along) for piece in _pieces(x, along, (1,) * x.shape[along]))


@logged_view
def _pieces(x: Tensor, axis: int, lengths: Shape) -> tuple[Tensor, ...]:
    array, before, after = x._array(), (slice(None),) * axis, (slice(None),) * (x.ndim - axis - 1)
    keys = [
        (*before, slice(*bounds), *after) for bounds in itertools.pairwise(itertools.accumulate(lengths, initial=0))
    ]
    pieces = tuple(Tensor(stored(array[key], x._value.memory)) for key in keys)
    tape.record(pieces, (x,), _joined, keys, x._value.descriptor)
    for piece in pieces:
        make_view_of(x, piece)
    return pieces


def _joined(grads: Sequence[Tensor | None], wanted: object, keys: list[Key], like: Descriptor) -> list[Tensor]:
    return [assembled([Part(grad, key) for grad, key in zip(grads, keys, strict=True) if grad is not None], like)]
