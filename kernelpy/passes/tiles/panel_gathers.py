"""Rearranges a tile on a CPU.

A slice, a shift or a step of a sorting network takes each vector of its result from one or two vectors of a row, and
always in the same order of lanes. That is a load and a shuffle, where a gather would load each element alone.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import ops
from kernelpy.ir.nodes import Value, const, constants
from kernelpy.ir.tiles import Gather
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.known_indices import along, known_indices
from kernelpy.passes.tiles.panels import Panel, PanelTiles


class PanelGather:
    def __init__(self, tiles: PanelTiles, gather: Gather, result: Panel) -> None:
        self.tiles, self.b, self.gather, self.result = tiles, tiles.b, gather, result
        self.source = tiles.held(gather.tile)
        self.indices = gather.from_row, gather.from_column
        self.known = [known_indices(each, gather.shape) for each in self.indices]

    def emit(self) -> None:
        tiles, order = self.tiles, self.order_of_lanes()
        tiles.with_and_without_edges(
            tiles.windows(*self.indices, self.gather.fill),
            lambda: tiles.fill(self.result, self.one_element) if order is None else self.by_shuffles(order),
        )

    def order_of_lanes(self) -> NDArray[Any] | None:
        """How far the source of each lane is from that of the first, if that is so in every vector, and near."""
        lanes, columns, rows = self.tiles.threads, along(self.known[1], 1), self.gather.from_row.shape
        if columns is None or 1 in (len(columns), self.source.shape[1]) or rows[1:] not in ((), (1,)):
            return None
        numbers = np.arange(len(columns))
        distances = columns - columns[numbers // lanes * lanes]
        is_regular = (distances == distances[numbers % lanes]).all() and np.ptp(distances) < 2 * lanes
        return np.resize(distances, lanes) if is_regular else None

    def index(self, axis: int, row: Index, column: Index) -> Index:
        return self.tiles.index(self.tiles.element(self.indices[axis], row, column))

    def tests(self, axis: int, index: Index) -> list[Value]:
        """That an index lies inside the source, unless they all do."""
        known, length = self.known[axis], self.source.shape[axis]
        is_certain = known is not None and known.min() >= 0 and known.max() < length
        return [] if is_certain else [self.b.emit(ops.IN_RANGE, index.value, length)]

    def guarded(self, tests: list[Value], load: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        if not tests:
            return load()
        element = self.b.declare("element", otherwise())
        with self.b.when(self.b.all_of(tests)):
            self.b.write(element, load())
        return self.b.read(element)

    def one_element(self, row: Index, column: Index) -> Value:
        tiles, place = self.tiles, [self.index(axis, row, column) for axis in (0, 1)]
        return self.guarded(
            self.tests(0, place[0]) + self.tests(1, place[1]),
            lambda: tiles.element_of(self.source, *place),
            lambda: tiles.element(self.gather.fill, row, column),
        )

    def by_shuffles(self, order: NDArray[Any]) -> None:
        """The loads are not under the result's mask, since a lane that is off may hold what another wants."""
        tiles, b, lanes, (height, width) = self.tiles, self.b, self.tiles.threads, self.result.shape
        lowest, picks = int(order.min()), (order - order.min()).tolist()
        with tiles.each(height, "row") as row, tiles.each(-(-width // lanes), "columns") as vector:
            first = vector * lanes
            from_row, start = (self.index(axis, row, first) for axis in (0, 1))
            parts = [self.vector(from_row, start, lowest + step) for step in range(0, max(picks) + 1, lanes)]
            is_in_order = picks[:width] == list(range(lanes))[:width]
            value, column = (
                parts[0] if is_in_order else tiles.shuffled(parts[0], parts[-1], picks),
                first + tiles.thread,
            )
            with b.when(column < width) if width % lanes else nullcontext():
                if tests := self.tests(0, from_row) + self.tests(1, self.index(1, row, column)):
                    value = b.emit(ops.SELECT, b.all_of(tests), value, tiles.element(self.gather.fill, row, column))
                tiles.store(self.result.buffer, self.result.indices(row, column), value)

    def vector(self, row: Index, start: Index, offset: int) -> Value:
        """Neighbouring elements of the source. The lanes that fall outside its panel are 0."""
        tiles, panel, lanes = self.tiles, self.source, self.tiles.threads
        column, firsts = start + tiles.thread + offset, along(self.known[1], 1)
        assert firsts is not None
        room = constants(panel.buffer.shape)[-1]
        is_safe = firsts[::lanes].min() + offset >= 0 and firsts[::lanes].max() + offset + lanes <= room
        tests = self.tests(0, row) + ([] if is_safe else [self.b.emit(ops.IN_RANGE, column.value, room)])
        return self.guarded(tests, lambda: tiles.element_of(panel, row, column), lambda: const(panel.buffer.dtype, 0))
