"""Decides which rows of a run are held in registers, and what must be tested first."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.analysis.alignment import Alignment
from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.analysis.steps import Steps
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, If, Instr, Value
from kernelpy.ir.traversal import instructions
from kernelpy.passes.packing.rows import Places, Row, Rows, is_upper_bound, may_be_negative, parts_of, shape_of


class Bound(NamedTuple):
    """The test that `span` numbers, from the first lane's `base + start` on, are below `length`."""

    base: Value
    start: int
    span: int
    length: Value
    is_index: bool = True  # so they must not be negative either


class Plan(NamedTuple):
    lanes: int
    places: Places
    widths: Mapping[Row, int]  # the elements in a pack
    aligned: frozenset[Row]  # the others are tested at run time
    optional: frozenset[
        Row
    ]  # often out of range in a correct program, so they have their own tests and keep their checks
    bounds: tuple[Bound, ...]  # of the other rows
    apart: tuple[tuple[Row, Row], ...]  # these must not overlap
    settled: frozenset[Value]  # conditions that hold in every lane if the bounds do
    movable: frozenset[Value]  # what may be computed at the start of the run
    is_speculative: bool  # a bound may fail in a correct program


class Planner(NamedTuple):
    rows: Rows
    lanes: int
    alignment: Alignment
    widths: Mapping[Buffer, int]  # the elements in a pack, for each array that may move in packs
    are_threads: bool  # and not iterations
    expects_negative_indices: bool = False

    def plan(self, run: Block) -> Plan | None:
        places, apart = self._places(run)
        if not places:
            return None
        rows, fixed, steps = dict.fromkeys(row for row, _ in places.values()), self.rows.fixed(run), self.rows.steps
        branches, innermost = _around_all(run, places)
        conditions = (branch.condition for branch in branches)
        tests = [x for x in conditions if isinstance(x, Instr) and x not in fixed and is_upper_bound(x, steps)]
        certain = {
            places[statement].row for statement in innermost if isinstance(statement, Instr) and statement in places
        }
        optional = self._optional(places, certain, apart)
        bounds = [_bound_of_test(test, steps, self.lanes) for test in tests]
        bounds += [bound for row in rows if row not in optional for bound in bounds_of(row, self.lanes)]
        required = (access for access, (row, _) in places.items() if row not in optional)
        checked = {pair for access in required for pair in zip(access.indices, access.buffer.shape, strict=True)}
        checks = (instr for instr in instructions(run) if instr.op is ops.IN_RANGE and instr.args in checked)
        return Plan(
            self.lanes,
            places,
            widths={row: self.widths[row.buffer] for row in rows},
            aligned=frozenset(row for row in rows if self.alignment.of(row.base) >= self.widths[row.buffer]),
            optional=optional,
            bounds=tuple(dict.fromkeys(bounds)),
            apart=tuple(apart),
            settled=frozenset([*tests, *checks]),
            movable=frozenset(instructions(run)) - fixed,
            is_speculative=len(tests) < len(branches) or not rows.keys() <= certain | optional,
        )

    def _places(self, run: Block) -> tuple[Places, list[tuple[Row, Row]]]:
        """With the pairs of rows that might be the same elements of a written array."""
        found = {access: place for access, place in self.rows.find(run).items() if self._may_be_aligned(place.row)}
        places, apart = {}, []
        for accesses in accesses_by_buffer(run).values():
            own = {access: found[access] for access in accesses if access in found}
            if any(access.op not in (ops.LOAD, ops.LOAD_PACK) for access in accesses):
                # Its rows are held in registers, where no other access would see them.
                pairs = list(itertools.combinations(dict.fromkeys(row for row, _ in own.values()), 2))
                if len(own) < len(accesses) or not _fill_rows(own) or any(self._overlap(*pair) for pair in pairs):
                    continue
                apart += pairs
            places.update(own)
        return places, apart

    def _optional(self, places: Places, certain: set[Row], apart: list[tuple[Row, Row]]) -> frozenset[Row]:
        """Negative indices could make two of a thread's registers stand for one element, so it may write only one."""
        required = {row for pair in apart for row in pair}
        required |= {row for access, (row, _) in places.items() if access.op is ops.STORE and row.step > 1}
        return frozenset(
            row
            for access, (row, _) in places.items()
            if self.are_threads and row not in required
            if row not in certain or (self.expects_negative_indices and may_be_negative(access))
        )

    def _may_be_aligned(self, row: Row) -> bool:
        return row.buffer in self.widths and row.start % min(self.alignment.of(row.base), self.widths[row.buffer]) == 0

    def _overlap(self, a: Row, b: Row) -> bool:
        """Whether they do for certain."""
        return (a.outer, a.base) == (b.outer, b.base) and -b.step * self.lanes < b.start - a.start < a.step * self.lanes


def bounds_of(row: Row, lanes: int) -> list[Bound]:
    outer = (Bound(index, 0, 1, length) for index, length in zip(row.outer, row.buffer.shape, strict=False))
    return [*outer, Bound(row.base, row.start, row.step * lanes, shape_of(row.buffer)[-1])]


def _bound_of_test(test: Instr, steps: Steps, lanes: int) -> Bound:
    number, limit = test.args
    return Bound(number, 0, 1 + (steps.of(number) or 0) * (lanes - 1), limit, is_index=False)


def _around_all(block: Block, places: Places) -> tuple[list[If], Block]:
    """The branches without an `else` under which all the accesses stand, and the block within them."""
    branches: list[If] = []
    while True:
        holder, *others = (statement for statement in block if any(x in places for x in instructions([statement])))
        if others or not isinstance(holder, If) or holder.otherwise:
            return branches, block
        branches.append(holder)
        block = holder.then


def _fill_rows(places: Places) -> bool:
    """Whether each row that is stored to has a store for every element."""
    stored: defaultdict[Row, set[int]] = defaultdict(set)
    for access, (row, offset) in places.items():
        if access.op is ops.STORE:
            stored[row].add(offset)
    return all(len(offsets) == row.step * parts_of(row.buffer) for row, offsets in stored.items())
