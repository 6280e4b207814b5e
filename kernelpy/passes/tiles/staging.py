"""Puts a few steps of a product's factor in shared memory, in the product's type.

Narrow elements are widened on the way in. There each is converted once, and not by every thread that multiplies it.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from kernelpy.analysis.contiguity import Contiguity
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value, const
from kernelpy.ir.tiles import Dot, MaskedGather
from kernelpy.ir.types import bool_, u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.layouts import has_aligned_rows
from kernelpy.passes.tiles.registers import RegisterTiles
from kernelpy.passes.tiles.thread_local import Elements
from kernelpy.passes.tiles.window import Window
from kernelpy.passes.tiles.words import Words

T = TypeVar("T")
_RUN = 4  # elements that one wide access moves. A stage's rows have that many spare, to lie in different banks.


class Stage:
    """Some steps of a factor that is in registers. Each step is a row, which runs along `axis` of the product."""

    def __init__(self, tiles: RegisterTiles, product: Instr, factor: Value, axis: int, steps: int) -> None:
        self.tiles, self.product, self.factor, self.axis, self.steps = tiles, product, factor, axis, steps
        self.length, self.depth = product.shape[axis], Dot.of(product.args).k
        padded = round_up(self.length, tiles.layout[axis].period) + _RUN
        self.buffer = tiles.shared(("left", "right")[axis], product.dtype, (steps, padded))

    def in_factor(self, step: T, place: T) -> tuple[T, T]:
        """As a row and a column."""
        return (step, place) if self.axis else (place, step)

    def reach(self) -> Index:
        """The depth past which the factor is zero."""
        return self.tiles.index(self.depth)

    def fetch(self, first_step: Index) -> None:
        """Starts on what `fill` will need."""

    def fill(self, first_step: Index) -> None:
        tiles, b = self.tiles, self.tiles.b
        shape = self.in_factor(self.depth, self.length)

        def put(row: Index, column: Index, value: Value) -> Value:
            place, step = (column, row - first_step) if self.axis else (row, column - first_step)
            with tiles.if_real(shape, row, column, once=True), b.when(b.emit(ops.IN_RANGE, step.value, self.steps)):
                tiles.store(self.buffer, (step, place), tiles.as_factor(self.product, value))
            return value

        tiles.for_each(shape, put, self.factor)

    def places(self) -> list[Index]:
        """This thread's, along a step."""
        return [self.tiles.clamped(self.axis, self.length, at) for at in self.tiles.places(self.axis, self.length)]

    def at(self, step: Index, places: list[Index]) -> list[Value]:
        return [self.tiles.load(self.buffer, step, place) for place in places]


class _Share(NamedTuple):
    """A block of a stage that one thread copies."""

    tests: list[Value]  # of whether this thread has one
    step: Index
    place: Index


