"""Rearranges a tile that is in the registers of a workgroup.

If each thread already holds the elements that it wants, they only change their names. Otherwise the threads write the
tile to shared memory, a piece at a time if it is large, and each reads its own from there.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import ops
from kernelpy.ir.nodes import Shape, Value, const
from kernelpy.ir.tiles import Gather, Transpose
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.known_indices import along, known_indices
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.registers import MAX_SCRATCH_BYTES, Fragment, RegisterTiles

_Piece = tuple[range, range]  # some rows and columns of a tile


class _Places(NamedTuple):
    """A place in the old tile for each element of a new one."""

    shape: Shape
    held: tuple[Fragment, Fragment]  # this thread's rows and columns
    known: tuple[NDArray[Any] | None, ...]  # all of them, where they are known now


def gathered(tiles: RegisterTiles, gather: Gather) -> Fragment:
    shape, tile, indices = gather.shape, gather.tile, (gather.from_row, gather.from_column)
    held = tiles.fragment(indices[0], shape), tiles.fragment(indices[1], shape)
    wanted = _Places(shape, held, tuple(known_indices(each, shape) for each in indices))
    result = tiles.fragment(gather.fill, shape)
    rows, columns = (
        _own_registers(tiles.layout[axis], along(wanted.known[axis], axis), tile.shape[axis]) for axis in (0, 1)
    )
    if rows is None or columns is None:
        return _exchanged(tiles, tile, wanted, result)
    for r, c, test in _within(tiles, wanted, (range(tile.shape[0]), range(tile.shape[1]))):
        result[r][c] = _chosen(tiles, test, tiles.fragments[tile][rows[r]][columns[c]], result[r][c])
    return result


def transposed(tiles: RegisterTiles, transpose: Transpose) -> Fragment:
    (height, width), tile = transpose.shape, transpose.tile
    if tiles.thrift > 1:
        own = _own_places(tiles, transpose.shape)
        swapped = _Places(own.shape, own.held[::-1], own.known[::-1])
        return _exchanged(tiles, tile, swapped, tiles.fragment(const(tile.dtype, 0), own.shape))
    turned = tiles.shared("turned", tile.dtype, (height, width + 1))

    def put(row: Index, column: Index, value: Value) -> Value:
        with tiles.if_real((width, height), row, column, once=True):
            tiles.store(turned, (column, row), value)
        return value

    tiles.barrier()
    tiles.for_each((width, height), put, tile)
    tiles.barrier()
    return tiles.for_each(
        (height, width), lambda row, column: tiles.load(turned, row.min(height - 1), column.min(width - 1))
    )


def _own_registers(axis: Axis, indices: NDArray[Any] | None, length: int) -> list[int] | None:
    """For each new register along an axis, the old one that every thread wants there, if there is one."""
    if indices is None:
        return None
    places = axis.places(len(indices))
    wanted = indices[np.minimum(places, len(indices) - 1)]
    is_idle = (places >= len(indices)) | (wanted < 0) | (wanted >= length)
    held = axis.places(length)
    matches = [((held == wanted[:, [own]]) | is_idle[:, [own]]).all(0) for own in range(places.shape[1])]
    return [int(match.argmax()) for match in matches] if all(match.any() for match in matches) else None


def _exchanged(tiles: RegisterTiles, tile: Value, wanted: _Places, result: Fragment) -> Fragment:
    b, (height, width), own, size = tiles.b, tile.shape, _own_places(tiles, tile.shape), _scratch_size(tiles, tile)
    scratch, columns = tiles.shared("exchange", tile.dtype, (size,)), min(width, size - 1)
    pitch = columns | 1  # an odd one puts the elements of a column in different banks
    for top, left in itertools.product(range(0, height, size // pitch), range(0, width, columns)):
        piece = range(height)[top:][: size // pitch], range(width)[left:][:columns]
        if not (readers := list(_within(tiles, wanted, piece))):
            continue
        start = top * pitch + left
        tiles.barrier()
        for r, c, test in _within(tiles, own, piece):
            row, column = (tiles.index(each[r][c]) for each in own.held)
            with tiles.if_real(own.shape, row, column, once=True), b.when(test) if test else nullcontext():
                tiles.store(scratch, [row * pitch + column - start], tiles.fragments[tile][r][c])
        tiles.barrier()
        for r, c, test in readers:
            row, column = (tiles.index(each[r][c]) for each in wanted.held)
            offset, own_place = row * pitch + column - start, map(tiles.place, (0, 1), wanted.shape, (r, c))
            if tests := [*filter(None, [test]), *tiles.real_tests(wanted.shape, *own_place)]:
                offset = tiles.index(b.emit(ops.SELECT, b.all_of(tests), offset.value, 0))
            element = tiles.load(scratch, offset)
            result[r][c] = _chosen(tiles, test, element, result[r][c])
    return result


def _scratch_size(tiles: RegisterTiles, tile: Value) -> int:
    """The same for all the exchanges of one type, so that they share an array."""
    moves = (instr for instr in instructions(tiles.program.body) if instr.op in (ops.TILE_GATHER, ops.TILE_TRANSPOSE))
    shapes = [move.args[-1].shape for move in moves if move.dtype is tile.dtype]
    room = MAX_SCRATCH_BYTES // tiles.thrift // max(tile.dtype.itemsize, 4)
    return min(room, max(height * (width + 1) for height, width in shapes))


def _own_places(tiles: RegisterTiles, shape: Shape) -> _Places:
    rows = tiles.for_each(shape, lambda row, column: row.value)
    columns = tiles.for_each(shape, lambda row, column: column.value)
    return _Places(shape, (rows, columns), tuple(np.indices(shape)))


def _within(tiles: RegisterTiles, places: _Places, piece: _Piece) -> Iterator[tuple[int, int, Value | None]]:
    """Each register whose place may lie in the piece, with the test for that, unless it does in every thread."""
    may, must = np.ones(places.shape, bool), []
    for known, span in zip(places.known, piece, strict=True):
        inside = np.zeros(places.shape, bool) if known is None else (known >= span.start) & (known < span.stop)
        may &= inside | (known is None)
        must.append(~_in_any_thread(tiles, ~inside))
    for r, c in np.argwhere(_in_any_thread(tiles, may)).tolist():
        tests = [
            tiles.b.emit(ops.IN_RANGE, (tiles.index(held[r][c]) - span.start).value, len(span))
            for held, span, is_certain in zip(places.held, piece, must, strict=True)
            if not is_certain[r, c]
        ]
        yield r, c, tiles.b.all_of(tests) if tests else None


def _in_any_thread(tiles: RegisterTiles, marks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each register, whether some thread holds a marked element in it."""
    for number, axis in enumerate(tiles.layout):
        places = axis.places(length := marks.shape[number])
        padded = np.insert(marks, length, False, number)
        marks = np.asarray(padded.take(np.minimum(places, length), number).any(number))
    return marks


def _chosen(tiles: RegisterTiles, test: Value | None, new: Value, old: Value) -> Value:
    return tiles.b.emit(ops.SELECT, test, new, old) if test else new
