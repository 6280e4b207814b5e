"""The pass over a batch that a batch norm makes in each direction. It sums two terms over each channel.

With `t = x - centre`, the terms are `t` and `t * t` on the way forward, and `g` and `g * t` on the way back. A
workgroup sums a *segment* of the batch, and writes a row `(sum, sum, centre, count)` of the partial results.

Going back, the centre is the mean. Going forward it is the median of three of the segment's elements, which is near
enough to the mean that the squares cancel little, however large that is.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.interop.traces import Descriptor
from tensor._core.dtypes import working_dtype
from tensor._core.inlining import Groups
from tensor._core.orders import order_of
from tensor._core.values import Function, Shape
from tensor._ops.gather_kernels import unsigned

_GPU_THREADS = 256
_VECTOR_BYTES, _MAX_WIDTH = 16, 8
_LINE_BYTES = 128
_WORKGROUPS_PER_CORE = 4
_USUAL_CORES = 64  # where the driver does not tell
_MIN_ITERATIONS = 4
_MAX_ITERATIONS = 256  # a thread adds in sequence, so this bounds the rounding error


class Block(NamedTuple):
    """The threads of a workgroup, each with `width` adjacent elements."""

    rows: int
    columns: int
    width: int


class Plan(NamedTuple):
    groups: Groups  # of the axes outside the channels in memory, of that axis, and of any inside it
    shape: Shape  # a length for each group
    block: Block
    segment: Shape  # its length along each group but the channels'

    @property
    def order(self) -> Shape:
        return sum(self.groups, ())

    @property
    def segment_counts(self) -> Shape:
        return tuple(-(-length // step) for length, step in zip(self.shape[::2], self.segment, strict=True))

    def launch(self, read: Function | None, x: kp.Array, *rest: Any, keeps: bool = False) -> kp.Array:
        """Going back, `rest` is the means; an array for `g`, if it `keeps` that; and the arguments of `read`."""
        (rows, columns, width), counts = self.block, self.segment_counts
        partials = kp.empty((self.shape[1], math.prod(counts), 4), working_dtype(x.dtype), x.device)
        if len(self.shape) == 2:
            launch = _down_columns(self.block, read, keeps)[counts[0] * rows, self.shape[1] // width]
        else:
            launch = _along_rows(self.block, read, keeps)[counts[0] * rows, self.shape[1], counts[1] * columns]
        launch(partials, self.view(x), *self.segment, *rest)
        return partials

    def view(self, x: kp.Array) -> kp.Array:
        return x.transpose(self.order).reshape(self.shape)


@lru_cache(1024)
def plan_for(x: Descriptor, capabilities: kp.Capabilities) -> Plan:
    order = order_of(x) or tuple(range(len(x.shape)))
    outer, inner = order[: order.index(1)], order[order.index(1) + 1 :]
    height, channels, length = (math.prod(x.shape[axis] for axis in group) for group in (outer, (1,), inner))
    workgroups = (capabilities.cores or _USUAL_CORES) * _WORKGROUPS_PER_CORE
    if length == 1:
        block = _block(channels, x.dtype, capabilities, max(_LINE_BYTES // x.dtype.itemsize, 64))
        segments = max(1, workgroups * block.columns * block.width // max(channels, 1))
        return Plan((outer + inner, (1,)), (height, channels), block, (_share(height, block.rows, segments),))
    block = _block(length, x.dtype, capabilities, length)
    step, segments = block.columns * block.width, -(-workgroups // max(channels, 1))
    along = _share(length, step, -(-segments // -(-height // block.rows)))
    down = _share(height, block.rows, -(-segments // -(-length // along)), along // step)
    return Plan((outer, (1,), inner), (height, channels, length), block, (down, along))


def _block(length: int, dtype: kp.DType, capabilities: kp.Capabilities, most: int) -> Block:
    """It covers up to `most` elements of a row of this length. On a CPU it is one vector."""
    if not capabilities.hides_latency:
        return Block(1, capabilities.subgroup_size, 1)
    width = min(_VECTOR_BYTES // dtype.itemsize, _MAX_WIDTH)
    width = 1 if length % width else width
    columns = min(1 << (min(length, most) // width - 1).bit_length(), _GPU_THREADS)
    return Block(_GPU_THREADS // columns, columns, width)


def _share(length: int, step: int, segments: int, inner: int = 1) -> int:
    """The length of one of about so many segments, in whole steps, each of which takes `inner` iterations."""
    steps = -(-length // step)
    iterations = min(max(-(-steps // segments), -(-_MIN_ITERATIONS // inner)), _MAX_ITERATIONS // inner)
    return step * min(iterations, steps)


@lru_cache(1024)
def _down_columns(block: Block, read: Function | None, keeps: bool) -> kp.Kernel:
    """For channels that are adjacent in memory."""
    rows, columns, width = block

    @kp.kernel(workgroup=(rows, columns), checked=False)
    def sum_channels(partials: Any, x: Any, height: Any, *rest: Any) -> None:
        wide, segment, first = partials.dtype, kp.group_id(0), kp.global_id(1) * width
        start = segment * height
        stop, is_used = min(start + height, len(x)), first < x.shape[1]
        sums = products = centres = (wide(0),) * width
        if is_used:
            channels = [unsigned(first + k) for k in range(width)]
            samples = [unsigned(row) for row in (start, (start + stop) // 2, stop - 1)]
            centres = tuple(_centre(wide, x, [(row, c) for row in samples], rest) for c in channels)
            for row in range(start + kp.local_id(0), stop, rows):
                terms = _terms(x, [(unsigned(row), c) for c in channels], centres, read, keeps, rest)
                sums = tuple(total + term for total, (term, _) in zip(sums, terms, strict=True))
                products = tuple(total + term for total, (_, term) in zip(products, terms, strict=True))
        sums, products = _over_rows(block, sums, products)
        if is_used and kp.local_id(0) == 0:
            for k in kp.unroll(range(width)):
                _store(partials, first + k, segment, (sums[k], products[k], centres[k], wide(stop - start)))

    return sum_channels


def _over_rows(block: Block, *parts: Any) -> Any:
    """Adds up the numbers of the threads in each column of a workgroup. Those of its first row get the results."""
    rows, columns, width = block
    if rows == 1:
        return parts
    numbers, column = (*parts[0], *parts[1]), kp.local_id(1)
    shared = kp.shared((rows, 2 * width * columns), numbers[0].dtype)
    for k in kp.unroll(range(2 * width)):
        shared[kp.local_id(0), k * columns + column] = numbers[k]
    kp.barrier()
    for position in range(kp.local_id(0) * columns + column, 2 * width * columns, rows * columns):
        total = shared[0, position]
        for row in range(1, rows):
            total += shared[row, position]
        shared[0, position] = total
    kp.barrier()
    totals = tuple(shared[0, k * columns + column] for k in range(2 * width))
    return totals[:width], totals[width:]


@lru_cache(1024)
def _along_rows(block: Block, read: Function | None, keeps: bool) -> kp.Kernel:
    """For a channel that has rows of its own."""
    rows, columns, width = block

    @kp.kernel(workgroup=(rows, 1, columns), checked=False)
    def sum_channels(partials: Any, x: Any, height: Any, length: Any, *rest: Any) -> None:
        wide, channel = partials.dtype, unsigned(kp.group_id(1))
        top, left = kp.group_id(0) * height, kp.group_id(2) * length
        bottom, right = min(top + height, len(x)), min(left + length, x.shape[2])
        samples = (top, left), ((top + bottom) // 2, (2 * left + right) // 3), (bottom - 1, (left + 2 * right) // 3)
        centre = _centre(wide, x, [(unsigned(row), channel, unsigned(at)) for row, at in samples], rest)
        total = product = wide(0)
        for row in range(top + kp.local_id(0), bottom, rows):
            for vector in range(left // width + kp.local_id(2), right // width, columns):
                indices = [(unsigned(row), channel, unsigned(vector * width + k)) for k in range(width)]
                terms = _terms(x, indices, (centre,) * width, read, keeps, rest)
                total += sum(term for term, _ in terms)
                product += sum(term for _, term in terms)
        results = kp.group_sum(total), kp.group_sum(product), centre, wide((bottom - top) * (right - left))
        if kp.local_id(0) == 0 and kp.local_id(2) == 0:
            _store(partials, channel, kp.group_id(0) * kp.num_groups(2) + kp.group_id(2), results)

    return sum_channels


def _centre(wide: Any, x: Any, samples: Any, rest: Any) -> Any:
    if len(rest):
        return rest[0][samples[0][1]]
    a, b, c = [wide(x[index]) for index in samples]
    return max(min(a, b), min(max(a, b), c))


def _terms(x: Any, indices: Any, centres: Any, read: Any, keeps: bool, rest: Any) -> Any:
    deviations = [centre.dtype(x[index]) - centre for index, centre in zip(indices, centres, strict=True)]
    if read is None:
        return [(t, t * t) for t in deviations]
    grads = [read(index, rest[1 + keeps :]) for index in indices]
    if keeps:
        for index, grad in zip(indices, grads, strict=True):
            rest[1][index] = grad
    # An element that the loss does not use may hold anything.
    return [(t.dtype(g), kp.where(g == 0, 0, t.dtype(g) * t)) for g, t in zip(grads, deviations, strict=True)]


def _store(partials: Any, channel: Any, segment: Any, results: Any) -> None:
    for k in kp.unroll(range(4)):
        partials[unsigned(channel), unsigned(segment), k] = results[k]
