"""Shuffles and ballots, in a kernel whose chunks are exactly its subgroups."""

from __future__ import annotations

from kernelpy.backends.cpu.assembly import I32, Function, Operand
from kernelpy.ir import ops
from kernelpy.ir.nodes import Program
from kernelpy.ir.ops import SUBGROUP_SIZE, Op

EXCHANGES = (ops.SUBGROUP_SHUFFLE, ops.SUBGROUP_BALLOT)


def shuffle_width(program: Program) -> int:
    """A chunk lies within one row of the workgroup, so a subgroup must too."""
    return SUBGROUP_SIZE if program.workgroup and program.workgroup[-1] % SUBGROUP_SIZE == 0 else 1


def exchange(f: Function, op: Op, *vectors: Operand) -> Operand:
    return f.splat(f.mask_bits(*vectors), SUBGROUP_SIZE) if op is ops.SUBGROUP_BALLOT else _shuffle(f, *vectors)


def _shuffle(f: Function, values: Operand, lanes: Operand) -> Operand:
    """LLVM turns this into one permutation wherever it can work the lanes out."""
    lanes, result = f.binary("and", lanes, SUBGROUP_SIZE - 1), values
    for lane in map(I32.constant, range(SUBGROUP_SIZE)):
        result = f.emit(values.type, f"insertelement {result}, {f.extract(values, f.extract(lanes, lane))}, {lane}")
    return result
