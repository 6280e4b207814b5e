"""Spreads the producer's program over one warpgroup."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import Copy, address_of, copy_pack, suits_tma
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP
from kernelpy.backends.cuda.tensor_cores.schedules import CLUSTER
from kernelpy.backends.cuda.tensor_cores.side import Side, Workgroup
from kernelpy.backends.cuda.tensor_cores.stages import Slot, Stage, arrive, wait_for
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const
from kernelpy.ir.tiles import Move
from kernelpy.ir.types import PACK_BYTES, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Axis

_PACKS_IN_A_ROW = 8  # that neighbouring threads gather


class Producer(Side):
    def __init__(self, program: Program, group: Workgroup, *, has_few_registers: bool) -> None:
        self.gathers = {load for load in group.copies.values() if load.op is ops.LOAD}
        run = max((PACK_BYTES // load.dtype.itemsize for load in self.gathers), default=1)
        down = WARPGROUP // _PACKS_IN_A_ROW
        super().__init__(program, (Axis(down, 1, down), Axis(_PACKS_IN_A_ROW, run, _PACKS_IN_A_ROW)), group)
        self.words_in_flight = 4 if has_few_registers else 16
        self.indices: dict[Value, tuple[Value, ...]] = {}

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

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr in self.copied and instr.op is ops.LOAD:
            self.indices[instr] = args
        elif instr.op is ops.ASYNC_COPY and instr.layout and isinstance(load := Move.of(args).tile, Instr):
            slot = self.cursors[instr.layout].advance(instr.layout)
            wait_for(slot.empty, slot.phase ^ 1, self.architecture.capability)
            is_row = slot.stage.layout.shape[0] == 1
            (self.gather if load.op is ops.LOAD else self.copy_row if is_row else self.copy)(load, slot)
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

    def gather(self, load: Instr, slot: Slot) -> None:
        """A thread copies packs if all its indices lie in aligned runs, and single elements if not."""
        b, shape, run = self.b, load.shape, PACK_BYTES // load.dtype.itemsize
        indices = [self.fragment(index, shape) for index in self.indices[load]]
        packs = [
            (row, column, [tuple(fragment[r][c + k] for fragment in indices) for k in range(run)])
            for r, row in enumerate(self.places(0, shape[0]))
            for c, column in list(enumerate(self.places(1, shape[1])))[::run]
        ]
        runs = dict.fromkeys(tuple(index[-1] for index in elements) for *_, elements in packs)
        with b.when(b.all_of([self.is_a_pack(each) for each in runs])) as branch:
            for row, column, elements in packs:
                with self.if_real(shape, row, column):
                    self.gather_pack(load, slot.stage.address(row, column), elements[0])
            self.arrive_after_copies(slot.full)
        with b.inside(branch.otherwise):
            for row, column, elements in packs:
                self.gather_elements(load, slot.stage, row, column, elements)
            self.arrive_after_stores(slot.full)

    def is_a_pack(self, places: Sequence[Value]) -> Value:
        first = self.index(places[0])
        follow = (self.index(place).equals(first + k) for k, place in enumerate(places[1:], 1))
        return self.b.all_of([(first & len(places) - 1).equals(0), *follow])

    def gather_pack(self, load: Instr, destination: Index, first: tuple[Value, ...]) -> None:
        """No allocation ends within a pack, so one that starts inside the array can be read."""
        b, nbytes = self.b, const(u32, PACK_BYTES)
        wanted = (
            b.emit(ops.SELECT, self.is_in_range(load.buffer, first), nbytes, 0) if self.group.checks_tiles else nbytes
        )
        copy_pack(destination, address_of(b, load.buffer, first), wanted)

    def gather_elements(
        self, load: Instr, stage: Stage, row: Index, column: Index, elements: Sequence[tuple[Value, ...]]
    ) -> None:
        loaded = [self.guarded(load, row, column, *index) for index in elements]
        run = max(1, 4 // load.dtype.itemsize)
        with self.if_real(load.shape, row, column):
            for k in range(0, len(loaded), run):
                stage.store(row, column + k, [ptx.packed(self.b, loaded[k : k + run])], run)
