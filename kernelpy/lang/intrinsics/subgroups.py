"""Cooperation within a subgroup: 32 consecutive threads of a workgroup, in C order, on every device."""

from __future__ import annotations

from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.types import bool_, i32, u32
from kernelpy.lang.intrinsics.threads import collective, local_id, required_workgroup
from kernelpy.lang.scalars import Scalar, describe, typed, value_of
from kernelpy.lang.tracer import current, intrinsic
from kernelpy.lang.vectors import Compound, each


def subgroup_size() -> int:
    """The number of threads in a whole subgroup. It is a constant, in a kernel and outside."""
    return ops.SUBGROUP_SIZE


@intrinsic
def subgroup_lane() -> Any:
    """This thread's position in its subgroup."""
    thread = 0
    for axis, size in enumerate(required_workgroup("subgroup_lane")):
        thread = thread * size + local_id(axis)
    return thread % ops.SUBGROUP_SIZE


@intrinsic
def subgroup_sum(value: Any) -> Any:
    """The sum of `value` over the subgroup, in every thread."""
    return collective(ops.SUBGROUP_SUM, value)


@intrinsic
def subgroup_min(value: Any) -> Any:
    """The least `value` in the subgroup, in every thread."""
    return collective(ops.SUBGROUP_MIN, value)


@intrinsic
def subgroup_max(value: Any) -> Any:
    """The greatest `value` in the subgroup, in every thread."""
    return collective(ops.SUBGROUP_MAX, value)


@intrinsic
def subgroup_scan(value: Any) -> Any:
    """The sum of `value` over this thread and those before it in the subgroup."""
    return collective(ops.SUBGROUP_SCAN, value)


@intrinsic
def subgroup_shuffle(value: Any, lane: Any) -> Any:
    """`value` as the thread at `lane % 32` has it; or 0, if the workgroup ends before that thread."""
    required_workgroup("subgroup_shuffle")
    if isinstance(value, Compound):
        return each(lambda component: subgroup_shuffle(component, lane), value)
    b, sent, source = current(), value_of(value), value_of(lane)
    if not source.dtype.is_integer:
        raise CompileError(f"a lane must be an integer, but this is {describe(lane)}", "Cast it with int(...).")
    return Scalar(b.emit(ops.SUBGROUP_SHUFFLE, sent, b.cast(source, i32), dtype=sent.dtype))


@intrinsic
def subgroup_ballot(condition: Any) -> Any:
    """A u32 whose bit `k` says whether `condition` holds in the thread at lane `k`."""
    required_workgroup("subgroup_ballot")
    b = current()
    return Scalar(b.emit(ops.SUBGROUP_BALLOT, b.cast(typed(condition), bool_), dtype=u32))
