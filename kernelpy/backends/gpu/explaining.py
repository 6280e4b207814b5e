"""Says how a GPU runs a kernel, for `Kernel.explain`. Each device adds its registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kernelpy.analysis.effects import elements_moved
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.explanation import Explanation
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Param, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions


def explain(program: Program, lowered: Program, block: bytes, obstacles: Mapping[Instr, str]) -> Explanation:
    """`obstacles` says why a product misses the tensor cores."""

    def number(value: Value) -> int | None:
        if isinstance(value, Param):
            start = SLOT_BYTES * value.slot
            return int.from_bytes(block[start : start + value.dtype.itemsize], "little", signed=value.dtype.kind == "i")
        return value.value if isinstance(value, Const) else None

    kinds = (Id.GLOBAL, Id.LOCAL) if program.workgroup else (Id.GLOBAL,)
    slopes, explanation = Slopes(program, {program.positions(kind)[-1] for kind in kinds}, number), Explanation()
    explanation.summary.append(f"workgroups: {lowered.hardware_threads} threads")
    if lowered.coarsening > 1:
        explanation.summary.append(f"vectors: each of those runs {lowered.coarsening} neighbours along the last axis")
    if lowered.resident_groups:
        explanation.summary.append(f"turns: at most {lowered.resident_groups} workgroups share the grid")
    explanation.summary += dict.fromkeys(_wide_accesses(lowered))
    for instr in instructions(program.body):
        if instr.op is ops.CHECK:
            explanation.remark_on_check(instr)
        elif instr.op is ops.TILE_DOT:
            how = f"not on tensor cores, since {obstacles[instr]}" if instr in obstacles else "on tensor cores"
            explanation.remark(instr.where, f"product: {how}")
        elif isinstance(instr.target, Buffer):
            places = " and then in ".join(lowered.combined_in.get(instr.buffer, ()))
            explanation.remark_on_access(
                instr, _describe_access(instr, slopes) + f", combined in {places}" * bool(places)
            )
    return explanation


def _wide_accesses(lowered: Program) -> Iterator[str]:
    for instr in instructions(lowered.body):
        if instr.op in (ops.LOAD_PACK, ops.STORE_PACK) and instr.buffer.space is Space.GLOBAL:
            verb = "loaded" if instr.op is ops.LOAD_PACK else "stored"
            nbytes = elements_moved(instr, is_flat=True) * instr.buffer.dtype.itemsize
            yield f"{instr.buffer.name}: {verb} {nbytes} bytes at a time"


def _describe_access(access: Instr, slopes: Slopes) -> str:
    """How far apart it is for neighbouring threads."""
    if access.op.effect is Effect.ATOMIC:
        return "atomic update"
    kind = "store" if access.op.effect is Effect.STORE else "load"
    if any(value.shape for value in (access, *access.args)):
        return f"{kind} of a tile"
    if access.buffer.space is Space.LOCAL:
        return kind
    stride = slopes.stride(access)
    if stride is None:
        return "scatter" if kind == "store" else "gather"
    if abs(stride) > 1:
        return f"strided {kind} (stride {stride})"
    return f"contiguous {kind}" if stride else f"{kind} of one element for neighbouring threads"
