"""The methods of a product whose right factor is quantised. Each unpacks the codes as it multiplies them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.products.multiplying import Method
from kernelpy.lib.products.quantized import BLOCK, PANEL, Packing
from kernelpy.lib.products.tilings import MAX_VECTORS, Job
from kernelpy.lib.teams import ceil_div, unsigned

Put = Callable[[Any, Any], None]

_CPU_MOST_ROWS, _GPU_MOST_ROWS = (96, 8), (16, 4)  # that are streamed, by the axis of the blocks
_CPU_TILE, _GPU_TILE = (256, 256), (64, BLOCK)
_MOST_SLICES = 16
_LEAST_SHARE = 1024


@dataclass(frozen=True)
class AlongBlocks:
    """A few vectors, summed along the blocks. A workgroup streams one panel, and each thread has a line of it."""

    packing: Packing
    rows: int
    slices: int  # of the workgroup, which share the depth
    is_whole: bool  # whether the depth is a multiple of the block

    depth = BLOCK
    least_share = _LEAST_SHARE

    @property
    def workgroup(self) -> tuple[int, ...]:
        return 1, 1, self.slices * PANEL

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, PANEL)

    def multiply(self, a: Any, words: Any, start: Any, share: Any, shape: Any, put: Put) -> None:
        own_slice, lane = divmod(kp.local_id(2), PANEL) if self.slices > 1 else (0, kp.local_id(2))
        panel, wide = kp.group_id(2), working_dtype(a.dtype)
        rows = [kp.group_id(1) * self.rows + row for row in range(self.rows)]
        vectors, totals = [a[min(row, len(a) - 1)] for row in rows], [wide(0) for _ in rows]
        stop = (start + min(share, a.shape[1] - start) + (BLOCK - 1)) // BLOCK
        for block in range(start // BLOCK + own_slice, stop, self.slices):
            sums = self._block_sums(vectors, words, panel, block, lane)
            scale = wide(self.packing.scale(words, panel, block, lane))
            totals = [kp.fma(sums[row], scale, totals[row]) for row in range(self.rows)]
        if self.slices > 1:
            partials = kp.shared((self.rows, self.slices, PANEL), wide)
            for row in kp.unroll(range(self.rows)):
                partials[row, own_slice, lane] = totals[row]
            kp.barrier()
            totals = [sum([partials[row, s, lane] for s in range(self.slices)]) for row in range(self.rows)]
        for row in kp.unroll(range(self.rows)):
            if own_slice == 0 and rows[row] < shape[0] and panel * PANEL + lane < shape[1]:
                put((rows[row], panel * PANEL + lane), totals[row])

    def _block_sums(self, vectors: Any, words: Any, panel: Any, block: Any, lane: Any) -> Any:
        packing, wide = self.packing, working_dtype(vectors[0].dtype)
        sums = [wide(0) for _ in vectors]
        for number in range(packing.block_words):
            word = packing.word(words, panel, block, number, lane)
            for field in kp.unroll(range(packing.per_word)):
                step, code = block * BLOCK + number * packing.per_word + field, wide(packing.code(word, field))
                xs = [wide(x[unsigned(step)]) if self.is_whole or step < len(x) else wide(0) for x in vectors]
                sums = [kp.fma(xs[row], code, sums[row]) for row in range(self.rows)]
        return sums


@dataclass(frozen=True)
class AcrossBlocks:
    """One vector at a time, summed across the blocks. A workgroup has one block of every line."""

    packing: Packing

    depth = PANEL
    least_share = _LEAST_SHARE
    workgroup = 1, 1, PANEL

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return m, ceil_div(n, BLOCK)

    def multiply(self, a: Any, words: Any, start: Any, share: Any, shape: Any, put: Put) -> None:
        row, block, lane = kp.group_id(1), kp.group_id(2), kp.local_id(2)
        packing, wide = self.packing, working_dtype(a.dtype)
        totals = [wide(0) for _ in range(BLOCK)]
        for panel in range(start // PANEL, min((start + share) // PANEL, len(words))):
            line = panel * PANEL + lane
            x = wide(a[row, line]) * packing.scale(words, panel, block, lane) if line < a.shape[1] else wide(0)
            own = [packing.word(words, panel, block, number, lane) for number in range(packing.block_words)]
            codes = [packing.code(word, field) for word in own for field in range(packing.per_word)]
            totals = [kp.fma(x, wide(codes[k]), totals[k]) for k in range(BLOCK)]
        partials = kp.shared((PANEL, BLOCK + 1), wide)  # the spare column spreads a GPU's writes over its banks
        for k in kp.unroll(range(BLOCK)):
            partials[lane, k] = totals[k]
        kp.barrier()
        if lane < BLOCK and block * BLOCK + lane < shape[1]:
            total = wide(0)
            for other in range(PANEL):
                total += partials[other, lane]
            put((row, block * BLOCK + lane), total)


@dataclass(frozen=True)
class ByTiles:
    """Many rows, which share each unpacked tile. A tile has the lines of one panel."""

    packing: Packing
    rows: int
    steps: int  # along those lines
    axis: int

    least_share = _LEAST_SHARE
    workgroup = None

    @property
    def columns(self) -> int:
        return self.steps if self.axis else PANEL

    @property
    def depth(self) -> int:
        return PANEL if self.axis else self.steps

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, self.columns)

    def multiply(self, a: Any, words: Any, start: Any, share: Any, shape: Any, put: Put) -> None:
        i, j, wide = kp.global_id(1) * self.rows, kp.global_id(2) * self.columns, working_dtype(a.dtype)
        total = tile.zeros((self.rows, self.columns), wide)
        for k in range(start, start + min(share, a.shape[1] - start), self.depth):
            right = self._unpacked(words, k, j, shape[1]).T if self.axis else self._unpacked(words, j, k, a.shape[1])
            total += tile.load(a, (i, k), (self.rows, self.depth)).astype(wide) @ right.astype(wide)
        put((i, j), total)

    def _unpacked(self, words: Any, line: Any, first: Any, length: Any) -> Any:
        """Past the end of the lines it repeats their last elements, which meet zeros or are not stored."""
        steps = min(first + tile.rows(self.steps), length - 1)
        return self.packing.element(words, unsigned(line) // PANEL, unsigned(tile.columns(PANEL)), unsigned(steps))


def best(job: Job, bits: int, axis: int) -> Method:
    packing, limits = Packing(bits), job.place.target.info["limits"]
    if job.m > (_CPU_MOST_ROWS if job.place.is_cpu else _GPU_MOST_ROWS)[axis]:
        return ByTiles(packing, *(_CPU_TILE if job.place.is_cpu else _GPU_TILE), axis)
    if axis:
        return AcrossBlocks(packing)
    rows = ceil_div(job.m, ceil_div(job.m, MAX_VECTORS))
    room = limits["shared_bytes"] // (rows * PANEL * working_dtype(job.dtype).itemsize)
    slices = min(
        _MOST_SLICES, room, limits["guaranteed_workgroup_threads"] // PANEL, 1 << (job.k // (4 * BLOCK)).bit_length()
    )
    return AlongBlocks(packing, rows, 1 if job.place.is_cpu else slices, job.k % BLOCK == 0)
