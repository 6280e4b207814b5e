"""One measurement, and how it stands to its target."""

from typing import NamedTuple

from benchmarks import machine
from benchmarks.row import Row
from benchmarks.targets import Reported
from benchmarks.timing import Times


class Result(NamedTuple):
    row: Row
    size: str
    times: Times

    @property
    def speed(self) -> float:
        """More is better, whichever way the row's target is stated."""
        return self.times.peer / self.times.ours

    @property
    def is_met(self) -> bool | None:
        """None without a target that applies to this machine."""
        if isinstance(self.row.target, Reported) or machine.cores() < self.row.cores_for_target:
            return None
        return self.row.target.is_met(self.times)
