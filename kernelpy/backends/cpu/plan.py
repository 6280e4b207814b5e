"""Decides how to vectorise a kernel before any of it is emitted: what is uniform, and how many lanes to use."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from kernelpy.analysis.effects import buffers, trip_count, use_counts
from kernelpy.analysis.uniformity import Divergence, is_private
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.polling import LongLoops
from kernelpy.backends.cpu.subgroups import EXCHANGES
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, For, Id, Instr, Loop, Position, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import all_blocks, blocks, instructions, loops, operands, walk
from kernelpy.ir.types import f64

_MAX_WIDTH = 64  # a mask fits one integer register
_MAX_STREAMS = 8  # more rows than this, walked together, evict each other from the first-level cache
_MAX_COST_PER_GATHER = 2  # with more arithmetic than this, vectors are faster than scalar code
# A longer body is compiled once, with masks, and outside the loop over units: what LLVM spends on a
# loop grows faster than the loop does, and a call for each unit is cheap beside such a body.
_MAX_SHORT_COST = 600
# A block that is longer still is cut into functions, which pass the values that they share through memory.
_MAX_WHOLE_COST = 5000
_PART_COST = 400
_ACCESS_COST = 4  # of an access, a check, a branch or a loop, where arithmetic costs 1


class Plan:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program = program
        self.machine = machine
        self.uses = use_counts(program.body)
        self.indices = _feeding_addresses(program.body)
        self.divergence = Divergence(program, self._differs_between_lanes)
        self.is_scalar = self._is_gather_bound()
        if self.is_scalar:
            self.divergence = Divergence(program, lambda _: False)
        self.unmasked_writes = set(_writes_that_only_the_loop_reads(program.body))
        self.needed_before = {
            check: values for block in all_blocks(program.body) for check, values in _needed_before_checks(block)
        }
        self.width = self._choose_width()
        self.long_loops = LongLoops(program)
        self.is_long = _compile_cost(program.body) > _MAX_SHORT_COST

    def runs_along_lanes(self, position: Position) -> bool:
        workgroup = self.program.workgroup
        is_last = position.axis == len(self.program.grid) - 1
        return is_last and position.id is not Id.GROUP and (workgroup is None or workgroup[-1] > 1)

    def _differs_between_lanes(self, value: Value) -> bool:
        return self.runs_along_lanes(value) if isinstance(value, Position) else is_private(value)

    def _is_gather_bound(self) -> bool:
        """Whether it is like a sparse product. A gather is no faster than its loads, and lanes wait for long rows."""
        body = self.program.body
        if self.program.workgroup or buffers(body, Space.LOCAL) or any(map(is_private, instructions(body))):
            return False
        if not loops(body) or not all(isinstance(s, For) and self._is_gathered(s.start) for s in loops(body)):
            return False
        gathers = {instr for loop in loops(body) for instr in instructions(loop.body) if self._is_gathered(instr)}
        arithmetic = (i for i in instructions(body) if i.op.effect is Effect.NONE and i not in self.indices)
        return sum(instr.op.cost for instr in arithmetic) <= _MAX_COST_PER_GATHER * len(gathers)

    def _is_gathered(self, value: Value) -> bool:
        while isinstance(value, Instr) and value.op is ops.CAST:
            value = value.args[0]
        return isinstance(value, Instr) and value.op is ops.LOAD and value in self.divergence

    def _streams_rows_in_a_workgroup(self) -> bool:
        accesses = _global_accesses_in_loops(self.program.body)
        return bool(self.program.workgroup) and any(i.op is ops.LOAD and i in self.divergence for i in accesses)

    def _choose_width(self) -> int:
        """Several hardware vectors at once, so that the processor has independent work while it waits."""
        if self.is_scalar:
            return 1
        if self.program.is_lockstep:
            return math.prod(self.program.workgroup or ())
        body = self.program.body
        if any(instr.op in EXCHANGES for instr in instructions(body)):
            return ops.SUBGROUP_SIZE
        varying = [instr for instr in instructions(body) if instr in self.divergence]
        # A float that is widened only to be added atomically is not worth half the lanes.
        has_f64 = any(instr.dtype is f64 and instr.op not in (ops.CAST, ops.ATOMIC_ADD) for instr in varying)
        native = self.machine.vector_bits // (64 if has_f64 else 32)
        carried = max((_cells_carried(s, self.divergence) for s in loops(body)), default=0)
        # A loop-carried dependence gains most from more vectors, as long as its cells still fit the registers.
        vectors = 4 if 0 < 4 * carried <= self.machine.vector_registers // 2 else 2
        # Each vector of a workgroup makes its own pass over the rows, and only the first pass overlaps their fetching.
        if self._streams_rows_in_a_workgroup() and 0 < carried < self.machine.vector_registers // (2 * vectors):
            vectors *= 2
        width = min(_MAX_WIDTH, native * vectors)
        if _loops_over_scattered_memory(body, self.divergence):
            width = min(width, _MAX_STREAMS)
        if self.program.workgroup is not None:
            width = min(width, 1 << (self.program.workgroup[-1] - 1).bit_length())
        return width


def work_per_thread(block: Block) -> float:
    """Roughly how many additions a thread's work is worth; infinite if a loop's length is unknown."""
    total = 0.0
    for statement in block:
        if isinstance(statement, Instr):
            total += statement.op.cost
        else:
            iterations = trip_count(statement) if isinstance(statement, For | Loop) else 1
            total += math.inf if iterations is None else iterations * sum(map(work_per_thread, blocks(statement)))
    return total


def parts_of(block: Block) -> list[Block]:
    """`block` whole, or cut into the parts that LLVM is to compile apart."""
    costs = [_compile_cost([statement]) for statement in block]
    # One long statement has its own blocks cut, which is enough if there is little beside it.
    if sum(costs) < _MAX_WHOLE_COST or sum(costs) - max(costs) < _PART_COST:
        return [block]
    parts: list[Block] = []
    room = 0
    for statement, cost in zip(block, costs, strict=True):
        if room <= 0:
            parts.append([])
            room = _PART_COST
        parts[-1].append(statement)
        is_cell = isinstance(statement, Instr) and statement.op.effect is Effect.CELL
        room -= _ACCESS_COST if is_cell else cost  # a cell that parts share is in memory
    return parts


def _compile_cost(block: Block) -> int:
    cheap = Effect.NONE, Effect.CELL
    return sum(1 if isinstance(s, Instr) and s.op.effect in cheap else _ACCESS_COST for s in walk(block))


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
    return any(instr.args[0] in far_apart for instr in _global_accesses_in_loops(body))


def _global_accesses_in_loops(body: Block) -> Iterator[Instr]:
    looped = (instr for loop in loops(body) for instr in instructions(loop.body))
    return (instr for instr in looped if isinstance(instr.target, Buffer) and instr.target.space is Space.GLOBAL)


def _feeding_addresses(body: Block) -> set[Value]:
    """The values that offsets and checks are computed from."""
    wanted: set[Value] = set()
    for statement in reversed(list(walk(body))):
        if isinstance(statement, For) and statement.index in wanted:
            wanted.add(statement.start)
        elif isinstance(statement, Instr):
            if isinstance(statement.target, Buffer) or statement.op is ops.CHECK:
                wanted.add(statement.args[0])
            elif statement in wanted and statement.op.effect is Effect.NONE:
                wanted.update(statement.args)
    return wanted


def _writes_that_only_the_loop_reads(body: Block) -> list[Instr]:
    """These writes need no mask, since a lane that has left the loop never reads them. That shortens its latency."""
    reads = _reads(body)
    found = []
    for block in all_blocks(body):
        declared = {s.cell for s in block if isinstance(s, Instr) and s.op is ops.DECLARE}
        for loop in (s for s in block if isinstance(s, For | Loop)):
            inside = _reads(loop.body)
            writes = (s for s in loop.body if isinstance(s, Instr) and s.op is ops.WRITE)
            found += [write for write in writes if write.cell in declared and inside[write.cell] == reads[write.cell]]
    return found


def _needed_before_checks(block: Block) -> Iterator[tuple[Instr, list[Instr]]]:
    """For each check, the values that were computed since the last one and are used after it.

    The path that fails does not need them, so LLVM would put off all arithmetic until the last check,
    and spill every load on the way.
    """
    last_use = {value: time for time, outer in enumerate(block) for s in walk([outer]) for value in operands(s)}
    recent: list[Instr] = []
    for time, instr in enumerate(block):
        if isinstance(instr, Instr) and instr.op is ops.CHECK:
            yield instr, [value for value in recent if last_use.get(value, 0) > time]
            recent = []
        elif isinstance(instr, Instr) and instr.op.effect is Effect.NONE:
            recent.append(instr)


def _reads(block: Block) -> Counter[object]:
    return Counter(instr.cell for instr in instructions(block) if instr.op is ops.READ)
