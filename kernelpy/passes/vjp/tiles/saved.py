"""Decides what a later stage computes again, and what the first one saves for it."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from kernelpy.analysis.effects import written_arrays, written_cells
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Breakable, Buffer, Id, Instr, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import DType, bool_, i32
from kernelpy.passes.vjp.memory import linear_id
from kernelpy.passes.vjp.saving import store_whole
from kernelpy.passes.vjp.tiles.results import SavedArray

_COSTLY = ops.READ, ops.TILE_DOT, ops.TILE_SUM, ops.TILE_MIN, ops.TILE_MAX


def costly_values(program: Program) -> set[Value]:
    """Those that take more than loads of inputs and arithmetic on each element."""
    written, costly = set(written_arrays(program.body)), set[Value]()
    for instr in instructions(program.body):
        array = instr.target if isinstance(instr.target, Buffer) else None
        may_change = array is not None and (array in written or array.space is not Space.GLOBAL)
        # What is made from a saved result is worth passing on, as if the loop had run here.
        if may_change or isinstance(array, SavedArray) or instr.op in _COSTLY or not costly.isdisjoint(instr.args):
            costly.add(instr)
    return costly


def hoist_costly_values(program: Program) -> Program:
    """Moves them out of the loops in which they do not change, so that what is saved is ready for use."""
    return _Hoist(program).run()


class _Hoist(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.costly = costly_values(program)
        self.hoisted: set[Value] = set()

    def region(self, old: Breakable) -> None:
        changing = {getattr(statement, "index", None) for statement in walk([old])}
        cells = written_cells(old.body) | {instr.cell for instr in instructions(old.body) if instr.op is ops.DECLARE}
        movable = []
        for instr in instructions(old.body):
            is_pure = (instr.op.effect is Effect.NONE and not instr.op.partial) or instr.op is ops.READ
            if instr in self.hoisted:
                continue
            if is_pure and instr.target not in cells and changing.isdisjoint(instr.args):
                movable.append(instr)
            else:
                changing.add(instr)
        hoister = Hoister(self.program, self.b, set(movable))
        hoister.values, hoister.cells = self.values, self.cells
        for instr in movable:
            # A transpose becomes part of a load.
            if instr in self.costly and instr.op is not ops.TILE_TRANSPOSE and not _grows(instr):
                hoister.value(instr)
        self.hoisted |= {instr for instr in movable if instr in self.values}
        super().region(old)

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement not in self.hoisted])


def _grows(instr: Instr) -> bool:
    return bool(instr.args) and math.prod(instr.shape) > max(math.prod(arg.shape) for arg in instr.args)


def saved_type(value: Value) -> DType:
    """A GPU copies words ahead of time more readily than bytes."""
    return i32 if value.dtype is bool_ else value.dtype


def save(program: Program, saved: Mapping[Value, Buffer], moved: Container[Instr]) -> Program:
    """The first stage: it stores each saved value, and lacks the additions that have moved to later ones."""
    return _Save(program, saved, moved).run()


class _Save(Rewriter):
    def __init__(self, program: Program, saved: Mapping[Value, Buffer], moved: Container[Instr]) -> None:
        super().__init__(program)
        self.saved, self.moved = saved, moved

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.moved:
            return instr
        value = super().instr(instr, args)
        if instr in self.saved:
            thread = linear_id(self.b, self.program, Id.GLOBAL)
            store_whole(self.b, self.saved[instr], (thread,), self.b.cast(value, saved_type(value)))
        return value
