"""Decides whether a kernel suits the tensor cores, and joins the two sides of its workgroup."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelpy.analysis.effects import memory_bytes, written_arrays
from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cuda.tensor_cores.consumer import Consumer
from kernelpy.backends.cuda.tensor_cores.native import step, value_of
from kernelpy.backends.cuda.tensor_cores.producer import Producer
from kernelpy.backends.cuda.tensor_cores.rings import (
    BOX_ALIGNMENT,
    MAX_SIDE,
    Cursor,
    Obstacles,
    Ring,
    allot,
    find_rings,
)
from kernelpy.backends.cuda.tensor_cores.wgmma import Wgmma
from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Id, Loop, Position, Program, Space, const, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import i32, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.spreading import shapes

_WARPGROUP = 128
_BAND = 8  # rows of the grid that run together, so that their factors meet in the second-level cache
_UNEVEN_BAND = 16  # at least, so that the last has enough short threads to run beside its longest
_REGISTERS = {2: (224, 56), 3: (160, 32)}  # of a consumer and of the producer, for this many warpgroups of consumers


@dataclass(frozen=True)
class Pipeline:
    """What a kernel on the tensor cores needs from its source text and its launch."""

    rings: Sequence[Ring]
    box_bytes: int
    instructions: Sequence[Wgmma]
    is_persistent: bool  # if so, launch no more workgroups than run at once


class Lowered(NamedTuple):
    program: Program
    pipeline: Pipeline | None  # if some product uses the tensor cores
    obstacles: Obstacles


def lower_for_tensor_cores(program: Program, shared_bytes: int) -> Lowered:
    """`shared_bytes` is a workgroup's shared memory, or 0 if we cannot use the GPU's tensor cores."""

    def unchanged(reason: str, others: Obstacles | None = None) -> Lowered:
        products = (instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT)
        return Lowered(program, None, dict.fromkeys(products, reason) | (others or {}))

    if not shared_bytes:
        return unchanged("they are used only from compute capability 8.0")
    if program.grid[0].dtype is not i32:
        return unchanged("the launch needs 64-bit indices")
    if _may_split(program):
        return unchanged("the threads of a workgroup could part ways, at a check or on data that the kernel writes")
    height = max(shape[0] for shape in shapes(program))
    groups = 3 if height == 192 else min(2, -(-height // 64))
    rings, obstacles = find_rings(program, 64 * groups)
    if not rings or height > MAX_SIDE:
        return unchanged(f"a tile has more than {MAX_SIDE} rows", obstacles)
    # The first try finds how much shared memory the consumers take for themselves.
    room = shared_bytes - memory_bytes(_both_sides(Consumer(program, groups, rings)).body, Space.SHARED)
    box_bytes = allot(list(rings.values()), room - 2 * BOX_ALIGNMENT)
    if box_bytes is None:
        return unchanged("the factors do not fit in shared memory", obstacles)
    consumer = Consumer(program, groups, rings)
    lowered = _both_sides(consumer)
    # Threads of uneven length are better dealt out by the hardware.
    pipeline = Pipeline(list(rings.values()), box_bytes, list(consumer.instructions), _is_even(program))
    return Lowered(lowered, pipeline, obstacles)


def _is_even(program: Program) -> bool:
    varying = Divergence(program, lambda value: isinstance(value, Position))
    return not any(loop in varying for loop in walk(program.body) if isinstance(loop, For | Loop))


def _may_split(program: Program) -> bool:
    """Whether one thread could end, or take its own way, and leave the others waiting."""
    instrs, written = list(instructions(program.body)), written_arrays(program.body)
    checks = [instr for instr in instrs if instr.op is ops.CHECK]
    is_watched = any(
        isinstance(s, Loop) or (isinstance(s, For) and s.index.dtype.bits > 32) for s in walk(program.body)
    )
    sees_writes = any(instr.op is ops.LOAD and not instr.shape and instr.buffer in written for instr in instrs)
    return sees_writes or any(check.shape or is_watched for check in checks)


def _both_sides(consumer: Consumer) -> Program:
    b, program, rings, threads = consumer.b, consumer.program, consumer.rings, consumer.threads + _WARPGROUP
    thread = Index(b, position(Id.LOCAL, 0, u32, (threads,)))
    with b.when(thread.equals(0)):
        base = Index(b, value_of(b, u32, "kp_boxes(kp_shared)"))
        for ring in rings.values():
            for offset in range(ring.signals, ring.signals + 16 * ring.stages, 16):
                step(b, f"kp_open_signal({{0}}, {_WARPGROUP})", base + offset)
                step(b, f"kp_open_signal({{0}}, {4 * consumer.groups})", base + (offset + 8))
        step(b, "kp_publish_signals()")
    b.emit(ops.BARRIER)

    def run(side: Consumer | Producer) -> None:
        if consumer.groups in _REGISTERS:
            step(b, f"kp_set_registers<{_REGISTERS[consumer.groups][side is not consumer]}, {side is consumer:d}>()")
        side.cursors = {load: Cursor(b, ring) for load, ring in rings.items()}
        with _each_thread_of_the_grid(side):
            side.block(program.body)

    with b.when(thread < consumer.threads) as sides:
        step(b, "const u32 kp_warpgroup = kp_find_warpgroup()")
        run(consumer)
    with b.inside(sides.otherwise):
        step(b, "kp_Copier kp_copier")
        run(Producer(program, b, has_few_registers=consumer.groups in _REGISTERS))
    grid = (*program.grid, const(i32, threads))
    return replace(program, body=b.block, grid=grid, workgroup=(threads,), hardware_threads=threads)


@contextmanager
def _each_thread_of_the_grid(copy: Rewriter) -> Iterator[None]:
    """A loop over this workgroup's share of the grid."""
    b, program = copy.b, copy.program
    grid = [Index(b, b.cast(length, u32)) for length in program.grid]
    first, stride = Index(b, position(Id.GROUP, 0, u32, (1,))), Index(b, value_of(b, u32, "gridDim.x"))
    total = math.prod(grid[1:], start=grid[0])
    with b.counting(((total - first - 1) // stride + 1).value, "turn") as loop:
        number, indices = Index(b, loop.index) * stride + first, []
        if len(grid) > 1:
            number, within = number // (grid[-2] * grid[-1]), number % (grid[-2] * grid[-1])
            band = _BAND if _is_even(program) else (grid[-2] - 1) // (grid[-2] // _UNEVEN_BAND).max(1) + 1
            top, within = within // (grid[-1] * band) * band, within % (grid[-1] * band)
            height = (grid[-2] - top).min(band)
            indices = [top + within % height, within // height]
        for axis, index in enumerate([number, *indices][-len(grid) :]):
            copy.values[position(Id.GLOBAL, axis, i32, None)] = b.cast(index.value, i32)
        yield
