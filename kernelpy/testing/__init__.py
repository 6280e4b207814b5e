"""Checks that a kernel gives the same answer on every device, and the answer that NumPy gives."""

from typing import TYPE_CHECKING, Any

from kernelpy.testing.findings import NothingCompared, ParityError
from kernelpy.testing.parity import check_parity
from kernelpy.testing.specs import array, output, scalar

__all__ = ["NothingCompared", "ParityError", "array", "check_parity", "fuzz", "output", "scalar"]

if TYPE_CHECKING:
    from kernelpy.testing.fuzzing import fuzz


def __getattr__(name: str) -> Any:
    """Only `fuzz` needs Hypothesis, which is slow to import."""
    if name != "fuzz":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelpy.testing.fuzzing import fuzz

    return fuzz
