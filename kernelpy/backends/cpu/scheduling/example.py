"""The launch that a schedule is chosen for.

A schedule serves every launch of one *size class*: those whose small lengths and strides are equal, and whose other
integers have equally many bits. So a program may rely on `exact` and `bound`, but an `estimate` only guides choices.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence

from kernelpy.analysis.effects import params_used
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.ir import ops
from kernelpy.ir.builder import fold
from kernelpy.ir.nodes import Buffer, Const, For, Id, Instr, Loop, Param, Position, Program, Value, const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.traversal import operands, reachable, walk

SMALL = 16
GUESSED_ITERATIONS = 16  # of a loop whose length depends on data
_DEEPEST = 50  # a longer chain of operations is a hash, and no size
_FORMATS = {1: "b", 2: "h", 4: "i", 8: "q"}
_SCRAMBLING = (ops.XOR, ops.BITCAST)  # what goes through these, such as a seed, says nothing about sizes


class Geometry:
    """Reads from an argument block the integers that can decide a kernel's schedule."""

    def __init__(self, program: Program) -> None:
        lengths = [*program.grid, *(n for array in program.arrays for n in (*array.shape, *array.strides))]
        self._lengths = {length for length in lengths if isinstance(length, Param)}
        self._params = sorted(self._lengths | set(_steering(program)), key=lambda param: param.slot)
        layout, end = "<", 0
        for param in self._params:
            letter = _FORMATS[param.dtype.itemsize]
            layout += f"{SLOT_BYTES * param.slot - end}x{letter if param.dtype.kind == 'i' else letter.upper()}"
            end = SLOT_BYTES * param.slot + param.dtype.itemsize
        self.read = struct.Struct(layout).unpack_from

    def size_class(self, numbers: Sequence[int]) -> Hashable:
        return tuple(
            n if param in self._lengths and abs(n) <= SMALL else (n < 0, n.bit_length())
            for param, n in zip(self._params, numbers, strict=True)
        )

    def example(self, program: Program, numbers: Sequence[int], *, may_be_plain: bool) -> Example:
        return Example(program, dict(zip(self._params, numbers, strict=True)), self._lengths, may_be_plain)


def _steering(program: Program) -> Iterator[Param]:
    """The integer arguments that indices, comparisons and the bounds of loops are computed from."""
    roots: list[Value] = []
    sources: dict[Value, Sequence[Value]] = {}
    for statement in walk(program.body):
        if not isinstance(statement, Instr) or statement.op.rule is Rule.TEST:
            roots += operands(statement)
        elif isinstance(statement.target, Buffer):
            roots += () if statement.op.rule is Rule.TILE else statement.indices  # no schedule depends on an origin
        elif statement.op.effect is Effect.CELL or (statement.dtype.is_integer and statement.op not in _SCRAMBLING):
            roots += statement.args * (statement.op.effect is Effect.CELL)
            sources[statement] = statement.args
    used = reachable(roots, sources)
    return (param for param in params_used(program.body) if param in used and param.dtype.is_integer)


class Example:
    def __init__(self, program: Program, numbers: Mapping[Param, int], lengths: set[Param], may_be_plain: bool) -> None:
        self.may_be_plain = may_be_plain  # whether its updates may be, if it has one worker
        self._numbers, self._lengths = numbers, lengths
        self._known: dict[Value, Const | None] = {param: const(param.dtype, n) for param, n in numbers.items()}
        self._loops: dict[Value, For] = {}
        self.grid = [self.number(length) for length in program.grid]

    def with_length(self, program: Program, length: Param, number: int) -> Example:
        """For a program with one more length, which may differ within the size class."""
        return Example(program, {**self._numbers, length: number}, self._lengths, self.may_be_plain)

    def enter(self, loop: For) -> None:
        """Lets it estimate the loop's index."""
        self._loops[loop.index] = loop

    def number(self, length: Value) -> int:
        """A length or a stride, at this launch."""
        found = self.estimate(length)
        assert found is not None
        return found

    def exact(self, value: Value) -> int | None:
        """A length or a stride, if it is the same throughout the size class."""
        if isinstance(value, Param) and value in self._lengths and abs(self._numbers[value]) <= SMALL:
            return self._numbers[value]
        return value.value if isinstance(value, Const) else None

    def bound(self, length: Value) -> int:
        """What no length in the size class exceeds."""
        return self.exact(length) or 1 << self.number(length).bit_length()

    def estimate(self, value: Value) -> int | None:
        """An integer, halfway through the grid and through each loop; or None if it depends on data."""
        found = self._constant(value)
        return None if found is None else int(found.value)

    def iterations(self, loop: For | Loop) -> int | None:
        """It enters the loop, so a walk that asks about each loop on its way in can estimate what it finds there."""
        if not isinstance(loop, For):
            return None
        self.enter(loop)
        start, stop, step = map(self.estimate, operands(loop))
        if start is None or stop is None or step is None:
            return None
        return max(0, -((start - stop) // step)) if step else 0

    def likely_iterations(self, loop: For | Loop) -> int:
        count = self.iterations(loop)
        return GUESSED_ITERATIONS if count is None else count

    def span(self, array: Buffer) -> tuple[int, int]:
        """The offset of an array's lowest element, and the number of elements from there to its highest."""
        extents = [(self.number(n) - 1) * self.number(step) for n, step in zip(array.shape, array.strides, strict=True)]
        is_empty = 0 in map(self.number, array.shape)
        return (0, 0) if is_empty else (sum(n for n in extents if n < 0), 1 + sum(map(abs, extents)))

    @property
    def threads(self) -> int:
        return math.prod(self.grid)

    def _constant(self, value: Value, depth: int = 0) -> Const | None:
        if isinstance(value, Const):
            return value
        if value not in self._known:
            self._known[value] = self._compute(value, depth)
        return self._known[value]

    def _compute(self, value: Value, depth: int) -> Const | None:
        if isinstance(value, Position):
            threads = self.grid[value.axis] if value.axis < len(self.grid) else value.group_size
            return const(value.dtype, (value.group_size if value.id is Id.LOCAL else threads // value.group_size) // 2)
        if value in self._loops:
            start, stop = self.estimate(self._loops[value].start), self.estimate(self._loops[value].stop)
            return None if start is None or stop is None else const(value.dtype, (start + stop) // 2)
        if not isinstance(value, Instr) or value.op.effect is not Effect.NONE or value.op.partial or depth > _DEEPEST:
            return None
        args = [self._constant(arg, depth + 1) for arg in value.args]
        return None if None in args else fold(value.op, [arg for arg in args if arg], value.dtype)
