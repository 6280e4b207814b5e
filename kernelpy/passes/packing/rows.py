"""Finds the accesses with which neighbouring lanes cover consecutive elements of an array.

A *run* is a piece of a block that the lanes will execute one after another. A *row* is the elements that they reach
through one such access, or through a group like `x[2 * i]` and `x[2 * i + 1]`. Its indices must be computable at the
start of the run.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.analysis.alignment import Alignment
from kernelpy.analysis.effects import accesses_by_buffer, is_repeatable, read_only_arrays
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, If, Instr, Program, Space, Value, base_and_offset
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
        return max(PACK_BYTES // (self.buffer.dtype.itemsize * (self.step & -self.step)), 1)


class Place(NamedTuple):
    """The element that the first lane accesses."""

    row: Row
    offset: int


class Bound(NamedTuple):
    """The test that `span` indices, from the first lane's `base + start` on, are in `range(length)`."""

    base: Value
    start: int
    span: int
    length: Value


Places = Mapping[Instr, Place]


class Plan(NamedTuple):
    """How to pack one run."""

    lanes: int
    places: Places
    widths: Mapping[Row, int]  # the elements in a pack
    aligned: frozenset[Row]  # the others are tested at run time
    bounds: tuple[Bound, ...]
    apart: tuple[tuple[Row, Row], ...]  # these must not overlap
    settled: frozenset[Value]  # conditions that hold in every lane if the bounds do
    movable: frozenset[Value]  # what may be computed at the start of the run
    is_speculative: bool  # some lanes may not access a row, and so its bounds may fail in a correct program


class Rows:
    def __init__(self, program: Program, steps: Steps) -> None:
        self.steps, self._constant_arrays = steps, read_only_arrays(program)

    def find(self, run: Block) -> dict[Instr, Place]:
        """The accesses that would fall in rows, given enough lanes and the right alignment."""
        fixed = self._fixed(run)
        return {
            access: place
            for access in instructions(run)
            if access.op in (ops.LOAD, ops.STORE) and (place := self._place(access))
            if fixed.isdisjoint((*place.row.outer, place.row.base))
        }

    def plan(self, run: Block, lanes: int, alignment: Alignment, widths: Mapping[Buffer, int]) -> Plan | None:
        """`widths` has the elements in a pack, for each array that may move in packs."""

        def may_be_aligned(row: Row) -> bool:
            return row.buffer in widths and row.start % min(alignment.of(row.base), widths[row.buffer]) == 0

        found = {access: place for access, place in self.find(run).items() if may_be_aligned(place.row)}
        places: dict[Instr, Place] = {}
        apart: list[tuple[Row, Row]] = []
        for accesses in accesses_by_buffer(run).values():
            own = {access: found[access] for access in accesses if access in found}
            if any(access.op not in (ops.LOAD, ops.LOAD_PACK) for access in accesses):
                # Its rows are held in registers, where no other access would see them.
                pairs = list(itertools.combinations(dict.fromkeys(place.row for place in own.values()), 2))
                if len(own) < len(accesses) or not _fill_rows(own) or any(_overlap(*pair, lanes) for pair in pairs):
                    continue
                apart += pairs
            places |= own
        if not places:
            return None
        rows, fixed = dict.fromkeys(place.row for place in places.values()), self._fixed(run)
        tests, certain = self._enclosing_tests(run, places, fixed)
        bounds = [
            Bound(x, 0, 1 + (self.steps.of(x) or 0) * (lanes - 1), limit) for x, limit in (test.args for test in tests)
        ]
        for row in rows:
            bounds += [Bound(index, 0, 1, length) for index, length in zip(row.outer, row.buffer.shape, strict=False)]
            bounds.append(Bound(row.base, row.start, row.step * lanes, row.buffer.shape[-1]))
        checked = {pair for access in places for pair in zip(access.indices, access.buffer.shape, strict=True)}
        checks = (instr for instr in instructions(run) if instr.op is ops.IN_RANGE and instr.args in checked)
        return Plan(
            lanes,
            places,
            {row: widths[row.buffer] for row in rows},
            frozenset(row for row in rows if alignment.of(row.base) >= widths[row.buffer]),
            tuple(dict.fromkeys(bounds)),
            tuple(apart),
            frozenset([*tests, *checks]),
            frozenset(instructions(run)) - fixed,
            rows.keys() != {places[statement].row for statement in certain if statement in places},
        )

    def _fixed(self, run: Block) -> set[Value]:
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
        if not buffer.shape or not _has_native_indices(access):
            return None
        *outer, last = access.indices
        base, offset = base_and_offset(unwrapped(last, buffer))
        step = self.steps.of(base)
        if not step or not 0 < step <= _LONGEST_STEP or any(self.steps.of(index) != 0 for index in outer):
            return None
        return Place(Row(buffer, tuple(outer), base, offset - offset % step, step), offset % step)

    def _enclosing_tests(self, block: Block, places: Places, fixed: set[Value]) -> tuple[list[Instr], list[Instr]]:
        """The conditions such as `i < n` under which all the accesses stand, and what runs wherever those hold."""
        branch, *others = (statement for statement in block if any(x in places for x in instructions([statement])))
        if isinstance(branch, If) and not others and not branch.otherwise:
            test = branch.condition
            if isinstance(test, Instr) and test not in fixed and is_upper_bound(test, self.steps):
                tests, certain = self._enclosing_tests(branch.then, places, fixed)
                return [test, *tests], certain
        return [], [statement for statement in block if isinstance(statement, Instr)]


def is_upper_bound(test: Value, steps: Steps) -> bool:
    """Whether it is like `i < n`, which holds for the first few lanes."""
    if not isinstance(test, Instr) or test.op is not ops.LT or test.args[0].dtype not in (i32, i64):
        return False
    return 0 < (steps.of(test.args[0]) or 0) <= _LONGEST_STEP and steps.of(test.args[1]) == 0


def _has_native_indices(access: Instr) -> bool:
    return all(index.dtype is length.dtype for index, length in zip(access.indices, access.buffer.shape, strict=True))


def unwrapped(index: Value, buffer: Buffer) -> Value:
    """A last index as it is where it is not negative."""
    is_wrapped = isinstance(index, Instr) and index.op is ops.WRAP and index.args[1] is buffer.shape[-1]
    return index.args[0] if is_wrapped and isinstance(index, Instr) else index


def _fill_rows(places: Places) -> bool:
    """Whether each row that is stored to has a store for every element."""
    stored: defaultdict[Row, set[int]] = defaultdict(set)
    for access, (row, offset) in places.items():
        if access.op is ops.STORE:
            stored[row].add(offset)
    return all(len(offsets) == row.step for row, offsets in stored.items())


def _overlap(a: Row, b: Row, lanes: int) -> bool:
    """Whether they do for certain."""
    return (a.outer, a.base) == (b.outer, b.base) and -b.step * lanes < b.start - a.start < a.step * lanes
