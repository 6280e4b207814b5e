"""Finds the axes of tiles that must have the same length, and changes that length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, Instr, Program, Shape, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import RECORDS, Access, Dot, Fill, Reduction, Side, Transpose, operands_of
from kernelpy.ir.traversal import reachable

TileAxis = tuple[Value | Cell, int]


def linked_axes(starts: Iterable[TileAxis], instrs: Iterable[Instr]) -> set[TileAxis]:
    """These axes, and all that the instructions tie to them. One that is broadcast is tied to none."""
    links: defaultdict[TileAxis, list[TileAxis]] = defaultdict(list)
    for one, other in (pair for instr in instrs if instr.shape for pair in _pairs(instr)):
        if all(tile.shape and tile.shape[axis] > 1 for tile, axis in (one, other)):
            links[one].append(other)
            links[other].append(one)
    return reachable(starts, links)


def _pairs(instr: Instr) -> Iterator[tuple[TileAxis, TileAxis]]:
    alike: Iterable[Value | Cell] = ()
    match operands_of(instr) if instr.op in RECORDS else None:
        case None:
            alike = (*instr.args, instr.target) if isinstance(instr.target, Cell) else instr.args
        case Fill(value=tile) | Reduction(tile=tile):
            alike = [tile]
        case Access(value=value, mask=mask):
            alike = value, mask
        case Dot(a=a, b=b, addend=addend):
            alike = [addend]
            yield from (((instr, 0), (a, 0)), ((instr, 1), (b, 1)), ((a, 1), (b, 0)))
        case Transpose(tile=tile):
            yield from (((instr, axis), (tile, 1 - axis)) for axis in (0, 1))
    yield from (((instr, axis), (operand, axis)) for operand in alike for axis in (0, 1))


def sums_over(instr: Instr, axes: Container[TileAxis]) -> bool:
    """Whether it is a product or a sum that adds up along one of the axes."""
    match operands_of(instr) if instr.op in (ops.TILE_DOT, ops.TILE_SUM) else None:
        case Dot(a=a, b=b):
            return (a, 1) in axes or (b, 0) in axes
        case Reduction(tile=tile):
            return any((tile, axis) in axes for axis in (0, 1) if instr.shape[axis] == 1)
    return False


def side_along(access: Access, axis: int) -> Side | None:
    """Of the view, for this axis of the tile. A vector has none across it."""
    return (None, *access.sides)[(axis ^ access.is_transposed) - 2]


class Resize(Rewriter):
    """Gives some linked axes a new length."""

    def __init__(self, program: Program, axes: Container[TileAxis], length: int) -> None:
        super().__init__(program)
        self.axes, self.length = axes, length

    def resized(self, tile: Value | Cell, shape: Shape) -> Shape:
        return tuple(self.length if (tile, axis) in self.axes else old for axis, old in enumerate(shape))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        shape = self.resized(instr, instr.shape)
        if instr.op is ops.DECLARE:
            self.cells[instr.cell] = self.b.declare(instr.cell.name, args[0], self.resized(instr.cell, shape))
            return instr
        if instr.op in RECORDS:
            record = replace(RECORDS[instr.op].of(args), rows=shape[0], columns=shape[1])
            if isinstance(record, Reduction):
                rows, columns = self.resized(Reduction.of(instr.args).tile, self.resized(instr, record.tile_shape))
                record = replace(record, tile_rows=rows, tile_columns=columns)
            elif isinstance(record, Dot) and sums_over(instr, self.axes):
                record = replace(record, k=self.length)
            args = record.args()
        return super().instr(instr, args)
