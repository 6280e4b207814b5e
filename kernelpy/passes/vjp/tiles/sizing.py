"""Sizes an owners' stage for the tensor cores, since the forward kernel's tiles seldom suit it.

Neighbouring owners are joined until their tile is large. If few are then left, each one's loop is split among several.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from functools import reduce

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.symbolic import Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, For, Instr, Program
from kernelpy.ir.tiles import Access, Dot
from kernelpy.ir.traversal import computed_from, instructions, loops
from kernelpy.passes.tiles.strips import strip_mine
from kernelpy.passes.vjp.tiles.owners import MOST_AXES, Owned
from kernelpy.passes.vjp.tiles.plan import Plan

ROOMY = 128 * 320  # elements of results, which leave the registers for a loop's other work

_DEPTH = 64  # of a strip
_ROWS = 128  # two warpgroups' worth
_LONGEST = 256
_MOST_SUMS = 128 * 256  # elements, which take half of the registers
_MOST_RESULTS = 128 * 384  # of all products
_FILLING = 128  # threads, which about fill a GPU
_FEWEST_TURNS = 4  # for each part of a loop, to pay for its atomics


def distributed(owned: Owned) -> list[Owned]:
    """With a stage for each addition, if together they would leave no registers for the products that they need."""
    step, products = owned.owners.added[-1].step, _products(owned)
    sums = sum(math.prod(Access.of(x.args).shape) for x in owned.additions) * max(_ROWS // step, 1)
    needed = sums + max(len(products) - len(owned.additions), 0) * _ROWS * _DEPTH
    if needed <= _MOST_RESULTS or not _are_half(products):
        return [owned]
    return [owned._replace(additions=[addition]) for addition in owned.additions]


def in_strips(program: Program, most_results: int) -> Program:
    """Strip-mines the outermost loops whose products have more than so many elements of results."""
    inner = {x for loop in loops(program.body) for x in loops(loop.body)}
    for loop in loops(program.body):
        products = [Dot.of(x.args) for x in instructions(loop.body) if x.op is ops.TILE_DOT]
        is_large = sum(math.prod(dot.shape) for dot in products) > most_results
        is_wanted = is_large and loop not in inner and _are_half(products)
        if is_wanted and isinstance(loop, For) and (mined := strip_mine(program, loop, _DEPTH)):
            return in_strips(mined, most_results)
    return program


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
        self.has_other_products = len(products) > len(owned.additions)
        self.elements = sum(math.prod(Access.of(x.args).shape) for x in owned.additions)
        # Such a gradient is added to plainly, on the strength of the tiles that the forward kernel has.
        may_retile = self.step.bit_count() == 1 and not any(x.buffer in read_once for x in owned.additions)
        self.is_wanted, self.is_possible = may_retile and _are_half(products), may_retile or is_aligned
        lengths = [plan.length(length) for length in program.grid]
        self.grid = *(lengths[axis] for axis in kept), *owned.lengths
        self.turns = _product(length for axis, length in enumerate(lengths) if axis not in kept)
        is_narrow = any(x.buffer.dtype.is_narrow_float for x in owned.additions)
        self.may_split = not is_narrow and len(self.grid) < MOST_AXES

    def joined(self) -> int:
        """How many owners become one."""
        count, longest = 1, _ROWS if self.has_other_products else _LONGEST
        while self.is_wanted and 2 * count * self.elements <= _MOST_SUMS:
            length = 2 * count * self.step
            fills = length <= longest and not self.assumptions.happens_to_be_at_most(
                self.threads(2 * count), _FILLING - 1
            )
            if not (fills or length <= _ROWS):
                break
            count *= 2
        return count if count * self.step >= _ROWS else 1

    def wants_strips(self, joined: int) -> bool:
        """With fewer rows of its own, a stage needs those of the old threads for its warpgroups."""
        return self.is_wanted and joined * self.step >= _ROWS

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
        return _product(self.lengths(joined))


def _product(terms: Iterable[Term]) -> Term:
    return reduce(symbolic.multiply, (1, *terms))
