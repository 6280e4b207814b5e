"""The consumers' stores and scatters in packs.

A row's four lanes write whole sectors of 32 bytes, which memory takes much faster than parts of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.contiguity import Contiguity
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import address_of
from kernelpy.backends.cuda.tensor_cores.registers import from_neighbour
from kernelpy.backends.cuda.tensor_cores.side import Side
from kernelpy.backends.cuda.tensor_cores.stores import adds_floats
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Value
from kernelpy.ir.types import f32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles
from kernelpy.passes.tiles.window import Window, is_masked, is_of_whole_matrix


def can_pack(instr: Instr, window: Window, architecture: Architecture) -> bool:
    array = window.buffer
    has_instruction = instr.op is ops.TILE_STORE or (adds_floats(instr) and architecture.capability >= 90)
    is_plain = has_instruction and is_of_whole_matrix(instr) and not is_masked(instr)
    return is_plain and not window.is_transposed and _has_packs(array, window.shape[1])


def _has_packs(array: Buffer, width: int) -> bool:
    return array.has_aligned_rows and array.dtype.bits >= 16 and width % 32 == 0


def is_aligned(window: Window) -> Value:
    return (Index(window.b, window.sides[-1].origin) % _run(window.buffer)).equals(0)


def store_packs(tiles: RegisterTiles, window: Window, fragment: Fragment, architecture: Architecture) -> None:
    height, run = window.shape[0], _run(window.buffer)
    for row, values in zip(tiles.places(0, height), fragment, strict=True):
        for k in range(0, len(values), run):
            column, part = tiles.coordinate(1) * run + 4 * k, values[k : k + run]
            part = _eight_in_a_row(tiles.thread, part, architecture) if window.buffer.dtype.is_half else part
            with tiles.if_real((height, 8), row, column, once=True):
                _write_pack(window, window.indices(row, column), part, architecture)


def _write_pack(window: Window, indices: Sequence[Value], elements: Sequence[Value], to: Architecture) -> None:
    b, array = window.b, window.buffer
    if window.write is ops.STORE:
        b.emit(ops.STORE_PACK, *indices, *elements, target=array)
    else:
        words, kind = ptx.words(b, elements, to), "v2.f32" if array.dtype is f32 else f"noftz.v4.{array.dtype}x2"
        ptx.run(b, f"red.global.add.{kind} [%0], {ptx.vector(1, len(words))};", address_of(b, array, indices), *words)


def is_scatter_of_packs(program: Program, instr: Instr) -> bool:
    """Whether it is like `out[rows, j + tile.columns(64)] = total`, so that each row goes to runs of neighbours."""
    if instr.op is not ops.STORE or not _has_packs(instr.buffer, instr.shape[1]):
        return False
    *outer, last = instr.indices
    return all(x.shape[1:] in ((), (1,)) for x in outer) and Contiguity(program, _run(instr.buffer)).counts(last)


def scatter_packs(tiles: Side, instr: Instr, args: Sequence[Value]) -> None:
    b, array, run, lane = tiles.b, instr.buffer, _run(instr.buffer), tiles.coordinate(1)
    fragments = [tiles.fragment(arg, instr.shape) for arg in args]
    for row, *outer, columns, values in zip(tiles.places(0, instr.shape[0]), *fragments, strict=True):
        for k in range(0, len(values), run):
            part, column = values[k : k + run], Index(b, columns[k])
            if array.dtype.is_half:  # each lane ends up with a different run, of which it knows where one pair goes
                part = _eight_in_a_row(tiles.thread, part, tiles.architecture)
                for other in range(1, 4):
                    column = Index(b, b.emit(ops.SELECT, lane.equals(other), columns[k + 2 * other], column.value))
                column &= -run
            leading = tuple(each[0] for each in outer)
            tests = tiles.real_test(0, instr.shape[0], row, once=True)
            tests += [tiles.is_in_range(array, (*leading, (column + (run - 1)).value))] * tiles.group.checks_tiles
            with b.provided(tests):
                b.emit(ops.STORE_PACK, *leading, column.value, *part, target=array)


def _run(array: Buffer) -> int:
    return 8 if array.dtype.is_half else 2


def _eight_in_a_row(thread: Index, halves: Sequence[Value], architecture: Architecture) -> list[Value]:
    """Four lanes with a pair from each of four groups of columns trade, until each has one whole group."""
    b, words = thread.b, ptx.words(thread.b, halves, architecture)
    for distance, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        is_high = b.emit(ops.NE, (thread & distance).value, 0)
        got = from_neighbour(thread, b.emit(ops.SELECT, is_high, words[low], words[low + distance]), distance)
        words[low] = b.emit(ops.SELECT, is_high, got, words[low])
        words[low + distance] = b.emit(ops.SELECT, is_high, words[low + distance], got)
    return [half for word in words for half in ptx.split(b, word, halves[0].dtype, 2)]
