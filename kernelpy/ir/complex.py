"""What stands for complex numbers while the front end runs. `passes.complex` splits it all into pairs of floats.

To every later stage, a complex array is an array of floats with one more axis, of length 2.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelpy.ir.nodes import Buffer, Param
from kernelpy.ir.ops import Op, Rule

# They are not in the op table, since nothing verifies, interprets or differentiates them.
COMPLEX = Op("complex", Rule.CONVERT, "f", 2)
REAL = Op("real", Rule.CONVERT, "c", 1)
IMAG = Op("imag", Rule.CONVERT, "c", 1)


@dataclass(eq=False, slots=True)
class ComplexParam(Param):
    """Each part has a slot of its own."""

    parts: tuple[Param, Param] = field(kw_only=True)


@dataclass(eq=False, slots=True)
class ComplexBuffer(Buffer):
    parts: Buffer = field(kw_only=True)


def parts_of(source: Buffer | Param) -> tuple[Buffer | Param, ...]:
    """What a program reads in place of an argument."""
    return source.parts if isinstance(source, ComplexParam) else (source,)


def as_written(buffer: Buffer) -> Buffer:
    """The array as the kernel's Python sees it."""
    if not buffer.is_complex:
        return buffer
    dtype, shape = buffer.dtype.complex, buffer.shape[:-1]
    return ComplexBuffer(dtype, buffer.name, buffer.space, shape, (), buffer.type, buffer.slot, parts=buffer)
