"""Finds a power of two that divides each integer, such as 4 for `4 * i + 8`. It still does if the arithmetic wraps."""

from __future__ import annotations

from collections.abc import Mapping

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Id, Instr, Program, Value
from kernelpy.ir.traversal import walk

_MOST = 256  # every integer type wraps at a multiple of it


class Alignment:
    def __init__(self, program: Program, given: Mapping[Value, int] = {}) -> None:
        """`given` overrides what would be found for a loop's index."""
        self._known = dict(given)
        if not program.hardware_threads:
            sizes = zip(program.grid, program.workgroup or (), strict=False)
            self._known |= {length: min(size & -size, _MOST) for length, size in sizes}
            self._known |= {x: program.coarsening for id in (Id.GLOBAL, Id.LOCAL) for x in program.positions(id)[-1:]}
        for statement in walk(program.body):
            if isinstance(statement, For):
                self._known.setdefault(statement.index, min(self.of(statement.start), self.of(statement.step)))
            elif isinstance(statement, Instr) and statement.dtype.is_integer:
                self._known[statement] = min(self._of_result(statement), _MOST)

    def of(self, value: Value) -> int:
        if isinstance(value, Const) and value.dtype.is_integer:
            bits: int = value.value | _MOST
            return bits & -bits
        return self._known.get(value, 1)

    def _of_result(self, instr: Instr) -> int:
        op, known = instr.op, [self.of(arg) for arg in instr.args]
        if op in (ops.ADD, ops.SUB, ops.MIN, ops.MAX, ops.OR, ops.XOR, ops.CAST):
            return min(known)
        if op is ops.SELECT:
            return min(known[1:])
        if op is ops.AND:
            return max(known)
        if op is ops.MUL:
            return known[0] * known[1]
        if op is ops.SHL_WRAPPING and isinstance(instr.args[1], Const):
            return known[0] << int(instr.args[1].value % instr.dtype.bits)
        return 1
