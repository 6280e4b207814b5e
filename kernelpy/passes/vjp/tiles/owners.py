"""Finds the additions to gradients that many threads make to one tile, each in one iteration of its loop.

    thread (h, i):  for k in range(0, n, 64): d_v[h, k : k + 64] += ...

Here the place depends on `h` and `k`, but not on `i`. So a thread `(h, k)` could own that tile, and loop over `i`.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import has_exits
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.analysis.symbolic import Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, For, Id, If, Instr, Program, Value, const
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import computed_from, with_controls
from kernelpy.passes.vjp.tiles.plan import Plan


@dataclass
class Owned:
    """Additions that the same threads could own."""

    loop: For
    step: int  # its index is always a multiple of this
    kept: tuple[int, ...]  # the axes of the grid that their places depend on
    additions: list[Instr] = field(default_factory=list)
    iterations: Term = 0  # from index 0, after which none of them touches its array


def find_owned(program: Program, gradients: Container[Buffer], costly: set[Value], plan: Plan) -> Iterator[Owned]:
    info, groups = ProgramInfo(program), dict[tuple[For, tuple[int, ...]], Owned]()
    for instr, controls in with_controls(program.body):
        loops = [control for control in controls if not isinstance(control, If)]
        if instr.op is not ops.TILE_ATOMIC_ADD or instr.buffer not in gradients or len(loops) != 1:
            continue
        if not isinstance(loop := loops[0], For):
            continue
        step = loop.step.value if isinstance(loop.step, Const) else 0
        access = Access.of(instr.args)
        sources = computed_from(place_of(access), program.body)
        kept = tuple(axis for axis, position in enumerate(program.positions(Id.GLOBAL)) if position in sources)
        if step <= 0 or math.gcd(*info.remainder(loop.start)) % step or has_exits(loop):
            continue
        if len(kept) < len(program.grid) and costly.isdisjoint(sources) and (along := _along(access, loop, step)):
            owned = groups.setdefault((loop, kept), Owned(loop, step, kept))
            axis, distance = along
            count = symbolic.floor_divide(symbolic.add(plan.length(instr.buffer.shape[axis]), distance - 1), distance)
            owned.additions.append(instr)
            owned.iterations = symbolic.maximum(owned.iterations, count)
    # Without a product, there is too little work in a tile to be worth fewer threads and another launch.
    for owned in groups.values():
        sources = computed_from(owned.additions, owned.loop.body)
        if any(isinstance(value, Instr) and value.op is ops.TILE_DOT for value in sources):
            yield owned


def place_of(access: Access) -> list[Value]:
    return [*access.corner, *(value for side in access.sides for value in side[1:])]


def _along(access: Access, loop: For, step: int) -> tuple[int, int] | None:
    """The axis of the array along which each iteration moves the tile, and how far. No negative index reaches it."""
    extents = access.shape[::-1] if access.is_transposed else access.shape
    for side, extent in zip(access.sides[::-1], extents[::-1], strict=False):
        origin, one = side.origin, const(loop.index.dtype, 1)
        index, factor = origin.args if isinstance(origin, Instr) and origin.op is ops.MUL else (origin, one)
        if index is loop.index and isinstance(factor, Const) and extent <= factor.value * step:
            return side.axis, factor.value * step
    return None
