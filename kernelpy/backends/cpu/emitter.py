"""Writes a kernel, with one schedule, as an LLVM module.

The grid is cut into *units* of work: workgroups if it has them, and otherwise vectors along a row. The module exports
`i32 run_units(arguments, status, first, last, worker)` for the thread pool, and `i32 run_all(arguments)`.
Both return a `Status`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu import instruction_set, polling, private_copies, subgroups
from kernelpy.backends.cpu.assembly import I32, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.dot_instructions import vector_unit
from kernelpy.backends.cpu.interrupts import Status
from kernelpy.backends.cpu.jit import SLP
from kernelpy.backends.cpu.lockstep import LockstepEmitter
from kernelpy.backends.cpu.machine import Machine, host
from kernelpy.backends.cpu.memory import CACHE_LINE, Scratch
from kernelpy.backends.cpu.outlining import outline
from kernelpy.backends.cpu.parts import MAX_WHOLE_COST, compile_cost
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.rows import RowEmitter, RowPlans
from kernelpy.backends.cpu.scheduling.packs import merge_into_packs
from kernelpy.backends.cpu.scheduling.schedule import Private, Schedule, is_along_lanes, slopes_along_loops
from kernelpy.backends.cpu.vectoriser import Context
from kernelpy.backends.cpu.workgroups import WorkgroupEmitter
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.reports import Site
from kernelpy.ir.names import Names
from kernelpy.ir.nodes import Param, Program, Space, Value, constants
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import loops
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Library, Stopping, Target
from kernelpy.passes.tiles.panel_lowering import to_panels


@dataclass(frozen=True)
class Emitted:
    text: str
    sites: Sequence[Site]
    width: int
    unit: tuple[int, ...]  # threads along each axis
    unpolled_work_per_unit: int
    has_long_loops: bool
    has_merge: bool

    def units(self, grid: Sequence[int]) -> int:
        return math.prod(-(-length // size) for length, size in zip(grid, self.unit, strict=True))


def source(translation: Translation) -> str:
    return emit(Schedule(translation.optimised), translation.library, host()).text


@cache
def target(machine: Machine, shuffle_width: int = 1, *, is_scalar: bool = False) -> Target:
    lower_tiles = partial(to_panels, unit=vector_unit(machine))
    is_legal = partial(instruction_set.is_legal, machine)
    return Target(is_legal, Stopping.WORKGROUP, False, lower_tiles, shuffle_width, has_wide_offsets=is_scalar)


def lowered(program: Program, library: Library, machine: Machine) -> Program:
    return program if program.flat else lower(program, target(machine, subgroups.shuffle_width(program)), library)


def emit(schedule: Schedule, library: Library, machine: Machine, explanation: Explanation | None = None) -> Emitted:
    plans, module = _plans(schedule, library, machine), Module()
    plan, program = plans.interior, plans.edges.program
    if program.workgroup:  # the last axis of one in lockstep is the vector, which the launch does not count
        unit = program.workgroup[: -1 if program.is_lockstep else None]
    else:
        lengths = dict(schedule.factors) | {schedule.order[-1]: plan.width if plan.threads_are_lanes else 1}
        unit = tuple(lengths.get(axis, 1) for axis in range(len(program.grid)))
    private = schedule.private_arrays
    is_long = plan.is_long and not schedule.split
    sites, heap_bytes = _define_body(module, schedule, plans, unit, is_long, explanation)
    _define_run_units(module, program, is_long, heap_bytes, private)
    _define_run_all(module, program.grid, unit)
    if schedule.vectorises_fields:
        module.definitions[SLP] = SLP
    if private:
        private_copies.define_merge(module, machine, program.slots, private)
    threads = math.prod(program.workgroup) if program.workgroup else unit[schedule.order[-1]]
    unpolled = threads * max(each.long_loops.work_outside for each in (plan, plans.edges))
    has_long_loops = any(each.long_loops.work_per_iteration for each in (plan, plans.edges))
    return Emitted(str(module), sites, plan.width, unit, unpolled, has_long_loops, bool(private))


def _may_merge_accesses(program: Program) -> bool:
    """For what gets no schedule: kernels with workgroups, and small launches, where complex arrays always gain.

    A pack cannot pass between the parts of a long kernel.
    """
    if program.workgroup is None:
        may_gain = any(array.is_complex for array in program.arrays)
    else:
        may_gain = program.workgroup[-1] > 1 and not program.is_lockstep
    return may_gain and compile_cost(program.body) < MAX_WHOLE_COST


def _plans(schedule: Schedule, library: Library, machine: Machine) -> RowPlans:
    general = lowered(schedule.general, library, machine)
    if not (split := schedule.split):
        last = len(general.grid) - 1
        if _may_merge_accesses(general):
            general = merge_into_packs(general, Slopes.across_threads(general, last))
        plan = Plan(general, machine, last)
        return RowPlans(plan, plan)
    axis = schedule.order[-1] if schedule.threads_are_lanes else None
    is_scalar = axis is None and not any(map(is_along_lanes, loops(split.interior.body)))
    interior = lower(split.interior, target(machine, is_scalar=is_scalar), library)
    slopes = slopes_along_loops(interior) if axis is None else Slopes.across_threads(interior, axis)
    return RowPlans(
        Plan(merge_into_packs(interior, slopes), machine, axis, schedule.width),
        Plan(general, machine, None) if split.has_scalar_edges else Plan(general, machine, axis, schedule.width),
        Plan(lowered(split.bounds, library, machine), machine, None),
        split.band and Plan(lowered(split.band.bounds, library, machine), machine, None),
    )


def _slot(f: Function, arguments: Operand, slot: int, type: Type) -> Operand:
    return f.load(type, f.offset(arguments, Type("i8"), I64.constant(SLOT_BYTES * slot)))


def _units_along(f: Function, arguments: Operand, grid: Sequence[Value], unit: Sequence[int]) -> list[Operand]:
    lengths = (
        _slot(f, arguments, length.slot, I64) if isinstance(length, Param) else I64.constant(*constants([length]))
        for length in grid[: len(unit)]
    )
    return [
        f.binary("udiv", f.binary("add", length, size - 1), size) for length, size in zip(lengths, unit, strict=True)
    ]


def _define_body(
    module: Module,
    schedule: Schedule,
    plans: RowPlans,
    unit: Sequence[int],
    is_long: bool,
    explanation: Explanation | None,
) -> tuple[list[Site], int]:
    """Runs the units from `first` to `last`; or only the first, if the kernel is long.

    Taking the arrays as parameters lets us tell LLVM that they do not alias.
    """
    f, program = Function(module), plans.edges.program
    arguments, status = f.parameter(PTR, "arguments", "noalias"), f.parameter(PTR, "status")
    budget, first, last = f.parameter(PTR, "budget", "noalias"), f.parameter(I64, "first"), f.parameter(I64, "last")
    scratch, written = Scratch(f, f.parameter(PTR, "heap", "noalias")), written_arrays(program.body)
    addresses = {a: f.parameter(PTR, a.name, "noalias" + " readonly" * (a not in written)) for a in program.arrays}
    copied = [private.array for private in schedule.private_arrays]
    own_arrays = program.arrays if schedule.has_one_worker else copied
    plain = [
        addresses[array] for array in buffers(program.body, Space.GLOBAL, Effect.ATOMIC) if schedule.has_one_worker
    ]
    context = Context(arguments, status, budget, scratch, addresses, own_arrays, plain, {}, explanation)
    counts = _units_along(f, arguments, program.grid, unit)
    emitter: RowEmitter | LockstepEmitter | WorkgroupEmitter
    if program.workgroup:
        emitter = (LockstepEmitter if program.is_lockstep else WorkgroupEmitter)(f, plans.interior, context)
    else:
        emitter, counts = RowEmitter(f, schedule, plans, context), [counts[axis] for axis in schedule.order]
    if is_long:
        emitter.run_unit(f.unravel(first, counts))
    elif isinstance(emitter, RowEmitter):
        emitter.run_units(first, last, counts)
    else:
        with f.repeat(first, last, "group") as group:
            emitter.run_unit(f.unravel(group, counts))
    f.end("ret void")
    outline(f, scratch.reserve)
    # LLVM would inline a short one anyway, but only after optimising it, and would then optimise it again.
    f.define("internal void", _body_name(program), "noinline" if is_long else "alwaysinline")
    return list(context.sites), scratch.heap_bytes


def _body_name(program: Program) -> str:
    return "kernel." + Names().fresh(program.name)


def _define_run_units(
    module: Module, program: Program, is_long: bool, heap_bytes: int, private: Sequence[Private]
) -> None:
    f = Function(module)
    arguments, status_at = f.parameter(PTR, "arguments"), f.parameter(PTR, "status")
    first, last, worker = (f.parameter(I64, name) for name in ("first", "last", "worker"))
    heap = f.call(PTR, "malloc", I64.constant(heap_bytes + CACHE_LINE)) if heap_bytes else PTR.constant("null")
    if heap_bytes:
        with f.unless(f.binary("icmp ne", heap, PTR.constant("null"))):
            f.end(f"ret i32 {Status.OUT_OF_MEMORY.value}")
    gap = f.binary("and", f.binary("sub", I64.constant(0), f.convert("ptrtoint", heap, "i64")), CACHE_LINE - 1)
    aligned = f.offset(heap, Type("i8"), gap)
    arrays = {array: _slot(f, arguments, array.slot, PTR) for array in program.arrays}
    if private:
        copies = private_copies.claim(f, arguments, program.slots, private, worker)
        arrays.update(zip((each.array for each in private), copies, strict=True))
    budget_at, done = f.slot(I64, "budget"), f.label("done")
    f.store(I64.constant(polling.WORK_BETWEEN_POLLS), budget_at)
    with f.repeat(first, last, "unit") if is_long else nullcontext(first) as unit:
        f.call(VOID, _body_name(program), arguments, status_at, budget_at, unit, last, aligned, *arrays.values())
        status = f.emit(I32, f"load atomic i32, {status_at} monotonic, align 4")
        f.leave_unless(f.binary("icmp eq", status, Status.DONE.value), done)
    f.start(done)
    if heap_bytes:
        f.call(VOID, "free", heap)
    f.end(f"ret {status}")
    f.define("i32", "run_units", "noinline")


def _define_run_all(module: Module, grid: Sequence[Value], unit: Sequence[int]) -> None:
    f = Function(module)
    arguments, status, total = f.parameter(PTR, "arguments"), f.slot(I32, "status"), I64.constant(1)
    f.store(I32.constant(Status.DONE.value), status)
    for count in _units_along(f, arguments, grid, unit):
        total = f.binary("mul", total, count)
    f.end(f"ret {f.call(I32, 'run_units', arguments, status, I64.constant(0), total, I64.constant(0))}")
    f.define("i32", "run_all")
