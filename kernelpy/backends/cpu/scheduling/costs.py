"""Estimates the cycles that a program takes on one core, well enough to rank schedules that differ severalfold.

It knows nothing of caches. Where two schedules come close, `trials` times them.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from kernelpy.analysis.effects import buffers, elements_moved, written_cells
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.local_arrays import is_searched
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.records import MAX_STRIDE
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.schedule import COPY_ROW, is_rare
from kernelpy.backends.cpu.transposing import block_length
from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, For, If, Instr, Loop, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions, loops

# In cycles.
_SCALAR_OP, _VECTOR_OP = 0.3, 0.5  # for each addition in an op's cost
_SCALAR_DIVISION, _VECTOR_DIVISION = 4, 8
_BRANCH = 3  # on data, which is sometimes mispredicted
_LANE = 1.5  # to gather one element, or to move one record
_UPDATE = 3  # of one element, in memory that no other worker uses
FLOAT_LATENCY, _DIVISION_LATENCY = 3, 14
# A loop whose lanes leave apart runs this many times their mean.
_IDLE_LANES = {For: 1.7, Loop: 2.5}
_GUARDED_LOOP = 0.2  # a test of data before a loop is there to skip it, and lets about this share through

ByNest = dict[Location | None, float]  # by where each outermost loop is; and under None, all the rest


class Costs:
    """Of one vector of this width, whose lanes `slopes` describes."""

    def __init__(self, slopes: Slopes, width: int, example: Example, machine: Machine) -> None:
        self.slopes, self.width, self.example, self.machine = slopes, width, example, machine
        self.known: dict[For | Loop, float] = {}  # the loops whose lanes are their own iterations

    def by_nest(self, body: Block) -> ByNest:
        nests: ByNest = defaultdict(float)
        nests[None] += self.block(body, nests)
        return nests

    def block(self, block: Block, nests: ByNest | None = None) -> float:
        """With `nests`, the loops go there and not into the result."""
        total = sum(map(self._access, _distinct_accesses(block, self.slopes)))
        for statement in block:
            if isinstance(statement, Instr):
                total += 0 if isinstance(statement.target, Buffer) else self._arithmetic(statement)
            elif isinstance(statement, If):
                total += self._branch(statement, nests)
            elif isinstance(statement, For | Loop) and nests is not None:
                nests[statement.where] += self.loop(statement)
            elif isinstance(statement, For | Loop):
                total += self.loop(statement)
        return total

    def loop(self, loop: For | Loop) -> float:
        if loop in self.known:
            return self.known[loop]
        is_ragged = loop in self.slopes.divergence and self.example.iterations(loop) is None
        iterations = self.example.likely_iterations(loop) * (_IDLE_LANES[type(loop)] if is_ragged else 1)
        return iterations * max(self.block(loop.body) + 2 * _SCALAR_OP, _latency(loop))

    def _branch(self, branch: If, nests: ByNest | None) -> float:
        if is_rare(branch.otherwise):
            return self.block(branch.then, nests)
        both = self.block(branch.then, nests) + self.block(branch.otherwise, nests)
        if branch in self.slopes.divergence:
            return _BRANCH + both
        is_predictable = self.example.estimate(branch.condition) is not None
        share = _GUARDED_LOOP if loops([branch]) and not is_predictable else 0.5 if branch.otherwise else 0.8
        return (_SCALAR_OP if is_predictable else _BRANCH) + both * share

    def _registers(self, bits: int) -> int:
        return max(1, self.width * bits // self.machine.vector_bits)

    def _arithmetic(self, instr: Instr) -> float:
        op = instr.op
        is_division = op in (ops.DIV, ops.SQRT)
        by_constant = op in (ops.FLOORDIV, ops.MOD) and isinstance(instr.args[1], Const) and instr.dtype.is_integer
        additions = 0 if op is ops.UNPACK else 4 if by_constant else op.cost
        if instr not in self.slopes or self.slopes.of(instr) is not None:
            return _SCALAR_DIVISION if is_division else _SCALAR_OP * additions
        registers = self._registers(max(x.dtype.bits for x in (instr, *instr.args[-1:])))
        return registers * (_VECTOR_DIVISION if is_division else _VECTOR_OP * additions)

    def _copy(self, copy: Instr) -> float:
        first, stop = (place for place in copy.args[-2:] if isinstance(place, Instr))
        ends = (map(self.example.estimate, ends) for ends in zip(first.indices, stop.indices, strict=True))
        local = next(array for array in (copy.buffer, first.buffer) if array.space is Space.LOCAL)
        count = max((b - a for a, b in ends if a is not None and b is not None), default=0) or local.size
        block = block_length(self.width, local.dtype.itemsize, self.machine)
        return count * (
            _LANE * self.width / block + self._registers(local.dtype.bits) * (2 + math.log2(block)) * _VECTOR_OP
        )

    def _access(self, counted: tuple[Instr, int]) -> float:
        access, fields = counted
        array, stride = access.buffer, self.slopes.stride(access)
        registers, is_varying = self._registers(array.dtype.bits), any(x in self.slopes for x in (access, *access.args))
        if access.op in (ops.PLACE, COPY_ROW):
            return 0 if access.op is ops.PLACE else self._copy(access)
        if access.op.effect is Effect.ATOMIC:
            return _UPDATE * (registers + is_varying) if stride in (0, 1) else (_UPDATE + _LANE) * self.width
        if stride == 0 and array.space is Space.GLOBAL:
            return 2 * _SCALAR_OP
        if array.space is Space.LOCAL and stride != 0:
            is_short = is_searched(array.size, array.dtype.itemsize, self.machine)
            return array.size * registers if is_short else _LANE * self.width
        if stride in (-1, 0, 1):
            return registers * 2 * (_VECTOR_OP if is_varying else _SCALAR_OP)
        shuffles = fields * registers * math.log2(fields) * _VECTOR_OP
        if stride is not None and abs(stride) <= MAX_STRIDE:
            return min(registers * abs(stride) * max(1, fields - 1), _LANE * self.width + shuffles)
        is_native = fields > 1 or self.machine.has_access("gather", array.dtype.bits)
        return _LANE * self.width * (1 if is_native else 2) * (1 if access.op.effect is Effect.LOAD else 1.5) + shuffles


def _distinct_accesses(block: Block, slopes: Slopes) -> list[tuple[Instr, int]]:
    """The accesses of a block, with the number of fields in each. Those that will merge into a pack count once."""
    firsts: dict[object, Instr] = {}
    fields: Counter[object] = Counter()
    for access in block:
        if isinstance(access, Instr) and isinstance(array := access.target, Buffer):
            merges = access.op in (ops.LOAD, ops.STORE) and array.space is Space.GLOBAL and len(array.shape) > 1
            merges = merges and isinstance(access.indices[-1], Const) and slopes.stride(access) not in (-1, 0, 1)
            key = (access.op, array, access.indices[:-1]) if merges else access
            firsts.setdefault(key, access)
            fields[key] += elements_moved(access)
    return [(access, fields[key]) for key, access in firsts.items()]


def _latency(loop: For | Loop) -> float:
    """The longest chain from what one iteration leaves to what the next one does."""
    own = {instr.cell for instr in instructions(loop.body) if instr.op is ops.DECLARE}
    carried = {
        *written_cells(loop.body) - own,
        *(a for space in Space for a in buffers(loop.body, space, Effect.STORE)),
    }
    stored_at = {(instr.target, instr.indices) for instr in instructions(loop.body) if instr.op is ops.STORE}
    ready: dict[Value, float] = {}
    longest = 0.0
    for instr in (statement for statement in loop.body if isinstance(statement, Instr)):
        waits = [ready[arg] for arg in instr.args if arg in ready]
        if instr.op in (ops.READ, ops.LOAD) and instr.target in carried:
            if instr.op is ops.READ or (instr.target, instr.indices) not in stored_at:
                ready[instr] = 0
        elif waits and instr.op in (ops.WRITE, ops.STORE):
            longest = max(longest, *waits)
        elif waits:
            slow = _DIVISION_LATENCY if instr.op in (ops.DIV, ops.SQRT) else FLOAT_LATENCY * instr.op.cost
            ready[instr] = max(waits) + (slow if instr.dtype.is_float else instr.op.cost)
    return longest
