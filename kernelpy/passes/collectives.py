"""Builds group and subgroup operations from shuffles and shared memory, combining in a fixed order.

A *group* here is the threads that an operation spans: a subgroup, or the whole workgroup. A *warp* is the threads among
which the hardware can shuffle. With warps of 32, `group_sum(v)` over 64 threads becomes

    for step in (16, 8, 4, 2, 1): v += shuffle(v, thread ^ step)
    if thread % 32 == 31: partial[thread // 32] = v
    barrier(); total = partial[0] + partial[1]; barrier()

Without shuffles, everything goes through shared memory.
"""

from __future__ import annotations

import math

from kernelpy.analysis.uniformity import is_private
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Space, Value, const, fixed_buffer
from kernelpy.ir.ops import SUBGROUP_SIZE, Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType, i32, u32

_MAX_WARPS = 32  # in a group, since every thread reads a value from each
_FEW_WARPS = 8


def lower_collectives(program: Program, shuffle_width: int) -> Program:
    """Leaves only barriers, shuffles that stay within a warp, and ballots if a warp is a subgroup."""
    if program.workgroup is None:
        return program
    has_whole_warps = shuffle_width > 1 and math.prod(program.workgroup) % shuffle_width == 0
    return (_WithShuffles(program, shuffle_width) if has_whole_warps else _InSharedMemory(program)).run()


def thread_number(b: Builder, program: Program) -> Value:
    """The thread's place in its workgroup, in C order."""
    thread: Value = const(i32, 0)
    for size, local in zip(program.workgroup or (), program.positions(Id.LOCAL), strict=False):
        thread = b.emit(ops.ADD, b.emit(ops.MUL, thread, size), b.cast(local, i32))
    return thread


