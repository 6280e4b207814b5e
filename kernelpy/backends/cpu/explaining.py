"""Says what a schedule does, for `Kernel.explain`. The emitter adds a remark for each access and check."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kernelpy.analysis.effects import memory_bytes
from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.dot_instructions import vector_unit
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.kernel import CpuKernel
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.scheduling.schedule import COPY_ROW, Schedule, is_along_lanes, is_rare, takes_turns
from kernelpy.backends.device import Translation
from kernelpy.backends.explanation import Explanation
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Const, For, If, Instr, Loop, Space
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import blocks, instructions, loops
from kernelpy.passes.tiles.panel_lowering import dot_instructions_used
from kernelpy.passes.tiles.rules import has_tiles


def explain(kernel: CpuKernel, translation: Translation, block: bytes, grid: tuple[int, ...]) -> Explanation:
    candidate, machine, workers = kernel.choice(block, grid), kernel.machine, kernel.workers
    schedule, explanation = candidate.schedule, Explanation()
    kept = {loop.where for loop in loops(schedule.main.body)}
    for loop in loops(translation.optimised.body):
        explanation.remark(loop.where, None if loop.where in kept else "loop: unrolled")
    _remark_on_loops(schedule.main.body, explanation, "across the threads" if schedule.threads_are_lanes else None)
    for instr in instructions(translation.optimised.body):
        explanation.remark(instr.where, None)
    if has_tiles(translation.optimised):
        for product, dot in dot_instructions_used(translation.optimised, vector_unit(machine)).items():
            how = dot.describe(Dot.of(product.args)) if dot else "vector multiply-adds"
            explanation.remark(product.where, f"product: by {how}")
    emitted = emit(schedule, translation.library, machine, explanation)
    division = kernel.divide(candidate, emitted, block, grid)
    used = min(workers, division.units) if division.is_shared else 1
    explanation.summary += [*_layout(schedule, emitted.width), f"workers: {used} of {workers}"]
    explanation.summary += [
        f"{array.name}: a copy for each worker, merged at the end" for array, _ in schedule.private_arrays
    ]
    explanation.summary.append(_resources(emitted.text, machine))
    if shared := memory_bytes(translation.optimised.body, Space.SHARED):
        explanation.summary.append(f"shared memory: {shared} bytes")
    return explanation


def _layout(schedule: Schedule, width: int) -> Iterator[str]:
    for new, (axis, row) in enumerate(schedule.folds, len(schedule.general.grid) - len(schedule.folds)):
        yield f"axis {axis}: folded into rows of {row.value if isinstance(row, Const) else row.name}, along axis {new}"
    if schedule.general.is_lockstep:
        yield f"vectors: {width} lanes, along the rows of each tile"
    elif schedule.threads_are_lanes:
        yield f"vectors: {width} lanes, across the threads along axis {schedule.order[-1]}"
    else:
        short = "short ones, for neighbouring fields" if schedule.vectorises_fields else "none"
        yield f"vectors: {f'{width} lanes, along loops' if width > 1 else short}; threads run one at a time"
    for axis, count in schedule.factors:
        yield f"axis {axis}: each lane loops over {count} threads"
    if schedule.split:
        yield "checks: any that only the edges of the grid need are not listed"
    if narrow := {i.dtype.bits for i in instructions(schedule.main.body) if _is_narrow_arithmetic(i)}:
        yield f"integers: some arithmetic in lanes of {min(narrow)} bits"


def _is_narrow_arithmetic(instr: Instr) -> bool:
    return instr.op in (ops.ADD, ops.SUB, ops.MUL) and instr.dtype.is_integer and instr.dtype.bits <= 16


def _remark_on_loops(block: Block, explanation: Explanation, lanes: str | None) -> None:
    for statement in block:
        inner_lanes = None if takes_turns(statement) else "along an outer loop" if is_along_lanes(statement) else lanes
        if isinstance(statement, For) and is_along_lanes(statement):
            sums = (i for i in instructions(statement.body) if i.op.effect is Effect.ATOMIC and i.op.combine is ops.ADD)
            in_order = any(instr.dtype.is_float and not instr.fast for instr in sums)
            order = "; its float sum is added in order, which fast_math=True would lift" * in_order
            explanation.remark(statement.where, f"loop: lanes along it{order}")
        elif isinstance(statement, For | Loop):
            explanation.remark(statement.where, f"loop: lanes {lanes}" if lanes else "loop: scalar code")
        elif (
            isinstance(statement, Instr)
            and statement.op in (ops.PLACE, COPY_ROW)
            and statement.buffer.space is Space.GLOBAL
        ):
            explanation.remark_on_access(statement, "rows are transposed through a local array", covers_the_line=True)
        elif isinstance(statement, If) and not statement.then and is_rare(statement.otherwise):
            for check in (instr for instr in instructions(statement.otherwise) if instr.op is ops.CHECK):
                explanation.remark_on_check(check)
        for inner in blocks(statement):
            if not (isinstance(statement, If) and is_rare(inner)):
                _remark_on_loops(inner, explanation, inner_lanes)


def _resources(text: str, machine: Machine) -> str:
    code = jit.assembly(text, machine)
    registers = set(re.findall(r"\b[qvsd](\d+)\b" if machine.is_arm else r"%[xyz]mm(\d+)", code))
    spills = sum(int(size) >= 16 for size in re.findall(r"(\d+)-byte (?:Folded )?Spill", code))
    return f"registers: {len(registers)} of {machine.vector_registers} for vectors; spills of vectors: {spills}"
