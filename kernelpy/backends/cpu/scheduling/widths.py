"""How many lanes a vector of threads has."""

from __future__ import annotations

import math
from collections.abc import Iterator

from kernelpy.analysis.slopes import Slopes
from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.subgroups import EXCHANGES
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, For, Instr, Loop, Program, Space, Value
from kernelpy.ir.traversal import instructions, loops, walk
from kernelpy.ir.types import f64

MAX_WIDTH = 64  # a mask fits one integer register
_MAX_STREAMS = 8  # more rows than this, walked together, evict each other from the first-level cache


def default_width(program: Program, divergence: Divergence, machine: Machine) -> int:
    """Several hardware vectors at once, so that the processor has independent work while it waits."""
    body = program.body
    if program.is_lockstep:
        return math.prod(program.workgroup or ())
    if any(instr.op in EXCHANGES for instr in instructions(body)):
        return ops.SUBGROUP_SIZE
    varying = [instr for instr in instructions(body) if instr in divergence]
    # A float that is widened only to be added atomically is not worth half the lanes.
    has_f64 = any(instr.dtype is f64 and instr.op not in (ops.CAST, ops.ATOMIC_ADD) for instr in varying)
    native = machine.vector_bits // (64 if has_f64 else 32)
    carried = max((_cells_carried(s, divergence) for s in loops(body)), default=0)
    # A loop-carried dependence gains most from more vectors, as long as its cells still fit the registers.
    vectors = 4 if 0 < 4 * carried <= machine.vector_registers // 2 else 2
    if not program.workgroup and carried > 1.5 * machine.vector_registers:
        vectors = 1  # so many cells are work enough, and a second vector would only double the spills and the code
    # Each vector of a workgroup makes its own pass over the rows, and only the first pass overlaps their fetching.
    streams_rows = any(i.op is ops.LOAD and i in divergence for i in _accesses_in_loops(body, Space.GLOBAL))
    if program.workgroup and streams_rows and 0 < carried < machine.vector_registers // (2 * vectors):
        vectors *= 2
    width = min(MAX_WIDTH, native * vectors)
    if _loops_over_scattered_memory(body, divergence) and not _works_in_shared_memory(body):
        width = min(width, _MAX_STREAMS)
    if program.workgroup is not None:
        width = min(width, 1 << (program.workgroup[-1] - 1).bit_length())
    return width


def lanes_in_a_register(body: Block, slopes: Slopes, machine: Machine) -> int:
    """Of the widest data. A regular index does not count, since it stays a scalar."""
    data = (instr.dtype.bits for instr in instructions(body) if slopes.of(instr) is None)
    return machine.vector_bits // max([16, *data])


def _cells_carried(loop: For | Loop, divergence: Divergence) -> int:
    writes = (s for s in loop.body if isinstance(s, Instr) and s.op is ops.WRITE)
    return len({write.cell for write in writes if write.cell in divergence})


def _loops_over_scattered_memory(body: Block, divergence: Divergence) -> bool:
    """Whether each lane walks its own part of an array: a row, or a stretch whose start it has loaded."""
    far_apart: set[Value] = set()
    for statement in walk(body):
        if isinstance(statement, For) and statement.start in far_apart:
            far_apart.add(statement.index)
        elif isinstance(statement, Instr) and statement in divergence:
            is_scaled = statement.op is ops.MUL and not isinstance(statement.args[1], Const)
            if is_scaled or statement.op is ops.LOAD or not far_apart.isdisjoint(statement.args):
                far_apart.add(statement)
    return any(instr.args[0] in far_apart for instr in _accesses_in_loops(body, Space.GLOBAL))


def _works_in_shared_memory(body: Block) -> bool:
    """Whether its loops do far more there than copy the rows in and out."""
    shared, others = (len(set(_accesses_in_loops(body, space))) for space in (Space.SHARED, Space.GLOBAL))
    return shared > 1.5 * others


def _accesses_in_loops(body: Block, space: Space) -> Iterator[Instr]:
    looped = (instr for loop in loops(body) for instr in instructions(loop.body))
    return (instr for instr in looped if isinstance(instr.target, Buffer) and instr.target.space is space)
