"""Decides how to vectorise a kernel before any of it is emitted: what is uniform, and how many lanes to use."""

from __future__ import annotations

from collections.abc import Iterator

from kernelpy.analysis.effects import use_counts, writes_that_only_the_loop_reads
from kernelpy.analysis.uniformity import Divergence, is_private
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.parts import compile_cost
from kernelpy.backends.cpu.polling import LongLoops
from kernelpy.backends.cpu.scheduling.schedule import ALONG_LANES, TAKE_TURNS, is_along_lanes
from kernelpy.backends.cpu.scheduling.widths import default_width
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, For, Id, Instr, Position, Program, Value, constants
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import all_blocks, instructions, loops, operands, walk

# A longer body is compiled once, with masks, and outside the loop over units: what LLVM spends on a
# loop grows faster than the loop does, and a call for each unit is cheap beside such a body.
_MAX_SHORT_COST = 600


class Plan:
    def __init__(self, program: Program, machine: Machine, axis: int | None, width: int | None = None) -> None:
        """The lanes are threads along `axis`; or, without one, the iterations of the loops that are marked for that."""
        self.program, self.machine, self.axis = program, machine, axis
        self.threads_are_lanes = axis is not None
        self.uses = use_counts(program.body)
        self.indices = _feeding_addresses(program.body)
        # What a workgroup keeps across a barrier must be at hand, so it has no recipes.
        self.looped = (
            set() if program.workgroup else {i for loop in loops(program.body) for i in instructions(loop.body)}
        )
        self.unmasked_writes = set(writes_that_only_the_loop_reads(program.body))
        self._spread = {loop.index for loop in loops(program.body) if isinstance(loop, For) and is_along_lanes(loop)}
        self.divergence = Divergence(program, self._differs_between_lanes, unmasked=self.unmasked_writes)
        self.needed_before = {
            check: values for block in all_blocks(program.body) for check, values in _needed_before_checks(block)
        }
        self.width = width or self._choose_width()
        self.long_loops = LongLoops(program)
        self.is_long = compile_cost(program.body) > _MAX_SHORT_COST

    def _differs_between_lanes(self, value: Value) -> bool:
        if not self.threads_are_lanes:
            return value in self._spread
        if not isinstance(value, Position):
            return is_private(value) or (isinstance(value, Instr) and value.op is TAKE_TURNS)
        workgroup = self.program.workgroup
        return value.axis == self.axis and value.id is not Id.GROUP and (workgroup is None or workgroup[-1] > 1)

    def _choose_width(self) -> int:
        if self.threads_are_lanes:
            return default_width(self.program, self.divergence, self.machine)
        marks = (instr for instr in instructions(self.program.body) if instr.op is ALONG_LANES)
        return next((constants(mark.args)[0] for mark in marks), 1)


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
