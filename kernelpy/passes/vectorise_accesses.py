"""Merges a GPU thread's accesses to neighbouring elements, as in `x[row, 4 * t + k]`, into 16-byte ones.

The accesses must stand in one block, cover a whole pack whose alignment is certain, and have no barrier or
rival access between them. Loads merge at the first and stores at the last. Either may pass a bounds check:
no allocation ends within a pack, and what a failed launch wrote is unspecified.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kernelpy.analysis.alignment import Alignment
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, Instr, Program, Space, Value, base_and_offset, const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import PACK_BYTES, Layout, i32, pack


class _Place(NamedTuple):
    """A pack that is loaded or stored. Its last index starts at `base + start`."""

    op: Op
    buffer: Buffer
    leading: tuple[Value, ...]
    base: Value | None
    start: int


Run = dict[int, Instr]  # the access to each element of a pack, in program order


def vectorise_accesses(program: Program, mixes_widths: bool) -> Program:
    """Unless the target `mixes_widths`, an array is written either only in packs, or has none."""
    alignment = Alignment(program)
    runs = [run for block in all_blocks(program.body) for run in _whole_runs(block, alignment)]
    merged = {access for run in runs for access in run.values()}
    unsuited = {
        instr.target
        for instr in instructions(program.body)
        if instr.op in (ops.LOAD_PACK, ops.STORE_PACK)
        or (not mixes_widths and instr.op.effect in (Effect.STORE, Effect.ATOMIC) and instr not in merged)
    }
    runs = [run for run in runs if run[0].buffer not in unsuited]
    return _Merge(program, runs).run() if runs else program


def _whole_runs(block: Block, alignment: Alignment) -> Iterator[Run]:
    pending: defaultdict[Buffer, dict[_Place, Run]] = defaultdict(dict)
    for statement in block:
        if not isinstance(statement, Instr) or not _can_be_passed(statement.op):
            pending.clear()
        elif isinstance(statement.target, Buffer):
            buffer, (place, element) = statement.target, _locate(statement, alignment)
            if statement.op is ops.LOAD:
                runs = {other: run for other, run in pending[buffer].items() if other.op is ops.LOAD}
            else:
                runs = {other: run for other, run in pending[buffer].items() if other == place and element not in run}
            pending[buffer] = runs
            if place is not None:
                runs.setdefault(place, {}).setdefault(element, statement)
                if len(runs[place]) * buffer.dtype.itemsize == PACK_BYTES:
                    yield runs.pop(place)


def _can_be_passed(op: Op) -> bool:
    return op.effect in (Effect.NONE, Effect.CELL) or op in (ops.LOAD, ops.STORE, ops.CHECK)


def _locate(access: Instr, alignment: Alignment) -> tuple[_Place | None, int]:
    """The pack that an access falls in, if that is certain, and its position there."""
    buffer = access.buffer
    if not _has_aligned_rows(buffer):
        return None, 0
    *leading, last = access.indices
    count = PACK_BYTES // buffer.dtype.itemsize
    base, offset = (None, last.value) if isinstance(last, Const) else base_and_offset(last)
    if base is not None and alignment.of(base) < count:
        return None, 0
    return _Place(access.op, buffer, tuple(leading), base, offset - offset % count), offset % count


def _has_aligned_rows(buffer: Buffer) -> bool:
    if buffer.space is Space.SHARED:
        length = buffer.shape[-1]
        return isinstance(length, Const) and length.value * buffer.dtype.itemsize % PACK_BYTES == 0
    return buffer.type is not None and buffer.type.layout is Layout.ALIGNED and buffer.type.ndim > 0


class _Merge(Rewriter):
    def __init__(self, program: Program, runs: list[Run]) -> None:
        super().__init__(program)
        self.places = {access: (run, element) for run in runs for element, access in run.items()}
        self.packs: dict[Instr, Value] = {}  # by the load of their first element

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.places:
            return super().instr(instr, args)
        b, buffer, (run, element) = self.b, instr.buffer, self.places[instr]
        *leading, last = args[: len(buffer.shape)]
        in_order = list(run.values())
        if instr.op is ops.STORE:
            if instr is not in_order[-1]:
                return instr  # nothing uses a store's value
            values = [self.value(run[position].args[-1]) for position in range(len(run))]
            return b.emit(ops.STORE_PACK, *leading, b.emit(ops.SUB, last, element), *values, target=buffer)
        if instr is in_order[0]:
            start, dtype = b.emit(ops.SUB, last, element), pack(buffer.dtype, len(run))
            self.packs[run[0]] = b.emit(ops.LOAD_PACK, *leading, start, dtype=dtype, target=buffer)
            self.packs[run[0]].name = f"{buffer.name}_pack"
        return b.emit(ops.UNPACK, self.packs[run[0]], const(i32, element), dtype=buffer.dtype)
