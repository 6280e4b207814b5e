"""An array that is one of several, as after `a, b = b, a` in a loop. Each access to it is a branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, Space, Value, const
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.types import DType, void
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.tracer import current
from kernelpy.lang.virtual import VirtualBuffer


class Selector:
    """The cell that says which of `count` alternatives an array is. Arrays that are swapped together share one."""

    def __init__(self, name: str, count: int) -> None:
        self.cell, self.count = Cell(current().default_int, name), count
        self._last: tuple[Block, list[Value]] | None = None

    def tests(self) -> list[Value]:
        """Whether it is each of the alternatives. A join reads it once in a block."""
        b = current()
        if not (self._last and self._last[0] is b.block):
            which = b.read(self.cell)
            self._last = b.block, [b.emit(ops.EQ, which, at) for at in range(self.count)]
        return self._last[1]


class Chosen(VirtualBuffer):
    def __init__(self, name: str, selector: Selector, alternatives: Sequence[ArrayView]) -> None:
        self.selector, self.alternatives, self.tests = selector, alternatives, selector.tests()[:-1]
        shape = [self.select(lengths) for lengths in zip(*(each.lengths for each in alternatives), strict=True)]
        super().__init__(alternatives[0].dtype, name, shape)

    def select(self, values: Sequence[Value]) -> Value:
        result = values[-1]
        for test, value in zip(self.tests, values, strict=False):
            result = result if value is result else current().emit(ops.SELECT, test, value, result)
        return result

    def cases(self) -> Iterator[ArrayView]:
        """Each alternative, while instructions go to the branch that is taken for it."""
        b, rest = current(), current().block
        for test, alternative in zip(self.tests, self.alternatives, strict=False):
            with b.inside(rest), b.when(test) as branch:
                yield alternative
            rest = branch.otherwise
        with b.inside(rest):
            yield self.alternatives[-1]

    def emit(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value:
        b, rank, is_of_tile = current(), len(self.shape), op.rule is Rule.TILE
        if is_of_tile and not all(each.is_whole for each in self.alternatives):
            raise CompileError(
                "for a tile, only whole arrays can be chosen at run time", "Keep the index in a variable."
            )
        if op.effect is Effect.ATOMIC and any(each.buffer.space is Space.LOCAL for each in self.alternatives):
            raise CompileError(f"kp.{op}() needs a global or shared array, but {self.name} may be a local one")
        cell = None if dtype is void else b.declare(self.name, const(dtype, 0))
        for each in self.cases():
            each.handle.is_written |= op.effect is not Effect.LOAD
            own = args if is_of_tile else (*each.element_at(args[:rank]), *args[rank:])
            result = b.instruction(op, own, dtype, each.buffer)
            if cell:
                cell.shape = result.shape
                b.write(cell, result)
        return b.read(cell) if cell else result


def alternatives(array: ArrayView) -> list[ArrayView]:
    """The same part of each array that it may be."""
    if not isinstance(array.buffer, Chosen):
        return [array]
    return [each.within(array) for each in array.buffer.alternatives]
