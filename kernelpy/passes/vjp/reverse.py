"""Emits the derivative of a block: a replay of it, and then each statement's derivative, from last to first.

A branch or a loop is reversed from the state that the replay saved before it, so it is replayed once more for each
level that it is nested.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import use_counts
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Breakable,
    Buffer,
    Cell,
    For,
    Id,
    If,
    Instr,
    Loop,
    Param,
    Program,
    Space,
    Statement,
    Value,
    const,
    fixed_buffer,
)
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f32, f64
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.vjp.activity import Node
from kernelpy.passes.vjp.checkpoints import ReverseLoop
from kernelpy.passes.vjp.exits import LoopExit
from kernelpy.passes.vjp.fan_in import FEW_TERMS, Loops, most_iterations, with_loops
from kernelpy.passes.vjp.memory import Memory, linear_id
from kernelpy.passes.vjp.replay import Replay, State, stored_arrays
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.sums import add_compensated
from kernelpy.passes.vjp.terms import gradient_type, pull_back


class Reverse:
    def __init__(
        self,
        replay: Replay,
        request: Request,
        active: set[Node],
        records: Mapping[Breakable, LoopExit],
        assumptions: Assumptions,
    ) -> None:
        self.program: Program = replay.program
        self.replay, self.b, self.request, self.active, self.records = replay, replay.b, request, active, records
        self.varying = within_workgroup(self.program)
        self.memory = Memory(self.b, self.program, request, active, assumptions)
        self.sums: dict[Value, Value] = {}  # the gradient so far of a value that only its own block uses
        self.cells: dict[Node, Cell] = {}  # the gradient so far of a cell, or of a value that inner blocks use
        self.errors: dict[Node, Cell] = {}  # the rounding error in such a cell, if a long loop adds to it
        self.long_sums = _used_in_long_loops(self.program)

    def run(self) -> Block:
        scalars = [source for source in self.request.inputs if isinstance(source, Param) and source in self.active]
        for scalar in scalars:
            self.declare(scalar)
        self.block(self.program.body)
        for scalar in scalars:
            self.memory.add(scalar, (), self.b.read(self.cells[scalar]))
        return self.b.block

    def block(self, block: Block) -> None:
        replay = self.replay
        states: dict[Statement, State] = {}
        reverse_loops: dict[Statement, ReverseLoop] = {}
        last_store = {array: at for at, statement in enumerate(block) for array in stored_arrays([statement])}
        for at, statement in enumerate(block):
            if not isinstance(statement, Instr) and any(map(self.has_derivative, instructions([statement]))):
                states[statement] = replay.save(statement, [array for array, last in last_store.items() if last >= at])
            replay.statement(statement)
            if statement in states and isinstance(statement, For | Loop):
                reverse_loops[statement] = ReverseLoop(replay, statement, self.records[statement])
        replay.is_first_run = False

        used_within = use_counts(list(states))
        for instr in (statement for statement in block if isinstance(statement, Instr)):
            if instr.op is ops.DECLARE and instr.cell in self.active:
                self.declare(instr.cell)
            elif instr in used_within and instr in self.active:
                self.declare(instr)
        for statement in reversed(block):
            self.b.where = statement.where or self.b.where
            if isinstance(statement, Instr):
                self.b.fast = statement.fast
                self.instr(statement)
            elif statement in reverse_loops:
                reverse_loops[statement].run(states[statement], self.varying, self.block)
            elif isinstance(statement, If) and statement in states:
                self.branch(statement, states[statement])

    def branch(self, old: If, before: State) -> None:
        new = self.b.add(If(self.replay.value(old.condition)))
        for source, destination in ((old.then, new.then), (old.otherwise, new.otherwise)):
            with self.b.inside(destination):
                self.replay.restore(before)
                self.block(source)

    def has_derivative(self, instr: Instr) -> bool:
        is_needed_barrier = instr.op is ops.BARRIER and self.memory.needs_barriers
        return instr in self.active or instr.target in self.active or is_needed_barrier

    def instr(self, instr: Instr) -> None:
        if not self.has_derivative(instr):
            return
        b, op, target = self.b, instr.op, instr.target
        args = list(map(self.replay.value, instr.args))
        if op is ops.BARRIER:
            b.emit(op)
        elif isinstance(target, Cell) and op is not ops.READ:
            self.add(instr.args[0], b.read(self.cells[target]))
            b.write(self.cells[target], 0)
        elif isinstance(op, AtomicUpdate):
            self.update(instr, args)
        elif isinstance(target, Buffer) and op is not ops.LOAD:
            self.add(instr.args[-1], self.memory.take(instr, args[:-1]))
        elif (gradient := b.read(self.cells[instr]) if instr in self.cells else self.sums.pop(instr, None)) is None:
            return
        elif isinstance(target, Buffer):
            self.memory.add(target, args, gradient)
        elif isinstance(target, Cell):
            self.add(target, gradient)
        elif op is ops.GROUP_SCAN:
            self.add(instr.args[0], self.mirrored(b.emit(op, self.mirrored(gradient))))
        else:
            for arg, share in zip(instr.args, pull_back(b, op, gradient, self.replay.value(instr), args), strict=True):
                if share is not None:
                    self.add(arg, share)

    def update(self, instr: Instr, args: list[Value]) -> None:
        """The derivative of an atomic update of a shared array. `x[j] %= v` leaves the gradient as it is."""
        combine, (*index, operand) = instr.op.combine, args
        if combine in (ops.MUL, ops.DIV):
            self.memory.scale(instr.buffer, index, combine, operand)
        elif combine in (ops.ADD, ops.SUB):
            amount = self.b.cast(self.memory.take(instr, index), gradient_type(operand.dtype))
            self.add(instr.args[-1], amount if combine is ops.ADD else self.b.emit(ops.NEG, amount))

    def declare(self, node: Node) -> None:
        self.cells[node] = self.b.declare(f"d_{node.name}", const(gradient_type(node.dtype), 0))
        if node in self.long_sums and node.dtype is not f64:
            self.errors[node] = self.b.declare(f"error_{node.name}", const(f32, 0))

    def add(self, node: Node, amount: Value) -> None:
        b = self.b
        if node in self.errors:
            new_total, new_error = add_compensated(b, b.read(self.cells[node]), b.read(self.errors[node]), amount)
            b.write(self.cells[node], new_total)
            b.write(self.errors[node], new_error)
        elif node in self.cells:
            b.write(self.cells[node], b.emit(ops.ADD, b.read(self.cells[node]), amount))
        elif isinstance(node, Value) and node in self.active:
            total = self.sums[node] = b.emit(ops.ADD, self.sums[node], amount) if node in self.sums else amount
            if node.name and isinstance(total, Instr) and not total.name:
                total.name = f"d_{node.name}"

    def mirrored(self, value: Value) -> Value:
        """The value of the thread that is as far from the other end of the workgroup."""
        b, own, threads = self.b, linear_id(self.b, self.program, Id.LOCAL), math.prod(self.program.workgroup or ())
        mirror = fixed_buffer(value.dtype, "mirror", Space.SHARED, (threads,), own.dtype)
        b.emit(ops.BARRIER)
        b.emit(ops.STORE, own, value, target=mirror)
        b.emit(ops.BARRIER)
        return b.emit(ops.LOAD, b.emit(ops.SUB, threads - 1, own), target=mirror)


def _used_in_long_loops(program: Program) -> set[Value]:
    """The values that a thread may use very many times, for each time that it computes them."""
    around: dict[Value, Loops] = dict(with_loops(program.body))
    return {
        value
        for instr, loops in with_loops(program.body)
        for value in instr.args
        if math.prod(map(most_iterations, loops[len(around.get(value, ())) :])) > FEW_TERMS
    }
