"""Inputs that are random, outputs that are poisoned, and the check that comes before any timing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

POISON = -12345  # no kernel here computes it, so an element left unwritten fails the check

_generator = np.random.default_rng()


def random(*shape: int) -> NDArray[np.float32]:
    return _generator.random(shape, np.float32)


def poisoned(*shape: int, dtype: type = np.float32) -> NDArray[Any]:
    return np.full(shape, POISON, dtype)


def check(actual: NDArray[Any], expected: NDArray[Any], tolerance: float = 0) -> None:
    """Raises unless each element is within `tolerance` times the larger of 1 and the expected magnitude."""
    if tolerance:
        right = np.abs(actual - expected) <= tolerance * np.maximum(1, np.abs(expected))
    else:
        right = actual == expected
    if not right.all():
        at = np.unravel_index(right.argmin(), right.shape)
        raise AssertionError(
            f"{right.size - right.sum()} of {right.size} elements are wrong: "
            f"[{', '.join(map(str, at))}] is {actual[at]}, not {expected[at]}"
        )
