"""Runs a program for many threads in lockstep, with one NumPy operation for each instruction.

A value is an array with an element for each thread, or 0-d if the threads agree. A mask says which
threads are running; the others compute too, but touch nothing. Lockstep makes every barrier hold.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kernelpy.analysis.effects import memory_bytes
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.reference.atomics import apply_atomics
from kernelpy.backends.reference.collectives import apply_collective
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
    Id,
    If,
    Instr,
    Loop,
    Param,
    Position,
    Program,
    Space,
    Value,
)
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import SUBGROUP_SIZE, Effect, Op, Rule

_BATCH_THREADS = 1 << 15
_BATCH_BYTES = 1 << 23  # of shared and local memory, which a subclass may shadow many times over

Mask = Array | None  # None once no thread is running
Index = tuple[Array, ...]
T = TypeVar("T")


class Interpreter:
    """One launch, run in batches of whole workgroups. Subclasses watch it, or carry more than values."""

    def __init__(self, program: Program, block: bytes, grid: tuple[int, ...]) -> None:
        self.program = program
        self.arguments = block
        grid = program.whole_grid(grid)
        self.workgroup = program.workgroup or (1,) * len(grid)
        self.size = math.prod(self.workgroup)
        self.groups = tuple(length // threads for length, threads in zip(grid, self.workgroup, strict=True))
        self.memories: dict[Buffer, Array] = {}

    def run(self) -> None:
        body, total = self.program.body, math.prod(self.groups)
        group_bytes = memory_bytes(body, Space.SHARED) + self.size * memory_bytes(body, Space.LOCAL)
        batch = max(1, min(_BATCH_THREADS // self.size, _BATCH_BYTES // max(1, group_bytes)))
        with np.errstate(all="ignore"):
            for first in range(0, total, batch):
                self.start_batch(first, min(batch, total - first))
                self.block(body, np.ones(len(self.threads), bool))

    def start_batch(self, first_group: int, groups: int) -> None:
        self.first_thread = first_group * self.size
        self.threads = np.arange(groups * self.size)
        self.values: dict[Value | Cell, Array] = {}
        self.memories = of_arguments(self.memories)
        self.left: dict[Breakable, Mask] = {}  # the threads that have broken out of each open region

    def position(self, id: Id, axis: int, threads: Any) -> Any:
        """Where these threads stand, given their numbers in the whole launch."""
        group = np.unravel_index(threads // self.size, self.groups)[axis]
        local = np.unravel_index(threads % self.size, self.workgroup)[axis]
        return {Id.GROUP: group, Id.LOCAL: local, Id.GLOBAL: group * self.workgroup[axis] + local}[id]

    def value(self, value: Value) -> Array:
        result = self.values.get(value)
        if result is None:
            result = self.values[value] = np.asarray(self.free_value(value), value.dtype.dtype)
        return result

    def free_value(self, value: Value) -> Any:
        if isinstance(value, Const):
            return value.scalar
        if isinstance(value, Param):
            return np.frombuffer(self.arguments, value.dtype.dtype, 1, SLOT_BYTES * value.slot)[0]
        assert isinstance(value, Position)
        return self.position(value.id, value.axis, self.first_thread + self.threads)

    def of_running(self, value: Value, mask: Array) -> Array:
        return np.broadcast_to(self.value(value), mask.shape)[mask]

    # Control flow. Each method returns the threads that reach the next statement.

    def block(self, block: Block, mask: Mask) -> Mask:
        for statement in block:
            if mask is None:
                break
            if isinstance(statement, Instr):
                self.instr(statement, mask)
            elif isinstance(statement, If):
                mask = self.branch(statement, mask)
            elif isinstance(statement, Break):
                self.left[statement.target] = either(self.left[statement.target], mask)
                mask = None
            else:
                mask = self.region(statement, mask)
        return mask

    def branch(self, branch: If, mask: Array) -> Mask:
        taken, other = split(mask, self.value(branch.condition))
        return either(self.block(branch.then, taken), self.block(branch.otherwise, other))

    def region(self, region: Breakable, mask: Mask) -> Mask:
        self.left[region] = None
        if isinstance(region, For):
            mask = self.count(region, mask)
        elif isinstance(region, Loop):
            while mask is not None:
                mask = self.iteration(region, mask)
        else:
            mask = self.block(region.body, mask)
        return either(mask, self.left.pop(region))

    def count(self, loop: For, mask: Mask) -> Mask:
        index, stop, step = (self.value(bound) for bound in (loop.start, loop.stop, loop.step))
        rises, falls = step > 0, step < 0
        continues = rises & (index < stop) | falls & (index > stop)
        finished = None
        while mask is not None:
            mask, done = split(mask, continues)
            finished = either(finished, done)
            self.values[loop.index] = index
            mask = self.iteration(loop, mask)
            last, index = index, np.asarray(index + step)
            continues = rises & (last < index) & (index < stop) | falls & (last > index) & (index > stop)
        return finished

    def iteration(self, loop: For | Loop, mask: Mask) -> Mask:
        return self.block(loop.body, mask)

    # Instructions

    def instr(self, instr: Instr, mask: Array) -> None:
        op = instr.op
        if op.evaluate is not None:
            args = [self.value(arg) for arg in instr.args]
            result = op.evaluate(*args, instr.dtype.dtype) if op.rule is Rule.CONVERT else op.evaluate(*args)
            self.values[instr] = np.asarray(result)
        elif op is ops.READ:
            self.values[instr] = self.values[instr.cell]
        elif op.effect is Effect.CELL:
            new = self.value(instr.args[0])
            is_partial = op is ops.WRITE and not mask.all()
            self.values[instr.cell] = np.where(mask, new, self.values[instr.cell]) if is_partial else new
        elif op.effect is Effect.REPORT:
            self.report(instr, mask)
        elif op.effect is not Effect.COLLECTIVE:
            self.access(instr, mask, self.element(instr, mask))
        elif instr.args:
            self.values[instr] = self.by_group(op, partial(apply_collective, op), *map(self.value, instr.args))

    def element(self, instr: Instr, mask: Array) -> Index:
        """Where in `memory` each running thread's access falls."""
        buffer = instr.buffer
        owner = self.threads[mask] // {Space.GLOBAL: len(mask), Space.SHARED: self.size, Space.LOCAL: 1}[buffer.space]
        return owner, *(self.of_running(arg, mask) for arg in instr.args[: len(buffer.shape)])

    def access(self, instr: Instr, mask: Array, index: Index) -> None:
        memory = self.memory(instr.buffer)
        operands = [self.of_running(arg, mask) for arg in instr.args[len(instr.buffer.shape) :]]
        if instr.op is ops.STORE:
            memory[index] = operands[0]
            return
        result = self.values[instr] = np.zeros(len(mask), instr.dtype.dtype)
        result[mask] = memory[index] if instr.op is ops.LOAD else apply_atomics(instr.op, memory, index, operands)

    def memory(self, buffer: Buffer) -> Array:
        """The buffer's elements, behind a first axis with a copy for each owner: a thread, a workgroup or the grid."""
        if buffer not in self.memories:
            shape = tuple(int(self.value(length)) for length in buffer.shape)
            if buffer.space is Space.GLOBAL:
                self.memories[buffer] = self.argument(buffer, shape)[np.newaxis]
            else:
                owners = len(self.threads) // (self.size if buffer.space is Space.SHARED else 1)
                self.memories[buffer] = np.zeros((owners, *shape), buffer.dtype.dtype)
        return self.memories[buffer]

    def argument(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        itemsize = buffer.dtype.itemsize
        address = int(np.frombuffer(self.arguments, np.uint64, 1, SLOT_BYTES * buffer.slot)[0])
        strides = [int(self.value(stride)) * itemsize for stride in buffer.strides]
        extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        below, above = sum(min(0, n) for n in extents), sum(max(0, n) for n in extents)
        span = (ctypes.c_char * (above - below + itemsize)).from_address(address + below)
        return np.ndarray(shape, buffer.dtype.dtype, memoryview(span), -below, strides)

    def by_group(self, op: Op, function: Callable[..., Array], *operands: Array) -> Array:
        """Calls `function` with a row for each workgroup or subgroup. Threads are the last axis of all else."""
        groups = self.threads.reshape(-1, self.size)
        parts = np.hsplit(groups, range(SUBGROUP_SIZE, self.size, SUBGROUP_SIZE)) if op in ops.IN_SUBGROUP else [groups]
        spread = [np.broadcast_to(x, (*x.shape[:-1], len(self.threads))) for x in operands]
        rows = np.concatenate([function(*(x[..., part] for x in spread)) for part in parts], axis=-1)
        return rows.reshape(*rows.shape[:-2], -1)

    def anywhere_in_group(self, op: Op, holds: Array) -> Array:
        return self.by_group(op, lambda rows: np.broadcast_to(rows.any(axis=1, keepdims=True), rows.shape), holds)

    def report(self, instr: Instr, mask: Array) -> None:
        reporting = split(mask, self.value(instr.args[0]))[1] if instr.op is ops.CHECK else mask
        if reporting is None:
            return
        site = Site.of(self.program.name, instr)
        columns = [self.of_running(value, reporting) for value in reported(instr)]
        if instr.op is ops.CHECK:
            raise site.error([column[0] for column in columns])
        for thread in range(np.count_nonzero(reporting)):
            site.print([column[thread] for column in columns])


def of_arguments(by_buffer: dict[Buffer, T]) -> dict[Buffer, T]:
    """The entries that outlive a batch."""
    return {buffer: entry for buffer, entry in by_buffer.items() if buffer.space is Space.GLOBAL}


def split(mask: Array, condition: Array) -> tuple[Mask, Mask]:
    if condition.ndim == 0:
        return (mask, None) if condition else (None, mask)
    taken, other = mask & condition, mask & ~condition
    return (taken if taken.any() else None), (other if other.any() else None)


def either(a: Mask, b: Mask) -> Mask:
    return b if a is None else a if b is None else a | b
