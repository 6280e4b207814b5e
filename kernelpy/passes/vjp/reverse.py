"""Emits the derivative of a block: a replay of it, and then each statement's derivative, from last to first.

A branch or a loop is reversed from the state that the replay saved before it, so it is replayed once more for each
level that it is nested.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

from kernelpy.analysis.effects import use_counts
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Breakable,
    Cell,
    For,
    If,
    Instr,
    Loop,
    Param,
    Program,
    Statement,
    Value,
)
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f64
from kernelpy.passes.vjp.activity import Node
from kernelpy.passes.vjp.checkpoints import ReverseLoop
from kernelpy.passes.vjp.exits import LoopExit
from kernelpy.passes.vjp.fan_in import FEW_TERMS, Iterations, Loops, most_iterations, with_loops
from kernelpy.passes.vjp.replay import Replay, State, stored_arrays
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.sums import add_compensated


class Reverse(ABC):
    def __init__(
        self,
        replay: Replay,
        request: Request,
        active: set[Node],
        records: Mapping[Breakable, LoopExit],
        iterations: Iterations = most_iterations,
    ) -> None:
        self.program: Program = replay.program
        self.replay, self.b, self.request, self.active, self.records = replay, replay.b, request, active, records
        self.varying = within_workgroup(self.program)
        self.sums: dict[Value, Value] = {}  # the gradient so far of a value that only its own block uses
        self.cells: dict[Node, Cell] = {}  # the gradient so far of a cell, or of a value that inner blocks use
        self.errors: dict[Node, Cell] = {}  # the rounding error in a gradient's cell, if a long loop adds to it
        self.long_sums = _used_in_long_loops(self.program, iterations)

    @abstractmethod
    def instr(self, instr: Instr, args: list[Value]) -> None:
        """Emits the derivative of an instruction that has one. `args` are its replayed operands."""

    @abstractmethod
    def zero(self, node: Node) -> Value:
        """Of the type and the shape of its gradient."""

    @abstractmethod
    def add_to_argument(self, scalar: Param, amount: Value) -> None: ...

    def run(self) -> Block:
        scalars = [source for source in self.request.inputs if isinstance(source, Param) and source in self.active]
        for scalar in scalars:
            self.declare(scalar)
        self.block(self.program.body)
        for scalar in scalars:
            self.add_to_argument(scalar, self.b.read(self.cells[scalar]))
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
                if self.has_derivative(statement):
                    self.instr(statement, list(map(replay.value, statement.args)))
            elif statement in reverse_loops:
                self.loop(reverse_loops[statement], states[statement])
            elif isinstance(statement, If) and statement in states:
                self.branch(statement, states[statement])

    def branch(self, old: If, before: State) -> None:
        new = self.b.add(If(self.replay.value(old.condition)))
        for source, destination in ((old.then, new.then), (old.otherwise, new.otherwise)):
            with self.b.inside(destination):
                self.replay.restore(before)
                self.block(source)

    def loop(self, loop: ReverseLoop, before: State) -> None:
        loop.run(before, self.varying, self.block)

    def has_derivative(self, instr: Instr) -> bool:
        return instr in self.active or instr.target in self.active

    def gradient(self, instr: Instr) -> Value | None:
        """The whole gradient of its result, once all that uses it has been reversed."""
        return self.b.read(self.cells[instr]) if instr in self.cells else self.sums.pop(instr, None)

    def declare(self, node: Node) -> None:
        zero = self.zero(node)
        self.cells[node] = self.b.declare(f"d_{node.name}", zero, zero.shape)
        if node in self.long_sums and node.dtype is not f64:
            self.errors[node] = self.b.declare(f"error_{node.name}", zero, zero.shape)

    def add(self, node: Node, amount: Value, *, may_compensate: bool = True) -> None:
        b = self.b
        if node in self.errors and may_compensate:
            new_total, new_error = add_compensated(b, b.read(self.cells[node]), b.read(self.errors[node]), amount)
            b.write(self.cells[node], new_total)
            b.write(self.errors[node], new_error)
        elif node in self.cells:
            b.write(self.cells[node], b.emit(ops.ADD, b.read(self.cells[node]), amount))
        elif isinstance(node, Value) and node in self.active:
            total = self.sums[node] = b.emit(ops.ADD, self.sums[node], amount) if node in self.sums else amount
            if node.name and isinstance(total, Instr) and not total.name:
                total.name = f"d_{node.name}"


def _used_in_long_loops(program: Program, iterations: Iterations) -> set[Value]:
    """The values that a thread may use very many times, for each time that it computes them."""
    around: dict[Value, Loops] = dict(with_loops(program.body))
    return {
        value
        for instr, loops in with_loops(program.body)
        for value in instr.args
        if math.prod(map(iterations, loops[len(around.get(value, ())) :])) > FEW_TERMS
    }
