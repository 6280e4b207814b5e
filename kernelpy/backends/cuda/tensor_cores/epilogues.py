"""Computes a large tile a few columns at a time, as it is stored.

The registers of a product's result are freed only all together, so a second tile of that size would spill.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from kernelpy.analysis.effects import use_counts
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import all_blocks
from kernelpy.passes.tiles.registers import RegisterTiles
from kernelpy.passes.tiles.window import Window, is_masked

_MIN_ELEMENTS = 96  # in each thread


def find_epilogues(tiles: RegisterTiles) -> dict[Instr, list[Instr]]:
    """For each large store, the elementwise steps that serve it alone, in order."""
    found, uses = {}, use_counts(tiles.program.body)
    for block in all_blocks(tiles.program.body):
        instrs = [x for x in block if isinstance(x, Instr) and x.shape]
        for store in (x for x in instrs if x.op is ops.TILE_STORE and not is_masked(x)):
            served = use_counts([store])
            steps: list[Instr] = []
            for instr in reversed(instrs):
                if served[instr] == uses[instr] > 0 and tiles.is_elementwise(instr):
                    served.update(instr.args)
                    steps.insert(0, instr)
            value = Access.of(store.args).value
            is_large = math.prod(tiles.counts(store.shape)) >= _MIN_ELEMENTS and store.shape[1] % _columns(store) == 0
            if is_large and value.shape == store.shape and len(steps) > (value.dtype.bits < 32):
                found[store] = steps
    return found


def in_parts(
    tiles: RegisterTiles, store: Instr, steps: list[Instr], window: Window, access: Access
) -> Iterator[tuple[Window, Access]]:
    """Emits the steps for each part, and then yields it. Loads are a part ahead, to hide their latency."""
    shape = store.shape[0], _columns(store)
    count = tiles.counts(shape)[1]
    for step in steps:
        tiles.fragments[step] = [[] for _ in range(tiles.counts(step.shape)[0])]
    for number in range(store.shape[1] // shape[1]):
        for step in steps:
            _extend(tiles, step, (number + 1 + (step.op is ops.TILE_LOAD)) * count)
        part = Value(access.value.dtype, shape=shape)
        tiles.fragments[part] = [row[number * count :][:count] for row in tiles.fragments[access.value]]
        yield window.part(tiles.index(0), tiles.index(number * shape[1]), shape), replace(access, value=part)


def _columns(store: Instr) -> int:
    """Whole panels, whichever way it is stored."""
    return 128 if store.buffer.dtype.itemsize == 1 else 64


def _extend(tiles: RegisterTiles, instr: Instr, count: int) -> None:
    """Emits its elements in this many of a thread's columns, as far as they are still missing."""
    rows, args = tiles.fragments[instr], tuple(map(tiles.value, instr.args))
    tiles.b.where, tiles.b.fast = instr.where, instr.fast
    for c in range(len(rows[0]), min(count, tiles.counts(instr.shape)[1])):
        for r, row in enumerate(rows):
            row.append(tiles.element(instr, args, r, c))
