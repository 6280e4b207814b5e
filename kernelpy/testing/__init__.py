"""Checks that a kernel gives the same answer on every device, and the answer that NumPy gives.

`check_parity` takes a kernel and its arguments, and `fuzz` draws the arguments too. The interpreter runs the launch
first, and finds races. Each device is then compared with it, within tolerances that `bounds` derives from the kernel.
A failure raises `ParityError`, with a script from `snippets` that reproduces it. `programs` tests the compiler itself.
"""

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
