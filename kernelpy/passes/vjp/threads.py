"""The derivative of each instruction of a kernel without tiles."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Breakable,
    Buffer,
    Cell,
    Id,
    Instr,
    Param,
    Space,
    Value,
    const,
    fixed_buffer,
)
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.vjp.activity import Node
from kernelpy.passes.vjp.exits import LoopExit
from kernelpy.passes.vjp.memory import Memory, linear_id
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.reverse import Reverse
from kernelpy.passes.vjp.terms import gradient_type, pull_back


class ThreadReverse(Reverse):
    def __init__(
        self,
        replay: Replay,
        request: Request,
        active: set[Node],
        records: Mapping[Breakable, LoopExit],
        assumptions: Assumptions,
    ) -> None:
        super().__init__(replay, request, active, records)
        self.memory = Memory(self.b, self.program, request, active, assumptions)

    def has_derivative(self, instr: Instr) -> bool:
        return super().has_derivative(instr) or (instr.op is ops.BARRIER and self.memory.needs_barriers)

    def add_to_argument(self, scalar: Param, amount: Value) -> None:
        self.memory.add(scalar, self.request.index_of(scalar), amount)

    def instr(self, instr: Instr, args: list[Value]) -> None:
        b, op, target = self.b, instr.op, instr.target
        if op is ops.BARRIER:
            b.emit(op)
        elif isinstance(target, Cell) and op is not ops.READ:
            self.add(instr.args[0], b.read(self.cells[target]))
            b.write(self.cells[target], 0)
        elif isinstance(op, AtomicUpdate):
            self.update(instr, args)
        elif isinstance(target, Buffer) and op is not ops.LOAD:
            self.add(instr.args[-1], self.memory.take(instr, args[:-1]))
        elif (gradient := self.gradient(instr)) is None:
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

    def zero(self, node: Node) -> Value:
        return const(gradient_type(node.dtype), 0)

    def mirrored(self, value: Value) -> Value:
        """The value of the thread that is as far from the other end of the workgroup."""
        b, own, threads = self.b, linear_id(self.b, self.program, Id.LOCAL), math.prod(self.program.workgroup or ())
        mirror = fixed_buffer(value.dtype, "mirror", Space.SHARED, (threads,), own.dtype)
        b.emit(ops.BARRIER)
        b.emit(ops.STORE, own, value, target=mirror)
        b.emit(ops.BARRIER)
        return b.emit(ops.LOAD, b.emit(ops.SUB, threads - 1, own), target=mirror)
