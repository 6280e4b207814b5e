"""Releases each stage of the consumers' program after its last use, and lets loops run on while their products do.

Such a loop releases those products' stages an iteration late:

    for k in ...:                               for k in ...:
        a = wait @a                                 a = wait @a
        total = mma_wait (mma a, b, total)   ->     total = mma_wait running=1, (mma a, b, total)
        release @a                                  if has_run: release @a
                                                total = mma_wait total;  if has_run: release @a

Where other work lies between a loop's products, the warpgroups *ping-pong*: they take turns to start their products, so
that one does that work while the tensor cores serve another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernelpy.analysis.effects import use_counts
from kernelpy.backends.cuda.tensor_cores.allocation import Ring
from kernelpy.backends.cuda.tensor_cores.overlaps import Overlap, find_overlap
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, Cell, For, Instr, Program, SharedLayout, Statement, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Mma, MmaWait, Operands
from kernelpy.ir.traversal import instructions, operands, walk
from kernelpy.ir.types import bool_, void


def pipeline(program: Program, rings: Mapping[SharedLayout, Ring], warpgroups: int) -> Program:
    return _Pipeline(program, rings, warpgroups).run()


class _Pipeline(Rewriter):
    has_run: Cell  # whether the overlapped loop has left products running

    def __init__(self, program: Program, rings: Mapping[SharedLayout, Ring], warpgroups: int) -> None:
        super().__init__(program)
        self.rings, self.warpgroups, self.uses = rings, warpgroups, use_counts(program.body)
        self.held: list[Instr] = []  # the waits whose stages are in use
        self.held_outside: dict[Breakable, set[Instr]] = {}
        self.overlap: Overlap | None = None
        self.has_turn = False

    def block(self, block: Block) -> None:
        late = self.overlap.factors if self.overlap else []
        waits = [x for x in block if isinstance(x, Instr) and x.op is ops.WAIT and x not in late]
        last_uses = {wait: _last_use(block, wait) for wait in waits}
        for statement in block:
            self.statement(statement)
            self.held += [wait for wait in waits if wait is statement]
            self.release(done := [wait for wait in waits if last_uses[wait] is statement])
            self.held = [wait for wait in self.held if wait not in done]

    def release(self, tiles: Iterable[Instr]) -> None:
        for tile in tiles:
            if tile.op is ops.WAIT:
                self.b.instruction(ops.RELEASE, Operands.shaped(tile.shape).args(), void, tile.layout)

    def jump(self, old: Break) -> None:
        self.release(wait for wait in self.held if wait not in self.held_outside[old.target])
        super().jump(old)

    def region(self, old: Breakable) -> None:
        self.held_outside[old] = set(self.held)
        if not isinstance(old, For) or (overlap := find_overlap(old, self.uses, self.rings, self.warpgroups)) is None:
            return super().region(old)
        self.overlap, self.has_run = overlap, self.b.declare("has_run", const(bool_, False))
        self.set_turn(overlap, True)
        super().region(old)
        self.set_turn(overlap, False)
        total = self.cells[overlap.read.cell]
        self.b.write(total, self.wait(self.b.read(total), 0))
        self.release_late(overlap)
        self.overlap = None

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if (overlap := self.overlap) is None:
            return super().instr(instr, args)
        if instr is overlap.products[-1] and overlap.takes_turns:
            args, self.has_turn = replace(Mma.of(args), takes_turn=True).args(), True
        if instr.op is ops.EXIT and self.has_turn:
            self.b.emit(ops.PASS_TURN)
        result = MmaWait.of(args).total if instr is overlap.waits[-1] else super().instr(instr, args)
        if instr is overlap.products[0]:
            self.set_turn(overlap, False)
        if instr is overlap.waits[0]:
            if len(overlap.waits) == 1:
                result = self.wait(result, len(overlap.products))
            else:
                self.values[overlap.read] = self.wait(self.values[overlap.read], 0)
            self.release_late(overlap)
            self.b.write(self.has_run, True)
        return result

    def set_turn(self, overlap: Overlap, has_turn: bool) -> None:
        if overlap.takes_turns:
            self.b.emit(ops.TAKE_TURN if has_turn else ops.PASS_TURN)
            self.has_turn = has_turn

    def wait(self, total: Value, running: int) -> Value:
        return self.b.instruction(ops.MMA_WAIT, MmaWait.shaped(total.shape, running, total).args(), total.dtype)

    def release_late(self, overlap: Overlap) -> None:
        with self.b.when(self.b.read(self.has_run)):
            self.release(overlap.factors)


def _last_use(block: Block, tile: Instr) -> Statement:
    """The statement of the block after which nothing reads the tile. A product reads it until it is waited for."""
    if tile.shape[0] == 1:  # a row's stage is small, and ptxas moves no load past a release
        return block[-1] if isinstance(block[-1], Instr) else _last_reader(block, tile)
    return _last_reader(block, tile)


def _last_reader(block: Block, tile: Instr) -> Statement:
    readers: set[Value] = {tile}
    for instr in instructions(block):
        if instr.op is ops.MMA and not readers.isdisjoint(instr.args):
            readers.add(instr)
    uses = (outer for outer in reversed(block) if any(not readers.isdisjoint(operands(x)) for x in walk([outer])))
    return next(uses, tile)
