"""Lays out the result and the gradients of attention as its inputs are, so that the views around it copy nothing.

A model takes `q`, `k` and `v` as views of `(batch, length, heads, dim)`, often of one projection, and views the result
back. The backward pass goes through the same views in reverse.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import kernelpy as kp
from tensor._core import orders
from tensor._core.layouts import Layout
from tensor._core.tensor import Tensor
from tensor._core.values import Memory, Shape


def result_like(q: Tensor, k: Tensor, v: Tensor) -> kp.Array | None:
    """None if the library's own will do, or if a batch is broadcast."""
    if not (order := _order_with_rows(q)) or any(x.ndim != q.ndim or x.shape[:-3] != q.shape[:-3] for x in (k, v)):
        return None
    if q.ndim < 3 or q.shape[-3] == 1:
        return None
    return orders.empty((*q.shape[:-1], v.shape[-1]), q.dtype, q.device, order)


def gradients_like(inputs: Mapping[str, Tensor], batch: Shape) -> tuple[dict[str, kp.Array], Memory | None]:
    """Arrays for the gradients that gain from a layout, and the memory that they share, if they do."""
    own = {name: x for name, x in inputs.items() if x.size and _is_not_broadcast(x, batch)}
    if len(own) < 2 or not _fill_one_block(list(own.values())):
        ordered = {name: x for name, x in own.items() if _order_with_rows(x)}
        return {
            name: orders.empty(x.shape, x.dtype, x.device, _order_with_rows(x)) for name, x in ordered.items()
        }, None
    layouts, first = {name: Layout.of(x._array()) for name, x in own.items()}, next(iter(own.values()))
    block = kp.empty(sum(x.size for x in own.values()), first.dtype, first.device)
    start = min(layout.offset for layout in layouts.values())
    arrays = {name: layout._replace(offset=layout.offset - start).view_of(block) for name, layout in layouts.items()}
    return arrays, Memory(block.nbytes)


def _order_with_rows(x: Tensor) -> orders.Order:
    """Its memory order, if that keeps the last axis innermost, as the kernels prefer."""
    order = orders.order_of(x._value.descriptor)
    return order if order[-1:] == (x.ndim - 1,) else ()


def _is_not_broadcast(x: Tensor, batch: Shape) -> bool:
    """Then its gradient has its own shape, even if its heads are grouped."""
    return x.shape[:-2] == batch or (x.ndim > 2 and x.shape[:-3] == batch[:-1] and x.shape[-3] > 1)


def _fill_one_block(tensors: list[Tensor]) -> bool:
    """Whether they are the columns of one dense matrix, each once. Leaves may lie elsewhere when a step is replayed."""
    if any(x.is_leaf or x._array()._storage is not tensors[0]._array()._storage for x in tensors):
        return False
    layouts = sorted((Layout.of(x._array()) for x in tensors), key=lambda layout: layout.offset)
    widths = [_dense_run(layout) for layout in layouts]
    starts = itertools.accumulate(widths, initial=layouts[0].offset)
    rows = {math.prod(layout.shape) // width for layout, width in zip(layouts, widths, strict=True)}
    return len(rows) == 1 and all(
        layout.offset == start and _has_rows(layout, width, sum(widths))
        for layout, width, start in zip(layouts, widths, starts, strict=False)
    )


def _axes(layout: Layout) -> list[tuple[int, int]]:
    """The stride and the length of each axis that has several elements, from the innermost."""
    return sorted((stride, length) for stride, length in zip(layout.strides, layout.shape, strict=True) if length > 1)


def _dense_run(layout: Layout) -> int:
    """How many of its elements are neighbours in memory."""
    run = 1
    for stride, length in _axes(layout):
        run *= length if stride == run else 1
    return run


def _has_rows(layout: Layout, width: int, pitch: int) -> bool:
    """Whether it is made of runs of `width` elements, which start `pitch` apart."""
    covered = 1
    for stride, length in _axes(layout):
        if stride != (covered if covered < width else covered // width * pitch):
            return False
        covered *= length
    return True
