"""Emits a block for one chunk: as many neighbouring threads as a vector has lanes.

Uniform values and branches stay scalar. Both sides of a divergent branch run, under masks:

    if x[i] > 0: y[i] = 1   ->   mask = load <16 x float> > 0; if any(mask): masked store

Code is skipped when its mask is empty, so a scalar access always belongs to some real thread.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from kernelpy.analysis.effects import exited_regions
from kernelpy.backends.cpu import extrema, polling, rsqrt
from kernelpy.backends.cpu.assembly import I1, I32, I64, PTR, VOID, Function, Operand, Type
from kernelpy.backends.cpu.atomics import Atomics
from kernelpy.backends.cpu.instruction_set import constant, element, emit_op, stored_element
from kernelpy.backends.cpu.interrupts import REPORT, Status
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.memory import Memory, Scratch
from kernelpy.backends.cpu.parts import parts_of
from kernelpy.backends.cpu.plan import Plan
from kernelpy.backends.cpu.remarks import remark
from kernelpy.backends.cpu.scheduling.schedule import is_rare
from kernelpy.backends.cpu.subgroups import EXCHANGES, exchange
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.reports import Site, reported
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Buffer,
    Cell,
    Const,
    For,
    If,
    Instr,
    Param,
    Space,
    Value,
    constants,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import loops
from kernelpy.ir.types import PackType, bool_

LISTENER = "kernelpy_listener"  # the Python object that receives this kernel's reports
_MAX_UNSKIPPED_COST = 8


class Context(NamedTuple):
    """What all the code of one kernel shares."""

    arguments: Operand
    status: Operand  # of the launch
    budget: Operand  # of the system thread
    scratch: Scratch
    addresses: dict[Buffer, Operand]
    own_arrays: Container[Buffer]  # no other worker updates what is at their addresses
    plainly_updated: Sequence[Operand]  # the addresses of the user's own arrays among those, if they have atomics
    sites: dict[Site, int]
    explanation: Explanation | None

    def quiet(self) -> Context:
        """For code that seldom runs, which has its own local arrays."""
        arrays = {array: at for array, at in self.addresses.items() if array.space is Space.GLOBAL}
        return self._replace(addresses=arrays, explanation=None)


@dataclass
class _Loop:
    end: str
    running: Operand | None  # where the mask of lanes that are still in it is kept; None if they leave together


class Vectoriser:
    def __init__(self, f: Function, plan: Plan, context: Context) -> None:
        self.f = f
        self.plan = plan
        self.arguments, self.status = context.arguments, context.status
        self.sites, self.explanation = context.sites, context.explanation
        self.budget = polling.PollBudget(f, context.budget, context.arguments, context.status, context.plainly_updated)
        self.lanes = LaneArithmetic(f, plan.width)
        self.memory = Memory(self.lanes, plan.machine, context.addresses, threads_are_lanes=plan.threads_are_lanes)
        self.atomics = Atomics(self.memory, context.own_arrays)
        self.mask: Operand | None = None  # None while all lanes are on
        self.values: dict[Value, Lanes] = {}
        self.packs: dict[Value, list[Lanes]] = {}
        self.cells: dict[Cell, Operand] = {}
        self.whole_mask: dict[Cell, Operand | None] = {}  # the lanes that can ever read each cell
        self.first_stride: dict[Cell, int] = {}
        self.loops: dict[Breakable, _Loop] = {}
        self.charges_after: dict[If, Breakable] = {}

    def value(self, value: Value) -> Lanes:
        if isinstance(value, Const):
            return Lanes.uniform(constant(value))
        if isinstance(value, Param) and value not in self.values:
            f, stored = self.f, Type(stored_element(value.dtype))
            address = f.at_entry(
                self.arguments.type, f"getelementptr i8, {self.arguments}, i64 {SLOT_BYTES * value.slot}", ""
            )
            scalar = f.at_entry(stored, f"load {stored}, {address}, align 1", value.name)
            self.values[value] = Lanes.uniform(
                f.at_entry(I1, f"icmp ne {scalar}, 0", "") if value.dtype is bool_ else scalar
            )
        return self.values[value]

    def vector(self, value: Value) -> Operand:
        return self.lanes.vector(self.value(value))

    def mask_vector(self) -> Operand:
        return self.mask or Type("i1", self.plan.width).constant("true")

    # Control flow

    def parts(self, block: Block) -> Iterator[Block]:
        """Cuts a long block up. What is emitted for each part becomes a function."""
        parts = parts_of(block)
        for part in parts:
            with self.f.apart() if len(parts) > 1 else nullcontext():
                yield part

    def block(self, block: Block) -> None:
        f, outer, end = self.f, self.mask, ""
        for statement in chain.from_iterable(self.parts(block)):
            if isinstance(statement, Instr):
                f.hint = statement.name
                self.instr(statement)
                f.hint = ""
            elif isinstance(statement, If):
                self.branch(statement)
                for running in (self.loops[loop].running for loop in exited_regions(statement)):
                    if running is not None and statement is not block[-1]:
                        self.mask = f.binary("and", self.mask_vector(), f.load(Type("i1", self.plan.width), running))
                        end = end or f.label("end_block")
                        f.leave_unless(f.any(self.mask), end)
                if statement in self.charges_after:
                    self.budget.charge(self.work_per_iteration(self.charges_after[statement]))
            elif isinstance(statement, Break):
                self.leave(self.loops[statement.target])
            else:
                self.loop(statement)
        if end:
            f.start(end)
        self.mask = outer

    def branch(self, branch: If) -> None:
        f, outer = self.f, self.mask
        if branch not in self.plan.divergence:
            then, otherwise, end = f.label("then"), f.label("else"), f.label("end_if")
            f.branch(self.value(branch.condition).scalar, then, otherwise, likely=is_rare(branch.otherwise))
            explanation = self.explanation
            for label, side in ((then, branch.then), (otherwise, branch.otherwise)):
                f.start(label)
                self.explanation = None if is_rare(side) else explanation
                with f.not_unrolled() if is_rare(side) else nullcontext():
                    self.block(side)
                f.jump(end)
            self.explanation = explanation
            f.start(end)
            return
        if self.explanation and loops([branch]):
            self.explanation.remark(branch.where, "branch: all the lanes wait for any that takes it")
        condition = self.vector(branch.condition)
        for side in filter(None, (branch.then, branch.otherwise)):
            self.mask = f.both(outer, condition if side is branch.then else f.invert(condition))
            with nullcontext() if _is_cheaper_than_a_jump(side) else f.when(f.any(self.mask_vector())):
                self.block(side)
        self.mask = outer

    def leave(self, loop: _Loop) -> None:
        f, mask = self.f, self.mask_vector()
        if loop.running is None:
            f.jump(loop.end)
        else:
            f.store(f.binary("and", f.load(mask.type, loop.running), f.invert(mask)), loop.running)

    def loop(self, loop: Breakable) -> None:
        f, outer, masks = self.f, self.mask, Type("i1", self.plan.width)
        top = f.label("loop")
        state = self.loops[loop] = _Loop(
            f.label("end_loop"), f.slot(masks, "running") if loop in self.plan.divergence else None
        )
        if state.running is not None:
            f.store(self.mask_vector(), state.running)
        elif isinstance(loop, For) and loop in self.plan.long_loops and polling.can_strip_mine(loop):
            return self.strip_mined(loop, state.end)
        if isinstance(loop, For):
            zero = Type(element(loop.index.dtype)).constant(0)
            counter = f.slot(zero.type, "iterations")
            f.store(zero, counter)
        f.start(top)
        if state.running is not None:
            self.mask = f.load(masks, state.running)
        if isinstance(loop, For):
            iterations = f.load(zero.type, counter)  # the lanes share this, even if they start apart
            f.store(f.binary("add", iterations, 1), counter)
            self.values[loop.index] = self.lanes.shifted(self.value(loop.start), iterations)
            self.stop_at_end(loop, state)
        elif state.running is not None:
            f.leave_unless(f.any(self.mask_vector()), state.end)
        if loop in self.plan.long_loops:
            if test := polling.exit_test(loop):
                self.charges_after[test] = loop
            else:
                self.budget.charge(self.work_per_iteration(loop))
        self.block(loop.body)
        f.go_back(top)
        f.start(state.end)
        self.mask = outer

    def strip_mined(self, loop: For, end: str) -> None:
        f, dtype, start, stop = self.f, loop.index.dtype, self.value(loop.start).scalar, self.value(loop.stop).scalar
        counter, strip, top, end_strip = f.slot(start.type, "index"), *map(f.label, ("strip", "loop", "end_strip"))
        f.store(start, counter)
        f.leave_unless(emit_op(f, ops.LT, (start, stop), dtype, bool_), end)
        f.start(strip)
        limit = self.budget.strip(f.load(start.type, counter), stop, self.work_per_iteration(loop))
        f.start(top)
        index = f.load(start.type, counter)
        self.values[loop.index] = Lanes.uniform(index)
        self.block(loop.body)
        following = f.binary("add nsw" if dtype.kind == "i" else "add nuw", index, 1)
        f.store(following, counter)
        f.go_back(top, f.binary("icmp ne", following, limit), end_strip)
        f.start(end_strip)
        f.branch(f.binary("icmp eq", limit, stop), end, strip, likely=True)
        f.start(end)

    def work_per_iteration(self, loop: Breakable) -> int:
        return self.plan.width * self.plan.long_loops.work_per_iteration[loop]

    def stop_at_end(self, loop: For, state: _Loop) -> None:
        f, dtype = self.f, loop.index.dtype
        if state.running is None:
            ends = self.value(loop.index).scalar, self.value(loop.stop).scalar
            f.leave_unless(emit_op(f, ops.LT, ends, dtype, bool_), state.end)
            return
        is_inside = emit_op(f, ops.LT, (self.vector(loop.index), self.vector(loop.stop)), dtype, bool_)
        self.mask = f.binary("and", self.mask_vector(), is_inside)
        f.store(self.mask, state.running)
        f.leave_unless(f.any(self.mask), state.end)

    # Instructions

    def instr(self, instr: Instr) -> None:
        if instr.op is ops.UNPACK:
            self.values[instr] = self.packs[instr.args[0]][constants(instr.args[1:])[0]]
            return
        op, args = instr.op, [self.value(arg) for arg in instr.args]
        if self.explanation:
            remark(self.explanation, instr, args, self.atomics)
        if op.effect is Effect.NONE:
            self.values[instr] = self.compute(instr, args)
        elif op is ops.READ:
            self.values[instr] = self.read(instr)
        elif op.effect is Effect.CELL:
            self.write(instr, args[0])
        elif op is ops.LOAD:
            self.values[instr] = self.memory.load(instr.buffer, args[0], self.mask)
        elif op is ops.STORE:
            self.memory.store(instr.buffer, args[0], args[1], self.mask)
        elif op is ops.LOAD_PACK:
            assert isinstance(instr.dtype, PackType)
            self.packs[instr] = self.memory.load_pack(instr.buffer, args[0], instr.dtype.count, self.mask)
        elif op is ops.STORE_PACK:
            self.memory.store_pack(instr.buffer, args[0], args[1:], self.mask)
        elif op.effect is Effect.ATOMIC and instr not in self.plan.divergence:
            self.values[instr] = self.atomics.apply_once(instr, args)
        elif op.effect is Effect.ATOMIC:
            self.values[instr] = self.atomics.apply(instr, args, self.mask, is_used=instr in self.plan.uses)
        elif op in EXCHANGES:
            self.values[instr] = Lanes(exchange(self.f, op, *map(self.lanes.vector, args)))
        elif op is ops.CHECK:
            self.check(instr, args[0], args[1:])
        else:
            assert op is ops.REPORT
            with self.lanes.each_lane(args, self.mask) as (_, scalars):
                self.report(instr, scalars)

    def compute(self, instr: Instr, args: Sequence[Lanes]) -> Lanes:
        radicand = rsqrt.radicand(instr, self.plan.machine, self.plan.width)
        if radicand is not None and args[0].is_uniform and not args[1].is_uniform:
            return rsqrt.over_sqrt(self.plan.machine, self.lanes, args[0].scalar, self.value(radicand))
        if extrema.is_extremum(instr, self.plan.machine):
            is_uniform = all(arg.is_uniform for arg in args)
            a, b = (arg.scalar if is_uniform else self.lanes.vector(arg) for arg in args)
            result = extrema.emit_extremum(self.f, instr, a, b)
            return Lanes.uniform(result) if is_uniform else Lanes(result)
        is_index, may_put_off = instr in self.plan.indices, instr in self.plan.looped
        return self.lanes.apply(instr, args, self.mask, is_index=is_index, may_put_off=may_put_off)

    def cell_type(self, cell: Cell) -> Type:
        return Type(element(cell.dtype), self.plan.width if cell in self.plan.divergence else 0)

    def read(self, instr: Instr) -> Lanes:
        held = self.f.load(self.cell_type(instr.cell), self.cells[instr.cell])
        if not held.type.width:
            return Lanes.uniform(held)
        # An index that starts as an affine index, as in a grid-stride loop, usually stays one.
        is_likely_affine = instr in self.plan.indices and self.first_stride.get(instr.cell) == 1
        return self.lanes.speculated(held, 1) if is_likely_affine else Lanes(held)

    def write(self, instr: Instr, value: Lanes) -> None:
        f, cell = self.f, instr.cell
        type = self.cell_type(cell)
        if instr.op is ops.DECLARE:
            self.cells[cell], self.whole_mask[cell] = f.slot(type, cell.name), self.mask
            self.first_stride[cell] = value.stride
        new = self.lanes.vector(value) if type.width else value.scalar
        if type.width and self.mask and self.mask != self.whole_mask[cell] and instr not in self.plan.unmasked_writes:
            new = f.select(self.mask, new, f.load(type, self.cells[cell]))
        f.store(new, self.cells[cell])

    def needed_before(self, check: Instr) -> list[Instr]:
        return self.plan.needed_before[check]

    def check(self, instr: Instr, holds: Lanes, details: Sequence[Lanes]) -> None:
        f = self.f

        def fail(scalars: Sequence[Operand]) -> None:
            self.report(instr, scalars)
            f.end("ret void")

        for value in filter(None, map(self.values.get, self.needed_before(instr))):
            if value.base is None and value.vector is not None and value.vector.type.element != "i1":
                f.keep_alive(value.vector)
        surely = holds.base and f.both(holds.guard, holds.base)
        with f.unless(surely) if surely else nullcontext():
            failing = self.mask if holds.is_uniform else f.both(self.mask, f.invert(self.lanes.vector(holds)))
            with nullcontext() if holds.is_uniform or failing is None else f.unless(f.invert(f.any(failing))):
                lane = self.lanes.first_lane(failing)
                fail([self.lanes.lane(detail, lane) for detail in details])

    def report(self, instr: Instr, scalars: Sequence[Operand]) -> None:
        f = self.f
        site = self.sites.setdefault(Site.of(self.plan.program.name, instr), len(self.sites))
        words = []
        for value, scalar in zip(reported(instr), scalars, strict=True):
            bits = f.convert("bitcast", scalar, f"i{value.dtype.bits}") if value.dtype.is_float else scalar
            words.append(f.convert("zext", bits, "i64"))
        reporter = _reporter(f, len(words), is_fault=instr.op is ops.CHECK)
        call = partial(f.call, VOID) if instr.op is ops.CHECK else self.budget.call_python
        call(reporter, self.arguments, self.status, I32.constant(site), *words)


def _reporter(caller: Function, count: int, *, is_fault: bool) -> str:
    """The name of a function that passes `count` values to the host, which keeps each check's code short."""
    name = f"{'fault' if is_fault else 'report'}.{count}"
    if name not in caller.module.definitions:
        f = Function(caller.module)
        block, status, site = f.parameter(PTR, "arguments"), f.parameter(PTR, "status"), f.parameter(I32, "site")
        words = f.slot(f"[{count + 1} x i64]")
        for position in range(count):
            f.store(f.parameter(I64, "value"), f.offset(words, I64, I32.constant(position)))
        f.module.definitions[LISTENER] = f"@{LISTENER} = external global i8"
        f.call(VOID, REPORT, Operand(PTR, f"@{LISTENER}"), block, status, site, words)
        if is_fault:
            f.emit(I32, f"atomicrmw or {status}, i32 {Status.FAULTED.value} monotonic")
        f.end("ret void")
        f.define("internal void", name, "cold noinline nomerge")
    return name


def _is_cheaper_than_a_jump(block: Block) -> bool:
    """Whether `block` is short, and harmless under an empty mask."""
    instrs = [statement for statement in block if isinstance(statement, Instr)]
    return (
        len(instrs) + isinstance(block[-1], Break) == len(block)
        and all(instr.op.effect in (Effect.NONE, Effect.CELL) and not instr.op.partial for instr in instrs)
        and sum(instr.op.cost for instr in instrs) <= _MAX_UNSKIPPED_COST
    )
