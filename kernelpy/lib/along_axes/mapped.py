"""A lazy map, which the reduction that reads it computes on the fly."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.along_axes.rows import RowLayout
from kernelpy.lib.elementwise import broadcasting
from kernelpy.lib.elementwise.broadcasting import Descriptor, Indexing, IterationSpace, elements, indices
from kernelpy.lib.operands import Place, Shape, as_dtype, borrowed
from kernelpy.lib.reducers import Function


class Mapped:
    """Stands for the array of `function(*elements)`, with the operands broadcast to `shape`.

    That array is C-contiguous, or has its axes in `order` from the outermost in memory.
    """

    __slots__ = ("dtype", "function", "operands", "order", "shape")

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Iterable[Any],
        shape: Sequence[int],
        dtype: Any,
        *,
        order: Sequence[int] | None = None,
    ) -> None:
        if isinstance(operands, kp.Array) or hasattr(operands, "dtype"):
            raise TypeError("Mapped takes a tuple of operands, not one array")
        self.function = function
        self.operands = borrowed(tuple(operands))
        self.shape = tuple(map(operator.index, shape))
        self.dtype = as_dtype(dtype)
        if self.shape and min(self.shape) < 0:
            raise ValueError(f"an array cannot have the shape {self.shape}")
        axes = tuple(range(len(self.shape)))
        self.order = axes if order is None else tuple(map(operator.index, order))
        if tuple(sorted(self.order)) != axes:
            raise ValueError(f"{self.order} is not an order of the axes of the shape {self.shape}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("only a reduction takes a Mapped; compute it with kp.lib.map")


class MappedRows(NamedTuple):
    """How a kernel computes the elements of a `Mapped`, seen as rows."""

    placeholder: kp.Array  # never read: it gives the kernel the shape, the dtype and the default types
    element: Function  # of the placeholder, an index in it, and the iteration space's arguments
    space: IterationSpace

    @staticmethod
    def of(
        place: Place, function: Function, inputs: Sequence[Descriptor], shape: Shape, dtype: kp.DType, layout: RowLayout
    ) -> MappedRows:
        axes = broadcasting.axes_of(shape, inputs)
        groups = [broadcasting.merged(axes[axis] for axis in part) for part in layout.parts]
        space = IterationSpace.of(groups, inputs, upload=place)
        placeholder = _one_element(place.device, dtype).as_strided(layout.shape, (0,) * len(layout.shape))
        return MappedRows(placeholder, _element(function, space.indexing, broadcasting.types(inputs)), space)


@cache
def _one_element(device: kp.Device, dtype: kp.DType) -> kp.Array:
    return kp.empty((), dtype, device)


@lru_cache(1024)
def _element(function: Function, indexing: Indexing, types: Hashable) -> Function:
    def element(rows: Any, index: Any, arguments: Any) -> Any:
        return rows.dtype(function(*elements(arguments, indices(indexing, index, arguments))))

    return element
