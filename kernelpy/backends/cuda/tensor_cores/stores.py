"""The consumers' stores through TMA. A warp writes its rows to shared memory a panel at a time, and goes on."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import suits_tma
from kernelpy.backends.cuda.tensor_cores.maps import TensorMap
from kernelpy.backends.cuda.tensor_cores.registers import (
    WARP,
    WARP_ROWS,
    WARPGROUP,
    WARPGROUP_ROWS,
    interleaved,
)
from kernelpy.backends.cuda.tensor_cores.stages import MAX_PANEL_BYTES, Cursor, Stage, panel_bytes
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Program, SharedLayout, Value, const
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import repeated_instructions
from kernelpy.ir.types import PACK_BYTES, bool_, f32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles
from kernelpy.passes.tiles.window import Window, is_masked

_MIN_BOX_BYTES = 32  # of the narrowest swizzle
_IN_FLIGHT = 4


class StagedStore(NamedTuple):
    layout: SharedLayout  # of a panel from each warp
    panels: int  # that a warp writes


def staged_stores(program: Program, warpgroups: int) -> dict[Buffer, StagedStore]:
    """The stores that can go this way. Nothing else may touch their arrays. Those with like panels share a ring."""
    layouts: dict[Buffer, SharedLayout] = {}
    panels, repeated = Counter[SharedLayout](), repeated_instructions(program.body)
    for array, (store, *others) in accesses_by_buffer(program.body).items():
        is_write = (store.op is ops.TILE_STORE and array.dtype is not bool_) or adds_floats(store)
        if not is_write or others or store in repeated or is_masked(store):
            continue
        (height, width), columns = store.shape, MAX_PANEL_BYTES // array.dtype.itemsize
        box = WARP_ROWS, columns
        if Access.of(store.args).is_transposed:
            box = (columns := math.gcd(columns, width)), WARP_ROWS
        is_whole = height % WARP_ROWS == 0 and width % columns == 0 and columns % WARP_ROWS == 0
        if is_whole and suits_tma(store) and box[1] * array.dtype.itemsize >= _MIN_BOX_BYTES:
            layout = SharedLayout(array.dtype, array.name, (warpgroups * WARPGROUP // WARP * box[0], box[1]))
            layout = layouts[array] = next(
                (x for x in panels if (x.dtype, x.shape) == (layout.dtype, layout.shape)), layout
            )
            panels[layout] += -(-height // (warpgroups * WARPGROUP_ROWS)) * (width // columns)
    return {array: StagedStore(layout, panels[layout]) for array, layout in layouts.items()}


def adds_floats(instr: Instr) -> bool:
    """Hopper can do that to a whole pack or panel."""
    return instr.op is ops.TILE_ATOMIC_ADD and (instr.buffer.dtype is f32 or instr.buffer.dtype.is_half)


def box(layout: SharedLayout, warpgroups: int) -> tuple[int, int]:
    """The rows of one warp's panel, and the bytes in each."""
    return layout.shape[0] // (warpgroups * WARPGROUP // WARP), panel_bytes(layout)


def _suits_tma(window: Window, tensor_map: TensorMap) -> Value:
    """TMA clips a tile at the far edges, as long as no pack lies across one."""
    b, (top, left) = window.b, (Index(window.b, side.origin) for side in window.sides)
    ends = Index(b, b.emit(ops.OR, left.value, window.sides[-1].length))
    are_whole_packs = (ends & PACK_BYTES // window.buffer.dtype.itemsize - 1).equals(0)
    return b.all_of([b.emit(ops.NE, tensor_map.is_valid, 0), b.emit(ops.LE, 0, top.min(left).value), are_whole_packs])


def store_by_panels(
    tiles: RegisterTiles,
    window: Window,
    fragment: Fragment,
    layout: SharedLayout,
    cursor: Cursor,
    tensor_map: TensorMap,
    to: Architecture,
) -> None:
    b, (height, width), period = tiles.b, window.shape, tiles.layout[0].period
    lane, warp, rank = tiles.thread % WARP, tiles.thread // WARP, len(window.corner)
    is_plain = _suits_tma(window, tensor_map)
    own, first = warp * WARP_ROWS, warp * tensor_map.box_rows
    panel = tensor_map.box_rows if window.is_transposed else layout.shape[1]
    reduce, add = ("", "") if window.write is ops.STORE else (".reduce", ".add")
    copy = f"cp{reduce}.async.bulk.tensor.{rank}d.global.shared::cta{add}.bulk_group [%0, {ptx.vector(2, rank)}], [%1];"
    for block, top in enumerate(range(0, height, period)):
        with b.provided([own + top < height] if top + period > height else []):
            for left in range(0, width, panel):
                stage, rows = cursor.advance(layout).stage, fragment[2 * block : 2 * block + 2]
                with b.when(lane.equals(0)):
                    wait_for_tma(b, cursor.ring.stages - 1)
                ptx.sync_warp(b)
                write = _write_transposed_panel if window.is_transposed else _write_panel
                write(stage, first, lane, [row[left // 4 :][: panel // 4] for row in rows], to)
                ptx.fence_proxy(b)
                ptx.sync_warp(b)
                part = window.part(own + top, tiles.index(left), (WARP_ROWS, panel)).stored
                with b.when(is_plain) as branch, b.when(lane.equals(0)):
                    zero = tiles.index(0)
                    ptx.run(
                        b, copy, tensor_map.descriptor, stage.unswizzled(first, zero), *part.indices(zero, zero)[::-1]
                    )
                with b.inside(branch.otherwise):
                    _copy_out(stage, first, lane, part)
                with b.when(lane.equals(0)):  # even an empty group, since `wait_for_tma` counts one for each panel
                    ptx.run(b, "cp.async.bulk.commit_group;")


def _copy_out(stage: Stage, top: Index, lane: Index, part: Window) -> None:
    """In place of TMA, the warp stores its panel itself, with its lanes along the rows."""
    b, width = part.b, part.shape[1]
    with b.counting(const(lane.value.dtype, math.prod(part.shape) // (WARP * _IN_FLIGHT)), "batch") as loop:
        ptx.keep_rolled(b)
        numbers = [(Index(b, loop.index) * _IN_FLIGHT + k) * WARP + lane for k in range(_IN_FLIGHT)]
        places = [(number // width, number % width) for number in numbers]
        elements = [stage.load(top + row, column, 1)[0] for row, column in places]
        for place, element in zip(places, elements, strict=True):
            part.store(*place, element)


def wait_for_tma(b: Builder, unread: int = 0) -> None:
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


def _write_transposed_panel(stage: Stage, top: Index, lane: Index, rows: Fragment, architecture: Architecture) -> None:
    b, words = lane.b, [ptx.words(lane.b, row, architecture) for row in rows]
    if stage.layout.dtype.itemsize == 2:
        for k in range(0, len(words[0]), 2):
            address = stage.address(top + lane // WARP_ROWS * 8 + lane % 8 + 8 * k, lane // 8 % 2 * 8)
            blocks = interleaved([row[k : k + 2] for row in words], 1)
            ptx.run(b, f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {ptx.vector(1, 4)};", address, *blocks)
        return
    for lower, row in enumerate(words):
        for k, word in enumerate(row):
            stage.store(top + lane % 4 * 2 + (k // 2 * 8 + k % 2), lane // 4 + 8 * lower, [word], 1)
