"""Regroups sums of integers so that a tile's origin stands beside its indices, where `find_tiling` looks for it.

first + rows - start - columns   ->   first + rows - (start + columns)
"""

from __future__ import annotations

from collections.abc import Iterator

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter

_MOST_DEPTH = 4


def group_origin(program: Program, origin: Value, length: int) -> Program:
    """The old sums are left as dead code."""
    return _Group(program, origin, length).run()


class _Group(Rewriter):
    def __init__(self, program: Program, origin: Value, length: int) -> None:
        super().__init__(program)
        self.origin, self.lines = origin, ((length, 1), (1, length))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        terms = list(_terms(instr, ops.ADD, _MOST_DEPTH)) if instr.dtype is self.origin.dtype else []
        sign = next((sign for sign, x in terms if x is self.origin), None)
        index = next((x for own, x in terms if own is sign and self.is_index(x)), None)
        if sign is None or index is None:
            return super().instr(instr, args)
        terms.remove((sign, self.origin))
        terms.remove((sign, index))
        total: Value = const(instr.dtype, 0)
        for op, term in terms:
            total = self.b.emit(op, total, self.value(term))
        return self.b.emit(sign, total, self.b.emit(ops.ADD, self.value(self.origin), self.value(index)))

    def is_index(self, value: Value) -> bool:
        return isinstance(value, Instr) and value.op is ops.TILE_INDEX and value.shape in self.lines


def _terms(value: Value, sign: ops.Op, depth: int) -> Iterator[tuple[ops.Op, Value]]:
    """Each with whether it is added or subtracted."""
    if not (depth and isinstance(value, Instr) and value.op in (ops.ADD, ops.SUB)):
        yield sign, value
        return
    yield from _terms(value.args[0], sign, depth - 1)
    yield from _terms(value.args[1], ops.ADD if value.op is sign else ops.SUB, depth - 1)
