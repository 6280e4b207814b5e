"""Spreads the consumers' program over their warpgroups, which hold every tile as `registers` describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kernelpy.backends.cuda.tensor_cores import clusters, mma_sync, packs, ptx, readers, stores, turns, wgmma
from kernelpy.backends.cuda.tensor_cores.copies import Copy, suits_tma
from kernelpy.backends.cuda.tensor_cores.instructions import depth_unit
from kernelpy.backends.cuda.tensor_cores.maps import Element
from kernelpy.backends.cuda.tensor_cores.numbering import Numbering
from kernelpy.backends.cuda.tensor_cores.operands import Product, SharedFactor
from kernelpy.backends.cuda.tensor_cores.registers import WARP, WARP_ROWS, WARPGROUP, accumulator_layout
from kernelpy.backends.cuda.tensor_cores.schedules import CLUSTER
from kernelpy.backends.cuda.tensor_cores.side import Side, Workgroup
from kernelpy.backends.cuda.tensor_cores.stages import Cursor, Stage, arrive, wait_for
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, MatrixInstruction, Program, Shape, SharedLayout, Value, const, is_const
from kernelpy.ir.tiles import Access, Fill, Gather, Mma, MmaWait, Move
from kernelpy.ir.traversal import instructions, repeated_instructions
from kernelpy.ir.types import f32, i32, u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.known_indices import known_indices
from kernelpy.passes.tiles.registers import Fragment
from kernelpy.passes.tiles.window import Window

_PROMOTED_COLUMNS = 128  # at a time, since a second set of totals takes registers
_WORDS_IN_FLIGHT = 4


class Consumer(Side):
    def __init__(self, program: Program, group: Workgroup, warpgroups: int, *, has_producer: bool) -> None:
        super().__init__(program, accumulator_layout(warpgroups), group)
        self.warpgroups, self.has_producer = warpgroups, has_producer
        self.stages: dict[SharedLayout, Stage] = {}  # the one that holds each shared tile
        self.releases: dict[SharedLayout, Cursor] = {}
        instrs = list(instructions(program.body))
        products = [x for x in instrs if isinstance(x.target, MatrixInstruction) and x.target.is_asynchronous]
        self.read_by_wgmma = {factor.layout for product in products for factor in product.args}
        self.read_by_threads = {x.layout for instr in instrs if instr not in products for x in instr.args}
        awaited = {MmaWait.of(x.args).total for x in instrs if x.op is ops.MMA_WAIT}
        self.runs_on = not awaited.issubset(x for x in instrs if x.op is ops.MMA)  # some loop leaves products running
        self.takes_turns = any(x.op is ops.TAKE_TURN for x in instrs)
        self.repeated = repeated_instructions(program.body)
        self.numberings: dict[Instr, Numbering] = {}

    def begin(self) -> None:
        super().begin()
        self.releases = self.new_cursors()
        # The shuffle tells the compiler that the lanes agree, so it keeps what follows in uniform registers.
        self.warpgroup = Index(
            self.b,
            self.b.emit(ops.SUBGROUP_SHUFFLE, (self.thread.unsigned // WARPGROUP).value, const(i32, 0), dtype=u32),
        )
        if self.takes_turns:
            turns.begin(self.warpgroup, self.warpgroups)

    def end(self) -> None:
        """Shared memory must outlast what reads it."""
        if self.runs_on:
            wgmma.wait(self.b, [], 0)
        if self.group.stores:
            stores.wait_for_tma(self.b)
        super().end()

    def barrier(self) -> None:
        return ptx.run(self.b, f"bar.sync 1, {self.threads};") if self.has_producer else super().barrier()

    def element(self, instr: Instr, args: tuple[Value, ...], r: int, c: int) -> Value:
        if r == c == 0:
            self.numberings[instr] = Numbering(self, instr)
        widens = instr.op is ops.CAST and instr.dtype is f32
        if widens and (rounded := ptx.rounded_through_half(self.b, self.fragments[args[0]][r][c], self.architecture)):
            return rounded
        return self.numberings[instr].element(r, c, partial(super().element, instr, args, r, c))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.EXIT:
            self.end()
        if instr.op is ops.TAKE_TURN:
            turns.take(self.warpgroup)
        elif instr.op is ops.PASS_TURN:
            turns.pass_on(self.warpgroup, self.warpgroups)
        else:
            return super().instr(instr, args)
        return instr

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        op, layout = instr.op, instr.layout
        if op is ops.MMA:
            self.fragments[instr] = self.multiply(instr, Mma.of(args))
        elif op is ops.MMA_WAIT:
            self.fragments[instr] = self.finished(MmaWait.of(args))
        elif op is ops.TILE_GATHER and Gather.of(args).tile.layout:
            self.fragments[instr] = self.gathered_from_shared(Gather.of(args))
        elif packs.is_scatter_of_packs(self.program, instr):
            packs.scatter_packs(self, instr, args)
        elif layout is None:
            if op is not ops.CONVERT_LAYOUT:
                return super().tile_instr(instr, args)
            self.fragments[instr] = self.from_shared(Move.of(args))
        elif op is ops.CONVERT_LAYOUT:
            self.to_shared(layout, Move.of(args))
        elif op is ops.ASYNC_COPY:
            self.copy_now(layout, Move.of(args))
        elif op is ops.RELEASE:
            self.release(layout)
        elif self.has_producer:
            self.wait(layout)

    # Shared tiles

    def is_filled_by_tma(self, layout: SharedLayout) -> bool:
        return self.architecture.is_hopper and suits_tma(self.group.copies[layout])

    def wait(self, layout: SharedLayout) -> None:
        slot = self.cursors[layout].advance(layout)
        wait_for(slot.full, slot.phase, self.architecture.capability)
        if layout in self.read_by_wgmma and not self.is_filled_by_tma(layout):
            ptx.fence_proxy(self.b)
        self.stages[layout] = slot.stage

    def release(self, layout: SharedLayout) -> None:
        """A barrier alone would not stop TMA from refilling a stage under loads that are in flight."""
        empty = self.releases[layout].advance(layout).empty
        if layout in self.read_by_threads and self.is_filled_by_tma(layout):
            ptx.fence_proxy(self.b)
        ptx.sync_warp(self.b)
        lane, is_multicast = self.thread % WARP, layout in self.group.multicast
        with self.b.when(lane < (CLUSTER if is_multicast else 1)):
            if is_multicast:
                clusters.arrive_in(lane, empty)
            else:
                arrive(empty)

    def open_stage(self, layout: SharedLayout) -> Stage:
        """One to write. The barrier after the last writing proves that every warp is done with the stage before that.

        If products run on into the next iteration, it proves this only of the stage before that again.
        """
        if self.group.allocation.rings[layout].stages < (3 if self.runs_on else 2):
            self.barrier()
        self.stages[layout] = self.cursors[layout].advance(layout).stage
        return self.stages[layout]

    def close_stage(self, layout: SharedLayout) -> None:
        if layout in self.read_by_wgmma:
            ptx.fence_proxy(self.b)
        self.barrier()

    def copy_now(self, layout: SharedLayout, move: Move) -> None:
        """Without a producer."""
        b, copy = self.b, Copy(self.windows[move.tile].stored, self.open_stage(layout), self.thread, self.threads)
        otherwise = b.block
        if copy.has_packs:
            with b.when(b.all_of([copy.is_plain(), copy.window.is_inside()])) as branch:
                copy.by_packs()
            otherwise = branch.otherwise
        with b.inside(otherwise):
            copy.by_words(_WORDS_IN_FLIGHT)
        self.close_stage(layout)

    def to_shared(self, layout: SharedLayout, move: Move) -> None:
        padded = layout.shape[::-1] if move.is_transposed else layout.shape
        elements, run = self.padded_with_zeros(move.tile, move.tile_shape, padded), 1 if move.is_transposed else 2
        stage, columns = self.open_stage(layout), self.places(1, padded[1])
        for row, values in zip(self.places(0, padded[0]), elements, strict=True):
            with self.b.provided([row < padded[0]] if padded[0] % self.layout[0].period else []):
                for c in range(0, len(values), run):
                    place = (columns[c], row) if move.is_transposed else (row, columns[c])
                    stage.store(*place, ptx.words(self.b, values[c : c + run], self.architecture), run)
        self.close_stage(layout)

    def from_shared(self, move: Move) -> Fragment:
        assert move.tile.layout
        shape, order = move.shape, -1 if move.is_transposed else 1
        held = [
            self.for_each(shape, lambda row, column: row.value),
            self.for_each(shape, lambda row, column: column.value),
        ]
        return readers.read(self, self.stages[move.tile.layout], shape, held[::order], [*np.indices(shape)][::order])

    def gathered_from_shared(self, gather: Gather) -> Fragment:
        assert gather.tile.layout
        shape, places = gather.shape, (gather.from_row, gather.from_column)
        known = [indices for each in places if (indices := known_indices(each, shape)) is not None]
        held = [self.fragment(each, shape) for each in places]
        return readers.read(self, self.stages[gather.tile.layout], shape, held, known)

    def padded_with_zeros(self, tile: Value, shape: Shape, padded: Shape) -> Fragment:
        """The padding along the depth counts in a product."""
        b, zero = self.b, const(tile.dtype, 0)

        def element(row: Index, column: Index, value: Value) -> Value:
            places = zip((row, column), shape, padded, self.layout, strict=True)
            tests = [place < length for place, length, whole, axis in places if length < whole and length % axis.period]
            return b.emit(ops.SELECT, b.all_of(tests), value, zero) if tests else value

        return _extended(self.for_each(shape, element, tile), self.counts(padded), zero)

    # Products

    def multiply(self, instr: Instr, mma: Mma) -> Fragment:
        instruction, period = instr.target, self.layout[0].period
        assert isinstance(instruction, MatrixInstruction) and mma.b.layout
        height, width = round_up(mma.rows, period), round_up(mma.columns, WARP_ROWS)
        depth = round_up(mma.k, depth_unit(instruction.a))
        a: SharedFactor | Fragment
        if mma.a.layout:
            a = SharedFactor(self.stages[mma.a.layout], not mma.transposes_a, mma.a_start)
        else:
            rows = self.padded_with_zeros(mma.a, (mma.rows, mma.k), (mma.rows, depth))
            a = [ptx.words(self.b, row, self.architecture) for row in rows]
            a = _extended(a, (2 * height // period, len(a[0])), const(a[0][0].dtype, 0))
        b = SharedFactor(self.stages[mma.b.layout], mma.transposes_b, mma.b_start)
        product = Product(
            instruction, a, b, range(depth), range(width), mma.columns, height // period, period, mma.takes_turn
        )
        totals = _extended(self.fragment(mma.addend, mma.shape), self.counts((height, width)), const(instr.dtype, 0))
        if instruction.most_terms:
            totals = self.add_in_parts(product, totals, instruction.most_terms)
        else:
            totals = self.start(product, None if _is_zero(mma.addend) else totals)
        held_rows, held_columns = self.counts(mma.shape)
        return [row[:held_columns] for row in totals[:held_rows]]

    def start(self, product: Product, totals: Fragment | None) -> Fragment:
        if product.instruction.is_asynchronous:
            return wgmma.start(self.b, product, totals, self.warpgroup)
        zeros = _extended([], (2 * product.blocks, len(product.columns) // 4), const(product.instruction.total, 0))
        return mma_sync.multiply(self.b, product, totals or zeros, self.thread.unsigned, self.architecture.capability)

    def add_in_parts(self, product: Product, totals: Fragment, terms: int) -> Fragment:
        """The instruction starts from zero for each part of the depth, and the threads add the parts up."""
        for left in product.columns[::_PROMOTED_COLUMNS]:
            for first in product.steps[::terms]:
                steps, columns = product.steps[first:][:terms], product.columns[left:][:_PROMOTED_COLUMNS]
                part = self.start(product._replace(steps=steps, columns=columns), None)
                part = wgmma.wait(self.b, part, 0) if product.instruction.is_asynchronous else part
                for row, new in zip(totals, part, strict=True):
                    own = slice(left // 4, left // 4 + len(new))
                    sums = [self.b.emit(ops.ADD, *pair) for pair in zip(row[own], new, strict=True)]
                    row[own] = ptx.update(self.b, sums, "")  # which frees the part before the next one starts
        return totals

    def finished(self, wait: MmaWait) -> Fragment:
        totals, source = self.fragment(wait.total, wait.shape), wait.total
        instruction = source.target if isinstance(source, Instr) else None
        if isinstance(instruction, MatrixInstruction) and (instruction.most_terms or not instruction.is_asynchronous):
            return totals
        return wgmma.wait(self.b, totals, wait.running)

    # Stores

    def store_tile(self, instr: Instr, window: Window, access: Access) -> None:
        if instr in self.repeated:  # or the address of each element would be computed before the loop, and held
            origins = ptx.update(self.b, [side.origin for side in window.sides], "")
            sides = (side._replace(origin=origin) for side, origin in zip(window.sides, origins, strict=True))
            window = replace(window, sides=tuple(sides))
        if (layout := self.group.stores.get(instr.buffer)) is None:
            return super().store_tile(instr, window, access)
        element = Element.BITS if instr.op is ops.TILE_STORE else Element.FLOAT
        tensor_map = self.group.maps.of(instr.buffer, *stores.box(layout, self.warpgroups), element)
        fragment = self.fragment(access.value, window.shape)
        stores.store_by_panels(self, window, fragment, layout, self.cursors[layout], tensor_map, self.architecture)

    def store_inside(self, instr: Instr, window: Window, access: Access) -> None:
        if not packs.can_pack(instr, window, self.architecture):
            return super().store_inside(instr, window, access)
        with self.b.when(packs.is_aligned(window)) as branch:
            packs.store_packs(self, window, self.fragment(access.value, window.shape), self.architecture)
        with self.b.inside(branch.otherwise):
            super().store_inside(instr, window, access)


def _is_zero(tile: Value) -> bool:
    return is_const(Fill.of(tile.args).value if isinstance(tile, Instr) and tile.op is ops.TILE_FILL else tile, 0)


def _extended(fragment: Fragment, counts: Sequence[int], filler: Value) -> Fragment:
    rows = [*fragment, *[[]] * (counts[0] - len(fragment))]
    return [[*row, *[filler] * (counts[1] - len(row))] for row in rows]
