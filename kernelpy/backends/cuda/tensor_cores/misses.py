"""Warns of the large products that miss the tensor cores, though these take their type."""

from __future__ import annotations

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores.instructions import instructions_of
from kernelpy.backends.cuda.tensor_cores.selection import Obstacles, find_instruction
from kernelpy.errors import warn_of_performance
from kernelpy.ir.tiles import Dot

_LARGE = 64 * 64 * 16  # multiplications


def warn_of_misses(kernel: str, obstacles: Obstacles, architecture: Architecture) -> None:
    for product, reason in obstacles.items():
        dot, where = Dot.of(product.args), product.where
        is_large = dot.rows * dot.columns * dot.k >= _LARGE and 1 not in (dot.rows, dot.columns, dot.k)
        if where and is_large and find_instruction(dot, instructions_of(architecture)):
            message = f"in kernel {kernel}, this product is not on tensor cores, since {reason}"
            warn_of_performance(message, where.file, where.line)
