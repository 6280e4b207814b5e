"""The limits that hold on every device. A device may have lower ones, in its `info["limits"]`.

Each is far above real use, and low enough that the compiler reaches it, and refuses, in about a second.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernelpy.errors import CompileError


@dataclass(frozen=True)
class Limit:
    most: int
    excess: str  # says what went past it, with a hole for the figure
    way_out: str

    def check(self, figure: int) -> None:
        """Refuses a kernel."""
        if figure > self.most:
            raise CompileError(self._reason(figure), self.way_out)

    def check_value(self, figure: int) -> None:
        """Refuses an array."""
        if figure > self.most:
            raise ValueError(f"{self._reason(figure)}. {self.way_out}")

    def _reason(self, figure: int) -> str:
        shown = f"{figure:,}" if figure < 10**30 else f"2**{figure.bit_length() - 1}"
        return f"{self.excess.format(shown)}, but the limit is {self.most:,}"


_UNROLL_LESS = "Use plain loops in place of unrolled ones, or split the kernel."

# The size of a kernel, once its loops are unrolled and its helpers inlined.
STATEMENTS = Limit(10_000, "the kernel unrolls to at least {} statements", _UNROLL_LESS)
OPERATIONS = Limit(150_000, "the kernel unrolls to at least {} operations", _UNROLL_LESS)
NESTING = Limit(
    200, "branches, loops, calls and expressions nest at least {} deep here", "Give the inner parts names, in sequence."
)

# A loop is read again whenever a variable that it carries changes type, and with it all the loops inside.
_SETTLE_TYPES = "Give each variable its type before its loop, as in total = kp.f32(0)."
READINGS = Limit(256, "settling the types in these loops takes at least {} readings of the innermost", _SETTLE_TYPES)
REREAD_OPERATIONS = Limit(1_000_000, "settling the types in loops takes at least {} operations", _SETTLE_TYPES)

TILE_ELEMENTS = Limit(1 << 18, "this tile has {} elements", "Loop over smaller tiles.")

# What is computed at compile time.
ITEMS = Limit(100_000, "this is too long, with at least {} items", "Use a plain loop, or an array.")
LITERAL_BITS = Limit(4096, "this literal is out of range for every type: it has at least {} bits", "Use a float.")
TABLE_BYTES = Limit(1 << 16, "this constant table takes {} bytes", "Pass it as an argument instead.")
MESSAGE_VALUES = Limit(120, "this message shows {} run-time values", "Show fewer at a time.")

# Arguments and memory.
PARAMETERS = Limit(128, "the kernel has {} parameters", "Pass the numbers in an array, or as a kp.Const tuple.")
RANK = Limit(32, "the array has {} axes", "Merge some of them.")
ELEMENTS = Limit(2**60 - 1, "the array has {} elements", "Check its shape.")  # its strides in bytes must fit in i64
SHARED_BYTES = Limit(1 << 20, "this shared array takes {} bytes", "Pass an array as an argument instead.")
LOCAL_BYTES = Limit(1 << 18, "this local array takes {} bytes", "Pass an array with a row for each thread instead.")
