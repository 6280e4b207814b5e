"""How threads share the work on a matrix.

Kernels take whole C-contiguous arrays of shape `(batch, rows, columns)`, and are told by integers which part to work
on. Each has a workgroup or tiles. So neither a new shape nor a new step of a factorisation compiles anything.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.linalg.scalars import from_rough, rough_magnitude
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import WORKGROUP_THREADS, unsigned

SUBGROUP = kp.subgroup_size()
_LOADS_IN_FLIGHT = 8  # for a subgroup with a long vector to itself


@dataclass(frozen=True)
class Group:
    """Threads that loop together over a range of positions. The methods run in kernels."""

    threads: int
    unroll: int
    of_workgroup: int  # threads; it has several groups, if each is a subgroup

    @property
    def count(self) -> int:
        """How many such groups a workgroup has."""
        return self.of_workgroup // self.threads

    @property
    def subgroup(self) -> Group:
        return Group(SUBGROUP, _LOADS_IN_FLIGHT if self.threads > SUBGROUP else 1, self.of_workgroup)

    def number(self) -> Any:
        """Which of the workgroup's groups this is."""
        return kp.local_id(1) // self.threads if self.count > 1 else 0

    def thread(self) -> Any:
        return kp.local_id(1) % self.threads if self.count > 1 else kp.local_id(1)

    def each(self, start: Any, stop: Any, visit: Callable[[Any], None]) -> None:
        for first in range(start, stop, self.threads):
            if first + self.thread() < stop:
                visit(unsigned(first + self.thread()))

    def fill(self, out: Any, start: Any, stop: Any, value: Callable[[Any], Any]) -> None:
        """`out[i] = value(i)`."""
        self.fold(start, stop, value, lambda nothing, i, x: _stored(out, i, x, nothing), 0)

    def sum(self, start: Any, stop: Any, term: Callable[[Any], Any], dtype: kp.DType) -> Any:
        return self.total(self.fold(start, stop, term, lambda total, _, x: total + x, dtype(0)))

    def largest(self, x: Any, start: Any, stop: Any) -> Any:
        """Roughly the greatest magnitude in `x`, for a group that is the whole workgroup."""
        most = self.fold(start, stop, lambda i: x[i], lambda most, _, y: max(most, rough_magnitude(y)), kp.i32(0))
        return from_rough(kp.group_max(most), x.dtype.real)

    def total(self, value: Any) -> Any:
        return kp.subgroup_sum(value) if self.threads == SUBGROUP else kp.group_sum(value)

    def fold(self, start: Any, stop: Any, load: Callable[[Any], Any], step: Callable[..., Any], state: Any) -> Any:
        """`state = step(state, i, load(i))` at this thread's positions.

        Several loads go before their steps. One past the end repeats the first, since a branch would make them wait.
        """

        def steps(state: Any, first: Any, is_whole: bool) -> Any:
            positions = [first + k * self.threads for k in range(self.unroll)]
            values = [load(unsigned(i if is_whole or i < stop else first)) for i in positions]
            for k in kp.unroll(range(self.unroll)):
                if is_whole or positions[k] < stop:
                    state = step(state, unsigned(positions[k]), values[k])
            return state

        for base in range(start, stop, self.threads * self.unroll):
            if self.unroll == _LOADS_IN_FLIGHT and base + self.threads * self.unroll <= stop:
                state = steps(state, base + self.thread(), True)
            elif base + self.thread() < stop:
                state = steps(state, base + self.thread(), self.unroll == 1)
        return state


def _stored(out: Any, i: Any, value: Any, state: Any) -> Any:
    out[i] = value
    return state


def group_for(place: Place, length: int, most: int = 1024) -> Group:
    """A workgroup for vectors of this length. On a CPU it is one SIMD vector."""
    capabilities = place.capabilities
    if not capabilities.hides_latency or length <= 2 * SUBGROUP:
        return _group(SUBGROUP, 1)
    threads = min(WORKGROUP_THREADS if length <= WORKGROUP_THREADS else most, capabilities.workgroup_threads)
    return _group(threads, 2)


@cache
def _group(threads: int, unroll: int) -> Group:
    return Group(threads, unroll, threads)


def grouped(function: Callable[..., None]) -> Callable[..., None]:
    """Makes `function(group, ...)` a kernel, to be called as `function(group, grid, ...)`.

    The grid is the size of the batch, or that and how many workgroups each matrix has.
    """

    @cache
    def kernel_for(group: Group) -> kp.Kernel:
        def run(*arguments: Any) -> None:
            function(group, *arguments)

        run.__name__ = run.__qualname__ = function.__name__.lstrip("_")
        return kp.kernel(run, workgroup=(1, group.threads), checked=False)

    def launch(group: Group, grid: int | tuple[int, int], *arguments: Any) -> None:
        batch, workgroups = grid if isinstance(grid, tuple) else (grid, 1)
        if workgroups:
            kernel_for(group)[batch, workgroups * group.threads](*arguments)

    return launch


def block_size(place: Place, dtype: kp.DType, length: int) -> int:
    """How many rows a step of a blocked algorithm takes. Four squares of that size fit in shared memory."""
    capabilities = place.capabilities
    if not capabilities.on_chip_shared_memory and length > 4 * SUBGROUP:
        return 2 * SUBGROUP
    return SUBGROUP if capabilities.shared_bytes >= 4 * SUBGROUP**2 * dtype.itemsize else SUBGROUP // 2
