"""Contiguous copies of any view, which is all that a transpose is."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

import kernelpy as kp
from kernelpy.lib.elementwise.broadcasting import Axis, merged_axes
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, dtype_of
from kernelpy.lib.schedules import VECTOR_BYTES, WORKGROUP_THREADS, ceil_div, next_power_of_two, unravelled, unsigned

_GPU_TILE_ELEMENTS = 4096
_GPU_TILE_WIDTH = 64
_GPU_TALL_WIDTH = 32
_SECTOR_BYTES = 32  # a GPU reads one from memory before it writes a part of it
_CPU_TILE_ELEMENTS = 32768
_CPU_TILE_WIDTH = 128
_CPU_ROWS_AT_ONCE = 8  # more may evict each other from the cache


def transpose(x: Any, axes: tuple[int, ...] | None = None, *, device: DeviceOption = None) -> Any:
    """A C-contiguous copy of `x` with its axes in this order, or reversed."""
    place = Place.of(device, x)
    x = place.to_device(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes {axes} don't match an array of shape {x.shape}")
    return place.to_caller(contiguous_copy(place, x.transpose(order)))


def contiguous_copy(place: Place, x: Operand) -> Operand:
    out = place.empty(x.shape, dtype_of(x))
    if x.size:
        plan = _plan(x.shape, x.strides, x.dtype.itemsize, place.capabilities)
        source, target = x.reshape(plan.shape), out.reshape(plan.shape)
        if plan.orders:
            source, target = source.transpose(plan.orders[0]), target.transpose(plan.orders[1])
        plan.kernel[plan.grid](source, target, device=place.device)
    return out


class _Plan(NamedTuple):
    kernel: kp.Kernel
    grid: Shape
    shape: Shape  # with as few axes as the strides allow, but at least three
    orders: tuple[Shape, ...] = ()  # of the source's axes and the target's, as the kernel takes them


@lru_cache(1024)
def _plan(shape: Shape, strides: Shape, itemsize: int, capabilities: kp.Capabilities) -> _Plan:
    shape, strides = _fewest_axes(shape, strides)
    last = len(shape) - 1
    densest = min(range(last, -1, -1), key=lambda axis: abs(strides[axis]) or math.inf)
    if densest == last:
        return _Plan(_copy, (math.prod(shape[:-2]), *shape[-2:]), shape)

    # Each side is accessed along its own densest axis, so the work is to transpose matrices, a tile at a time.
    batch = [axis for axis in range(last) if axis != densest]
    height, width = shape[last], shape[densest]
    if not capabilities.on_chip_shared_memory:
        rows, columns, threads = *_tile_shape(height, width, _CPU_TILE_ELEMENTS, _CPU_TILE_WIDTH), 1
        kernel = _by_elements(rows, columns)
    else:
        max_elements = next_power_of_two(capabilities.shared_bytes // itemsize + 1) // 8  # several workgroups must fit
        rows, columns = _tile_shape(height, width, min(_GPU_TILE_ELEMENTS, max_elements), _GPU_TILE_WIDTH)
        vector = VECTOR_BYTES // itemsize
        vector = vector if height % vector == width % vector == rows % vector == columns % vector == 0 else 1
        threads = min(WORKGROUP_THREADS, rows * columns // vector)
        kernel, sector = _through_shared_memory(rows, columns, threads, vector), _SECTOR_BYTES // itemsize
        tall = rows * columns // _GPU_TALL_WIDTH  # such a tile reads fewer of its neighbour's rows
        fits_tall = width >= _GPU_TALL_WIDTH and height > tall >= max(4 * sector, kp.subgroup_size())
        if vector == 1 and height % sector and fits_tall:
            rows, columns, threads = tall, _GPU_TALL_WIDTH, min(threads, _GPU_TALL_WIDTH * sector)
            pitches = tuple(math.prod(shape[axis + 1 :]) % sector for axis in (*batch, densest))
            kernel, height = _in_whole_sectors(rows, columns, threads, sector, pitches), height + sector - 1
    grid = math.prod(shape[axis] for axis in batch), ceil_div(height, rows), ceil_div(width, columns) * threads
    return _Plan(kernel, grid, shape, ((*batch, last, densest), (*batch, densest, last)))


def _fewest_axes(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    axes = merged_axes(shape, strides)
    axes = [Axis(1, (0,))] * (3 - len(axes)) + axes
    return tuple(axis.length for axis in axes), tuple(axis.strides[0] for axis in axes)


def _tile_shape(height: int, width: int, elements: int, usual_width: int) -> tuple[int, int]:
    """As many of `elements` as the matrix can fill, however narrow it is."""
    height, width = next_power_of_two(height), next_power_of_two(width)
    columns = min(width, max(usual_width, elements // height))
    return min(height, elements // columns), columns


def _leading_index(array: Any, number: Any) -> Any:
    """The index, along all but the last two axes, of the matrix with this number."""
    return unravelled(number, array.shape[1:-2])


@kp.kernel(checked=False)
def _copy(source: Any, target: Any) -> None:
    index = *_leading_index(source, kp.global_id(0)), kp.global_id(1), kp.global_id(2)
    target[index] = source[index]


@cache
def _by_elements(rows: int, columns: int) -> kp.Kernel:
    """One scalar thread for each tile, which a CPU runs faster than it gathers vectors."""
    step = min(rows, _CPU_ROWS_AT_ONCE)

    @kp.kernel(workgroup=(1, 1, 1), checked=False)
    def transpose(source: Any, target: Any) -> None:
        matrix = _leading_index(source, kp.group_id(0))
        top, left = kp.group_id(1) * rows, kp.group_id(2) * columns
        height, width = min(rows, source.shape[-2] - top), min(columns, source.shape[-1] - left)
        for first in range(0, height, step):
            for column in range(unsigned(left), unsigned(left + width)):
                for k in kp.unroll(range(step)):
                    row = unsigned(top + min(first + k, height - 1))  # past the end, the last row is copied again
                    target[(*matrix, column, row)] = source[(*matrix, row, column)]

    return transpose


@cache
def _through_shared_memory(rows: int, columns: int, threads: int, vector: int) -> kp.Kernel:
    def move(read: Any, write: Any, width: int, rows_left: Any, columns_left: Any) -> None:
        """Copies this thread's part of a tile. The loads come first, since some compilers move none past a store."""
        positions = [divmod(kp.local_id(2) * vector + k, width) for k in range(0, rows * columns, threads * vector)]
        if rows_left >= rows * columns // width and columns_left >= width:
            vectors = [read(row, column) for row, column in positions]
            for k in kp.unroll(range(len(positions))):
                write(*positions[k], vectors[k])
        else:
            for row, column in positions:
                if row < rows_left and column < columns_left:
                    write(row, column, read(row, column))

    @kp.kernel(workgroup=(1, 1, threads), checked=False)
    def transpose(source: Any, target: Any) -> None:
        tile = kp.shared((rows, columns + 1), source.dtype)  # the padding spreads a column over all the banks
        matrix = _leading_index(source, kp.group_id(0))
        top, left = kp.group_id(1) * rows, kp.group_id(2) * columns
        height, width = source.shape[-2] - top, source.shape[-1] - left

        def fetch(row: Any, column: Any) -> Any:
            return [source[(*matrix, unsigned(top + row), unsigned(left + column + k))] for k in range(vector)]

        def stage(row: Any, column: Any, values: Any) -> None:
            for k in kp.unroll(range(vector)):
                tile[row, column + k] = values[k]

        def store(column: Any, row: Any, values: Any) -> None:
            for k in kp.unroll(range(vector)):
                target[(*matrix, unsigned(left + column), unsigned(top + row + k))] = values[k]

        move(fetch, stage, columns, height, width)
        kp.barrier()
        move(lambda column, row: [tile[row + k, column] for k in range(vector)], store, rows, width, height)

    return transpose


