"""The suites of users' kernels. Each is a group of rows with a geometric mean."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import machine, thread_kernels, tile_kernels
from benchmarks.row import Row, by_shape
from benchmarks.targets import Faster, Reported
from benchmarks.thread_kernels.case import Workload

SCALING_CORES = 16
NUMBA = "Numba parallel"


class Suite(NamedTuple):
    name: str
    rows: list[Row]
    other_rows: list[Row]  # in the group, but outside the mean
    target: Callable[[], Faster]  # for the mean, on this machine
    floor: Faster | None = None  # for the worst row


def _threads() -> Suite:
    def rows(workloads: dict[str, Workload], target: Faster | Reported) -> list[Row]:
        return [
            Row(name, "cpu", NUMBA, target, by_shape(work.against_numba, work.size), suite="threads")
            for name, work in workloads.items()
        ]

    def target() -> Faster:
        return Faster(2 if machine.cores() >= SCALING_CORES else 1.5)

    floor = Faster(0.85)
    reported = rows(thread_kernels.LAYOUTS | thread_kernels.WHOLE_ROWS, Reported())
    return Suite("threads", rows(thread_kernels.SUITE, floor), reported, target, floor)


def _tiles() -> Suite:
    rows, against_triton = [], []
    for name, work in tile_kernels.SUITE.items():
        target = Faster(work.target) if work.target else Reported()
        rows.append(Row(name, "cuda", work.peer.name, target, by_shape(work.against_pytorch, work.size), suite="tiles"))
        if work.in_triton:
            cases = by_shape(work.against_triton, work.size)
            against_triton.append(Row(name, "cuda", "Triton", Reported(), cases, suite="tiles"))
    return Suite("tiles", rows, against_triton, lambda: Faster(1.2))


SUITES = THREADS, TILES = _threads(), _tiles()
