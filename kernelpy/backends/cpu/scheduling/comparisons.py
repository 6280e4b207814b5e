"""Tests for NaN once, where the least or greatest of several floats is only compared, as in a ray's test against a box.

    min(a, b, c) < d   ->   least(least(a, b), c) < d and not (isnan(a) or isnan(b) or isnan(c))

`least` is one instruction, since it may lose a NaN or give either zero. A true `min` takes three.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Program, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import operands, walk

_COMPARISONS = (ops.LT, ops.LE, ops.EQ, ops.NE)


def relax_compared_extrema(program: Program) -> Program:
    chosen = _only_compared(program.body)
    return _Relax(program, chosen).run() if chosen else program


def _only_compared(body: Block) -> set[Instr]:
    """The extrema of floats that feed nothing but comparisons, directly or through others of their kind."""
    found: set[Instr] = set()
    needed: set[Value] = set()
    for statement in reversed(list(walk(body))):
        if not isinstance(statement, Instr):
            needed.update(operands(statement))
        elif statement.op in (ops.MIN, ops.MAX) and statement.dtype.is_float and statement not in needed:
            found.add(statement)
        elif statement.op not in _COMPARISONS:
            needed.update(statement.args)
    return found


class _Relax(Rewriter):
    def __init__(self, program: Program, chosen: set[Instr]) -> None:
        super().__init__(program)
        self.chosen = chosen
        self.is_nan: dict[Value, Value] = {}  # whether each chosen extremum should have been NaN

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b = self.b
        if instr in self.chosen:
            pairs = zip(instr.args, args, strict=True)
            self.is_nan[instr] = b.emit(ops.OR, *(self.is_nan.get(old) or b.emit(ops.ISNAN, new) for old, new in pairs))
            return b.emit(ops.SELECT, b.emit(ops.LT, *(args if instr.op is ops.MIN else args[::-1])), *args)
        result = super().instr(instr, args)
        for is_nan in filter(None, map(self.is_nan.get, instr.args)):
            result = (
                b.emit(ops.OR, result, is_nan)
                if instr.op is ops.NE
                else b.emit(ops.AND, result, b.emit(ops.NOT, is_nan))
            )
        return result
