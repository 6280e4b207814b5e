"""Rearranges a tile on a CPU.

A slice, a reshape or a step of a sorting network takes each vector of its result from a few vectors of its source,
always in the same order of lanes. That is loads and shuffles, where a gather would load each element alone.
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
from kernelpy.passes.tiles.known_indices import known_indices
from kernelpy.passes.tiles.panels import Panel, PanelTiles

_MOST_PARTS = 8  # vectors that are loaded for one; with more, a gather is as fast


class PanelGather:
    def __init__(self, tiles: PanelTiles, gather: Gather, result: Panel) -> None:
        self.tiles, self.b, self.gather, self.result = tiles, tiles.b, gather, result
        self.source = tiles.held(gather.tile)
        self.pitch: int = constants(self.source.buffer.strides)[0]
        self.indices = gather.from_row, gather.from_column
        self.known = [known_indices(each, gather.shape) for each in self.indices]

    def emit(self) -> None:
        tiles, order = self.tiles, self.order_of_lanes()
        tiles.with_and_without_edges(
            tiles.windows(*self.indices, self.gather.fill),
            lambda: tiles.fill(self.result, self.one_element) if order is None else self.by_shuffles(order),
        )

    def order_of_lanes(self) -> NDArray[Any] | None:
        """How far in memory the source of each lane is from that of the first, if that is the same in every vector."""
        lanes, (rows, columns) = self.tiles.threads, self.known
        is_one_row_at_a_time = self.gather.from_row.shape[1:] in ((), (1,))
        if columns is None or self.gather.columns == 1 or (rows is None and not is_one_row_at_a_time):
            return None
        offsets, numbers = columns + (0 if rows is None else rows * self.pitch), np.arange(self.gather.columns)
        distances = offsets - offsets[:, numbers // lanes * lanes]
        is_regular = (distances == distances[0, numbers % lanes]).all()
        order = np.resize(distances[0], lanes)
        return order if is_regular and len(set((order - order.min()) // lanes)) <= _MOST_PARTS else None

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
        with tiles.each(height, "row") as row, tiles.each(-(-width // lanes), "columns") as vector:
            first = vector * lanes
            value = self.shuffled(self.index(0, row, first) * self.pitch + self.index(1, row, first), order)
            with b.when((first + tiles.thread) < width) if width % lanes else nullcontext():
                column = first + tiles.thread
                if tests := [test for axis in (0, 1) for test in self.tests(axis, self.index(axis, row, column))]:
                    value = b.emit(ops.SELECT, b.all_of(tests), value, tiles.element(self.gather.fill, row, column))
                tiles.store(self.result.buffer, self.result.indices(row, column), value)

    def shuffled(self, start: Index, order: NDArray[Any]) -> Value:
        """The elements at these distances from `start`. Each vector that is loaded fills some more of the lanes."""
        tiles, lanes, lowest = self.tiles, self.tiles.threads, int(order.min())
        parts, picks = np.divmod(order - lowest, lanes)
        value = self.vector(start, lowest)
        for part in sorted(set(parts.tolist()))[1:]:
            more = self.vector(start, lowest + part * lanes)
            value = tiles.shuffled(value, more, (picks + lanes * (parts == part)).tolist())
            picks = np.where(parts <= part, np.arange(lanes), picks)
        is_in_order = (picks == np.arange(lanes))[: self.gather.columns].all()
        return value if is_in_order else tiles.shuffled(value, value, picks.tolist())

    def vector(self, start: Index, distance: int) -> Value:
        """Neighbours in the source's memory, which may be of several rows. The lanes that fall outside it are 0."""
        tiles, buffer, lanes, (rows, columns) = self.tiles, self.source.buffer, self.tiles.threads, self.known
        offset, is_safe = start + tiles.thread + distance, False
        if rows is not None and columns is not None:
            firsts = (rows * self.pitch + columns)[:, ::lanes] + distance
            is_safe = firsts.min() >= 0 and firsts.max() + lanes <= buffer.size
        tests = [] if is_safe else [self.b.emit(ops.IN_RANGE, offset.value, buffer.size)]
        indices = (tiles.index(0), offset)[-len(buffer.shape) :]
        return self.guarded(tests, lambda: tiles.load(buffer, *indices), lambda: const(buffer.dtype, 0))
