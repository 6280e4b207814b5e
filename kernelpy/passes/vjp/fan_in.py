"""Bounds the number of terms in the gradient of one element, which is the number of times that it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from kernelpy.analysis.dependences import Dependences
from kernelpy.analysis.effects import trip_count
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Const, For, Id, Instr, Loop, Param, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import blocks, walk

FEW_TERMS = 4096  # a sum of so many in f32 errs by 6e-5 at worst, and usually by 1e-6
_SHORT_LOOP = 64  # the counter of such a loop is treated as a constant offset, as `k` is in `x[i + k]`

Loops = tuple[For | Loop, ...]
Iterations = Callable[[For | Loop], float]  # the most that a loop makes


def with_loops(block: Block, loops: Loops = ()) -> Iterator[tuple[Instr, Loops]]:
    """Each instruction, with the loops around it."""
    for statement in block:
        if isinstance(statement, Instr):
            yield statement, loops
        for inner in blocks(statement):
            yield from with_loops(inner, (*loops, statement) if isinstance(statement, For | Loop) else loops)


def most_iterations(loop: For | Loop) -> float:
    count = trip_count(loop)
    return math.inf if count is None else max(count, 1)


class FanIn:
    def __init__(
        self,
        program: Program,
        dependences: Dependences,
        over_tiles: Collection[For] = (),
        iterations: Iterations = most_iterations,
    ) -> None:
        """Each iteration of a loop in `over_tiles` is known to touch another element."""
        self._dependences, self._iterations = dependences, iterations
        self._extents = {loop.index: most_iterations(loop) for loop in over_tiles}
        self._steps = {loop.index: loop.step for loop in walk(program.body) if isinstance(loop, For)}
        self._loops = {instr: [x for x in loops if x not in over_tiles] for instr, loops in with_loops(program.body)}
        self._positions = program.positions(Id.GLOBAL)
        self._fixed: set[Value] = set()  # computed from the arguments and the counters of short loops
        for instr, loops in self._loops.items():
            self._fixed.update(x.index for x in loops if isinstance(x, For) and most_iterations(x) <= _SHORT_LOOP)
            if instr.op.effect is Effect.NONE and all(map(self._is_fixed, instr.args)):
                self._fixed.add(instr)

    def most_threads(self, loads: Sequence[Instr]) -> float:
        """The largest grid on which these loads surely read each element only a few times."""
        in_a_thread, threads = zip(*map(self._reads, loads), strict=True)
        if self._dependences.are_private(loads):
            return math.inf if sum(in_a_thread) <= FEW_TERMS else 0
        if sum(a * b for a, b in zip(in_a_thread, threads, strict=True)) <= FEW_TERMS:
            return math.inf
        return int(FEW_TERMS / sum(in_a_thread))

    def _reads(self, load: Instr) -> tuple[float, float]:
        """How often one thread may read an element here, and how many threads may."""
        if self._dependences.are_accessed_once([load]):
            return 1, 1
        choices = dict(map(self._source, load.args))
        in_a_thread = math.prod(
            min(most_iterations(loop), choices[loop.index])
            if isinstance(loop, For) and loop.index in choices
            else self._iterations(loop)
            for loop in self._loops[load]
        )
        return in_a_thread, math.prod(choices.get(each, math.inf) for each in self._positions)

    def _is_fixed(self, value: Value) -> bool:
        return isinstance(value, Const | Param) or value in self._fixed

    def _source(self, index: Value) -> tuple[Value, float]:
        """The value that an index follows, and how many of its values give one index: `(i, 2)` for `i // 2 + 1`."""
        if isinstance(index, Instr) and index.op is ops.ADD and index.args[0] in self._extents:
            source, choices = self._source(origin := index.args[1])
            return source, choices * math.ceil(self._extents[index.args[0]] / self._spacing(origin))
        varying = [arg for arg in index.args if not self._is_fixed(arg)] if isinstance(index, Instr) else []
        if not isinstance(index, Instr) or len(varying) != 1:
            return index, 1
        source, choices = self._source(varying[0])
        return source, choices * _inputs_for_a_result(index)

    def _spacing(self, origin: Value) -> int:
        """Of the tiles that start there."""
        step = origin.args[1] if isinstance(origin, Instr) and origin.op is ops.MUL else self._steps.get(origin)
        return max(abs(step.value), 1) if isinstance(step, Const) else 1


def _inputs_for_a_result(instr: Instr) -> float:
    """How many values of an instruction's one varying operand can give the same result."""
    op, first, last = instr.op, instr.args[0], instr.args[-1]
    constant = abs(last.value) if isinstance(last, Const) else 0
    if op in (ops.ADD, ops.SUB, ops.NEG) or (op is ops.MUL and constant):
        return 1
    if op is ops.CAST and first.dtype.is_integer and instr.dtype.bits >= 32:
        return 1
    if op is ops.WRAP:
        return 2
    if op in (ops.FLOORDIV, ops.QUOT) and constant:
        return 2 * constant  # a quotient that truncates gives 0 from both sides
    if op in (ops.SHR, ops.SHR_WRAPPING) and 0 < constant < 32:
        return float(2**constant)
    return math.inf
