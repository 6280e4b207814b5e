"""Joins neighbouring threads of the grid whose tiles lie side by side, so that what they both load is loaded once.

j = global_id1 * 128                      j = global_id1 * 256
total += a @ tile_load(b, (k, j), 128)    total += a @ tile_load(b, (k, j), 256)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis.effects import use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, Const, Id, Instr, Program, Shape, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import RECORDS, Access, Dot, Fill, Operands, Reduction, Side, Transpose, operands_of
from kernelpy.ir.traversal import instructions, reachable

TileAxis = tuple[Value | Cell, int]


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
    graph = _Graph(position, products, size)
    for instr in instrs:
        graph.add(instr)
    uses, axes = use_counts(program.body), reachable(graph.placed, graph.links)
    if any(uses[x] != graph.uses[x] for x in (position, *graph.origins)) or not axes.isdisjoint(graph.fixed):
        return None
    lengths = []
    for instr in instrs:
        if instr.op is ops.REPORT or instr.op.effect in (Effect.STORE, Effect.ATOMIC):
            sides = Access.of(instr.args).sides if instr.op.rule is Rule.TILE else ()
            if not (own := [side.length for side in sides if side.origin in products]):
                return None
            lengths += own
    return None if any((x, 1) in axes for x, axis in axes if axis == 0) else Tiling(size, graph.origins, axes, lengths)


class _Graph:
    """Links the axes of tiles that must have the same length."""

    def __init__(self, position: Value, products: list[Instr], size: int) -> None:
        self.size = size
        self.origins: set[Value] = set(products)
        self.uses = Counter({position: len(products)})  # those that the tiling accounts for
        self.links: defaultdict[TileAxis, list[TileAxis]] = defaultdict(list)
        self.placed: list[TileAxis] = []  # at an origin
        self.fixed: set[TileAxis] = set()  # that cannot grow

    def add(self, instr: Instr) -> None:
        own = (instr, 0), (instr, 1)
        if instr.op is ops.ADD and len(origins := [x for x in instr.args if x in self.origins]) == 1:
            return self.add_sum(instr, origins[0])
        if not instr.shape:
            return
        match operands_of(instr) if instr.op in RECORDS else None:
            case None:
                self.link_elements(instr, *instr.args, *[instr.target] if isinstance(instr.target, Cell) else ())
                self.fixed.update(() if instr.op.effect in (Effect.NONE, Effect.CELL) else own)
            case Fill(value=value):
                self.link_elements(instr, value)
            case Access() as access:
                self.link_elements(instr, access.value, access.mask)
                for axis, side in _sides(access):
                    self.place(own[axis], side.origin if side else None)
            case Dot() as dot:
                self.link_elements(instr, dot.addend)
                for axis, factor in enumerate(dot.factors):
                    self.link(own[axis], (factor, axis))
                    self.fixed.add((factor, 1 - axis))
            case Transpose(tile=tile):
                for axis in (0, 1):
                    self.link(own[axis], (tile, 1 - axis))
            case Reduction() as reduction:
                self.link_elements(instr, reduction.tile)
                self.fixed.update(own[axis] for axis in (0, 1) if instr.shape[axis] != reduction.tile_shape[axis])
            case _:
                self.fixed.update((x, axis) for x in (instr, *instr.args) for axis in (0, 1))

    def add_sum(self, total: Instr, origin: Value) -> None:
        other = total.args[total.args[0] is origin]
        if not other.shape:
            self.origins.add(total)
            self.uses[origin] += 1
        elif isinstance(other, Instr) and other.op is ops.TILE_INDEX and 1 in other.shape:
            self.place((total, other.shape.index(max(other.shape))), origin)

    def place(self, axis: TileAxis, origin: Value | None) -> None:
        if origin in self.origins and axis[0].shape[axis[1]] == self.size:
            self.placed.append(axis)
            self.uses[origin] += 1
        else:
            self.fixed.add(axis)

    def link_elements(self, instr: Instr, *operands: Value | Cell) -> None:
        for operand in operands:
            for axis in (0, 1):
                self.link((instr, axis), (operand, axis))

    def link(self, result: TileAxis, operand: TileAxis) -> None:
        """One that is broadcast stays so."""
        if operand[0].shape and operand[0].shape[operand[1]] > 1:
            self.links[result].append(operand)
            self.links[operand].append(result)


def _sides(access: Access) -> Iterator[tuple[int, Side | None]]:
    """For each axis of the tile. A vector has none across it."""
    return ((axis, (None, *access.sides)[(axis ^ access.is_transposed) - 2]) for axis in (0, 1))


def coarsen(program: Program, tiling: Tiling) -> Program:
    """The program in which each thread does the work of two."""
    return _Coarsen(program, tiling).run()


class _Coarsen(Rewriter):
    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program)
        self.tiling = tiling

    def grown(self, tile: Value | Cell, shape: Shape) -> Shape:
        return tuple(2 * length if (tile, axis) in self.tiling.axes else length for axis, length in enumerate(shape))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, origins, shape = self.b, self.tiling.origins, self.grown(instr, instr.shape)
        if instr in origins and instr.op is ops.MUL:
            return b.emit(ops.MUL, args[0], 2 * self.tiling.size)
        if shape == instr.shape:
            return super().instr(instr, args)
        if instr.op is ops.DECLARE:
            self.cells[instr.cell] = b.declare(instr.cell.name, args[0], shape)
            return instr
        if instr.op in RECORDS:
            record = replace(RECORDS[instr.op].of(args), rows=shape[0], columns=shape[1])
            if isinstance(record, Reduction):
                rows, columns = self.grown(instr, record.tile_shape)
                record = replace(record, tile_rows=rows, tile_columns=columns)
            args = record.args()
        elif not origins.isdisjoint(instr.args):
            index = b.instruction(ops.TILE_INDEX, Operands.shaped(shape).args(), instr.dtype)
            args = tuple(index if arg.shape else arg for arg in args)
        return super().instr(instr, args)
