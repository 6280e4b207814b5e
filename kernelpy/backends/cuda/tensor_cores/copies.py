"""The ways in which some threads copy a window of an array to a stage: by TMA, by packs, or by words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.maps import MAX_BOX_ROWS, MAX_RANK, Element, Maps, TensorMap
from kernelpy.backends.cuda.tensor_cores.schedules import cluster_rank
from kernelpy.backends.cuda.tensor_cores.stages import Stage, panel_bytes
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Value, const, is_const
from kernelpy.ir.types import PACK_BYTES, Layout, i32, i64, u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.window import Window, is_of_whole_matrix


def suits_tma(access: Value) -> bool:
    assert isinstance(access, Instr)
    if access.op.rule is not ops.Rule.TILE:
        return False
    array = access.buffer
    has_rows = array.type is not None and array.type.layout >= Layout.ROWS and len(array.shape) <= MAX_RANK
    return has_rows and is_of_whole_matrix(access)


def address_of(b: Builder, array: Buffer, indices: Sequence[Value]) -> Index:
    """Of the first element that has these leading indices."""
    address = Index(b, ptx.compute(b, i64, "cvta.to.global.u64 %0, %1;", buffers=(array,)))
    for index, stride in zip(indices, array.strides, strict=False):
        address += Index(b, index).wide * (Index(b, stride).wide * array.dtype.itemsize)
    return address


def copy_pack(destination: Index, source: Index, nbytes: Value, *, through_l1: bool = False) -> None:
    """Starts to copy 16 bytes, of which those past `nbytes` are zeros."""
    text = f"cp.async.{'ca' if through_l1 else 'cg'}.shared.global [%0], [%1], 16, %2;"
    ptx.run(destination.b, text, destination, source, nbytes)


class Copy(NamedTuple):
    window: Window  # as it lies in the array
    stage: Stage
    thread: Index
    threads: int
    sharers: int = 1  # workgroups, each of which copies some of the rows for all

    @property
    def panels(self) -> range:
        """The first column of each that holds a part of the window."""
        return range(0, self.window.shape[1], panel_bytes(self.stage.layout) // self.window.buffer.dtype.itemsize)

    @property
    def has_packs(self) -> bool:
        array, last = self.window.buffer, self.window.sides[-1]
        return array.has_aligned_rows and last.axis == len(array.shape) - 1 and is_const(last.step, 1)

    def is_plain(self) -> Value:
        """Whether the window starts at a whole pack, and is filled with zeros."""
        b, window = self.window.b, self.window
        dtype, last = window.buffer.dtype, window.sides[-1]
        starts = (
            Index(b, start) & PACK_BYTES // dtype.itemsize - 1 for start in (last.origin, window.corner[last.axis])
        )
        bits = b.emit(ops.BITCAST, window.fill, dtype=dtype.unsigned) if dtype.is_float else window.fill
        return b.all_of([*(start.equals(0) for start in starts), Index(b, bits).equals(0)])

    def tensor_map(self, maps: Maps) -> TensorMap:
        rows = round_up(self.window.shape[0], 8) // self.sharers
        box_rows = max(n for n in range(8, MAX_BOX_ROWS + 1, 8) if rows % n == 0)
        element = Element.TF32 if self.stage.layout.is_tf32 else Element.BITS
        return maps.of(self.window.buffer, box_rows, panel_bytes(self.stage.layout), element)

    def boxes(self, tensor_map: TensorMap) -> Iterator[tuple[Index, list[Value]]]:
        """The address of each in the stage, and its corner in the array, last axis first."""
        b, window, rows = self.window.b, self.window, self.window.shape[0] // self.sharers
        first = Index(b, b.cast(cluster_rank(b).value, i32) if self.sharers > 1 else const(i32, 0)) * rows
        for left in self.panels:
            for top in range(0, rows, tensor_map.box_rows):
                corner = first + top, Index(b, const(i32, left))
                yield self.stage.unswizzled(*corner), window.indices(*corner)[::-1]

    def by_tma(self, tensor_map: TensorMap, full: Index) -> None:
        """For one thread, which arrives at the barrier. That then also waits for the bytes."""
        b, boxes, rank = self.window.b, list(self.boxes(tensor_map)), len(self.window.corner)
        nbytes = self.sharers * len(boxes) * tensor_map.box_rows * tensor_map.box_bytes
        ptx.run(b, f"mbarrier.arrive.expect_tx.shared.b64 _, [%0], {nbytes};", full)
        name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = f"[%0], [%1, {ptx.vector(3, rank)}], [%2]"
        text = (
            f"{name}.multicast::cluster {operands}, {2**self.sharers - 1};"
            if self.sharers > 1
            else f"{name} {operands};"
        )
        for address, corner in boxes:
            ptx.run(b, text, address, tensor_map.descriptor, full, *corner)

    def by_async_packs(self) -> None:
        b, window, size = self.window.b, self.window, self.window.buffer.dtype.itemsize
        for row, column in self._packs():
            part = window.part(row, column, (1, PACK_BYTES // size))
            is_inside = b.all_of([b.emit(ops.IN_RANGE, side.origin, side.length) for side in part.sides])
            left = (Index(b, part.sides[-1].length) - Index(b, part.sides[-1].origin)).min(PACK_BYTES // size)
            nbytes = b.emit(ops.SELECT, is_inside, (left.unsigned * size).value, const(u32, 0))
            copy_pack(
                self.stage.address(row, column), address_of(b, window.buffer, window.indices(row, column)), nbytes
            )

    def by_packs(self) -> None:
        """For a window that is inside its array."""
        b, window = self.window.b, self.window
        text = "{ .reg .v4 .b32 pack; ld.global.nc.v4.b32 pack, [%1]; st.shared.v4.b32 [%0], pack; }"
        for row, column in self._packs():
            ptx.run(b, text, self.stage.address(row, column), address_of(b, window.buffer, window.indices(row, column)))

    def _packs(self) -> Iterator[tuple[Index, Index]]:
        """This thread's. The caller emits under the test that each is there."""
        b, (height, width), run = self.window.b, self.window.shape, PACK_BYTES // self.window.buffer.dtype.itemsize
        across = self.panels.step // run
        for left in self.panels:
            for top in range(0, height, self.threads // across):
                row, column = self.thread // across + top, self.thread % across * run + left
                tests = [row < height] * (top + self.threads // across > height)
                tests += [column < width] * (left + self.panels.step > width)
                with b.provided(tests):
                    yield row, column

    def by_words(self, most_in_flight: int) -> None:
        """For any window. A thread loads several words before it stores them."""
        b, window, height = self.window.b, self.window, self.window.shape[0]
        run = max(1, 4 // window.buffer.dtype.itemsize)
        across = self.panels.step // run
        down = self.threads // across
        in_flight = math.gcd(most_in_flight, -(-height // down))
        batches = -(-height // (down * in_flight))
        with b.counting(const(self.thread.value.dtype, batches * len(self.panels)), "batch") as loop:
            ptx.keep_rolled(b)
            number = Index(b, loop.index)
            column = number // batches * self.panels.step + self.thread % across * run
            top = number % batches * (down * in_flight) + self.thread // across
            rows = [top + down * k for k in range(in_flight)]
            words = [ptx.packed(b, [window.load(row, column + k) for k in range(run)]) for row in rows]
            for row, word in zip(rows, words, strict=True):
                with b.provided([row < height] if height % down else []):
                    self.stage.store(row, column, [word], run)
