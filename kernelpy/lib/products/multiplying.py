"""The kernels of a matrix product: what they do around a method, which computes one block of the result."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import kernelpy as kp
from kernelpy import tile
from kernelpy.lib.products.matrices import entry
from kernelpy.lib.products.tilings import Job, Tiling
from kernelpy.lib.teams import ceil_div

Epilogue = Callable[..., Any]

_MOST_KERNELS = 256
_MOST_SHARE = 1 << 15  # a part is summed in sequence, so this bounds the rounding error


class Method(Protocol):
    def __hash__(self) -> int: ...

    @property
    def workgroup(self) -> tuple[int, ...] | None: ...

    @property
    def depth(self) -> int:
        """A part of the depth is a multiple of this."""

    @property
    def least_share(self) -> int:
        """A shorter part does not pay for the launch that adds the parts."""

    def blocks(self, m: int, n: int) -> tuple[int, int]: ...

    def multiply(self, a: Any, b: Any, start: Any, share: Any, shape: Any, put: Callable[[Any, Any], None]) -> None:
        """In a kernel: calls `put(place, total)` with a tile or with each element of this block of the result."""


def split(job: Job, method: Method) -> tuple[int, int]:
    """The parts of the depth, and the length of each. A long depth needs several, as do too few blocks."""
    down, across = method.blocks(job.m, job.n)
    parts = max(1, min(job.at_once // (job.batch * down * across), job.k // method.least_share))
    if job.dtype is not kp.f64:
        parts = max(parts, ceil_div(job.k, _MOST_SHARE))
    share = max(1, ceil_div(ceil_div(job.k, parts), method.depth)) * method.depth
    return max(1, ceil_div(job.k, share)), share


@lru_cache(_MOST_KERNELS)
def multiplier(method: Method, is_split: bool, epilogue: Epilogue | None) -> kp.Kernel:
    multiply = method.multiply

    @kp.kernel(workgroup=method.workgroup, checked=isinstance(method, Tiling))
    def matmul(a: Any, b: Any, totals: Any, share: int, *operands: Any) -> None:
        """The first axis of the grid counts the parts of the depth, and within each the batch."""
        part, number = divmod(kp.global_id(0), kp.grid_size(0) // len(totals)) if is_split else (0, kp.global_id(0))
        out = totals[part] if is_split else totals
        batch = out.shape[:-2]

        def put(place: Any, total: Any) -> None:
            _finish(total if is_split else a.dtype(total), epilogue, operands, out, number, place)

        multiply(entry(a, batch, number), entry(b, batch, number), part * share, share, out.shape[-2:], put)

    return matmul


@lru_cache(_MOST_KERNELS)
def adder(dtype: kp.DType, epilogue: Epilogue | None) -> kp.Kernel:
    @kp.kernel
    def add_parts(totals: Any, out: Any, *operands: Any) -> None:
        batch, number, place = out.shape[:-2], kp.global_id(0), (kp.global_id(1), kp.global_id(2))
        total = totals.dtype(0)
        for part in totals:
            total += entry(part, batch, number)[place]
        _finish(dtype(total), epilogue, operands, out, number, place)

    return add_parts


def _finish(product: Any, epilogue: Epilogue | None, operands: Any, out: Any, number: Any, place: Any) -> None:
    """Stores a tile or one element, at this place in the matrix with this number."""
    batch, shape = out.shape[:-2], product.shape

    def read(matrix: Any) -> Any:
        return tile.load(matrix, place, shape) if shape else matrix[place]

    values = [read(entry(x, batch, number)) if x.ndim else x for x in operands]
    result = out.dtype(product if epilogue is None else epilogue(product, *values))
    if shape:
        tile.store(entry(out, batch, number), place, result if result.shape else tile.full(shape, result))
    else:
        entry(out, batch, number)[place] = result
