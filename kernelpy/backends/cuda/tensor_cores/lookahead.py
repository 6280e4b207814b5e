"""Starts a loop's first product an iteration early, so that it runs beside the work on its previous result.

for k in ...:                           ahead = q @ keys[0]
    scores = q @ keys[k]                for k in all but the last:
    p = softmax(scores)           ->        scores = ahead;  running = mma q, keys[k + 1]
    total = total * c + p @ v[k]            p = softmax(scores)
                                            ahead = mma_wait running
                                            total = total * c + p @ v[k]
                                        the last, which starts none
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import has_exits, use_counts
from kernelpy.backends.cuda.tensor_cores.allocation import Ring
from kernelpy.backends.cuda.tensor_cores.overlaps import can_run_on, carried_total
from kernelpy.backends.cuda.tensor_cores.registers import registers_for
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Cell, For, If, Instr, Program, SharedLayout, Statement, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Mma
from kernelpy.ir.traversal import instructions, operands, walk
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.tiles.indices import Index

# For the operands of the products, by the warpgroups. A single one gains more if other workgroups fit beside it.
_MOST_REGISTERS = {1: 0, 2: 176, 3: 120}


class _Parts(NamedTuple):
    """Of a loop's body. Scalars never depend on tiles, so they can all come first."""

    early_scalars: list[Statement]  # before the first product, with the exits that follow failed checks
    late_scalars: list[Statement]
    start: list[Statement]  # the first product, after the waits for its factors
    result: Instr
    beside: list[Statement]  # what needs neither the total nor another product
    rest: list[Statement]


def look_ahead(program: Program, rings: Mapping[SharedLayout, Ring], warpgroups: int) -> Program:
    return remove_dead_code(_LookAhead(program, rings, warpgroups).run())


class _LookAhead(Rewriter):
    def __init__(self, program: Program, rings: Mapping[SharedLayout, Ring], warpgroups: int) -> None:
        super().__init__(program)
        self.rings, self.warpgroups, self.uses = rings, warpgroups, use_counts(program.body)

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or (parts := self.parts(old)) is None:
            return super().region(old)
        b = self.b
        count = Index(b, emit_trip_count(b, *map(self.value, operands(old))))
        with b.when(b.emit(ops.NE, count.value, 0)):
            self.scalars(old, count * 0, parts.early_scalars)
            self.block(parts.start)
            ahead = b.declare("ahead", const(parts.result.dtype, 0), parts.result.shape)
            self.finish(parts, ahead)
            with b.counting((count - 1).value, "iteration") as loop:
                self.iteration(old, parts, Index(b, loop.index), ahead, is_last=False)
            self.iteration(old, parts, count - 1, ahead, is_last=True)

    def iteration(self, loop: For, parts: _Parts, number: Index, ahead: Cell, *, is_last: bool) -> None:
        """Exits keep their order, or the consumers could wait for a copy that the producer will never make."""
        self.scalars(loop, number, [*filter(_is_instr, parts.early_scalars), *parts.late_scalars])
        current = self.b.read(ahead)
        if not is_last:
            own = dict(self.values)
            self.scalars(loop, number + 1, parts.early_scalars)
            self.block(parts.start)
            self.values |= {old: new for old, new in own.items() if not old.shape}
        self.values[parts.result] = current
        self.block(parts.beside)
        if not is_last:
            self.finish(parts, ahead)
            self.values[parts.result] = current
        self.block(parts.rest)

    def scalars(self, loop: For, number: Index, statements: list[Statement]) -> None:
        b = self.b
        distance = b.emit(ops.MUL, b.cast(number.value, loop.index.dtype), self.value(loop.step))
        self.values[loop.index] = b.emit(ops.ADD, self.value(loop.start), distance)
        self.block(statements)

    def finish(self, parts: _Parts, ahead: Cell) -> None:
        self.statement(parts.result)
        self.b.write(ahead, self.value(parts.result))

    def parts(self, loop: For) -> _Parts | None:
        instrs = list(instructions(loop.body))
        products, waits = ([x for x in instrs if x.op is op] for op in (ops.MMA, ops.MMA_WAIT))
        if len(products) != 2 or len(waits) != 2 or has_exits(loop) or not set(products) <= set(loop.body):
            return None
        (first, second), mma, total = products, Mma.of(products[0].args), carried_total(loop, waits[1], self.uses)
        factors = [x for x in instrs if x in first.args]
        scalars = [x for x in loop.body if _is_scalar(x)]
        tiles = [x for x in loop.body if x not in {*scalars, *factors, first, waits[0]}]
        needed = 2 * self.registers(first) + self.registers(second) + self.registers(Mma.of(second.args).a) // 2
        if (
            total is None
            or mma.addend.shape
            or needed + self.registers(mma.a) // 2 > _MOST_REGISTERS[self.warpgroups]
            or not all(map(can_run_on, products))
            or any(x.op is not ops.WAIT or self.uses[x] > 1 for x in factors)
            or any(_is_control(x) for x in instructions(tiles))
            or not self.have_room(instrs[: instrs.index(first)], instrs[instrs.index(first) :], factors)
        ):
            return None
        split = next(k for k, x in enumerate(tiles) if x is second or _uses(walk([x]), total))
        early = [x for x in scalars if loop.body.index(x) < loop.body.index(first)]
        # ptxas moves a wait for products to the top of its basic block. Waiting for a copy starts a new one.
        copies = [x for x in tiles[split:] if isinstance(x, Instr) and x.op is ops.WAIT]
        beside, rest = [*tiles[:split], *copies], [x for x in tiles[split:] if x not in copies]
        return _Parts(early, scalars[len(early) :], [*factors, first], waits[0], beside, rest)

    def have_room(self, before: list[Instr], after: list[Instr], factors: list[Instr]) -> bool:
        """The producer must reach the next factors while the consumers hold the other tiles of two iterations."""
        needs = [(x, 2 if x in factors else 3) for x in before] + [(x, 2) for x in after]
        return all(self.rings[x.layout].stages >= stages for x, stages in needs if x.op is ops.WAIT and x.layout)

    def registers(self, tile: Value) -> int:
        return registers_for(tile.shape, tile.dtype, self.warpgroups) if tile.shape and not tile.layout else 0


def _is_instr(statement: Statement) -> bool:
    return isinstance(statement, Instr)


def _is_scalar(statement: Statement) -> bool:
    if isinstance(statement, If):
        return [x.op for x in instructions([statement])] == [ops.EXIT]
    return isinstance(statement, Instr) and not statement.shape and statement.op.effect in (Effect.NONE, Effect.LOAD)


def _is_control(instr: Instr) -> bool:
    """Whether it could decide which way the loop goes, or must come at its own time."""
    return instr.op.effect is Effect.REPORT or (not instr.shape and instr.op.effect is not Effect.NONE)


def _uses(statements: Iterable[Statement], value: Value) -> bool:
    return any(value in operands(statement) for statement in statements)
