"""The main loops of a product whose right operand is quantised. Each dequantises the codes as it multiplies them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.operands import Shape
from kernelpy.lib.products import gemv
from kernelpy.lib.products.flash import has_tensor_cores
from kernelpy.lib.products.gemm import MAX_VECTORS, Problem, Store
from kernelpy.lib.products.matmul_kernels import MainLoop
from kernelpy.lib.products.quantized import BLOCK, PANEL, Packing
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import ceil_div, unsigned

_CPU_MAX_ROWS, _GPU_MAX_ROWS = (96, 8), (16, 4)  # of A without tiles, for each axis of the blocks
_CPU_TILE, _GPU_TILE = (256, 256), (64, BLOCK)
_MAX_SLICES = 16
# Rows, panels, and the words of codes that a channel loads at a time.
_TENSOR_CORE_SHAPES = (8, 1, 32), (16, 1, 32), (32, 1, 32), (64, 1, 16), (128, 2, 16)
_MIN_SPLIT_K = 1024
_MAX_SMALL = 1 << 23  # multiplications
_STRIP_COLUMNS = 4  # for each thread, which loads a word of each at once
_MIN_CHANNELS_FOR_WIDE_STRIPS = 1536


@dataclass(frozen=True)
class AlongBlocks:
    """A few vectors, summed along the blocks. A workgroup streams one panel, and each thread has a channel of it."""

    packing: Packing
    rows: int
    slices: int  # of the workgroup, which divide K
    is_whole: bool  # whether K is a multiple of the block

    block_k = BLOCK
    min_split_k = _MIN_SPLIT_K

    @property
    def workgroup(self) -> tuple[int, ...]:
        return 1, 1, self.slices * PANEL

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, PANEL)

    def multiply(self, a: Any, words: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        k_slice, lane = divmod(kp.local_id(2), PANEL) if self.slices > 1 else (0, kp.local_id(2))
        panel, working = kp.group_id(2), working_dtype(a.dtype)
        rows = [kp.group_id(1) * self.rows + row for row in range(self.rows)]
        vectors, accs = [a[min(row, len(a) - 1)] for row in rows], [working(0) for _ in rows]
        stop = (start + min(split_k, a.shape[1] - start) + (BLOCK - 1)) // BLOCK
        for block in range(start // BLOCK + k_slice, stop, self.slices):
            sums = self._block_sums(vectors, words, panel, block, lane)
            scale = working(self.packing.scale(words, panel, block, lane))
            accs = [kp.fma(sums[row], scale, accs[row]) for row in range(self.rows)]
        if self.slices > 1:
            partials = kp.shared((self.rows, self.slices, PANEL), working)
            for row in kp.unroll(range(self.rows)):
                partials[row, k_slice, lane] = accs[row]
            kp.barrier()
            accs = [sum([partials[row, s, lane] for s in range(self.slices)]) for row in range(self.rows)]
        for row in kp.unroll(range(self.rows)):
            if k_slice == 0 and rows[row] < shape[0] and panel * PANEL + lane < shape[1]:
                store((rows[row], panel * PANEL + lane), accs[row])

    def _block_sums(self, vectors: Any, words: Any, panel: Any, block: Any, lane: Any) -> Any:
        packing, working = self.packing, working_dtype(vectors[0].dtype)
        sums = [working(0) for _ in vectors]
        for number in range(packing.block_words):
            word = packing.word(words, panel, block, number, lane)
            for field in kp.unroll(range(packing.per_word)):
                step, code = block * BLOCK + number * packing.per_word + field, working(packing.code(word, field))
                xs = [working(x[unsigned(step)]) if self.is_whole or step < len(x) else working(0) for x in vectors]
                sums = [kp.fma(xs[row], code, sums[row]) for row in range(self.rows)]
        return sums


@dataclass(frozen=True)
class NarrowStrips(gemv.Strips):
    """A few vectors, summed along the blocks of a matrix that has too few panels to fill a GPU.

    Its time is that of a load or two, so a thread takes as little as one word from each of a few channels.
    """

    packing: Packing
    is_whole: bool  # whether K is a multiple of the block

    block_k = BLOCK
    min_split_k = 1 << 14

    def _accumulate(self, a: Any, words: Any, start: Any, split_k: Any, n: Any) -> Any:
        packing, rows, columns, working = self.packing, self.rows, self.columns, working_dtype(a.dtype)
        k_slice, slices, vector = self._share()
        panel, lane = vector // (PANEL // columns), vector % (PANEL // columns) * columns
        accs = [working(0) for _ in range(rows * columns)]
        stop = ceil_div(start + min(split_k, a.shape[1] - start), packing.per_word)
        for position in range(start // packing.per_word + k_slice, stop, slices):
            block, number = divmod(position, packing.block_words)
            own = [packing.word(words, panel, block, number, lane + column) for column in range(columns)]
            scales = [working(packing.scale(words, panel, block, lane + column)) for column in range(columns)]
            sums = [working(0) for _ in accs]
            for field in kp.unroll(range(packing.per_word)):
                step = position * packing.per_word + field
                is_there = self.is_whole or step < a.shape[1]
                xs = [working(a[row, unsigned(step)]) if is_there else working(0) for row in range(rows)]
                codes = [working(packing.code(word, field)) for word in own]
                sums = [kp.fma(xs[k // columns], codes[k % columns], sums[k]) for k in range(rows * columns)]
            accs = [kp.fma(sums[k], scales[k % columns], accs[k]) for k in range(rows * columns)]
        return accs


@dataclass(frozen=True)
class AcrossBlocks:
    """One vector at a time, summed across the blocks. A workgroup has one block of every channel."""

    packing: Packing

    block_k = PANEL
    min_split_k = _MIN_SPLIT_K
    workgroup = 1, 1, PANEL

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return m, ceil_div(n, BLOCK)

    def multiply(self, a: Any, words: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        row, block, lane = kp.group_id(1), kp.group_id(2), kp.local_id(2)
        packing, working = self.packing, working_dtype(a.dtype)
        accs = [working(0) for _ in range(BLOCK)]
        for panel in range(start // PANEL, min((start + split_k) // PANEL, len(words))):
            j = panel * PANEL + lane
            x = working(a[row, j]) * packing.scale(words, panel, block, lane) if j < a.shape[1] else working(0)
            own = [packing.word(words, panel, block, number, lane) for number in range(packing.block_words)]
            codes = [packing.code(word, field) for word in own for field in range(packing.per_word)]
            accs = [kp.fma(x, working(codes[k]), accs[k]) for k in range(BLOCK)]
        partials = kp.shared((PANEL, BLOCK + 1), working)  # the spare column spreads a GPU's writes over its banks
        for k in kp.unroll(range(BLOCK)):
            partials[lane, k] = accs[k]
        kp.barrier()
        if lane < BLOCK and block * BLOCK + lane < shape[1]:
            acc = working(0)
            for other in range(PANEL):
                acc += partials[other, lane]
            store((row, block * BLOCK + lane), acc)


@dataclass(frozen=True)
class ByTiles:
    """Many rows, which share each unpacked tile. A tile has the channels of one panel."""

    packing: Packing
    rows: int
    steps: int  # along those channels
    axis: int

    min_split_k = _MIN_SPLIT_K
    workgroup = None

    @property
    def columns(self) -> int:
        return self.steps if self.axis else PANEL

    @property
    def block_k(self) -> int:
        return PANEL if self.axis else self.steps

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, self.columns)

    def multiply(self, a: Any, words: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        i, j, working = kp.global_id(1) * self.rows, kp.global_id(2) * self.columns, working_dtype(a.dtype)
        acc = tile.zeros((self.rows, self.columns), working)
        for k in range(start, start + min(split_k, a.shape[1] - start), self.block_k):
            right = self._unpacked(words, k, j, shape[1]).T if self.axis else self._unpacked(words, j, k, a.shape[1])
            acc += tile.load(a, (i, k), (self.rows, self.block_k)).astype(working) @ right.astype(working)
        store((i, j), acc)

    def _unpacked(self, words: Any, channel: Any, first: Any, length: Any) -> Any:
        """Past the end of the channels it repeats their last elements, which meet zeros or are not stored."""
        steps = min(first + tile.rows(self.steps), length - 1)
        return self.packing.element(words, unsigned(channel) // PANEL, unsigned(tile.columns(PANEL)), unsigned(steps))


@dataclass(frozen=True)
class OnTensorCores:
    """Rows of 16-bit floats, summed along the blocks. Such a float holds a code exactly, so no weight is rounded.

    The codes are the left factor, which stays in registers. Each block's sums are then scaled in f32.
    """

    packing: Packing
    rows: int
    panels: int
    steps: int  # blocks that are loaded together

    min_split_k = _MIN_SPLIT_K
    workgroup = None

    @property
    def block_k(self) -> int:
        return self.steps * BLOCK

    @property
    def accumulator_bytes(self) -> int:
        """Of the total, and of one block's sums."""
        return 2 * self.rows * self.panels * PANEL * kp.f32.itemsize

    def blocks(self, m: int, n: int) -> tuple[int, int]:
        return ceil_div(m, self.rows), ceil_div(n, self.panels * PANEL)

    def multiply(self, a: Any, words: Any, start: Any, split_k: Any, shape: Any, store: Store) -> None:
        """`words` has a row for each word of each block."""
        channels, height = self.panels * PANEL, self.packing.block_words + 1
        top, acc = kp.global_id(1) * self.rows, tile.zeros((channels, self.rows))
        panel, lane = divmod(tile.rows(channels), PANEL)
        for k in range(start, start + min(split_k, a.shape[1] - start), self.block_k):
            own = self._load(words, k // BLOCK, ceil_div(a.shape[1], BLOCK))
            x = tile.load(a, (top, k), (self.rows, self.block_k))
            for step in kp.unroll(range(self.steps)):
                first = (panel * self.steps + step) * height
                codes = self._codes(own[first + tile.columns(BLOCK) // self.packing.per_word, lane], a.dtype)
                scale = kp.bitcast(own[first + (height - 1), lane], kp.f32)
                scale = kp.where(step == 0 or k + step * BLOCK < a.shape[1], scale, 0)
                acc = kp.fma(codes @ x[:, step * BLOCK : (step + 1) * BLOCK].T, scale, acc)
        store((top, kp.global_id(2) * channels), acc.T)

    def _load(self, words: Any, block: Any, blocks: Any) -> Any:
        """The rows of some blocks, from each panel in turn. Those past a panel's last block may be any."""
        height, panel = self.packing.block_words + 1, kp.global_id(2) * self.panels
        count = self.steps * height
        if self.panels == 1:
            return tile.load(words, ((panel * blocks + block) * height, 0), (count, PANEL))
        later, row = divmod(tile.rows(self.panels * count), count)
        return words[min(((panel + later) * blocks + block) * height + row, len(words) - 1), tile.columns(PANEL)]

    def _codes(self, words: Any, dtype: Any) -> Any:
        """Of a tile with each word in all the columns that it has a code for."""
        field = tile.columns(BLOCK) % self.packing.per_word
        if self.packing.bits == 8:
            return dtype(self.packing.code(words, field))
        # A thread has pairs of columns. It puts both codes, plus 8, in the low bits of floats that count in ones.
        base, bits = (128, 0x4300) if dtype == kp.bf16 else (1024, 0x6400)
        pair = (words >> field // 2 * 8 & 0xFF) * 0x1001 & 0x000F000F ^ (bits + 8) * 0x10001
        return kp.bitcast(kp.u16(pair >> field % 2 * 16), dtype) - (base + 8)


def view_for(main_loop: MainLoop, shape: Shape) -> Shape:
    """Of the data of a quantised matrix."""
    axes = 3 if isinstance(main_loop, OnTensorCores) else 1
    return math.prod(shape[:axes]), math.prod(shape[axes:])


def best(problem: Problem, bits: int, axis: int) -> MainLoop:
    packing, capabilities = Packing(bits), problem.place.capabilities
    is_small = problem.batch * problem.m * problem.n * problem.k <= _MAX_SMALL
    if axis == 0 and problem.m <= MAX_VECTORS and is_small and capabilities.tiles_in_registers:
        across, most = (4, 512) if problem.batch * problem.n >= _MIN_CHANNELS_FOR_WIDE_STRIPS else (2, 1024)
        lanes, words = kp.subgroup_size(), ceil_div(problem.k, packing.per_word)
        threads = min(most, ceil_div(across * words, lanes) * lanes)  # with fewer, some would wait for two loads
        subgroups = gemv.subgroups_for(problem, _STRIP_COLUMNS * across, threads)
        return NarrowStrips(problem.m, _STRIP_COLUMNS, across, subgroups, packing, problem.k % BLOCK == 0)
    if axis == 0 and has_tensor_cores(problem.place, problem.dtype):
        loops = [
            OnTensorCores(packing, rows, panels, words // packing.block_words)
            for rows, panels, words in _TENSOR_CORE_SHAPES
        ]
        loops = [loop for loop in loops if loop.accumulator_bytes <= capabilities.accumulator_bytes]
        return next((loop for loop in loops if loop.rows >= problem.m), loops[-1])
    max_rows, tile_shape = (_GPU_MAX_ROWS, _GPU_TILE) if capabilities.tiles_in_registers else (_CPU_MAX_ROWS, _CPU_TILE)
    if problem.m > max_rows[axis]:
        return ByTiles(packing, *tile_shape, axis)
    if axis:
        return AcrossBlocks(packing)
    rows = ceil_div(problem.m, ceil_div(problem.m, MAX_VECTORS))
    room = capabilities.shared_bytes // (rows * PANEL * working_dtype(problem.dtype).itemsize)
    slices = min(
        _MAX_SLICES, room, capabilities.workgroup_threads // PANEL, 1 << (problem.k // BLOCK // 4).bit_length()
    )
    return AlongBlocks(packing, rows, slices if capabilities.hides_latency else 1, problem.k % BLOCK == 0)
