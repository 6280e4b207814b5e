"""Merges a thread's accesses to neighbouring elements, where the next lane's elements are further on.

    p[3 * i], p[3 * i + 1], p[3 * i + 2]   ->   load_pack(p, 3 * i)

The emitter then moves whole vectors and shuffles them, in place of three gathers. Loads merge at the first, and never
move above a check. Stores merge at the last. Neither passes a barrier. Needs a flat program.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from kernelpy.analysis.effects import exited_regions
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.scheduling.example import SMALL
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, Instr, Program, Space, Value, const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import bool_, i32, pack

Group = dict[int, Instr]  # by the constant that is added to a common base, in program order
Key = tuple[Op, Buffer, Hashable]

_MAX_DEPTH = 8  # of the arithmetic in which a constant is sought


def merge_into_packs(program: Program, slopes: Slopes) -> Program:
    runs = [run for block in all_blocks(program.body) for group in _groups(block, slopes) for run in _runs(group)]
    return _Merge(program, runs).run() if runs else program


def _groups(block: Block, slopes: Slopes) -> list[Group]:
    found: list[Group] = []
    growing: dict[Key, Group] = {}
    stored: dict[Key, set[int]] = {}  # that a group of loads may not move above
    for statement in block:
        if not isinstance(statement, Instr) and exited_regions(statement):
            growing.clear()
        for instr in instructions([statement]):
            if instr.op.effect is Effect.COLLECTIVE:
                growing.clear()
            elif instr.op is ops.CHECK:
                growing = {key: group for key, group in growing.items() if key[0] is ops.STORE}
            if not isinstance(array := instr.target, Buffer) or array.space is not Space.GLOBAL:
                continue
            (base, offset), is_plain = _split(instr.args[0]), instr.op in (ops.LOAD, ops.STORE)
            own = instr.op, array, base
            for key in [key for key in growing if key[1] is array and (key[0], instr.op) != (ops.LOAD, ops.LOAD)]:
                if key[2] != base or not is_plain or (key[0] is ops.STORE and offset in growing[key]):
                    del growing[key]
                elif key[0] is ops.LOAD:
                    stored[key].add(offset)
            is_scattered = slopes.stride(instr) not in (-1, 0, 1) and array.dtype is not bool_
            if instr is statement and is_plain and is_scattered:
                if own not in growing or offset in stored[own]:
                    growing[own] = {}
                    stored[own] = set(growing.get((ops.STORE, array, base), ()))  # which may yet move down
                    found.append(growing[own])
                growing[own].setdefault(offset, instr)
    return found


def _split(index: Value, depth: int = _MAX_DEPTH) -> tuple[Hashable, int]:
    """Into a key for the part that is not constant, and the rest. `2 * (row + (i + 3))` is `2 * (row + i)` plus 6."""
    base: Hashable = index
    offset = 0
    if isinstance(index, Const):
        base, offset = None, index.value
    elif isinstance(index, Instr) and index.args and depth:
        op, first, last = index.op, index.args[0], index.args[-1]
        if op is ops.CAST and first.dtype.is_integer and first.dtype.bits == index.dtype.bits:
            base, offset = _split(first, depth - 1)
        elif op is ops.MUL and isinstance(last, Const):
            factor, offset = _split(first, depth - 1)
            base, offset = (op, factor, last.value), offset * last.value
        elif op in (ops.ADD, ops.SUB):
            (a, offset), (b, other) = _split(first, depth - 1), _split(last, depth - 1)
            base, offset = a if b is None else (op, a, b), offset + other if op is ops.ADD else offset - other
    half = 1 << index.dtype.bits - 1
    return base, (offset + half) % (2 * half) - half


def _runs(group: Group) -> Iterator[Group]:
    """The parts of a group whose offsets have no gaps."""
    for first in (offset for offset in group if offset - 1 not in group):
        stop = first + 1
        while stop in group and stop - first < SMALL:
            stop += 1
        if stop - first > 1:
            yield {offset - first: access for offset, access in group.items() if first <= offset < stop}


class _Merge(Rewriter):
    def __init__(self, program: Program, runs: list[Group]) -> None:
        super().__init__(program)
        self.run_of = {access: (run, element) for run in runs for element, access in run.items()}
        self.packs: dict[Instr, Value] = {}  # by the load of their first element

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.run_of:
            return super().instr(instr, args)
        b, array, (run, element) = self.b, instr.buffer, self.run_of[instr]
        in_order = list(run.values())
        if instr.op is ops.STORE:
            if instr is not in_order[-1]:
                return instr  # nothing uses a store's value
            values = [self.value(run[position].args[1]) for position in range(len(run))]
            return b.emit(ops.STORE_PACK, b.emit(ops.SUB, args[0], element), *values, target=array)
        if instr is in_order[0]:
            start = b.emit(ops.SUB, args[0], element)
            self.packs[run[0]] = b.emit(ops.LOAD_PACK, start, dtype=pack(array.dtype, len(run)), target=array)
        return b.emit(ops.UNPACK, self.packs[run[0]], const(i32, element), dtype=array.dtype)
