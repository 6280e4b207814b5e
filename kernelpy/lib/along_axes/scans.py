"""Prefix sums and products, by reduce-then-scan. Each segment is scanned from the total of those before it:

    [1 2 | 3 4 | 5 6]  -reduce->  [3 7 11]  -scan->  [3 10 21]  -scan segments from 0, 3, 10->  [1 3 | 6 10 | 15 21]

No workgroup waits for another. On a device that allows that, `single_pass` is faster.
"""

from __future__ import annotations

import operator
from functools import cache, lru_cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import accumulators, pairs, reducers, schedules
from kernelpy.lib.along_axes import reduce_kernel, single_pass, tile_scan
from kernelpy.lib.along_axes.rows import RowLayout, flattened
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, dtype_of
from kernelpy.lib.reducers import Function, Reducer
from kernelpy.lib.schedules import Schedule, ThreadGroup, ceil_div, next_power_of_two

_GPU_SHORT_ROW = 8  # up to this, a row has one thread
_GPU_SEGMENT_ITERATIONS = 3  # for a row that is split anyway; longer segments are up to a tenth slower


def cumsum(
    x: Any, axis: int | None = None, *, dtype: Any = None, checked: bool = False, device: DeviceOption = None
) -> Any:
    """The inclusive prefix sums along `axis`, or of the flattened array. Their dtype is that of `sum`."""
    return _scan(False, x, axis, dtype, checked, device)


def cumprod(
    x: Any, axis: int | None = None, *, dtype: Any = None, checked: bool = False, device: DeviceOption = None
) -> Any:
    """The same for products."""
    return _scan(True, x, axis, dtype, checked, device)


def _scan(is_product: bool, x: Any, axis: int | None, wanted: Any, checked: bool, device: DeviceOption) -> Any:
    place = Place.of(device, x)
    x = place.to_device(x)
    if axis is None:
        x, axis = flattened(place, x), 0
    layout = RowLayout.of(x.shape, x.strides, x.dtype.itemsize, operator.index(axis))
    op, dtype = accumulators.choose(place, is_product, dtype_of(x), layout.shape[1], wanted, checked)
    if 0 in x.shape:
        return place.to_caller(place.empty(x.shape, dtype))
    return place.to_caller(layout.result_layout(x.shape).restore(scan_rows(place, layout.view(place, x), op, dtype)))


def scan_rows(place: Place, rows: Any, op: Reducer, dtype: kp.DType, second: kp.DType | None = None) -> Any:
    """The prefixes are of `dtype`, or are pairs if there is a `second`."""
    first = pairs.first(rows)
    if single_pass.suits(place, first, op):
        return single_pass.scan(place, rows, op, dtype)
    group, segments, iterations = schedule = _schedule(place, first)
    carries = rows
    if segments > 1:
        totals = reduce_kernel.reduce_segments(place, rows, op, schedule)
        carries = scan_rows(place, totals, reducers.of_partial_results(op), op.dtype, op.second)
    elif op.second is not None:  # never read, but it must have the type of a state
        carries = pairs.empty(place, (1,) * first.ndim, op.dtype, op.second)
    out = pairs.empty(place, first.shape, dtype, second)
    _kernel(group, op)[group.grid(first.shape, segments)](rows, carries, out, segments, iterations, device=place.device)
    return out


def _schedule(place: Place, rows: Operand) -> Schedule:
    """A thread group is one thread or a subgroup, so that a scan needs no barrier."""
    if not place.capabilities.hides_latency or rows.ndim == 3:
        return schedules.streaming(place.capabilities, rows.shape, 1)
    return _gpu_rows(rows.shape, schedules.vector_width(rows.shape, rows.strides, rows.dtype.itemsize))


@lru_cache(1024)
def _gpu_rows(shape: Shape, width: int) -> Schedule:
    length, threads = shape[1], kp.subgroup_size()
    if length <= _GPU_SHORT_ROW:
        return schedules.gpu_schedule(schedules.gpu_group(shape, width, max_threads=1), shape)
    width = width if length >= threads * width else 1
    vectors = min(8 if width == 1 else max(2, 16 // width), next_power_of_two(ceil_div(length, threads * width)))
    group = ThreadGroup(threads, width, vectors, schedules.WORKGROUP_THREADS // threads)
    schedule = schedules.gpu_schedule(group, shape)
    return schedule if schedule.segments == 1 else Schedule.of(group, length, _GPU_SEGMENT_ITERATIONS)


@cache
def _kernel(group: ThreadGroup, op: Reducer) -> kp.Kernel:
    identity, combine = tile_scan.exact_identity(op), op.combine

    def as_state(carry: Any) -> Any:
        return carry if op.second is not None else op.dtype(carry)

    def scan_segments(rows: Any, carries: Any, out: Any, segments: Any, iterations: Any) -> None:
        at, segment, start, remaining = group.locate(pairs.first(rows), segments, iterations)
        base = as_state(pairs.load(carries, at(segment - 1))) if segment > 0 and remaining > 0 else identity
        carry, read = identity, lambda j, _: op.to_state(pairs.load(rows, at(j)), j)
        for iteration in range(iterations):
            done = iteration * group.tile
            values = group.each(read, start + done, remaining - done, identity)
            prefixes, total = tile_scan.scan_tile(group, op, identity, values)
            results = tuple(combine(base, combine(carry, value)) for value in prefixes)
            reducers.require_fit(op, results, pairs.first(out).dtype)
            group.each(_writer(op, out, at, results), start + done, remaining - done)
            carry = combine(carry, total)

    return group.kernel(scan_segments)


def _writer(op: Reducer, out: Any, at: Function, results: tuple[Any, ...]) -> Function:
    return lambda j, slot: pairs.store(out, at(j), op.finish(results[slot]))
