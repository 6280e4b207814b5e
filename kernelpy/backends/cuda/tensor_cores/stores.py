"""Stores a consumer's tile in packs: a row's four lanes write whole sectors of 32 bytes, which memory takes much faster
than parts of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.registers import from_neighbour
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value
from kernelpy.ir.types import Layout
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles
from kernelpy.passes.tiles.window import Window, is_masked, is_of_whole_matrix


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
