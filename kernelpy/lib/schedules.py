"""Divides the rows of an array among threads, for reductions, scans and norms.

A row is split into *segments*. A *thread group* (one thread, a subgroup or a workgroup) loops over one segment, and
covers one *tile* of it in each iteration. Within a tile the threads alternate, each with a *vector* of neighbouring
elements, so that a GPU coalesces their accesses. With `ThreadGroup(threads=2, width=2, vectors=2)`:

    position in the tile   0 1 2 3 4 5 6 7
    thread                 0 0 1 1 0 0 1 1
    slot in that thread    0 1 0 1 2 3 2 3
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.operands import Shape

Visit = Callable[[Any, int], Any]

VECTOR_BYTES = 16  # the widest access of a GPU's thread
WORKGROUP_THREADS = 256

_MAX_ITERATIONS = 64  # a thread adds its tiles up in sequence, so this bounds the rounding error
_CPU_SHORT_ROW = 8  # up to this, a lane for each row beats a vector along it
_CPU_COLUMN_ITERATIONS = 2  # the prefetcher follows only so many streams at once
_CPU_NARROW_COLUMNS = 64  # an inner axis this short makes one stream
_GPU_BUSY_THREADS = 1 << 20  # several times what the largest GPU holds
_GPU_MIN_ITERATIONS = 4  # they take less time than another launch
_GPU_COALESCED_THREADS = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def unsigned(index: Any) -> Any:
    """An index that cannot count from the end, which spares a test and lets accesses merge."""
    return index.dtype.unsigned(index)


def unravelled(number: Any, lengths: Any) -> Any:
    """In a kernel: the index of this element in an array with these last axes, and one more before them."""
    index: tuple[Any, ...] = ()
    number = unsigned(number)
    for length in reversed(lengths):
        number, index = number // unsigned(length), (number % unsigned(length), *index)
    return number, *index


@dataclass(frozen=True)
class ThreadGroup:
    threads: int
    width: int  # of a vector, in elements
    vectors: int  # for each thread in a tile
    per_workgroup: int = 0  # groups in a workgroup; 0 for single threads without one, which a CPU makes SIMD lanes
    reads_in_order: bool = False  # a prefetcher needs this, and LLVM reorders the loads of a tree reduction

    @cached_property
    def tile(self) -> int:
        return self.threads * self.width * self.vectors

    def kernel(self, function: Callable[..., None], fast_math: bool = False) -> kp.Kernel:
        """`each` keeps every index in range, so nothing is checked."""
        workgroup = (self.per_workgroup, self.threads) if self.per_workgroup else None
        return kp.kernel(function, workgroup=workgroup, checked=False, fast_math=fast_math)

    def grid(self, shape: Shape, segments: int) -> Shape:
        if len(shape) == 3:
            return shape[0], segments, shape[2]
        if self.per_workgroup > 1:
            return shape[0] * segments, self.threads
        return (shape[0], segments * self.threads) if self.per_workgroup else (segments, shape[0])

    # The rest runs in kernels.

    def thread(self) -> Any:
        return kp.local_id(1) if self.threads > 1 else 0

    def locate(self, rows: Any, segments: Any, iterations: Any) -> tuple[Callable[[Any], Any], Any, Any, Any]:
        """Returns `at, segment, start, remaining`, where `rows[at(j)]` is element `j` of this group's row.

        `remaining` counts the elements from `start` on. It is 0 for a group that only pads the last workgroup.
        """
        is_padding, inner = False, (kp.global_id(2),) if rows.ndim == 3 else ()
        if inner:
            outer, segment = kp.global_id(0), kp.global_id(1)
        elif self.per_workgroup > 1:
            outer = unsigned(kp.global_id(0)) // unsigned(segments)
            segment, is_padding = kp.global_id(0) - segments.dtype(outer) * segments, outer >= unsigned(len(rows))
        elif self.per_workgroup:
            outer, segment = kp.global_id(0), kp.group_id(1)
        else:
            segment, outer = kp.global_id(0), kp.global_id(1)
        start = segment * iterations * self.tile
        remaining = 0 if is_padding else rows.shape[1] - start
        return (lambda j: (outer, start.dtype.unsigned(j), *inner)), segment, start, remaining

    def each(self, visit: Visit, start: Any, remaining: Any, fill: Any = None, then: Callable[..., Any] = tuple) -> Any:
        """`visit(position, slot)` for each of this thread's elements in the tile at `start`, or `fill` past the row.

        `then` gets the results before the branches for whole and partial tiles join, where each would need a register.
        """
        first, stride = self.thread() * self.width, self.threads * self.width

        def visit_vector(n: int) -> tuple[Any, ...]:
            return tuple(visit(start + first + (n * stride + k), n * self.width + k) for k in range(self.width))

        results: tuple[Any, ...] = ()
        if remaining >= self.tile:
            for n in kp.unroll(range(self.vectors)):
                results += visit_vector(n)
            return then(results)
        for n in kp.unroll(range(self.vectors)):
            results += visit_vector(n) if first + n * stride < remaining else (fill,) * self.width
        return then(results)

    def each_in_segment(self, visit: Visit, start: Any, remaining: Any, iterations: Any) -> None:
        for iteration in range(iterations):
            self.each(visit, start + iteration * self.tile, remaining - iteration * self.tile)


class Schedule(NamedTuple):
    group: ThreadGroup
    segments: int  # in a row
    iterations: int  # in a segment

    @staticmethod
    def of(group: ThreadGroup, length: int, max_iterations: int = _MAX_ITERATIONS) -> Schedule:
        tiles = ceil_div(length, group.tile)
        segments = ceil_div(tiles, max_iterations)
        return Schedule(group, segments, ceil_div(tiles, segments))


def vector_width(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The elements in a GPU's widest access, if every row is made of whole, aligned vectors; or else 1."""
    is_contiguous = len(shape) == 2 and strides[1] == itemsize
    is_whole = strides[0] % VECTOR_BYTES == shape[1] * itemsize % VECTOR_BYTES == 0
    return VECTOR_BYTES // itemsize if is_contiguous and is_whole else 1


