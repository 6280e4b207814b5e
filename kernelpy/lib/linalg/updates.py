"""Products of parts of matrices, in place. Most of a blocked factorisation's arithmetic is here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.linalg.groups import SUBGROUP
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.products.matrices import load_tile
from kernelpy.lib.schedules import ceil_div, unsigned

Span = tuple[int, int]  # the start and the stop of some rows or columns

_MAX_UNTILED = 32
# By whether tiles are in registers, and the product is deep.
_TILES = {
    (False, False): (128, 256, 64),
    (False, True): (128, 64, 256),
    (True, False): (64, 64, 32),
    (True, True): (16, 16, 256),
}


@dataclass(frozen=True)
class Product:
    """Gives each thread one tile of a product; or without a depth, one element. The methods run in kernels."""

    rows: int = 1
    columns: int = 1
    depth: int = 0

    def kernel(self, function: Any) -> kp.Kernel:
        return kp.kernel(function, workgroup=None if self.depth else (1, 4, SUBGROUP), checked=bool(self.depth))

    def grid(self, batch: int, rows: int, columns: int) -> tuple[int, int, int]:
        return batch, ceil_div(rows, self.rows), ceil_div(columns, self.columns)

    def origin(self) -> tuple[Any, Any]:
        return kp.global_id(1) * self.rows, kp.global_id(2) * self.columns

    def multiply(self, out: Any, a: Any, b: Any, subtracts: bool, adjoint_a: bool, adjoint_b: bool) -> None:
        """This thread's part of `out = a @ b`, or of `out -= a @ b`."""
        (i, j), length = self.origin(), a.shape[0 if adjoint_a else 1]
        if self.depth:
            shape = self.rows, self.columns
            total = tile.zeros(shape, out.dtype)
            for k in range(0, length, self.depth):
                left = load_tile(a, adjoint_a, (i, k), (self.rows, self.depth))
                right = load_tile(b, adjoint_b, (k, j), (self.depth, self.columns))
                total += (kp.conj(left) if adjoint_a else left) @ (kp.conj(right) if adjoint_b else right)
            tile.store(out, (i, j), tile.load(out, (i, j), shape) - total if subtracts else total)
        elif i < out.shape[0] and j < out.shape[1]:
            i, j, total = unsigned(i), unsigned(j), out.dtype(0)
            for k in range(length):
                total += (kp.conj(a[k, i]) if adjoint_a else a[i, k]) * (kp.conj(b[j, k]) if adjoint_b else b[k, j])
            out[i, j] = out[i, j] - total if subtracts else total


def product_for(place: Place, size: int, *, is_deep: bool = False) -> Product:
    """For matrices with at most so many rows and columns. A deep product has long sums, and only a block of columns."""
    if size <= _MAX_UNTILED:
        return Product()
    return Product(*_TILES[place.capabilities.tiles_in_registers, is_deep])


def subtract_product(
    product: Product, out: Operand, a: Operand, b: Operand, rows: Span, columns: Span, inner: Span
) -> None:
    """`out[rows, columns] -= a[rows, inner] @ b[inner, columns]`."""
    grid = product.grid(len(out), rows[1] - rows[0], columns[1] - columns[0])
    if all(grid):  # an empty launch costs the host more than any other
        _subtract_kernel(product)[grid](out, a, b, *rows, *columns, *inner)


@cache
def _subtract_kernel(product: Product) -> kp.Kernel:
    def subtract_product(
        out: Any, a: Any, b: Any, top: int, bottom: int, left: int, right: int, start: int, stop: int
    ) -> None:
        n = kp.global_id(0)
        parts = out[n, top:bottom, left:right], a[n, top:bottom, start:stop], b[n, start:stop, left:right]
        product.multiply(*parts, True, False, False)

    return product.kernel(subtract_product)
