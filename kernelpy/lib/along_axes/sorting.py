"""Stable sorts, and the top k. The length of a row decides how it is sorted.

A short one takes a sorting network. One that fits in a GPU's shared memory takes `block_sort`, and any other
`radix_sort`. For the top k, `selecting` first drops the other elements.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.along_axes import block_sort, radix_sort, selecting
from kernelpy.lib.along_axes.ordering import directed_key
from kernelpy.lib.along_axes.rows import RowLayout, flattened
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of, index_dtype
from kernelpy.lib.schedules import ceil_div, next_power_of_two, unsigned

_SHORT_ROW = 128
_NETWORK_ELEMENTS = 1024  # in a tile of short rows


class TopK(NamedTuple):
    values: Any
    indices: Any


def sort(x: Any, axis: int | None = -1, *, descending: bool = False, device: DeviceOption = None) -> Any:
    """A sorted copy, in which NaN is the greatest. Equal elements, such as -0 and +0, keep their order."""
    rows = _Rows.of(x, axis, device)
    return rows.restore(_sorted(rows.place, rows.matrix, rows.length, bool(descending), None))


def argsort(x: Any, axis: int | None = -1, *, descending: bool = False, device: DeviceOption = None) -> Any:
    """The position in `x` of each element of `sort(x)`."""
    rows = _Rows.of(x, axis, device)
    return rows.restore(_sorted(rows.place, rows.matrix, rows.length, bool(descending), rows.index_dtype))


def topk(
    x: Any, k: int, axis: int | None = -1, *, largest: bool = True, sorted: bool = True, device: DeviceOption = None
) -> TopK:
    """The first `k` of each row of `sort(x, descending=largest)`, and their positions; in any order unless `sorted`."""
    rows, k = _Rows.of(x, axis, device), operator.index(k)
    if not 0 <= k <= rows.length:
        raise ValueError(f"topk cannot take {k} of the {rows.length} elements along axis {axis} of {rows.shape}")
    place = rows.place
    if rows.matrix.size and rows.length > _SHORT_ROW and 0 < 2 * k <= rows.length:
        keys, origins = selecting.least_keys(place, rows.matrix, k, bool(largest), rows.index_dtype)
        steps = [_sorted(place, keys, k, False, rows.index_dtype), origins] if sorted else [origins]
    else:
        steps = [_sorted(place, rows.matrix, k, bool(largest), rows.index_dtype)]
    values, indices = (place.empty((len(rows.matrix), k), dtype) for dtype in (dtype_of(rows.matrix), rows.index_dtype))
    _pick[values.shape](rows.matrix, values, indices, *steps, device=place.device)
    return TopK(rows.restore(values), rows.restore(indices))


class _Rows(NamedTuple):
    """An array as a matrix whose rows run along one of its axes."""

    place: Place
    matrix: Operand
    layout: RowLayout
    shape: tuple[int, ...]

    @staticmethod
    def of(x: Any, axis: int | None, device: DeviceOption) -> _Rows:
        place = Place.of(device, x)
        x = place.to_device(x)
        if dtype_of(x).is_complex:
            raise TypeError("complex numbers have no order to sort by; sort their real parts or their magnitudes")
        if axis is None:
            x, axis = flattened(place, x), 0
        along = normalize_axis_index(operator.index(axis), x.ndim)
        layout = RowLayout.of(x.shape, x.strides, x.dtype.itemsize, along)
        view, (outer, length, *inner) = layout.view(place, x), layout.shape
        matrix = contiguous_copy(place, view.transpose(0, 2, 1)).reshape(outer * inner[0], length) if inner else view
        return _Rows(place, matrix, layout, x.shape)

    @property
    def length(self) -> int:
        return self.matrix.shape[1]

    @property
    def index_dtype(self) -> kp.DType:
        return index_dtype(self.matrix.size)

    def restore(self, result: Operand) -> Any:
        """Gives a matrix, whose rows may be shorter, the array's axes."""
        (outer, _, *inner), length = self.layout.shape, result.shape[1]
        if inner:
            result = contiguous_copy(self.place, result.reshape(outer, *inner, length).transpose(0, 2, 1))
        shape = tuple(length if axis in self.layout.axes else n for axis, n in enumerate(self.shape))
        return self.place.to_caller(self.layout.result_layout(shape).restore(result))


def _sorted(place: Place, rows: Operand, count: int, descending: bool, index: kp.DType | None) -> Operand:
    """At least the first `count` of each sorted row; or their positions, if those have a type."""
    length, wants_positions, block = rows.shape[1], index is not None, None
    if count and len(rows) and length > _SHORT_ROW:
        if place.capabilities.on_chip_shared_memory:
            block = block_sort.Block.largest(place.capabilities, dtype_of(rows), kp.i32, length)
        if block is None or block.size < length:
            return radix_sort.sort(place, rows, descending, wants_positions)
    out = place.empty((len(rows), count), index or dtype_of(rows))
    if block is not None:
        block_sort.sort(place, block, rows, out, descending, wants_positions)
    elif out.size:
        width = next_power_of_two(length)
        shape = _NETWORK_ELEMENTS // width, width
        given = rows, descending, out, shape, next_power_of_two(count), wants_positions
        _sort_by_network[ceil_div(len(rows), shape[0])](*given, device=place.device)
    return out


@kp.kernel(checked=False)
def _sort_by_network(
    rows: Any, descending: Any, out: Any, shape: kp.Const, count: kp.Const, wants_positions: kp.Const
) -> None:
    top, (height, length) = kp.global_id() * shape[0], rows.shape
    keys = directed_key(tile.load(rows, (top, 0), shape), descending)
    _, order = tile.topk(kp.where(tile.columns(shape[1]) < length, keys, keys.dtype.max), count, largest=False)
    if wants_positions:
        tile.store(out, (top, 0), order)
    else:
        own_rows = kp.minimum(top + tile.rows(shape[0]), height - 1)
        tile.store(out, (top, 0), rows[own_rows, kp.minimum(order, length - 1)])


@kp.kernel(checked=False)
def _pick(rows: Any, values: Any, indices: Any, *steps: Any) -> None:
    """Each step has positions in the next one, and the last in `rows`."""
    row, position = kp.global_id(0), kp.global_id(1)
    for step in steps:
        position = step[row, unsigned(position)]
    values[row, kp.global_id(1)], indices[row, kp.global_id(1)] = rows[row, unsigned(position)], position
