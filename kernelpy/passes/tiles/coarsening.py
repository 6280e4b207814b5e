"""Joins neighbouring threads of the grid whose tiles lie side by side, so that what they both load is loaded once.

j = global_id1 * 128                      j = global_id1 * 256
total += a @ tile_load(b, (k, j), 128)    total += a @ tile_load(b, (k, j), 256)
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from kernelpy.analysis.effects import use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Id, Instr, Program, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import RECORDS, Access, Dot, Fill, Operands, Reduction, Transpose, operands_of
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.axes import Resize, TileAxis, linked_axes, side_along


class Tiling(NamedTuple):
    """An axis of the grid that does nothing but place tiles, each just after that of the thread before."""

    size: int  # of a thread's tiles along it
    origins: set[Value]  # the position times the size, plus anything that the threads agree on
    axes: set[TileAxis]  # that run along it
    lengths: list[Value]  # of what is stored to. A thread that starts beyond them all does nothing.

    def moves(self, tile: Value) -> bool:
        return (tile, 0) in self.axes or (tile, 1) in self.axes


def find_tiling(program: Program, grid_axis: int) -> Tiling | None:
    instrs, position = list(instructions(program.body)), program.positions(Id.GLOBAL)[grid_axis]
    products = [x for x in instrs if x.op is ops.MUL and x.args[0] is position and isinstance(x.args[1], Const)]
    sizes = {factor.value for x in products for factor in x.args if isinstance(factor, Const)}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        return None
    found = _Placements(position, products, size)
    for instr in instrs:
        found.add(instr)
    uses, axes = use_counts(program.body), linked_axes(found.placed, (x for x in instrs if x not in found.counts))
    if any(uses[x] != found.uses[x] for x in (position, *found.origins)) or not axes.isdisjoint(found.fixed):
        return None
    lengths = []
    for instr in instrs:
        if instr.op is ops.REPORT or instr.op.effect in (Effect.STORE, Effect.ATOMIC):
            sides = Access.of(instr.args).sides if instr.op.rule is Rule.TILE else ()
            if not (own := [side.length for side in sides if side.origin in products]):
                return None
            lengths += own
    return None if any((x, 1) in axes for x, axis in axes if axis == 0) else Tiling(size, found.origins, axes, lengths)


class _Placements:
    """Sorts the axes of tiles into those that lie at an origin and those that cannot grow."""

    def __init__(self, position: Value, products: list[Instr], size: int) -> None:
        self.size = size
        self.origins: set[Value] = set(products)
        self.uses = Counter({position: len(products)})  # those that the tiling accounts for
        self.placed: list[TileAxis] = []
        self.fixed: set[TileAxis] = set()
        self.counts: set[Instr] = set()  # the sums of an origin and a tile's indices

    def add(self, instr: Instr) -> None:
        own = (instr, 0), (instr, 1)
        if instr.op is ops.ADD and len(origins := [x for x in instr.args if x in self.origins]) == 1:
            return self.add_sum(instr, origins[0])
        if not instr.shape:
            return
        match operands_of(instr) if instr.op in RECORDS else None:
            case None:
                self.fixed.update(() if instr.op.effect in (Effect.NONE, Effect.CELL) else own)
            case Fill() | Transpose():
                pass
            case Access() as access:
                for axis in (0, 1):
                    self.place(own[axis], side.origin if (side := side_along(access, axis)) else None)
            case Dot(a=a, b=b):
                self.fixed.update([(a, 1), (b, 0)])
            case Reduction(tile=tile, tile_shape=whole):
                self.fixed.update((tile, axis) for axis in (0, 1) if instr.shape[axis] != whole[axis])
            case _:
                self.fixed.update((x, axis) for x in (instr, *instr.args) for axis in (0, 1))

    def add_sum(self, total: Instr, origin: Value) -> None:
        other = total.args[total.args[0] is origin]
        if not other.shape:
            self.origins.add(total)
            self.uses[origin] += 1
        elif isinstance(other, Instr) and other.op is ops.TILE_INDEX and 1 in other.shape:
            self.counts.add(total)
            self.place((total, other.shape.index(max(other.shape))), origin)

    def place(self, axis: TileAxis, origin: Value | None) -> None:
        if origin in self.origins and axis[0].shape[axis[1]] == self.size:
            self.placed.append(axis)
            self.uses[origin] += 1
        else:
            self.fixed.add(axis)


def coarsen(program: Program, tiling: Tiling) -> Program:
    """The program in which each thread does the work of two."""
    return _Coarsen(program, tiling).run()


class _Coarsen(Resize):
    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program, tiling.axes, 2 * tiling.size)
        self.origins = tiling.origins

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.origins and instr.op is ops.MUL:
            return self.b.emit(ops.MUL, args[0], self.length)
        if instr.op is ops.ADD and instr.shape and not self.origins.isdisjoint(instr.args):
            shape = Operands.shaped(self.resized(instr, instr.shape))
            index = self.b.instruction(ops.TILE_INDEX, shape.args(), instr.dtype)
            args = tuple(index if arg.shape else arg for arg in args)
        return super().instr(instr, args)
