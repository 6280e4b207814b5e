"""Sizes an owners' stage for the tensor cores, since the forward kernel's tiles seldom suit it.

Neighbouring owners are joined until their tile is large. If few are then left, each one's loop is split among several.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.symbolic import Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, For, Instr, Program
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import computed_from, instructions, loops
from kernelpy.passes.tiles.strips import strip_mine
from kernelpy.passes.vjp.plan import Plan
from kernelpy.passes.vjp.tiles.owners import MOST_AXES, Owned

_DEPTH = 64  # of a strip
_ROWS = 128  # two warpgroups' worth
_LONGEST = 256
_MOST_SUMS = 128 * 256  # elements, which take half of the registers
_MOST_RESULTS = 128 * 384  # of all of a loop's products
_ROOMY = 128 * 320  # results that leave the registers for a loop's other work
_FILLING = 128  # threads, which about fill a GPU
_FEWEST_TURNS = 4  # for each part of a loop, to pay for its atomics


def distributed(owned: Owned) -> list[Owned]:
    """Shares the additions out among stages, if their sums would not fit the registers. Later ones stay together."""
    groups = [owned._replace(additions=[])]
    for addition in reversed(owned.additions):
        more = owned._replace(additions=[addition, *groups[0].additions])
        sums = _elements(more) * max(_ROWS // owned.owners.added[-1].step, 1)
        if sums > _MOST_SUMS and groups[0].additions and _are_half(_products(more)):
            groups.insert(0, owned._replace(additions=[addition]))
        else:
            groups[0] = more
    return groups


def in_strips(program: Program, most_results: int = _ROOMY, depth: int = _DEPTH) -> Program:
    """Strip-mines the loops whose products have more than so many elements of results."""
    for loop in loops(program.body):
        products = [Dot.of(x.args) for x in instructions(loop.body) if x.op is ops.TILE_DOT]
        is_large = sum(math.prod(dot.shape) for dot in products) > most_results
        is_wanted = is_large and _are_half(products)
        if is_wanted and isinstance(loop, For) and (mined := strip_mine(program, loop, depth)):
            return in_strips(mined, most_results, depth)
    return program


def _elements(owned: Owned) -> int:
    return sum(math.prod(x.shape) for x in owned.additions)


def _products(owned: Owned) -> list[Dot]:
    needed = computed_from(owned.additions, owned.owners.loop.body)
    return [Dot.of(x.args) for x in needed if isinstance(x, Instr) and x.op is ops.TILE_DOT]


def _are_half(products: Iterable[Dot]) -> bool:
    return all(dot.a.dtype.is_half for dot in products)


class Sizing:
    def __init__(
        self, program: Program, owned: Owned, plan: Plan, assumptions: Assumptions, read_once: Container[Buffer]
    ) -> None:
        (_, kept, added, is_aligned), products = owned.owners, _products(owned)
        self.assumptions, self.step = assumptions, added[-1].step
        self.other_products = max(len(products) - len(owned.additions), 0)
        self.elements = _elements(owned)
        # Such a gradient is added to plainly, on the strength of the tiles that the forward kernel has.
        may_retile = self.step.bit_count() == 1 and not any(x.buffer in read_once for x in owned.additions)
        self.is_wanted = may_retile and _are_half(products)
        self.is_possible = may_retile or is_aligned  # to have owners at all
        lengths = [plan.length(length) for length in program.grid]
        self.grid = *(lengths[axis] for axis in kept), *owned.lengths
        self.turns = symbolic.product(length for axis, length in enumerate(lengths) if axis not in kept)
        is_narrow = any(x.buffer.dtype.is_narrow_float for x in owned.additions)
        self.may_split = not is_narrow and len(self.grid) < MOST_AXES

    def joined(self) -> int:
        """How many owners become one."""
        count = 1
        while self.is_wanted and self._suits(2 * count):
            count *= 2
        return count if count * self.step >= _ROWS else 1

    def _suits(self, joined: int) -> bool:
        """Only a lone product gains from more rows than two warpgroups take, and only while the GPU stays full."""
        rows, longest = joined * self.step, _ROWS if self.other_products else _LONGEST
        if joined * self.elements > _MOST_SUMS or rows > longest:
            return False
        return rows <= _ROWS or not self.assumptions.happens_to_be_at_most(self.threads(joined), _FILLING - 1)

    def in_strips(self, stage: Program, joined: int) -> Program:
        """With fewer rows of its own, a stage needs those of the old threads for its warpgroups."""
        if not self.is_wanted or (rows := joined * self.step) < _ROWS:
            return stage
        fits = joined * self.elements + self.other_products * rows * _DEPTH <= _MOST_RESULTS
        return in_strips(stage, 0, _DEPTH if fits else _DEPTH // 2)

    def parts(self, joined: int) -> Term | None:
        """Into how many each owner's loop is split."""
        at_most, threads = self.assumptions.happens_to_be_at_most, self.threads(joined)
        if not (self.is_wanted and self.may_split and at_most(threads, _FILLING // 2)):
            return None
        if at_most(self.turns, 2 * _FEWEST_TURNS - 1):
            return None
        most = symbolic.floor_divide(_FILLING, symbolic.maximum(threads, 1))
        return symbolic.maximum(symbolic.minimum(most, symbolic.floor_divide(self.turns, _FEWEST_TURNS)), 1)

    def lengths(self, joined: int) -> tuple[Term, ...]:
        return *self.grid[:-1], symbolic.floor_divide(symbolic.add(self.grid[-1], joined - 1), joined)

    def threads(self, joined: int) -> Term:
        return symbolic.product(self.lengths(joined))
