"""Finds the accesses with which neighbouring lanes cover consecutive elements of an array.

A *run* is a piece of a block that the lanes will execute one after another. A *row* is the elements that they reach
through one such access, or through a group like `x[2 * i]` and `x[2 * i + 1]`. Its indices must be computable at the
start of the run. An element of a complex array is here a whole number, with both its parts.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import is_repeatable
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, For, Instr, Space, Value, base_and_offset
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import PACK_BYTES, Layout, i32, i64

SMALLEST_PACK_BYTES = 4
_LONGEST_STEP = 4


class Row(NamedTuple):
    """Lane `k` has `step` elements of the last axis, from `base + start + step * k` on."""

    buffer: Buffer
    outer: tuple[Value, ...]
    base: Value
    start: int
    step: int

    @property
    def lanes_in_a_pack(self) -> int:
        """The fewest that fill whole packs."""
        return max(PACK_BYTES // (element_bytes(self.buffer) * (self.step & -self.step)), 1)


class Place(NamedTuple):
    """The element that the first lane accesses."""

    row: Row
    offset: int  # in parts, if the array is complex


Places = Mapping[Instr, Place]


class Rows:
    def __init__(self, steps: Steps, constant_arrays: Container[object]) -> None:
        self.steps, self._constant_arrays = steps, constant_arrays

    def find(self, run: Block) -> dict[Instr, Place]:
        """The accesses that would fall in rows, given enough lanes and the right alignment."""
        fixed = self.fixed(run)
        return {
            access: place
            for access in instructions(run)
            if access.op in (ops.LOAD, ops.STORE) and (place := self._place(access))
            if fixed.isdisjoint((*place.row.outer, place.row.base))
        }

    def fixed(self, run: Block) -> set[Value]:
        """The values that the run defines, and that cannot be computed at its start."""
        fixed: set[Value] = set()
        for statement in walk(run):
            if isinstance(statement, For):
                fixed.add(statement.index)
            elif isinstance(statement, Instr):
                may_move = is_repeatable(statement) or self._is_lookup(statement)
                if not may_move or not fixed.isdisjoint(statement.args):
                    fixed.add(statement)
        return fixed

    def _is_lookup(self, instr: Instr) -> bool:
        """Whether every lane loads the same element of an array that never changes."""
        is_constant = instr.op is ops.LOAD and instr.target in self._constant_arrays
        return is_constant and self.steps.of(instr) == 0 and _has_native_indices(instr)

    def _place(self, access: Instr) -> Place | None:
        buffer = access.buffer
        if buffer.space is not Space.GLOBAL or not buffer.type or buffer.type.layout < Layout.ALIGNED:
            return None
        if not shape_of(buffer) or not _has_native_indices(access):
            return None
        *outer, last = indices_of(access)
        base, offset = base_and_offset(unwrapped(last, buffer))
        step = self.steps.of(base)
        if not step or not 0 < step <= _LONGEST_STEP or any(self.steps.of(index) != 0 for index in outer):
            return None
        row, part = Row(buffer, tuple(outer), base, offset - offset % step, step), access.indices[-1]
        if not buffer.is_complex:
            return Place(row, offset % step)
        return Place(row, offset % step * 2 + part.value) if isinstance(part, Const) else None


def parts_of(buffer: Buffer) -> int:
    return 2 if buffer.is_complex else 1


def element_bytes(buffer: Buffer) -> int:
    return buffer.dtype.itemsize * parts_of(buffer)


def shape_of(buffer: Buffer) -> tuple[Value, ...]:
    return buffer.shape[:-1] if buffer.is_complex else buffer.shape


def indices_of(access: Instr) -> tuple[Value, ...]:
    return access.indices[: len(shape_of(access.buffer))]


def is_upper_bound(test: Value, steps: Steps) -> bool:
    """Whether it is like `i < n`, which holds for the first few lanes."""
    if not isinstance(test, Instr) or test.op is not ops.LT or test.args[0].dtype not in (i32, i64):
        return False
    return 0 < (steps.of(test.args[0]) or 0) <= _LONGEST_STEP and steps.of(test.args[1]) == 0


def _has_native_indices(access: Instr) -> bool:
    return all(index.dtype is length.dtype for index, length in zip(access.indices, access.buffer.shape, strict=True))


def may_be_negative(access: Instr) -> bool:
    """Whether its last index may count from the end."""
    last = indices_of(access)[-1]
    return unwrapped(last, access.buffer) is not last


def unwrapped(index: Value, buffer: Buffer) -> Value:
    """A last index as it is where it is not negative."""
    is_wrapped = isinstance(index, Instr) and index.op is ops.WRAP and index.args[1] is shape_of(buffer)[-1]
    return index.args[0] if is_wrapped and isinstance(index, Instr) else index
