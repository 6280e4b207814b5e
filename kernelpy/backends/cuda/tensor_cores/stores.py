"""The consumers' fast ways to store a tile: through the copy engine, or in packs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import suits_copy_engine
from kernelpy.backends.cuda.tensor_cores.maps import TensorMap
from kernelpy.backends.cuda.tensor_cores.registers import WARP, WARP_ROWS, WARPGROUP_ROWS, from_neighbour, interleaved
from kernelpy.backends.cuda.tensor_cores.stages import MAX_PANEL_BYTES, Cursor, Stage
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Instr, Program, SharedLayout, Value
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.types import PACK_BYTES, Layout, bool_
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles
from kernelpy.passes.tiles.window import Window, is_masked, is_of_whole_matrix

# Through the copy engine. Each warp writes its rows to shared memory a panel at a time, and need not wait for memory.


def staged_stores(program: Program, warpgroups: int) -> dict[Instr, SharedLayout]:
    """The stores that can go this way, each with the layout of a panel. Nothing else may touch their arrays."""
    repeated = {instr for loop in loops(program.body) for instr in instructions(loop.body)}
    alone = (accesses[0] for accesses in accesses_by_buffer(program.body).values() if len(accesses) == 1)
    return {
        store: SharedLayout(store.buffer.dtype, store.buffer.name, (warpgroups * WARPGROUP_ROWS, _panel(store)))
        for store in alone
        if store.op is ops.TILE_STORE and store not in repeated and suits_copy_engine(store) and not is_masked(store)
        if store.shape[0] % WARP_ROWS == 0 and store.shape[1] % _panel(store) == 0
        if not Access.of(store.args).is_transposed and store.buffer.dtype is not bool_
    }


def _panel(store: Instr) -> int:
    return MAX_PANEL_BYTES // store.buffer.dtype.itemsize


def can_stage(window: Window, tensor_map: TensorMap) -> Value:
    """The engine clips a tile at the far edges, as long as no pack lies across one."""
    b, (top, left) = window.b, (Index(window.b, side.origin) for side in window.sides)
    ends = Index(b, b.emit(ops.OR, left.value, window.sides[-1].length))
    are_whole_packs = (ends & PACK_BYTES // window.buffer.dtype.itemsize - 1).equals(0)
    return b.all_of([b.emit(ops.NE, tensor_map.is_valid, 0), b.emit(ops.LE, 0, top.min(left).value), are_whole_packs])


def store_by_engine(
    tiles: RegisterTiles, window: Window, fragment: Fragment, cursor: Cursor, tensor_map: TensorMap, to: Architecture
) -> None:
    b, (height, width), period, panel = tiles.b, window.shape, tiles.layout[0].period, cursor.layout.shape[1]
    lane, own, rank = tiles.thread % WARP, tiles.thread // WARP * WARP_ROWS, len(window.corner)
    copy = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {ptx.vector(2, rank)}], [%1];"
    for block, top in enumerate(range(0, height, period)):
        with b.when(own + top < height) if top + period > height else nullcontext():
            for left in range(0, width, panel):
                stage, rows = cursor.advance().stage, fragment[2 * block : 2 * block + 2]
                with b.when(lane.equals(0)):
                    wait_for_engine(b, cursor.ring.stages - 1)
                ptx.sync_warp(b)
                _write_panel(stage, own, lane, [row[left // 4 :][: panel // 4] for row in rows], to)
                ptx.fence_proxy(b)
                ptx.sync_warp(b)
                with b.when(lane.equals(0)):
                    corner = window.indices(own + top, tiles.index(left))[::-1]
                    ptx.run(b, copy, tensor_map.descriptor, stage.unswizzled(own, tiles.index(0)), *corner)
                    ptx.run(b, "cp.async.bulk.commit_group;")


def wait_for_engine(b: Builder, unread: int = 0) -> None:
    """Until it has read all but the last few of this thread's panels."""
    ptx.run(b, f"cp.async.bulk.wait_group.read {unread};")


def _write_panel(stage: Stage, top: Index, lane: Index, rows: Fragment, architecture: Architecture) -> None:
    b, dtype, words = lane.b, stage.layout.dtype, [ptx.words(lane.b, row, architecture) for row in rows]
    if dtype.itemsize == 2:  # each instruction writes four blocks of 8 by 8, and each lane names a row of one
        for k in range(0, len(words[0]), 2):
            address = stage.address(top + lane % WARP_ROWS, lane // WARP_ROWS * 8 + 8 * k)
            blocks = interleaved([row[k : k + 2] for row in words], 1)
            ptx.run(b, f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {ptx.vector(1, 4)};", address, *blocks)
        return
    count = 1 if dtype.itemsize == 1 else 2  # words in a pair of elements
    for lower, row in enumerate(words):
        for k in range(len(row) // count):
            stage.store(top + lane // 4 + 8 * lower, lane % 4 * 2 + 8 * k, row[count * k :][:count], 2)


# In packs. A row's four lanes write whole sectors of 32 bytes, which memory takes much faster than parts of them.


def can_pack(instr: Instr, window: Window) -> bool:
    array = window.buffer
    is_plain = instr.op is ops.TILE_STORE and is_of_whole_matrix(instr) and not is_masked(instr)
    is_aligned = array.type is not None and array.type.layout is Layout.ALIGNED
    return is_plain and is_aligned and array.dtype.bits >= 16 and not window.is_transposed and window.shape[1] % 32 == 0


def is_aligned(window: Window) -> Value:
    return (Index(window.b, window.sides[-1].origin) % _run(window)).equals(0)


def store_packs(tiles: RegisterTiles, window: Window, fragment: Fragment, architecture: Architecture) -> None:
    height, run = window.shape[0], _run(window)
    for row, values in zip(tiles.places(0, height), fragment, strict=True):
        for k in range(0, len(values), run):
            column, part = tiles.coordinate(1) * run + 4 * k, values[k : k + run]
            part = _eight_in_a_row(tiles.thread, part, architecture) if window.buffer.dtype.is_half else part
            with tiles.if_real((height, 8), row, column, once=True):
                tiles.b.emit(ops.STORE_PACK, *window.indices(row, column), *part, target=window.buffer)


def _run(window: Window) -> int:
    return 8 if window.buffer.dtype.is_half else 2


def _eight_in_a_row(thread: Index, halves: Sequence[Value], architecture: Architecture) -> list[Value]:
    """Four lanes with a pair from each of four groups of columns trade, until each has one whole group."""
    b, words = thread.b, ptx.words(thread.b, halves, architecture)
    for distance, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        is_high = b.emit(ops.NE, (thread & distance).value, 0)
        got = from_neighbour(thread, b.emit(ops.SELECT, is_high, words[low], words[low + distance]), distance)
        words[low] = b.emit(ops.SELECT, is_high, got, words[low])
        words[low + distance] = b.emit(ops.SELECT, is_high, words[low + distance], got)
    return [half for word in words for half in ptx.split(b, word, halves[0].dtype, 2)]
