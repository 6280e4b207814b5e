"""Sizes an owners' stage for the tensor cores, since the forward kernel's tiles seldom suit it.

Neighbouring owners are joined until their tile is large. If few are then left, each one's loop is split among several.
"""

from __future__ import annotations

import math

from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Program
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import instructions, loops
from kernelpy.passes.tiles.strips import strip_mine
from kernelpy.passes.vjp.tiles.owners import Owned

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
