"""A row of the table, and the names of its sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.targets import AtMost, Faster, Reported
from benchmarks.timing import Times

M = 2**20

Cases = dict[str, Callable[[], Times]]


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    peer: str
    target: Faster | AtMost | Reported
    cases: Cases
    cores_for_target: int = 1
    suite: str | None = None

    @property
    def groups(self) -> tuple[str, ...]:
        kind = "cpu" if self.device == "cpu" else "gpu"
        return (kind, self.suite) if self.suite else (kind,)


def by_length(measure: Callable[[int], Times], *lengths: int) -> Cases:
    return {f"{n:,}" if n % M else f"{n // M}M": partial(measure, n) for n in lengths}


def by_shape(measure: Callable[..., Times], *shapes: tuple[int, ...]) -> Cases:
    return {"x".join(map(str, shape)): partial(measure, *shape) for shape in shapes}
