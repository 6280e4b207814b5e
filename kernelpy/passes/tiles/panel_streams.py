"""Products of a flat tile by a wide one on a CPU, where the array may have only a few of the flat tile's rows.

Packing the right factor would then take longer than the arithmetic, so it is read where it lies. The first block of
rows brings a few steps of it into the cache, and the second finds them there.
"""

from __future__ import annotations

import math
from functools import partial

from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.panel_products import PanelProduct
from kernelpy.passes.tiles.panels import Element
from kernelpy.passes.tiles.window import Window

_MOST_HEIGHT, _LEAST_WIDTH = 48, 512  # other shapes are not worth the extra code
_MOST_BLOCKS = 2  # with more, packing pays
_STEPS = 8  # at a time. They may all fall in one set of the cache.


class StreamedProduct(PanelProduct):
    def multiply(self) -> None:
        right, block_rows = self.window(self.right), self.tiles.block_rows
        is_flat = block_rows < self.height <= _MOST_HEIGHT and self.width >= _LEAST_WIDTH
        if right is None or right.is_transposed or not is_flat:
            return super().multiply()
        self.steps = self.steps.round_up(_STEPS).min(self.depth)  # so that whole groups of the left are packed
        with self.b.when(self.rows < _MOST_BLOCKS * block_rows + 1) as branch:
            self.stream(right)
        with self.b.inside(branch.otherwise):
            self.from_strips()

    def stream(self, right: Window) -> None:
        tall, short = self.tiles.block_rows, self.tiles.block_rows * 2 // 3
        left = self.packed_left(may_turn=False)
        self.tiles.copy(self.addend, self.result)
        # Short blocks are for when they waste fewer rows.
        with self.b.when(self.rows.round_up(short) < self.rows.round_up(tall)) as branch:
            self.in_blocks(left, right, short)
        with self.b.inside(branch.otherwise):
            self.in_blocks(left, right, tall)

    def in_blocks(self, left: Element, right: Window, block_rows: int) -> None:
        tiles, count = self.tiles, math.gcd(self.depth, _STEPS)
        with tiles.each(self.steps.ceil_div(count), "steps") as group:

            def add(strip: Index, load: Element) -> None:
                with tiles.each(self.rows.ceil_div(block_rows), "block") as block:
                    rows = [block * block_rows + offset for offset in range(block_rows)]
                    with self.block(rows, strip, partial(tiles.element_of, self.result)) as totals:
                        with tiles.each(count, "step") as number:
                            step = group * count + number
                            self.add_step(totals, left, step, load(step, strip * tiles.threads + tiles.thread))

            self.along_memory(right, group * count + (count - 1), self.columns, add)
