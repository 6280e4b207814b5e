"""Tidies the loads of a program for the copies that they become."""

from __future__ import annotations

from collections.abc import Hashable

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, MatrixInstruction, Program, Statement, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, Transpose
from kernelpy.ir.traversal import instructions, operands, walk
from kernelpy.passes.tiles.products import factor_loads


def share_factors(program: Program) -> Program:
    """A tile that two products of a block take, one of them as its transpose, is loaded once."""
    return _Share(program).run()


class _Share(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        products = [x for x in instructions(program.body) if x.op is ops.TILE_DOT]
        picky = (x for x in products if not (isinstance(x.target, MatrixInstruction) and x.target.a.is_half))
        self.loads = factor_loads(program).difference(*(Dot.of(x.args).factors for x in picky))
        self.loaded: dict[Hashable, Value] = {}

    def block(self, block: Block) -> None:
        outer, self.loaded = self.loaded, {}
        super().block(block)
        self.loaded = outer

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.loads:
            return super().instr(instr, args)
        if same := self.loaded.get((instr.buffer, args)):
            return same
        if other := self.loaded.get((instr.buffer, Access.of(args).transposed().args())):
            return self.b.instruction(ops.TILE_TRANSPOSE, Transpose.shaped(instr.shape, other).args(), instr.dtype)
        return self.loaded.setdefault((instr.buffer, args), super().instr(instr, args))


def sink_rows(program: Program) -> Program:
    """A single row takes as many registers as half a tile. So it is read from shared memory only where it is used."""
    return _Sink(program).run()


class _Sink(Rewriter):
    def block(self, block: Block) -> None:
        pending: list[Instr] = []

        def emit_operands(statement: Statement) -> None:
            used = {value for inner in walk([statement]) for value in operands(inner)}
            for instr in [x for x in pending if x in used]:
                if instr in pending:
                    pending.remove(instr)
                    emit_operands(instr)
                    self.statement(instr)

        for statement in block:
            if isinstance(statement, Instr) and _can_wait(statement, pending):
                pending.append(statement)
            else:
                emit_operands(statement)
                self.statement(statement)


def _can_wait(instr: Instr, pending: list[Instr]) -> bool:
    if instr.shape[:1] != (1,):
        return False
    is_elementwise = instr.op.effect is Effect.NONE and instr.op.rule is not Rule.TILE
    is_read = instr.op is ops.CONVERT_LAYOUT and instr.layout is None
    return is_read or (is_elementwise and any(x in pending for x in instr.args))