@lru_cache(1024)
def streaming(capabilities: kp.Capabilities, shape: Shape, width: int) -> Schedule:
    """The fastest way to read every element once: with many loads in flight, or else in the order of memory."""
    length, lanes = shape[1], capabilities.subgroup_size
    if capabilities.hides_latency:
        return gpu_schedule(gpu_group(shape, width, 1 if len(shape) == 3 else WORKGROUP_THREADS), shape)
    if len(shape) == 3 or length <= _CPU_SHORT_ROW:
        iterations = _CPU_COLUMN_ITERATIONS if shape[-1] > _CPU_NARROW_COLUMNS else _MAX_ITERATIONS
        return Schedule.of(ThreadGroup(1, 1, min(8, next_power_of_two(length))), length, iterations)
    vectors = min(8, next_power_of_two(ceil_div(length, lanes)))
    return Schedule.of(ThreadGroup(lanes, 1, vectors, per_workgroup=1, reads_in_order=True), length)


def gpu_group(shape: Shape, width: int, max_threads: int, max_elements: int = 16) -> ThreadGroup:
    """Enough threads to cover a row in one tile, if allowed, each with many loads in flight."""
    vectors, max_vectors = next_power_of_two(ceil_div(shape[1], width)), max(2, max_elements // width)
    threads = min(max_threads, max(min(vectors, _GPU_COALESCED_THREADS), vectors // max_vectors))
    per_workgroup = 0 if threads == 1 else WORKGROUP_THREADS // threads if threads <= kp.subgroup_size() else 1
    return ThreadGroup(threads, width, min(max_vectors, vectors // threads), per_workgroup)


def gpu_schedule(group: ThreadGroup, shape: Shape) -> Schedule:
    """The longest segments that still leave the GPU plenty of threads."""
    rows = shape[0] * shape[2] if len(shape) == 3 else shape[0]
    iterations = rows * ceil_div(shape[1], group.tile) * group.threads // _GPU_BUSY_THREADS
    return Schedule.of(group, shape[1], min(max(iterations, _GPU_MIN_ITERATIONS), _MAX_ITERATIONS))
