"""What a row's ratio is held to."""

from dataclasses import dataclass

from benchmarks.timing import Times


@dataclass(frozen=True)
class Faster:
    """The peer's time over ours is at least this."""

    factor: float

    def ratio(self, times: Times) -> float:
        return times.peer / times.ours

    def is_met(self, times: Times) -> bool:
        return self.ratio(times) >= self.factor

    @property
    def least_speed(self) -> float:
        return self.factor

    def __str__(self) -> str:
        return f">= {self.factor:g}x speed"


@dataclass(frozen=True)
class AtMost:
    """Our time over the peer's is at most this."""

    factor: float
    of: str = "time"  # or memory, in which case the two figures are bytes; or perplexity

    def ratio(self, times: Times) -> float:
        return times.ours / times.peer

    def is_met(self, times: Times) -> bool:
        return self.ratio(times) <= self.factor

    @property
    def least_speed(self) -> float:
        return 1 / self.factor

    def __str__(self) -> str:
        return f"<= {self.factor:g}x {self.of}"


@dataclass(frozen=True)
class Reported:
    """The peer's time over ours, with no target."""

    def ratio(self, times: Times) -> float:
        return times.peer / times.ours

    def __str__(self) -> str:
        return "none"
