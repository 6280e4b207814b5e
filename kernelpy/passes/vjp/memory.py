"""The derivatives of loads, stores and atomic additions.

A load adds to its array's gradient, atomically unless no other thread reads that element. A store reads its array's
gradient. If an element may be stored twice, only the last store may take the gradient. The backward kernel meets that
store first, and *claims* the element in a temporary array, so that the earlier ones get 0.

The gradient of a local or shared array, or of one that is updated in place, follows its contents back in time: a load
adds to it, and a store takes what is there and leaves 0.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependences import Dependences
from kernelpy.analysis.effects import buffers
from kernelpy.errors import CompileError, RaceError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Message, Param, Program, Space, Value, const, position
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import i32, u32
from kernelpy.ir.updates import atomic_update
from kernelpy.passes.vjp.fan_in import FEW_TERMS, FanIn
from kernelpy.passes.vjp.replay import for_each_element
from kernelpy.passes.vjp.request import NeedsClaims, Request
from kernelpy.passes.vjp.terms import gradient_type

RACE = "two threads store one element of {}, so no gradient is right; give each its own, or use kp.atomic_add"


def linear_id(b: Builder, program: Program, id: Id) -> Value:
    """A unique number for the thread or the workgroup, in C order. The numbers of workgroups have gaps."""
    grid, workgroup = program.grid, program.workgroup
    total: Value = const(grid[0].dtype, 0)
    lengths: Sequence[Value | int] = workgroup if id is Id.LOCAL and workgroup else grid
    for axis, length in enumerate(lengths):
        total = b.emit(ops.ADD, b.emit(ops.MUL, total, length), position(id, axis, total.dtype, workgroup))
    return total


class NarrowGradientError(CompileError):
    argument: str


def too_narrow(name: str, gradient: Buffer, read: Instr) -> CompileError:
    reason = f"an element of {name} may be read more than once, and {gradient.dtype} is too narrow to sum its gradient"
    error = NarrowGradientError(reason, "Give it a gradient of f32.", read.where)
    error.argument = name
    return error


class Memory:
    def __init__(
        self, b: Builder, program: Program, request: Request, active: Container[object], assumptions: Assumptions
    ) -> None:
        """Emits the zeroing of the gradients of shared and local arrays."""
        self.b, self.program, self.request = b, program, request
        self._has_barriers = any(instr.op is ops.BARRIER for instr in instructions(program.body))
        updated = {array: gradient for array, gradient in request.outputs.items() if array in request.updated}
        self._inputs = dict([*request.inputs.items(), *updated.items()])
        self._plan(active, Dependences(program, assumptions))
        arrays = (*buffers(program.body, Space.LOCAL), *buffers(program.body, Space.SHARED))
        self._gradients = {
            array: replace(array, dtype=gradient_type(array.dtype), name=f"d_{array.name}")
            for array in arrays
            if array in active
        }
        for gradient in self._gradients.values():
            self._clear(gradient)
        self._gradients |= updated
        self.needs_barriers = bool(self._claimed) or any(array.space is not Space.LOCAL for array in self._gradients)

    def _plan(self, active: Container[object], dependences: Dependences) -> None:
        request = self.request
        reads: defaultdict[Buffer, list[Instr]] = defaultdict(list)  # by gradient, which two inputs may share
        writes: defaultdict[Buffer, list[Instr]] = defaultdict(list)
        for instr in instructions(self.program.body):
            if isinstance(instr.target, Buffer):
                if instr.op is ops.LOAD and instr.target in self._inputs and instr in active:
                    reads[self._inputs[instr.target]].append(instr)
                elif (
                    instr.op is not ops.LOAD and instr.target in request.outputs and instr.target not in request.updated
                ):
                    writes[instr.target].append(instr)
        of_scalars = [gradient for source, gradient in request.inputs.items() if isinstance(source, Param)]
        self.private = {g for g, loads in reads.items() if g not in of_scalars and dependences.are_private(loads)}
        fan_in = FanIn(self.program, dependences)
        self.most_threads = {gradient: fan_in.most_threads(loads) for gradient, loads in reads.items()}
        for gradient in of_scalars:  # each thread adds once
            self.most_threads[gradient] = min(FEW_TERMS, self.most_threads.get(gradient, FEW_TERMS))
        for gradient, loads in reads.items():
            if gradient.dtype.is_narrow_float and (gradient in of_scalars or not dependences.are_accessed_once(loads)):
                raise too_narrow(loads[0].buffer.name, gradient, loads[0])
        self._claimed = [
            array
            for array in writes
            if array in request.claims or not dependences.are_accessed_once(writes[array], ops.ATOMIC_ADD)
        ]
        if missing := [array.name for array in self._claimed if array not in request.claims]:
            raise NeedsClaims(missing)

    def _clear(self, gradient: Buffer) -> None:
        b, zero = self.b, const(gradient.dtype, 0)
        if gradient.space is Space.LOCAL:
            return for_each_element(b, gradient.shape, lambda *at: b.emit(ops.STORE, *at, zero, target=gradient))
        threads = math.prod(self.program.workgroup or ())
        with b.counting(const(i32, -(-gradient.size // threads)), "part") as loop:
            element = b.emit(
                ops.ADD, b.emit(ops.MUL, loop.index, threads), b.cast(linear_id(b, self.program, Id.LOCAL), i32)
            )
            with b.when(b.emit(ops.LT, element, gradient.size)):
                to_i32 = partial(b.cast, dtype=i32)
                axes = zip(map(to_i32, gradient.strides), map(to_i32, gradient.shape), strict=True)
                index = [b.emit(ops.MOD, b.emit(ops.FLOORDIV, element, stride), length) for stride, length in axes]
                b.emit(ops.STORE, *index, zero, target=gradient)
        b.emit(ops.BARRIER)

    def add(self, source: Buffer | Param, index: Sequence[Value], amount: Value) -> None:
        """Adds to the gradient of an element that was read."""
        b = self.b
        gradient = self._gradients[source] if source in self._gradients else self._inputs.get(source)
        if gradient is None:  # it is the other name of an output
            return
        if gradient.space is Space.LOCAL or (gradient in self.private and gradient not in self.request.partial_sums):
            total = b.emit(ops.ADD, b.cast(b.emit(ops.LOAD, *index, target=gradient), amount.dtype), amount)
            b.emit(ops.STORE, *index, b.cast(total, gradient.dtype), target=gradient)
        else:
            b.emit(ops.ATOMIC_ADD, *index, amount, target=gradient)

    def scale(self, array: Buffer, index: Sequence[Value], op: ops.Op, factor: Value) -> None:
        """Multiplies or divides the gradient of a shared element, which other threads may be scaling too."""
        gradient = self._gradients[array]
        old = Value(gradient.dtype)
        new = Instr(gradient.dtype, op, (old, self.b.cast(factor, gradient.dtype)))
        atomic, operands = atomic_update(old, [new], new)
        self.b.emit(atomic, *index, *operands, target=gradient)

    def take(self, write: Instr, index: Sequence[Value]) -> Value:
        """The gradient of what was stored or added. A store leaves none for the writes before it."""
        b, array = self.b, write.buffer
        gradient = self._gradients.get(array) or self.request.outputs[array]
        amount = b.cast(b.emit(ops.LOAD, *index, target=gradient), gradient_type(array.dtype))
        if array in self._gradients and write.op is ops.STORE:
            b.emit(ops.STORE, *index, const(gradient.dtype, 0), target=gradient)
        if array not in self._claimed:
            return amount
        claims = self.request.claims[array]
        if write.op is not ops.STORE:
            return b.emit(ops.SELECT, b.emit(ops.EQ, b.emit(ops.LOAD, *index, target=claims), 0), amount, 0)
        # Barriers may order the stores of a workgroup's threads, and nothing orders those of others.
        tag = b.emit(ops.ADD, b.cast(linear_id(b, self.program, Id.GROUP if self._has_barriers else Id.GLOBAL), u32), 1)
        owner = b.emit(ops.ATOMIC_EXCHANGE, *index, tag, target=claims)
        is_last = b.emit(ops.EQ, owner, 0)
        is_sound = b.emit(ops.OR, is_last, b.emit(ops.EQ, owner, tag))
        b.emit(ops.CHECK, is_sound, target=Message(RACE.format(array.name), RaceError))
        return b.emit(ops.SELECT, is_last, amount, 0)
