"""Holds each tile in the registers of a workgroup. Whatever crosses between threads goes through shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Buffer,
    Cell,
    If,
    Instr,
    Program,
    Shape,
    Space,
    Value,
    const,
    fixed_buffer,
)
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access, Fill
from kernelpy.ir.types import DType
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Layout, coordinates, counts, has_packs
from kernelpy.passes.tiles.spreading import Spreading
from kernelpy.passes.tiles.window import Window, is_masked
from kernelpy.passes.tiles.words import Words

T = TypeVar("T")
Fragment = list[list[Value]]  # one thread's elements of a tile
MAX_SCRATCH_BYTES = 32 << 10  # all the shared memory that many WebGPU adapters have


class RegisterTiles(Spreading):
    def __init__(self, program: Program, layout: Layout, thrift: int, shuffle_width: int = 1) -> None:
        super().__init__(program, layout[0].threads * layout[1].threads)
        self.layout = layout
        self.thrift = thrift  # divides the shared memory that each step would like
        self.shuffle_width = shuffle_width
        self.fragments: dict[Value, Fragment] = {}
        self.cell_fragments: dict[Cell, list[Words]] = {}
        self.scratch: dict[tuple[str, DType, Shape], Buffer] = {}

    # Places

    def coordinate(self, axis: int) -> Index:
        """Of this thread, in the grid of threads."""
        return coordinates(self.thread, self.layout[1].threads, self.layout[0].lanes)[axis]

    def place(self, axis: int, length: int, own: int) -> Index:
        """One of this thread's rows or columns. Unless the length is a whole number of periods, it may lie past it."""
        if length == 1:
            return self.index(0)
        along, number = self.layout[axis], self.coordinate(axis)
        first = (number // along.band * (along.band * along.repeats) + number % along.band) * along.run
        return first + along.offsets(length)[own]

    def places(self, axis: int, length: int) -> list[Index]:
        return [self.place(axis, length, own) for own in range(len(self.layout[axis].offsets(length)))]

    def clamped(self, axis: int, length: int, place: Index) -> Index:
        """A place to read from: in the padding, the last real one."""
        return place.min(length - 1) if length % self.layout[axis].period else place

    def counts(self, shape: Shape) -> list[int]:
        return counts(self.layout, shape)

    def for_each(self, shape: Shape, element: Callable[..., Value], *operands: Value) -> Fragment:
        """Calls `element` with each row and column that this thread holds, and the operands there."""
        rows, columns = (self.places(*side) for side in enumerate(shape))
        fragments = [self.fragment(operand, shape) for operand in operands]
        return [
            [element(row, column, *(fragment[r][c] for fragment in fragments)) for c, column in enumerate(columns)]
            for r, row in enumerate(rows)
        ]

    def fragment(self, value: Value, shape: Shape) -> Fragment:
        (height, width), held = self.counts(shape), self.fragments[value] if value.shape else [[value]]
        return [[row[c % len(row)] for c in range(width)] for row in (held[r % len(held)] for r in range(height))]

    def real_test(self, axis: int, length: int, place: Index, *, once: bool) -> list[Value]:
        """It fails in the padding; and `once`, in all but one of the threads that hold a copy. There may be none."""
        if length == 1:
            return [self.coordinate(axis).equals(0)] if once else []
        return [place < length] if length % self.layout[axis].period else []

    def real_tests(self, shape: Shape, row: Index, column: Index, *, once: bool = False) -> list[Value]:
        return self.real_test(0, shape[0], row, once=once) + self.real_test(1, shape[1], column, once=once)

    def if_real(self, shape: Shape, row: Index, column: Index, *, once: bool = False) -> AbstractContextManager[object]:
        return self.b.provided(self.real_tests(shape, row, column, once=once))

    def shared(self, role: str, dtype: DType, shape: Shape) -> Buffer:
        key = role, dtype, shape
        return self.scratch.setdefault(key, fixed_buffer(dtype, role, Space.SHARED, shape, self.index_type))

    # Instructions

    def block(self, block: Block) -> None:
        for is_elementwise, statements in itertools.groupby(block, self.is_elementwise):
            if is_elementwise:
                self.element_by_element([instr for instr in statements if isinstance(instr, Instr)])
            else:
                super().block(list(statements))

    def is_elementwise(self, statement: object) -> bool:
        if not isinstance(statement, Instr):
            return False
        if statement.op is ops.TILE_LOAD:
            is_plain = statement.buffer not in self.written and not is_masked(statement)
            return is_plain and not has_packs(statement, self.layout)
        return statement.op.effect is Effect.NONE and statement.op.rule is not Rule.TILE

    def element_by_element(self, instrs: Sequence[Instr]) -> None:
        """Finishing one element before starting the next keeps few registers in use."""
        super().block([instr for instr in instrs if not instr.shape])
        tiles = [
            (instr, tuple(map(self.value, instr.args)), self.counts(instr.shape)) for instr in instrs if instr.shape
        ]
        for instr, _, (height, _) in tiles:
            self.fragments[instr] = [[] for _ in range(height)]
        height, width = (max((held[axis] for *_, held in tiles), default=0) for axis in (0, 1))
        for c, r, (instr, args, held) in itertools.product(range(width), range(height), tiles):
            if r < held[0] and c < held[1]:
                self.b.where, self.b.fast = instr.where, instr.fast
                self.fragments[instr][r].append(self.element(instr, args, r, c))

    def element(self, instr: Instr, args: tuple[Value, ...], r: int, c: int) -> Value:
        """`r` and `c` count this thread's own rows and columns."""
        if instr.op is ops.TILE_LOAD:
            return Window.of(self.b, instr, args).load(
                self.place(0, instr.shape[0], r), self.place(1, instr.shape[1], c)
            )
        operands = [self.fragments[x][r * (x.shape[0] > 1)][c * (x.shape[1] > 1)] if x.shape else x for x in args]
        return self.b.instruction(instr.op, tuple(operands), instr.dtype)

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        op, shape = instr.op, instr.shape
        if op.effect is Effect.CELL:
            self.access_cell(instr, args)
        elif op in (ops.TILE_STORE, ops.TILE_ATOMIC_ADD):
            self.store_tile(instr, Window.of(self.b, instr, args), Access.of(args))
        elif op is ops.TILE_LOAD and has_packs(instr, self.layout):
            self.fragments[instr] = self.load_packs(Window.of(self.b, instr, args))
        elif op is ops.TILE_LOAD:
            load = partial(self.load_written, Window.of(self.b, instr, args))
            self.fragments[instr] = self.for_each(shape, load, Access.of(args).mask)
        elif op is ops.TILE_FILL:
            self.fragments[instr] = self.fragment(Fill.of(args).value, shape)
        elif op is ops.TILE_INDEX:
            self.fragments[instr] = self.for_each(shape, lambda row, column: (row + column).value)
        else:
            self.fragments[instr] = self.for_each(shape, partial(self.guarded, instr), *args)

    def guarded(self, instr: Instr, row: Index, column: Index, *operands: Value) -> Value:
        """A check, or an access to single elements, whose indices are tiles."""
        b, is_load = self.b, instr.op is ops.LOAD
        loaded = b.declare(instr.name, const(instr.dtype, 0)) if is_load else None
        with self.if_real(instr.shape, row, column, once=instr.op.effect in (Effect.STORE, Effect.ATOMIC)):
            result = b.instruction(instr.op, operands, instr.dtype, instr.target)
            if loaded:
                b.write(loaded, result)
        return b.read(loaded) if loaded else result

    def access_cell(self, instr: Instr, args: tuple[Value, ...]) -> None:
        cell = instr.cell
        if instr.op is ops.READ:
            self.fragments[instr] = [row.read() for row in self.cell_fragments[cell]]
        elif instr.op is ops.DECLARE:
            self.cell_fragments[cell] = [Words(self.b, cell.name, row) for row in self.fragment(args[0], cell.shape)]
        else:
            for row, values in zip(self.cell_fragments[cell], self.fragment(args[0], cell.shape), strict=True):
                row.write(values)

    def declare(self, name: str, fragment: Fragment) -> list[list[Cell]]:
        return [[self.b.declare(name, value) for value in row] for row in fragment]

    def read(self, cells: list[list[Cell]]) -> Fragment:
        return [[self.b.read(cell) for cell in row] for row in cells]

    def load_packs(self, window: Window) -> Fragment:
        """Loads that need no test are merged later."""
        b = self.b
        rows = [Words(b, window.buffer.name, row) for row in self.fragment(window.fill, window.shape)]
        branch = b.add(If(window.is_inside()))
        for block, is_inside in ((branch.then, True), (branch.otherwise, False)):
            with b.inside(block):
                loaded = self.for_each(window.shape, partial(window.load, is_inside=is_inside))
                for row, values in zip(rows, loaded, strict=True):
                    row.write(values)
        return [row.read() for row in rows]

    def load_written(self, window: Window, row: Index, column: Index, mask: Value) -> Value:
        """What lies beyond the tile may be another workgroup's to write."""
        return window.load(row, column, mask, *self.real_tests(window.shape, row, column))

    def store_tile(self, instr: Instr, window: Window, access: Access) -> None:
        with self.b.when(window.is_inside()) as branch:
            self.store_inside(instr, window, access)
        with self.b.inside(branch.otherwise):
            self.store_elements(window, access, is_inside=False)

    def store_inside(self, instr: Instr, window: Window, access: Access) -> None:
        self.store_elements(window, access, is_inside=True)

    def store_elements(self, window: Window, access: Access, *, is_inside: bool) -> None:
        """A row is tested once, so that its stores can be merged."""
        shape, fragments = window.shape, [self.fragment(tile, window.shape) for tile in (access.value, access.mask)]
        for row, *elements in zip(self.places(0, shape[0]), *fragments, strict=True):
            with self.b.provided(self.real_test(0, shape[0], row, once=True)):
                for column, value, mask in zip(self.places(1, shape[1]), *elements, strict=True):
                    with self.b.provided(self.real_test(1, shape[1], column, once=True)):
                        window.store(row, column, value, mask, is_inside=is_inside)

    def tree(self, combine: ops.Op, values: Sequence[Value]) -> Value:
        half = len(values) // 2
        return (
            self.b.emit(combine, self.tree(combine, values[:half]), self.tree(combine, values[half:]))
            if half
            else values[0]
        )


def flat(rows: Sequence[Sequence[T]]) -> list[T]:
    return [item for row in rows for item in row]
