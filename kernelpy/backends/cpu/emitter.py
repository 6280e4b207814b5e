"""Writes a kernel as an LLVM module.

The grid is cut into *units* of work: workgroups if it has them, and otherwise chunks of a row. The module exports
`i32 run_units(arguments, status, first, last)` for the thread pool, and `i32 run_all(arguments)`.
Both return a `Status`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

from kernelpy.analysis.effects import written_arrays
from kernelpy.backends.cpu import instruction_set, polling, subgroups
from kernelpy.backends.cpu.assembly import I32, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.interrupts import Status
from kernelpy.backends.cpu.lockstep import LockstepEmitter
from kernelpy.backends.cpu.machine import Machine, host
from kernelpy.backends.cpu.memory import CACHE_LINE, Scratch
from kernelpy.backends.cpu.outlining import outline
from kernelpy.backends.cpu.plan import Plan, work_per_thread
from kernelpy.backends.cpu.rows import RowEmitter
from kernelpy.backends.cpu.vectoriser import Context
from kernelpy.backends.cpu.workgroups import WorkgroupEmitter
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.backends.reports import Site
from kernelpy.ir.names import Names
from kernelpy.ir.nodes import Program
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Stopping, Target
from kernelpy.passes.tiles.panel_products import to_panels


@dataclass(frozen=True)
class Emitted:
    text: str
    sites: Sequence[Site]
    unit: tuple[int, ...]  # threads along each axis
    work_per_thread: float
    unpolled_work_per_unit: int
    has_long_loops: bool

    def units(self, grid: Sequence[int]) -> int:
        return math.prod(-(-length // size) for length, size in zip(grid, self.unit, strict=True))


def source(translation: Translation) -> str:
    return emit(translation, host()).text


@cache
def target(machine: Machine, shuffle_width: int = 1) -> Target:
    lower_tiles = partial(to_panels, vector_bytes=machine.vector_bits // 8, registers=machine.vector_registers)
    return Target(partial(instruction_set.is_legal, machine), Stopping.WORKGROUP, False, lower_tiles, shuffle_width)


def emit(translation: Translation, machine: Machine) -> Emitted:
    shuffle_width = subgroups.shuffle_width(translation.optimised)
    program = lower(translation.optimised, target(machine, shuffle_width), translation.library)
    plan, module = Plan(program, machine), Module()
    unit = program.workgroup or (*(1 for _ in program.grid[1:]), plan.width)
    if program.is_lockstep:  # its last axis is the vector, which the launch does not count
        unit = unit[:-1]
    sites, heap_bytes = _define_body(module, plan, unit)
    _define_run_units(module, plan, heap_bytes)
    _define_run_all(module, unit)
    unpolled = math.prod(program.workgroup or unit) * plan.long_loops.work_outside
    has_long_loops = bool(plan.long_loops.work_per_iteration)
    return Emitted(str(module), sites, unit, work_per_thread(program.body), unpolled, has_long_loops)


def _slot(f: Function, arguments: Operand, slot: int, type: Type) -> Operand:
    return f.load(type, f.offset(arguments, Type("i8"), I64.constant(SLOT_BYTES * slot)))


def _units_along(f: Function, arguments: Operand, unit: Sequence[int]) -> list[Operand]:
    lengths = (_slot(f, arguments, axis, I64) for axis in range(len(unit)))
    return [
        f.binary("udiv", f.binary("add", length, size - 1), size) for length, size in zip(lengths, unit, strict=True)
    ]


def _define_body(module: Module, plan: Plan, unit: Sequence[int]) -> tuple[list[Site], int]:
    """Runs the units from `first` to `last`; or only the first, if the kernel is long.

    Taking the arrays as parameters lets us tell LLVM that they do not alias.
    """
    f, program = Function(module), plan.program
    arguments = f.parameter(PTR, "arguments", "noalias")
    context = Context(arguments, f.parameter(PTR, "status"), f.parameter(PTR, "budget", "noalias"))
    first, last = f.parameter(I64, "first"), f.parameter(I64, "last")
    scratch = Scratch(f, f.parameter(PTR, "heap", "noalias"))
    kind = LockstepEmitter if program.is_lockstep else WorkgroupEmitter if program.workgroup else RowEmitter
    emitter = kind(f, plan, context, scratch)
    written = written_arrays(program.body)
    for array in program.arrays:
        emitter.memory.addresses[array] = f.parameter(PTR, array.name, "noalias" + " readonly" * (array not in written))
    counts = _units_along(f, arguments, unit)
    if plan.is_long:
        emitter.run_unit(f.unravel(first, counts))
    else:
        emitter.run_units(first, last, counts)
    f.end("ret void")
    outline(f, scratch.reserve)
    f.define("internal void", _body_name(program), "noinline" * plan.is_long)
    return list(emitter.sites), scratch.heap_bytes


def _body_name(program: Program) -> str:
    return "kernel." + Names().fresh(program.name)


def _define_run_units(module: Module, plan: Plan, heap_bytes: int) -> None:
    f, program = Function(module), plan.program
    arguments, status_at = f.parameter(PTR, "arguments"), f.parameter(PTR, "status")
    first, last = f.parameter(I64, "first"), f.parameter(I64, "last")
    heap = f.call(PTR, "malloc", I64.constant(heap_bytes + CACHE_LINE)) if heap_bytes else PTR.constant("null")
    if heap_bytes:
        with f.unless(f.binary("icmp ne", heap, PTR.constant("null"))):
            f.end(f"ret i32 {Status.OUT_OF_MEMORY.value}")
    gap = f.binary("and", f.binary("sub", I64.constant(0), f.convert("ptrtoint", heap, "i64")), CACHE_LINE - 1)
    aligned = f.offset(heap, Type("i8"), gap)
    arrays = [_slot(f, arguments, array.slot, PTR) for array in program.arrays]
    budget_at, done = f.slot(I64, "budget"), f.label("done")
    f.store(I64.constant(polling.WORK_BETWEEN_POLLS), budget_at)
    with f.repeat(first, last, "unit") if plan.is_long else nullcontext(first) as unit:
        f.call(VOID, _body_name(program), arguments, status_at, budget_at, unit, last, aligned, *arrays)
        status = f.emit(I32, f"load atomic i32, {status_at} monotonic, align 4")
        f.leave_unless(f.binary("icmp eq", status, Status.DONE.value), done)
    f.start(done)
    if heap_bytes:
        f.call(VOID, "free", heap)
    f.end(f"ret {status}")
    f.define("i32", "run_units", "noinline")


def _define_run_all(module: Module, unit: Sequence[int]) -> None:
    f = Function(module)
    arguments, status, total = f.parameter(PTR, "arguments"), f.slot(I32, "status"), I64.constant(1)
    f.store(I32.constant(Status.DONE.value), status)
    for count in _units_along(f, arguments, unit):
        total = f.binary("mul", total, count)
    f.end(f"ret {f.call(I32, 'run_units', arguments, status, I64.constant(0), total)}")
    f.define("i32", "run_all")