@cache
def _in_whole_sectors(rows: int, columns: int, threads: int, sector: int, pitches: Shape) -> kp.Kernel:
    """For unaligned target rows. Each column of a tile is shifted up, so that its stores cover whole sectors."""
    lanes = kp.subgroup_size()

    @kp.kernel(workgroup=(1, 1, threads), checked=False)
    def transpose(source: Any, target: Any) -> None:
        tile = kp.shared((rows + sector, columns + 1), source.dtype)
        matrix, thread = _leading_index(source, kp.group_id(0)), unsigned(kp.local_id(2))
        top, left = unsigned(kp.group_id(1) * rows - sector), unsigned(kp.group_id(2) * columns)
        height, width = unsigned(source.shape[-2]), unsigned(source.shape[-1])
        highest, column = divmod(thread, columns)
        fetched = [highest + first for first in range(0, rows + sector, threads // columns)]
        # Past an edge, another element will do, and loads without a branch are all in flight at once.
        values = [source[(*matrix, min(top + row, height - 1), min(left + column, width - 1))] for row in fetched]
        for k in kp.unroll(range(len(fetched))):
            tile[fetched[k], column] = values[k]
        kp.barrier()
        subgroup, lane = divmod(thread, lanes)
        for first in kp.unroll(range(0, columns, threads // lanes)):
            same = *matrix, left + subgroup + first % sector  # a row with the same alignment, which repeats
            start = lane + sector - sum(index * pitch for index, pitch in zip(same, pitches, strict=True)) % sector
            for row in [start + offset for offset in range(0, rows, lanes)]:
                value = tile[row, subgroup + first]
                if (top + row < height) & (left + subgroup + first < width):
                    target[(*matrix, left + subgroup + first, top + row)] = value

    return transpose
