"""Runs few workgroups at a time if each reads its row twice, so that the second pass finds it in the cache.

Shared memory that they never use keeps more off a core. Their loops are unrolled, so that memory still stays busy.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Instr, Program, Value, const, is_const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.tiles.indices import Index

PACED_BYTES = 26 << 10  # of each workgroup, so that a core of Hopper's holds eight
PACED_THREADS = 1024  # on a core

_UNROLLED = 16
_MOST_STATEMENTS = 96


def is_paced(program: Program) -> bool:
    return program.rereads_rows and not program.resident_groups


def unroll_passes(program: Program) -> Program:
    """Of a lowered program, whose loops count from 0."""
    return _Unroll(program).run() if is_paced(program) else program


class _Unroll(Rewriter):
    def region(self, old: Breakable) -> None:
        is_short = len(old.body) <= _MOST_STATEMENTS and all(isinstance(x, Instr) for x in old.body)
        if not (isinstance(old, For) and is_short and old in self.program.body and is_const(old.start, 0)):
            return super().region(old)
        b, stop = self.b, self.value(old.stop)
        rounds = Index(b, b.emit(ops.QUOT, b.emit(ops.MAX, stop, 0), _UNROLLED))
        with b.counting(rounds.value, "round") as loop:
            for k in range(_UNROLLED):
                self.values[old.index] = (Index(b, loop.index) * _UNROLLED + k).value
                self.block(old.body)
        index = self.values[old.index] = Value(stop.dtype, name=old.index.name)
        self.block_into(old.body, b.add(For(index, (rounds * _UNROLLED).value, stop, const(stop.dtype, 1))).body)
