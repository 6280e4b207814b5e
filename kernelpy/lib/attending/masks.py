"""Applies a mask to tiles of scores, and finds beforehand which tiles it hides whole, since a tile is no condition."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.products.matrices import matrix_at
from kernelpy.lib.schedules import ceil_div

HIDDEN, MIXED, CLEAR = 0, 1, 2  # a block hides every score, must be read, or changes none


class MaskLayout(NamedTuple):
    """How a tile of scores finds its part of the mask."""

    rows: int  # of a block of the mask; 1 if it broadcasts
    columns: int
    row_by: str = "row"  # or "query" or "head", if the scores' rows have both, and the mask's just that one


def unrepeated(mask: Operand) -> Operand:
    """The mask, with a length of 1 along each axis that a view has broadcast."""
    if 0 not in mask.strides:
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.strides)]


def block_states(place: Place, mask: Operand, layout: MaskLayout) -> Operand:
    """`HIDDEN`, `MIXED` or `CLEAR` for each block."""
    *batch, height, width = mask.shape
    blocks = ceil_div(height, layout.rows), ceil_div(width, layout.columns)
    states = kp.empty((*batch, *blocks), kp.i32, place.device)
    _classify[math.prod(batch), *blocks](mask, states, layout[:2], device=place.device)
    return states


@kp.kernel
def _classify(mask: Any, states: Any, shape: Const) -> None:
    mask, states = (matrix_at(x, states.shape[:-2], kp.global_id(0)) for x in (mask, states))
    i, j = kp.global_id(1), kp.global_id(2)
    top, left = i * shape[0], j * shape[1]
    block = tile.load(mask, (top, left), shape)
    is_inside = (tile.rows(shape[0]) < len(mask) - top) & (tile.columns(shape[1]) < mask.shape[1] - left)
    shows, changes = (block, ~block) if mask.dtype is kp.bool else (block != -math.inf, block != 0)
    shows, changes = (tile.max(tile.max(kp.i32(x & is_inside), axis=0), axis=1) for x in (shows, changes))
    tile.store(states, (i, j), kp.where(shows == 0, HIDDEN, kp.where(changes == 0, CLEAR, MIXED)))


def state_at(states: Any, layout: MaskLayout, origin: Any) -> Any:
    """In a kernel: the state of the block that the tile of scores at `origin` lies in."""
    return states[tuple(at // size if size > 1 else 0 for at, size in zip(origin, layout[:2]))]  # noqa: B905


def masked(scores: Any, mask: Any, layout: MaskLayout, state: Any, origin: Any, length: Any) -> Any:
    """In a kernel: the scores with the mask applied. Each head among the rows has `length` queries."""
    if mask.dtype is kp.bool:
        if state != CLEAR:
            scores = kp.where(_block(mask, layout, origin, length), scores, -math.inf)
        return scores
    bias = scores.dtype(_block(mask, layout, origin, length))  # even zeros are added, since they have a gradient
    return kp.where(bias == -math.inf, -math.inf, scores + bias)


def _block(mask: Any, layout: MaskLayout, origin: Any, length: Any) -> Any:
    top, left = (origin[0] if layout.rows > 1 else 0), (origin[1] if layout.columns > 1 else 0)
    if layout.row_by == "row":
        return tile.load(mask, (top, left), layout[:2])
    rows = tile.rows(layout.rows) % length if layout.row_by == "query" else tile.rows(layout.rows) // length
    return mask[min(rows, len(mask) - 1), min(tile.columns(layout.columns) + left, mask.shape[1] - 1)]
