"""Runs two neighbouring threads of the grid in a *cluster* of workgroups, which share what they both load.

Each producer fetches half of such a tile, and TMA *multicasts* it to both. So a stage is empty only once the consumers
of both workgroups have released it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.copies import suits_tma
from kernelpy.backends.cuda.tensor_cores.schedules import CLUSTER
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Id, Program, SharedLayout
from kernelpy.ir.tiles import Move
from kernelpy.ir.traversal import instructions, repeated_instructions
from kernelpy.passes.tiles.indices import Index

_MIN_SHARED_BYTES = 32 << 10  # in an iteration. With less, keeping two workgroups in step costs more than it saves.
_SWIZZLE_ROWS = 8


class Multicast(NamedTuple):
    axis: int | None = None  # of the grid
    tiles: frozenset[SharedLayout] = frozenset()


def find_multicast(program: Program, axes: Sequence[int]) -> Multicast:
    """Of a program with layouts. Along these axes, threads take the same way through it."""
    best, most = Multicast(), _MIN_SHARED_BYTES - 1
    repeated = repeated_instructions(program.body)
    copies = [
        (x.layout, Move.of(x.args)) for x in instructions(program.body) if x.op is ops.ASYNC_COPY and x in repeated
    ]
    for axis in axes:
        own = program.positions(Id.GLOBAL)[axis]
        varying = Divergence(program, lambda value, own=own: value is own)  # type: ignore[misc]
        tiles = {
            layout: math.prod(move.shape) * move.tile.dtype.itemsize
            for layout, move in copies
            if layout
            and move.tile not in varying
            and suits_tma(move.tile)
            and move.rows % (CLUSTER * _SWIZZLE_ROWS) == 0
        }
        if sum(tiles.values()) > most:
            best, most = Multicast(axis, frozenset(tiles)), sum(tiles.values())
    return best


def synchronise(b: Builder) -> None:
    """Each workgroup's barriers must be open before the other uses them, and last until it is done with them."""
    ptx.run(b, "barrier.cluster.arrive; barrier.cluster.wait;")


def arrive_in(rank: Index, barrier: Index) -> None:
    text = "mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];"
    ptx.run(rank.b, f"{{ .reg .u32 far; {text} }}", barrier, rank.unsigned)
