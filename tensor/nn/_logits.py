"""The two passes of cross-entropy over its logits: one for the statistics of each row, and one for the gradient.

A row's statistics are its greatest logit, and the sum of the exponentials relative to that. One log-sum-exp would lose
the digits that a large logit takes. The kernels see the rows end to end, so that a row of any length is read in aligned
vectors, of which only the first and the last are partial.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.dtypes import working_dtype

_VECTOR_BYTES = 16
_CPU_VECTORS = 4
_SHORT_ROW, _LONG_ROW = 32, 2048
_THREADS = 256


class _Schedule(NamedTuple):
    threads: int  # for each row
    width: int  # how many logits a thread takes at a time
    spacing: int = 1  # between those; a CPU's vector is made of one from each thread

    @staticmethod
    def of(logits: kp.Array) -> _Schedule:
        capabilities, classes = (kp.export_target() or logits.device).capabilities, logits.shape[1]
        lanes = capabilities.subgroup_size
        if classes < _SHORT_ROW:
            return _Schedule(1, 1)
        if not capabilities.hides_latency:
            return _Schedule(lanes, _CPU_VECTORS, lanes)
        return _Schedule(lanes if classes < _LONG_ROW else _THREADS, _VECTOR_BYTES // logits.dtype.itemsize)

    def launch(self, function: Callable[..., None], logits: kp.Array, *others: Any) -> None:
        rows, classes = logits.shape
        _kernel(function, self.threads)[rows * self.threads](self, logits.reshape(logits.size), classes, *others)

    # The rest runs in kernels.

    def row(self) -> Any:
        return kp.group_id() if self.threads > 1 else kp.global_id()

    def bounds(self, start: Any, stop: Any) -> tuple[Any, Any, int]:
        """The range of the first positions of this thread's vectors."""
        thread, step = kp.local_id() if self.threads > 1 else 0, self.threads * self.width
        if self.spacing > 1:
            return start + thread, stop, step
        return (start // self.width + thread) * self.width, stop, step

    def visit(self, first: Any, start: Any, stop: Any, function: Callable[[Any, int], Any], fill: Any = None) -> Any:
        """`function(position, slot)` for each element of a vector, or `fill` outside the row."""
        positions = tuple(first + k * self.spacing for k in range(self.width))
        if start <= first and positions[-1] < stop:
            return tuple(function(at.dtype.unsigned(at), k) for k, at in enumerate(positions))
        return tuple(
            function(at.dtype.unsigned(at), k) if start <= at < stop else fill for k, at in enumerate(positions)
        )


@cache
def _kernel(function: Callable[..., None], threads: int) -> kp.Kernel:
    return kp.kernel(function, workgroup=threads if threads > 1 else None, checked=False, fast_math=True)


def row_statistics(logits: kp.Array) -> kp.Array:
    """Two for each row of a contiguous matrix. The sum is NaN where the softmax is."""
    statistics = kp.empty((len(logits), 2), working_dtype(logits.dtype), logits.device)
    _Schedule.of(logits).launch(_softmax_statistics, logits, statistics)
    return statistics


def _softmax_statistics(schedule: kp.Const, logits: Any, classes: int, statistics: Any) -> None:
    row, working = schedule.row(), statistics.dtype
    start, stop = row * classes, (row + 1) * classes
    greatest, total = working(-working.max), working(0)
    for first in range(*schedule.bounds(start, stop)):
        values = schedule.visit(first, start, stop, lambda at, _: working(logits[at]), working(-kp.inf))
        higher = max(greatest, *values)
        greatest, total = higher, total * kp.exp(greatest - higher) + sum(kp.exp(x - higher) for x in values)
    if schedule.threads > 1:
        higher = kp.group_max(greatest)
        greatest, total = higher, kp.group_sum(total * kp.exp(greatest - higher))
    if schedule.threads == 1 or kp.local_id() == 0:
        statistics[row, 0] = greatest
        statistics[row, 1] = kp.where(kp.isfinite(greatest) & (total > 0), total, kp.nan)


def write_gradient(logits: kp.Array, out: kp.Array, *given: Any) -> None:
    """`out` may be `logits`. See the kernel for what is `given`."""
    is_in_place = out is logits
    target = 0 if is_in_place else out.reshape(out.size)
    _Schedule.of(logits).launch(_cross_entropy_gradient, logits, is_in_place, target, *given)


def _cross_entropy_gradient(
    schedule: kp.Const,
    logits: Any,
    classes: int,
    is_in_place: kp.Const,
    out: Any,
    statistics: Any,
    labels: Any,
    can_ignore: Any,
    ignored: Any,
    smoothing: Any,
    grad: Any,
    *divisor: Any,
) -> None:
    """`grad` is that of each row's loss; or, with a `divisor`, that of their total."""
    row, working = schedule.row(), statistics.dtype
    start, stop = row * classes, (row + 1) * classes
    scale = grad[()] / divisor[0][()] if divisor else grad[row]
    is_used = scale != 0 and not (can_ignore and labels[row] == ignored)
    greatest, share, label = statistics[row, 0], 1 / statistics[row, 1], start + kp.i32(labels[row])
    floor, written = smoothing / classes, logits if is_in_place else out

    def gradient(at: Any, _: int) -> Any:
        target = kp.where(at == at.dtype(label), 1 - smoothing + floor, floor)
        return kp.where(is_used, (kp.exp(working(logits[at]) - greatest) * share - target) * scale, 0)

    def write_vector(first: Any) -> None:
        values = schedule.visit(first, start, stop, gradient, working(0))

        def write(at: Any, slot: int) -> None:
            written[at] = values[slot]

        schedule.visit(first, start, stop, write)

    for first in range(*schedule.bounds(start, stop)):
        write_vector(first)
