"""Shuffles and ballots, in a kernel whose chunks are exactly its subgroups."""

from __future__ import annotations

from kernelpy.backends.cpu.assembly import I1, I32, Function, Operand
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
    """One permutation wherever LLVM can work the lanes out.

    Elsewhere each lane goes through memory, and many of those in one block take LLVM minutes to schedule.
    """
    if values.type.element == "i1":  # LLVM 22 may abort on a call that passes a vector of them
        return f.convert("trunc", _shuffle(f, f.convert("sext", values, "i8"), lanes), "i1")
    lanes = f.binary("and", lanes, SUBGROUP_SIZE - 1)
    return f.either(
        f.call(I1, f"llvm.is.constant.{lanes.type.suffix}", lanes),
        lambda: _lane_by_lane(f, values, lanes, "alwaysinline"),
        lambda: _lane_by_lane(f, values, lanes, "noinline"),
    )


def _lane_by_lane(caller: Function, values: Operand, lanes: Operand, inlining: str) -> Operand:
    name = f"shuffle.{inlining}.{values.type.suffix}.{lanes.type.suffix}"
    if name not in caller.module.definitions:
        f = Function(caller.module)
        result = source = f.parameter(values.type, "values")
        choices = f.parameter(lanes.type, "lanes")
        for lane in map(I32.constant, range(SUBGROUP_SIZE)):
            chosen = f.extract(source, f.extract(choices, lane))
            result = f.emit(values.type, f"insertelement {result}, {chosen}, {lane}")
        f.end(f"ret {result}")
        f.define(f"internal {result.type}", name, inlining)
    return caller.call(values.type, name, values, lanes)
