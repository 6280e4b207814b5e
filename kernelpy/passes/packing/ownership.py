"""Proves that no two coarsened threads store to one pack.

A shader needs that to declare an array as vectors, since a store to part of a vector may write all of it.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Id, If, Instr, Program, Statement
from kernelpy.ir.traversal import with_controls
from kernelpy.passes.packing.neighbours import Neighbours
from kernelpy.passes.packing.rows import Places, Row, is_upper_bound, may_be_negative


def has_one_writer_for_each_pack(
    neighbours: Neighbours, stores: Sequence[Instr], places: Places, lanes: int, width: int
) -> bool:
    """`stores` are all those to an array, whose packs have `width` elements."""
    if any(store not in places or may_be_negative(store) for store in stores):
        return False
    rows, alignment = {places[store].row for store in stores}, neighbours.alignment(lanes)
    if any(alignment.of(row.base) < width or row.start % width for row in rows):
        return False
    if len(rows) == 1 and _is_at_own_position(neighbours.program, *rows):
        return True
    controls = dict(with_controls(neighbours.program.body))
    return all(row.step == 1 for row in rows) and all(
        _keeps_the_first_lanes(control, neighbours) for store in stores for control in controls[store]
    )


def _is_at_own_position(program: Program, row: Row) -> bool:
    *outer, last = program.positions(Id.GLOBAL)
    base = row.base
    is_multiple = isinstance(base, Instr) and base.op is ops.MUL and base.args[0] is last
    return [*row.outer] == outer and (base is last or is_multiple)


def _keeps_the_first_lanes(control: Statement, neighbours: Neighbours) -> bool:
    """Two threads that stored to one pack under such controls would both store its first element, which is a race."""
    if control not in neighbours.divergence:
        return True
    if isinstance(control, If):
        return not control.otherwise and is_upper_bound(control.condition, neighbours.steps)
    return isinstance(control, For) and neighbours.is_strided(control)