def _powers_of_two(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


class _InSharedMemory(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.threads = math.prod(program.workgroup or ())
        self.buffers: dict[tuple[DType, int], Buffer] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        op = instr.op
        if op is ops.SUBGROUP_SHUFFLE:
            return self.shuffle(*args)
        if op is ops.SUBGROUP_BALLOT:
            return self.ballot(*args)
        if op.effect is not Effect.COLLECTIVE or op.combine is None:
            return super().instr(instr, args)
        group_size = min(self.threads, SUBGROUP_SIZE) if op in ops.IN_SUBGROUP else self.threads
        result = (self.scan if op in ops.SCANS else self.reduce)(op.combine, args[0], group_size)
        return result if is_private(instr) else self.as_uniform(result)

    def as_uniform(self, total: Value) -> Value:
        """A workgroup's `total`, in a form that later passes can see to be the same in every thread."""
        return total

    def scratch(self, dtype: DType, length: int) -> Buffer:
        return self.buffers.setdefault((dtype, length), fixed_buffer(dtype, "partial", Space.SHARED, [length], i32))

    def thread(self) -> Value:
        return thread_number(self.b, self.program)

    def rank(self, group_size: int) -> Value:
        """This thread's place in its group."""
        return self.thread() if group_size == self.threads else self.b.emit(ops.MOD, self.thread(), group_size)

    def leader(self, group_size: int) -> Value:
        """The first thread of this one's group."""
        return (
            const(i32, 0) if group_size == self.threads else self.b.emit(ops.SUB, self.thread(), self.rank(group_size))
        )

    def shuffle(self, value: Value, lane: Value) -> Value:
        b, scratch = self.b, self.scratch(value.dtype, self.threads)
        source = b.emit(ops.ADD, self.leader(SUBGROUP_SIZE), b.emit(ops.MOD, lane, SUBGROUP_SIZE))
        b.emit(ops.STORE, self.thread(), value, target=scratch)
        b.emit(ops.SHARED_BARRIER)
        found = b.emit(ops.LOAD, b.emit(ops.MIN, source, self.threads - 1), target=scratch)
        b.emit(ops.SHARED_BARRIER)
        return b.emit(ops.SELECT, b.emit(ops.LT, source, self.threads), found, const(value.dtype, 0))

    def ballot(self, condition: Value) -> Value:
        b = self.b
        bit = b.emit(ops.SHL_WRAPPING, b.cast(condition, u32), b.cast(self.rank(SUBGROUP_SIZE), u32))
        return self.reduce(ops.OR, bit, min(self.threads, SUBGROUP_SIZE))

    def reduce(self, combine: Op, value: Value, group_size: int) -> Value:
        b, scratch, thread = self.b, self.scratch(value.dtype, self.threads), self.thread()
        b.emit(ops.STORE, thread, value, target=scratch)
        b.emit(ops.SHARED_BARRIER)
        for step in reversed(_powers_of_two(group_size)):
            has_partner = b.emit(ops.LT, thread, self.threads - step)
            with b.when(b.all_of([b.emit(ops.LT, self.rank(group_size), step), has_partner])):
                pair = [b.emit(ops.LOAD, index, target=scratch) for index in (thread, b.emit(ops.ADD, thread, step))]
                b.emit(ops.STORE, thread, b.emit(combine, *pair), target=scratch)
            b.emit(ops.SHARED_BARRIER)
        total = b.emit(ops.LOAD, self.leader(group_size), target=scratch)
        b.emit(ops.SHARED_BARRIER)
        return total

    def scan(self, combine: Op, value: Value, group_size: int) -> Value:
        b, scratch, thread = self.b, self.scratch(value.dtype, self.threads), self.thread()
        total = b.declare("prefix", value)
        with b.counting(const(i32, len(_powers_of_two(group_size))), "round") as loop:
            step = b.emit(ops.SHL_WRAPPING, 1, loop.index)
            b.emit(ops.STORE, thread, b.read(total), target=scratch)
            b.emit(ops.SHARED_BARRIER)
            with b.when(b.emit(ops.LE, step, self.rank(group_size))):
                earlier = b.emit(ops.LOAD, b.emit(ops.SUB, thread, step), target=scratch)
                b.write(total, b.emit(combine, earlier, b.read(total)))
            b.emit(ops.SHARED_BARRIER)
        return b.read(total)


class _WithShuffles(_InSharedMemory):
    def __init__(self, program: Program, warp_size: int) -> None:
        super().__init__(program)
        self.warp_size = warp_size

    def shuffle(self, value: Value, lane: Value) -> Value:
        return self.from_lane(value, lane) if self.warp_size == SUBGROUP_SIZE else super().shuffle(value, lane)

    def ballot(self, condition: Value) -> Value:
        if self.warp_size == SUBGROUP_SIZE:
            return self.b.emit(ops.SUBGROUP_BALLOT, condition, dtype=u32)
        return super().ballot(condition)

    def reduce(self, combine: Op, value: Value, group_size: int) -> Value:
        b = self.b
        if not self.can_use_shuffles(group_size):
            return super().reduce(combine, value, group_size)
        for step in reversed(_powers_of_two(self.warp_size)):
            value = b.emit(combine, value, self.from_lane(value, b.emit(ops.XOR, self.thread(), step)))
        if group_size == self.threads > _FEW_WARPS * self.warp_size:
            return self.by_first_thread(combine, value)
        return self.tree(combine, self.of_each_warp(value, group_size))

    def by_first_thread(self, combine: Op, value: Value) -> Value:
        """With many warps, it is faster for one thread to combine their totals than for every thread to."""
        b, result = self.b, self.scratch(value.dtype, 1)
        self.publish(value)
        with b.when(b.emit(ops.EQ, self.thread(), 0)):
            b.emit(
                ops.STORE, const(i32, 0), self.tree(combine, self.published(value.dtype, self.threads)), target=result
            )
        b.emit(ops.SHARED_BARRIER)
        return b.emit(ops.LOAD, const(i32, 0), target=result)

    def tree(self, combine: Op, values: list[Value]) -> Value:
        while len(values) > 1:
            values = [*values[2:], self.b.emit(combine, *values[:2])]
        return values[0]

    def scan(self, combine: Op, value: Value, group_size: int) -> Value:
        b = self.b
        if not self.can_use_shuffles(group_size):
            return super().scan(combine, value, group_size)

        def after(earlier: Value, applies: Value) -> Value:
            return b.emit(ops.SELECT, applies, b.emit(combine, earlier, value), value)

        for step in _powers_of_two(self.warp_size):
            earlier = self.from_lane(value, b.emit(ops.SUB, self.thread(), step))
            value = after(earlier, b.emit(ops.LE, step, self.rank(self.warp_size)))
        for number, total in reversed(list(enumerate(self.of_each_warp(value, group_size)[:-1], 1))):
            value = after(total, b.emit(ops.LE, number * self.warp_size, self.rank(group_size)))
        return value

    def as_uniform(self, total: Value) -> Value:
        return self.through_memory(total, self.threads)[0] if self.threads == self.warp_size else total

    def can_use_shuffles(self, group_size: int) -> bool:
        return self.threads % group_size == 0 and group_size // self.warp_size <= _MAX_WARPS

    def from_lane(self, value: Value, lane: Value) -> Value:
        return self.b.emit(ops.SUBGROUP_SHUFFLE, value, lane, dtype=value.dtype)

    def of_each_warp(self, value: Value, group_size: int) -> list[Value]:
        return [value] if group_size == self.warp_size else self.through_memory(value, group_size)

    def through_memory(self, value: Value, group_size: int) -> list[Value]:
        """`value` as the last thread of each of the group's warps has it."""
        self.publish(value)
        found = self.published(value.dtype, group_size)
        self.b.emit(ops.SHARED_BARRIER)
        return found

    def publish(self, value: Value) -> None:
        b, scratch = self.b, self.scratch(value.dtype, self.threads // self.warp_size)
        with b.when(b.emit(ops.EQ, self.rank(self.warp_size), self.warp_size - 1)):
            b.emit(ops.STORE, b.emit(ops.FLOORDIV, self.thread(), self.warp_size), value, target=scratch)
        b.emit(ops.SHARED_BARRIER)

    def published(self, dtype: DType, group_size: int) -> list[Value]:
        b, scratch = self.b, self.scratch(dtype, self.threads // self.warp_size)
        first = b.emit(ops.FLOORDIV, self.leader(group_size), self.warp_size)
        return [
            b.emit(ops.LOAD, b.emit(ops.ADD, first, n), target=scratch) for n in range(group_size // self.warp_size)
        ]
