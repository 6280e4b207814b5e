"""Spreads the producer's program over one warpgroup."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from kernelpy.analysis.contiguity import Contiguity
from kernelpy.analysis.effects import launch_constants
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import Copy, address_of, copy_pack, suits_tma
from kernelpy.backends.cuda.tensor_cores.gathers import conjuncts, needless_selects
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP
from kernelpy.backends.cuda.tensor_cores.schedules import CLUSTER
from kernelpy.backends.cuda.tensor_cores.side import Side, Workgroup
from kernelpy.backends.cuda.tensor_cores.stages import Slot, Stage, arrive, wait_for
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Program, Value, const
from kernelpy.ir.tiles import MaskedGather, Move
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import PACK_BYTES, bool_, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Axis

_PACKS_IN_A_ROW = 8  # that neighbouring threads gather


class Producer(Side):
    def __init__(self, program: Program, group: Workgroup, *, has_few_registers: bool) -> None:
        copied = (Move.of(x.args).tile for x in instructions(program.body) if x.op is ops.ASYNC_COPY)
        self.gathers = {tile: gather for tile in copied if (gather := MaskedGather.of(tile))}
        run = max((gather.run for gather in self.gathers.values()), default=1)
        down = WARPGROUP // _PACKS_IN_A_ROW
        super().__init__(program, (Axis(down, 1, down), Axis(_PACKS_IN_A_ROW, run, _PACKS_IN_A_ROW)), group)
        self.words_in_flight = 4 if has_few_registers else 16
        self.contiguity, self.sectors = Contiguity(program, run), Contiguity(program, 2 * run)
        self.needless = needless_selects(program, self.gathers.values())
        self.skipped = {*self.gathers, *(gather.load for gather in self.gathers.values())}  # `gather` reads them

    def begin(self) -> None:
        """What follows from the launch's arguments alone is computed once, since NVRTC would leave a division."""
        super().begin()
        self.is_sound = self.b.declare("is_sound", const(bool_, True))  # a thread checks each index that it uses
        self.block([*(constants := launch_constants(self.program))])
        self.skipped.update(constants)

    def end(self) -> None:
        """A thread must outlast its copies, whose arrivals the consumers wait for."""
        ptx.run(self.b, "cp.async.wait_all;")
        super().end()

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.CHECK and not instr.shape:
            with self.b.when(self.b.emit(ops.NOT, args[0])):
                # The consumers may leave without waiting for the last copies.
                for cursor in dict.fromkeys(self.cursors.values()):
                    cursor.wait_until_filled(self.architecture.capability)
                self.end()
        return super().instr(instr, args)

    def report(self, check: Instr, details: Sequence[Value]) -> Value:
        self.b.write(self.is_sound, const(bool_, False))
        return super().report(check, details)

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement not in self.skipped])

    def element(self, instr: Instr, args: tuple[Value, ...], r: int, c: int) -> Value:
        if c % self.contiguity.run and self.contiguity.is_constant(instr):
            return self.fragments[instr][r][c - 1]
        if instr in self.needless:
            index = self.value(self.needless[instr])
            args = args[0], index, index
        return super().element(instr, args, r, c)

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr.op is ops.ASYNC_COPY and instr.layout and isinstance(load := Move.of(args).tile, Instr):
            slot = self.cursors[instr.layout].advance(instr.layout)
            wait_for(slot.empty, slot.phase ^ 1, self.architecture.capability)
            if load in self.gathers:
                self.gather(self.gathers[load], slot)
            else:
                (self.copy_row if slot.stage.layout.shape[0] == 1 else self.copy)(load, slot)
        else:
            super().tile_instr(instr, args)

    def copy(self, load: Instr, slot: Slot) -> None:
        """Every thread arrives at the full barrier, once its part is there."""
        sharers = CLUSTER if slot.stage.layout in self.group.multicast else 1
        b, copy = self.b, Copy(self.windows[load].stored, slot.stage, self.thread, self.threads, sharers)
        otherwise = b.block
        if self.architecture.is_hopper and suits_tma(load):
            tensor_map = copy.tensor_map(self.group.maps)
            with b.when(b.all_of([b.emit(ops.NE, tensor_map.is_valid, 0), copy.is_plain()])) as branch:
                with b.when(self.thread.equals(0)) as first:
                    copy.by_tma(tensor_map, slot.full)
                with b.inside(first.otherwise):
                    arrive(slot.full)
            otherwise = branch.otherwise
        elif copy.has_packs:
            with b.when(copy.is_plain()) as branch:
                copy.by_async_packs()
                self.arrive_after_copies(slot.full)
            otherwise = branch.otherwise
        with b.inside(otherwise):
            copy.by_words(self.words_in_flight)
            self.arrive_after_stores(slot.full)

    def copy_row(self, load: Instr, slot: Slot) -> None:
        """A word at a time, with zeros beyond the edges."""
        b, window, zero = self.b, self.windows[load], self.index(0)
        if load.dtype.itemsize < u32.itemsize:  # its words need not be aligned, so they go through registers
            for left in range(0, load.shape[1], 2 * self.threads):
                column = self.thread * 2 + left
                with b.when(column < load.shape[1]):
                    slot.stage.store(zero, column, [ptx.packed(b, [window.load(zero, column + k) for k in (0, 1)])], 2)
            return self.arrive_after_stores(slot.full)
        for left in range(0, load.shape[1], self.threads):
            column = self.thread + left
            with b.provided([column < load.shape[1]] if left + self.threads > load.shape[1] else []):
                nbytes = b.emit(ops.SELECT, window.part(zero, column, (1, 1)).is_inside(), const(u32, 4), 0)
                source = address_of(b, load.buffer, window.indices(zero, column))
                ptx.run(
                    b, "cp.async.ca.shared.global [%0], [%1], 4, %2;", slot.stage.address(zero, column), source, nbytes
                )
        self.arrive_after_copies(slot.full)

    def arrive_after_copies(self, full: Index) -> None:
        ptx.run(self.b, "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", full)

    def arrive_after_stores(self, full: Index) -> None:
        if self.architecture.is_hopper:
            ptx.fence_proxy(self.b)
        arrive(full)

    def gather(self, gather: MaskedGather, slot: Slot) -> None:
        """A thread copies packs if all its indices lie in aligned runs with one mask each, and elements if not."""
        b, load, shape = self.b, gather.load, gather.load.shape
        operands = [self.value(x) for x in (gather.mask, *load.indices)]
        fragments = [self.fragment(operand, shape) for operand in operands]
        packs = [
            (row, column, [tuple(fragment[r][c + k] for fragment in fragments) for k in range(gather.run)])
            for r, row in enumerate(self.places(0, shape[0]))
            for c, column in list(enumerate(self.places(1, shape[1])))[:: gather.run]
        ]
        masks = (run for test in conjuncts(gather.mask) for run in self.runs(test, gather))
        tests = [b.emit(ops.EQ, run[0], mask) for run in masks for mask in run if mask is not run[0]]
        last = load.indices[-1]
        if not self.contiguity.counts(self.needless.get(last, last)):
            tests += map(self.is_a_pack, self.runs(last, gather))

        def by_packs() -> None:
            for row, column, elements in packs:
                with self.if_real(shape, row, column):
                    self.gather_pack(gather, slot.stage.address(row, column), *elements[0])
            self.arrive_after_copies(slot.full)

        if not tests:
            return by_packs()
        with b.when(b.all_of(tests)) as branch:
            by_packs()
        with b.inside(branch.otherwise):
            for row, column, elements in packs:
                self.gather_elements(gather, slot.stage, row, column, elements)
            self.arrive_after_stores(slot.full)

    def runs(self, tile: Value, gather: MaskedGather) -> list[tuple[Value, ...]]:
        """The different ones among this thread's."""
        rows = self.fragment(self.value(tile), gather.load.shape)
        return [*dict.fromkeys(tuple(row[c:][: gather.run]) for row in rows for c in range(0, len(row), gather.run))]

    def is_a_pack(self, places: Sequence[Value]) -> Value:
        first = self.index(places[0])
        follow = (self.index(place).equals(first + k) for k, place in enumerate(places[1:], 1))
        return self.b.all_of([(first & len(places) - 1).equals(0), *follow])

    def gather_pack(self, gather: MaskedGather, destination: Index, mask: Value, *first: Value) -> None:
        """No allocation ends within a pack, so one that starts inside the array can be read."""
        b, array = self.b, gather.load.buffer
        tests = [b.emit(ops.EQ, mask, gather.keeps), *[b.read(self.is_sound)] * self.group.checks_tiles]
        nbytes = b.emit(ops.SELECT, b.all_of(tests), const(u32, PACK_BYTES), 0)
        # A pack is half of the sector that the second-level cache sends. If a run ends with it, L1 keeps the other.
        is_short = self.contiguity.counts(last := gather.load.indices[-1]) and not self.sectors.counts(last)
        # The offset fits the type of the strides, in which a product is usually one instruction and not three.
        terms = (Index(b, b.cast(x, n.dtype)) * Index(b, n) for x, n in zip(first, array.strides, strict=True))
        offset = reduce(operator.add, terms)
        source = address_of(b, array, ()) + offset.wide * array.dtype.itemsize
        copy_pack(destination, source, nbytes, through_l1=is_short)

    def gather_elements(
        self, gather: MaskedGather, stage: Stage, row: Index, column: Index, elements: Sequence[tuple[Value, ...]]
    ) -> None:
        b, load = self.b, gather.load
        cells = [b.declare(load.name, const(load.dtype, 0)) for _ in elements]
        for cell, (mask, *index) in zip(cells, elements, strict=True):
            with b.when(b.emit(ops.EQ, mask, gather.keeps)):
                b.write(cell, self.guarded(load, row, column, *index))
        loaded = [b.read(cell) for cell in cells]
        run = max(1, 4 // load.dtype.itemsize)
        with self.if_real(load.shape, row, column):
            for k in range(0, len(loaded), run):
                stage.store(row, column + k, [ptx.packed(b, loaded[k : k + run])], run)