class _Fetched(Stage):
    """The same, of a factor that is still in its array. Each thread fetches blocks of `deep` steps by `run` places."""

    def share_out(self, deep: int, run: int, runs_along_depth: bool, fill: Value, *, is_joined: bool) -> None:
        self.deep, self.run, self.runs_along_depth = deep, run, runs_along_depth
        self.offsets = [(step, place) for place in range(run) for step in range(deep)]
        self.shares = self.deal_out()
        self.fetched = [
            Words(self.tiles.b, "fetched", [fill] * len(self.offsets), is_joined=is_joined) for _ in self.shares
        ]

    def deal_out(self) -> list[_Share]:
        """This thread's. Its neighbours' are next in the array."""
        tiles, down, across = self.tiles, self.steps // self.deep, self.length // self.run
        shares, total = [], down * across
        for start in range(0, total, tiles.threads):
            number, tests = tiles.thread + start, []
            if start + tiles.threads > total:
                number, tests = number.min(total - 1), [number < total]
            step, place = (
                (number % down, number // down) if self.runs_along_depth else (number // across, number % across)
            )
            shares.append(_Share(tests, step * self.deep, place * self.run))
        return shares

    def fill(self, first_step: Index) -> None:
        tiles = self.tiles
        for share, words in zip(self.shares, self.fetched, strict=True):
            with tiles.b.provided(share.tests):
                elements = dict(zip(self.offsets, words.read(), strict=True))
                for step, place in itertools.product(range(self.deep), range(self.run)):
                    element = tiles.as_factor(self.product, elements[step, place])
                    tiles.store(self.buffer, (share.step + step, share.place + place), element)


class Copied(_Fetched):
    def __init__(
        self, tiles: RegisterTiles, product: Instr, load: Instr, axis: int, steps: int, window: Window
    ) -> None:
        super().__init__(tiles, product, load, axis, steps)
        self.window, runs_along_depth = window, bool(axis) == window.is_transposed
        is_narrow = load.dtype.itemsize < u32.itemsize and has_aligned_rows(load)
        run = math.gcd(self.length, _RUN, max(1, steps * self.length // tiles.threads))
        deep = math.gcd(steps, u32.itemsize // load.dtype.itemsize) if is_narrow and runs_along_depth else 1
        # So many neighbours in the array are loaded together, and held in words.
        self.together = deep if runs_along_depth else run if is_narrow else 1
        self.share_out(deep, run, runs_along_depth, window.fill, is_joined=self.together > 1)

    def reach(self) -> Index:
        return self.window.reach(1 - self.axis)

    def fetch(self, first_step: Index) -> None:
        b, (row, column) = self.tiles.b, self.in_factor(first_step, self.tiles.index(0))
        part = self.window.part(row, column, self.in_factor(self.steps, self.length))

        def load(window: Window, *, is_inside: bool) -> None:
            for share, words in zip(self.shares, self.fetched, strict=True):
                places = (self.in_factor(share.step + step, share.place + place) for step, place in self.offsets)
                words.write([window.load(*place, is_inside=is_inside) for place in places])

        is_aligned, aligned = _aligned(part, self.together)
        with b.when(b.all_of([part.is_inside(), is_aligned])) as branch:
            load(aligned, is_inside=True)
        with b.inside(branch.otherwise):
            load(part, is_inside=False)


class Gathered(_Fetched):
    """A thread computes the indices of what it fetches, which are runs along the factor's rows."""

    def __init__(self, tiles: RegisterTiles, product: Instr, factor: Value, axis: int, steps: int) -> None:
        super().__init__(tiles, product, factor, axis, steps)
        gather = MaskedGather.of(factor)
        assert gather is not None
        run = math.gcd(self.length if axis else steps, _RUN)
        self.gather, self.elements = gather, Elements(tiles, Contiguity(tiles.program, run))
        self.share_out(1 if axis else run, run if axis else 1, not axis, const(factor.dtype, 0), is_joined=False)

    def fetch(self, first_step: Index) -> None:
        b, (load, mask, keeps), at = self.tiles.b, self.gather, self.elements.at
        for share, words in zip(self.shares, self.fetched, strict=True):
            corner = self.in_factor(share.step + first_step, share.place)
            offsets, loaded = range(len(self.offsets)), list[Value]()
            for is_on, own in itertools.groupby(offsets, partial(at, mask, *corner)):
                places = [[at(index, *corner, offset) for index in load.indices] for offset in own]
                loaded += self.elements.load(load, b.emit(ops.EQ, is_on, keeps), places)
            words.write(loaded)


def _aligned(window: Window, count: int) -> tuple[Value, Window]:
    """Whether its rows start on multiples of `count`; and the same window if so, in a form that shows it."""
    if count == 1:
        return const(bool_, True), window
    b, last = window.b, window.sides[-1]
    start = Index(b, window.corner[-1]) + Index(b, last.origin)
    sides = *window.sides[:-1], last._replace(origin=(start & -count).value)
    corner = *window.corner[:-1], const(last.origin.dtype, 0)
    return (start % count).equals(0), replace(window, corner=corner, sides=sides)
