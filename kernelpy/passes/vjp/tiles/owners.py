"""Finds the additions to gradients that many threads make to one tile, each in one iteration of its loop.

    thread (h, i):  for k in range(0, n, 64): d_v[h, k : k + 64] += ...

Here the place depends on `h` and `k`, but not on `i`. So a thread `(h, k)` could own that tile, and loop over `i`.
If one axis of the grid stands for two, as in `j = global_id() % n * 64`, then the owner is `(j, k)`.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.effects import has_exits
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.analysis.symbolic import Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, For, Id, If, Instr, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Access, Side
from kernelpy.ir.traversal import computed_from, instructions, reachable, with_controls
from kernelpy.passes.vjp.plan import Plan

MOST_AXES = 3  # of a grid
_DIVISIONS = ops.FLOORDIV, ops.MOD, ops.SHR_WRAPPING, ops.AND


class Multiple(NamedTuple):
    """A value for which the owners have an axis of their grid, with a thread for each multiple of `step`."""

    value: Value
    step: int


class Owners(NamedTuple):
    loop: For
    kept: tuple[int, ...]  # the axes of the old grid that they keep
    added: tuple[Multiple, ...]  # the last is the loop's index
    is_aligned: bool  # whether the loop starts at a multiple of its step, so that an iteration is an owner's tile


class Owned(NamedTuple):
    owners: Owners
    additions: list[Instr]
    lengths: list[Term]  # of the added axes, beyond which no addition touches its array


def find_owned(program: Program, gradients: Container[Buffer], costly: set[Value], plan: Plan) -> Iterator[Owned]:
    info, groups = ProgramInfo(program), dict[Owners, Owned]()
    for instr, controls in with_controls(program.body):
        loops = [control for control in controls if not isinstance(control, If)]
        if instr.op is not ops.TILE_ATOMIC_ADD or instr.buffer not in gradients or len(loops) != 1:
            continue
        is_known = costly.isdisjoint(place_of(access := Access.of(instr.args)))
        if is_known and isinstance(loops[0], For) and (found := _owners(access, loops[0], info)):
            owners, distances = found
            owned = groups.setdefault(owners, Owned(owners, [], [0] * len(distances)))
            owned.additions.append(instr)
            for at, (axis, distance) in enumerate(distances):
                count = symbolic.floor_divide(
                    symbolic.add(plan.length(instr.buffer.shape[axis]), distance - 1), distance
                )
                owned.lengths[at] = symbolic.maximum(owned.lengths[at], count)
    # Without a product, there is too little work in a tile to be worth fewer threads and another launch.
    for owned in groups.values():
        if _uses(computed_from(owned.additions, owned.owners.loop.body), ops.TILE_DOT):
            yield owned


def place_of(access: Access) -> list[Value]:
    return [*access.corner, *(value for side in access.sides for value in side[1:])]


def axes_behind(values: Iterable[Value], program: Program, given: Container[Value] = ()) -> tuple[int, ...]:
    """Those of the grid on which the values depend, other than through the `given` ones."""
    sources: dict[Value, tuple[Value, ...]] = {x: x.args for x in instructions(program.body) if x not in given}
    reached = reachable(values, sources)
    return tuple(axis for axis, position in enumerate(program.positions(Id.GLOBAL)) if position in reached)


def _owners(access: Access, loop: For, info: ProgramInfo) -> tuple[Owners, list[tuple[int, int]]] | None:
    """With each added axis comes the axis of the array along which it moves the tile, and how far.

    That is at least the tile's length, so that no negative multiple reaches the array.
    """
    program, step = info.program, loop.step.value if isinstance(loop.step, Const) else 0
    if step <= 0 or has_exits(loop):
        return None
    is_aligned = math.gcd(*info.remainder(loop.start)) % step == 0
    extents = access.shape[::-1] if access.is_transposed else access.shape
    sides = list(zip(access.sides[::-1], extents[::-1], strict=False))
    moved = [(side.axis, far) for side, extent in sides if (far := _factor(side, loop.index) * step) >= extent]
    if not moved:
        return None
    if len(kept := axes_behind(place_of(access), program)) < len(program.grid):
        return Owners(loop, kept, (Multiple(loop.index, step),), is_aligned), moved[:1]
    for side, extent in sides:
        kept, sources = (
            axes_behind(place_of(access), program, [side.origin]),
            computed_from([side.origin], program.body),
        )
        is_pure = loop.index not in sources and all(x.op.effect is Effect.NONE for x in sources if isinstance(x, Instr))
        repeats = is_pure and _uses(sources, *_DIVISIONS) and math.gcd(*info.remainder(side.origin)) % extent == 0
        if repeats and len(kept) < min(len(program.grid), MOST_AXES - 1):
            added = Multiple(side.origin, extent), Multiple(loop.index, step)
            return Owners(loop, kept, added, is_aligned), [(side.axis, extent), moved[0]]
    return None


def _factor(side: Side, index: Value) -> int:
    """By which the origin is a multiple of the index, or 0."""
    origin, one = side.origin, const(index.dtype, 1)
    base, factor = origin.args if isinstance(origin, Instr) and origin.op is ops.MUL else (origin, one)
    if isinstance(base, Instr) and base.op is ops.CAST and base.dtype.unsigned is index.dtype:
        base = base.args[0]  # the count of a `while` loop
    return factor.value if base is index and isinstance(factor, Const) else 0


def _uses(values: Iterable[Value], *wanted: ops.Op) -> bool:
    return any(isinstance(value, Instr) and value.op in wanted for value in values)
