"""Writes a kernel as an LLVM module.

The grid is cut into *units*: workgroups, or else the chunks of each row. The module exports
`i32 run_units(arguments, faulted, first, last)` for the thread pool, and `i32 run_all(arguments)`.
Both return a `Status`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.backends.cpu import spellings
from kernelpy.backends.cpu.assembly import I32, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.chunks import ChunkEmitter
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.machine import Machine, host
from kernelpy.backends.cpu.memory import Scratch
from kernelpy.backends.cpu.plan import Plan, work_per_thread
from kernelpy.backends.cpu.workgroups import WorkgroupEmitter
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.backends.reports import Site
from kernelpy.ir.names import Names
from kernelpy.ir.nodes import Id, Program, Space, position, walk
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Stopping, Target

_MAX_DUPLICATED = 150  # statements; a longer body gets no second copy without masks


class Status(enum.IntEnum):
    DONE = 0
    FAULTED = 1
    OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Emitted:
    text: str
    sites: Sequence[Site]
    unit: tuple[int, ...]  # threads along each axis
    work_per_thread: float

    def units(self, grid: Sequence[int]) -> int:
        return math.prod(-(-length // size) for length, size in zip(grid, self.unit, strict=True))


def source(translation: Translation) -> str:
    return emit(translation, host()).text


@cache
def target(machine: Machine) -> Target:
    return Target(partial(spellings.spells, machine), Stopping.WORKGROUP, is_gpu=False)


def emit(translation: Translation, machine: Machine) -> Emitted:
    program = lower(translation.optimised, target(machine), translation.library)
    plan, module = Plan(program, machine), Module()
    unit = program.workgroup or (*(1 for _ in program.grid[1:]), plan.width)
    sites, heap_bytes = _define_body(module, plan, unit)
    _define_run_units(module, program, heap_bytes)
    _define_run_all(module, unit)
    return Emitted(str(module), sites, unit, work_per_thread(program.body))


def _slot(f: Function, arguments: Operand, slot: int, type: Type) -> Operand:
    return f.load(type, f.offset(arguments, Type("i8"), I64.constant(SLOT_BYTES * slot)))


def _units_along(f: Function, arguments: Operand, unit: Sequence[int]) -> list[Operand]:
    lengths = (_slot(f, arguments, axis, I64) for axis in range(len(unit)))
    return [
        f.binary("udiv", f.binary("add", length, size - 1), size) for length, size in zip(lengths, unit, strict=True)
    ]


def _define_body(module: Module, plan: Plan, unit: Sequence[int]) -> tuple[list[Site], int]:
    """Taking the arrays as parameters lets us tell LLVM that they do not alias."""
    f, program = Function(module), plan.program
    arguments, faulted = f.parameter(PTR, "arguments", "noalias"), f.parameter(PTR, "faulted")
    first, last = f.parameter(I64, "first"), f.parameter(I64, "last")
    scratch = Scratch(f, f.parameter(PTR, "heap", "noalias"))
    emitter = (
        WorkgroupEmitter(f, plan, arguments, faulted, scratch)
        if program.workgroup
        else ChunkEmitter(f, plan, arguments, faulted)
    )
    written = written_arrays(program.body)
    for array in program.arrays:
        emitter.memory.addresses[array] = f.parameter(PTR, array.name, "noalias" + " readonly" * (array not in written))
    counts, index_type = _units_along(f, arguments, unit), spellings.element(program.grid[0].dtype)
    if isinstance(emitter, WorkgroupEmitter):
        with f.repeat(first, last, "group") as group:
            emitter.run([f.convert("trunc", index, index_type) for index in f.unravel(group, counts)])
    else:
        for array in buffers(program.body, Space.LOCAL):
            emitter.memory.addresses[array] = scratch.reserve(
                plan.width * array.size * array.dtype.itemsize, array.name
            )
        _walk_rows(emitter, first, last, counts)
    f.end("ret void")
    f.define("internal void", _body_name(program))
    return list(emitter.sites), scratch.heap_bytes


def _walk_rows(emitter: ChunkEmitter, first: Operand, last: Operand, counts: Sequence[Operand]) -> None:
    f, program, width = emitter.f, emitter.plan.program, emitter.plan.width
    dtype, per_row = program.grid[0].dtype, counts[-1]
    length = _slot(f, emitter.arguments, len(counts) - 1, I64)

    def place(axis: int, index: Operand, stride: int = 0) -> None:
        f.hint = f"global_id{axis}"
        emitter.values[position(Id.GLOBAL, axis, dtype, None)] = Lanes(
            None, f.convert("trunc nuw nsw", index, spellings.element(dtype)), stride
        )
        f.hint = ""

    def run_chunks(start: Operand, stop: Operand, *, masked: bool) -> None:
        with f.when(f.binary("icmp slt", start, stop)), f.repeat(start, stop, "chunk") as chunk:
            column = f.binary("mul nuw nsw", chunk, width)
            place(len(counts) - 1, column, stride=1)
            emitter.mask = emitter.lanes.leading_mask(f.binary("sub", length, column)) if masked else None
            emitter.block(program.body)

    end_row = f.binary("udiv", f.binary("add", last, f.binary("sub", per_row, 1)), per_row)
    with f.repeat(f.binary("udiv", first, per_row), end_row, "row") as row:
        for axis, index in enumerate(f.unravel(row, counts[:-1])):
            place(axis, index)
        before = f.binary("mul", row, per_row)
        start = f.intrinsic("smax", f.binary("sub", first, before), I64.constant(0))
        stop = f.intrinsic("smin", f.binary("sub", last, before), per_row)
        if sum(1 for _ in walk(program.body)) <= _MAX_DUPLICATED or emitter.plan.machine.vector_bits < 512:
            whole = f.intrinsic("smin", stop, f.binary("udiv", length, width))
            run_chunks(start, whole, masked=False)
            start = f.intrinsic("smax", start, whole)
        run_chunks(start, stop, masked=True)


def _body_name(program: Program) -> str:
    return "kernel." + Names().fresh(program.name)


def _define_run_units(module: Module, program: Program, heap_bytes: int) -> None:
    f = Function(module)
    arguments, faulted = f.parameter(PTR, "arguments"), f.parameter(PTR, "faulted")
    first, last = f.parameter(I64, "first"), f.parameter(I64, "last")
    heap = f.call(PTR, "malloc", I64.constant(heap_bytes)) if heap_bytes else PTR.constant("null")
    if heap_bytes:
        with f.unless(f.binary("icmp ne", heap, PTR.constant("null"))):
            f.end(f"ret i32 {Status.OUT_OF_MEMORY.value}")
    arrays = [_slot(f, arguments, array.slot, PTR) for array in program.arrays]
    f.call(VOID, _body_name(program), arguments, faulted, first, last, heap, *arrays)
    if heap_bytes:
        f.call(VOID, "free", heap)
    f.end(f"ret {f.emit(I32, f'load atomic i32, {faulted} monotonic, align 4')}")
    f.define("i32", "run_units", "noinline")


def _define_run_all(module: Module, unit: Sequence[int]) -> None:
    f = Function(module)
    arguments, faulted, total = f.parameter(PTR, "arguments"), f.slot(I32, "faulted"), I64.constant(1)
    f.store(I32.constant(0), faulted)
    for count in _units_along(f, arguments, unit):
        total = f.binary("mul", total, count)
    f.end(f"ret {f.call(I32, 'run_units', arguments, faulted, I64.constant(0), total)}")
    f.define("i32", "run_all")
