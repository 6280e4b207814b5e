"""What the parity tools raise, and the wording of a wrong element."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelpy.ir.numerics import Array


class ParityError(AssertionError):
    """A kernel failed a parity check. The message ends with code that reproduces the failure."""


class NothingCompared(ParityError):
    """A check that had no chance to fail."""


class Finding(Exception):
    """A failure in one launch, before the snippet is added."""

    def __init__(
        self, message: str, devices: tuple[str, ...] = ("reference",), *, needs_reference: bool = False
    ) -> None:
        super().__init__(message)
        self.devices = devices
        self.needs_reference = needs_reference


class EndlessLoop(Finding):
    """A loop that seems not to end. It is too slow to reproduce, so it is not shrunk."""


def first(wrong: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(np.argmax(wrong), wrong.shape))


def element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index)) or '()'}]"


def share(flags: Array) -> str:
    return f"{np.count_nonzero(flags)} of {flags.size} elements"


def describe(name: str, wrong: Array, values: Mapping[str, Array], bound: Any) -> str:
    """Describes the first wrong element: its two values, and their distance compared with `bound`."""
    index = first(wrong)
    (one, a), (other, b) = ((source, array[index]) for source, array in values.items())
    with np.errstate(all="ignore"):
        error = abs(a.item() - b.item())
    distance = (
        f"{error:.3g}, against a bound of {bound:.3g}" if math.isfinite(error) else "not finite, which no bound allows"
    )
    rows = {one: a, other: b, "error": distance}
    width = max(map(len, rows))
    header = f"{one} and {other} differ at {element(name, index)} ({share(wrong)})"
    return "\n".join([header, *(f"  {label:<{width}}  {value!s}" for label, value in rows.items())])
