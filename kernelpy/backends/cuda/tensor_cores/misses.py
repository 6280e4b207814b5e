"""Warns of the large products that miss the tensor cores, though these take their type."""

from __future__ import annotations

from kernelpy.backends.cuda.tensor_cores.rings import Obstacles
from kernelpy.errors import warn_of_performance
from kernelpy.ir.tiles import Dot
from kernelpy.ir.types import f64
from kernelpy.passes.tiles.spreading import is_tf32

_LARGE = 64 * 64 * 16  # multiplications


def warn_of_misses(kernel: str, obstacles: Obstacles) -> None:
    for product, reason in obstacles.items():
        dot, where = Dot.of(product.args), product.where
        has_type = is_tf32(product) or all(
            x.dtype.is_half or x.dtype.bits == 8 or x.dtype is f64 for x in (dot.a, dot.b)
        )
        if where and has_type and dot.rows * dot.columns * dot.k >= _LARGE:
            message = f"in kernel {kernel}, this product is not on tensor cores, since {reason}"
            warn_of_performance(message, where.file, where.line)
