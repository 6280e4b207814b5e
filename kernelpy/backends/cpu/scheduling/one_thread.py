"""Schedules the loops of a thread that runs alone: each is scalar code, or has the lanes along it."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.scheduling.costs import FLOAT_LATENCY, ByNest, Costs
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.loop_lanes import reductions, spread_loops
from kernelpy.backends.cpu.scheduling.schedule import is_rare
from kernelpy.backends.cpu.scheduling.widths import lanes_in_a_register
from kernelpy.ir.nodes import Block, For, If, Loop, Program
from kernelpy.ir.traversal import blocks

_LEAST_ITERATIONS = 6
_LONG = 16  # vectors, which is enough to use two registers at a time
_LOOP_OVERHEAD = 8  # cycles, for the masked end and the reduction


class OneThread:
    def __init__(
        self, program: Program, within: Sequence[Block], example: Example, machine: Machine, *, is_eager: bool
    ) -> None:
        """It considers the loops in the blocks `within`. If it is eager, they get lanes wherever that is legal."""
        self._program, self._example, self._machine, self._is_eager = program, example, machine, is_eager
        self._costs = Costs(Slopes(program, (), of_threads=False), 1, example, machine)
        self.scalar_costs = self._costs.by_nest(program.body)
        self._widths: dict[For, int] = {}
        for block in within:
            self._choose(block)
        self.costs: ByNest = self._costs.by_nest(program.body)

    @property
    def has_lanes(self) -> bool:
        return bool(self._widths)

    def program(self) -> Program:
        if not self._widths:
            return self._program
        return spread_loops(self._program, self._widths, min(self._widths.values()))

    def _choose(self, block: Block) -> None:
        """Inner loops first, so that an outer one has the lanes only if it does better with them."""
        for statement in block:
            if isinstance(statement, If | For | Loop):
                before = set(self._widths)
                for inner in blocks(statement):
                    if not is_rare(inner):
                        self._choose(inner)
                if isinstance(statement, For) and self._take_if_cheaper(statement):
                    self._widths = {loop: n for loop, n in self._widths.items() if loop in before or loop is statement}

    def _take_if_cheaper(self, loop: For) -> bool:
        iterations = self._example.likely_iterations(loop)
        if (iterations < _LEAST_ITERATIONS and not self._is_eager) or (carried := reductions(loop)) is None:
            return False
        slopes = Slopes(self._program, {loop.index}, of_threads=False)
        width = lanes_in_a_register(loop.body, slopes, self._machine)
        width *= 2 if iterations >= _LONG * width else 1
        each = Costs(slopes, width, self._example, self._machine).block(loop.body)
        in_order = sum(reduction.is_ordered(cell.dtype) for cell, reduction in carried.items())
        each = max(each + in_order * width / 2, FLOAT_LATENCY * width * bool(in_order))
        cost = -(-iterations // width) * each + _LOOP_OVERHEAD
        if cost >= 0.8 * self._costs.loop(loop) and not self._is_eager:
            return False
        self._costs.known[loop], self._widths[loop] = cost, width
        return True
