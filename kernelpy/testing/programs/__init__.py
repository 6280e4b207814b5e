"""A fuzzer for the compiler itself. It writes whole programs, and runs them on every device and in CPython.

`python -m kernelpy.testing.programs` runs a campaign.
"""

from kernelpy.testing.programs.comparison import Mismatch, check
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.shrinking import programs

__all__ = ["Data", "Fill", "Grade", "Mismatch", "Program", "check", "programs"]
