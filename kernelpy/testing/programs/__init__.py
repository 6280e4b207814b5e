"""A fuzzer for the compiler itself. It takes a seed, and reports the programs that some device gets wrong.

`generator`, `arrays`, `tiles`, `complex_numbers`, `whole_rows` and `vectors` write random kernels that have one right
answer, and `series` mixes them. `comparison` runs one on each device, in the interpreter, and in CPython (`cpython`),
which shares no code with the compiler. `shrinking` reduces a program that fails.

`python -m kernelpy.testing.programs` runs a campaign.
"""

from kernelpy.testing.programs.comparison import Mismatch, check
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.shrinking import programs

__all__ = ["Data", "Fill", "Grade", "Mismatch", "Program", "check", "programs"]
