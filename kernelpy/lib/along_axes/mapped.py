"""A map that is not carried out, but computed by the reduction that reads it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.along_axes.lines import Lines
from kernelpy.lib.elementwise import broadcasting
from kernelpy.lib.elementwise.broadcasting import Arrangement, Form, Indexing, Shape, elements, indices
from kernelpy.lib.operands import Place, as_dtype, borrowed


class Mapped:
    """Stands for the C-contiguous array of `function(*elements)`, with the operands broadcast to `shape`."""

    __slots__ = ("dtype", "function", "operands", "shape")

    def __init__(self, function: Callable[..., Any], operands: Iterable[Any], shape: Sequence[int], dtype: Any) -> None:
        if isinstance(operands, kp.Array) or hasattr(operands, "dtype"):
            raise TypeError("Mapped takes a tuple of operands, not one array")
        self.function = function
        self.operands = borrowed(tuple(operands))
        self.shape = tuple(map(operator.index, shape))
        self.dtype = as_dtype(dtype)
        if self.shape and min(self.shape) < 0:
            raise ValueError(f"an array cannot have the shape {self.shape}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("only a reduction takes a Mapped; compute it with kp.lib.map")


class MappedLines(NamedTuple):
    """How a kernel computes the elements of a `Mapped`, seen as lines."""

    stand_in: kp.Array  # never read: it gives the kernel the shape, the dtype and the default types
    element: Callable[..., Any]  # of the stand-in, an index in it, and the arrangement's arguments
    arrangement: Arrangement

    @staticmethod
    def of(
        place: Place, function: Callable[..., Any], forms: Sequence[Form], shape: Shape, dtype: kp.DType, lines: Lines
    ) -> MappedLines:
        axes = broadcasting.axes_of(shape, forms)
        groups = [broadcasting.merged(axes[axis] for axis in part) for part in lines.parts]
        arrangement = Arrangement.of(groups, forms, upload=place)
        stand_in = _one_element(place.device, dtype).as_strided(lines.shape, (0,) * len(lines.shape))
        return MappedLines(stand_in, _element(function, arrangement.indexing, broadcasting.types(forms)), arrangement)


@cache
def _one_element(device: kp.Device, dtype: kp.DType) -> kp.Array:
    return kp.empty((), dtype, device)


@lru_cache(1024)
def _element(function: Callable[..., Any], indexing: Indexing, types: Hashable) -> Callable[..., Any]:
    def element(lines: Any, index: Any, arguments: Any) -> Any:
        return lines.dtype(function(*elements(arguments, indices(indexing, index, arguments))))

    return element
