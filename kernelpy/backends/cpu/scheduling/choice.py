"""Writes the schedules that could suit a launch, and ranks them.

All of them start from one *interior*: the kernel with its small sizes made constant, its short loops unrolled, and
its clamps and checks taken out. Then the lanes go across the threads, or each thread runs alone, or each loop nest has
its own way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from kernelpy.analysis.effects import buffers
from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.parts import MAX_WHOLE_COST, compile_cost
from kernelpy.backends.cpu.scheduling.axes import Axes, loop_over_short_axes, order_axes
from kernelpy.backends.cpu.scheduling.bands import short_bands, split_bands, with_bands
from kernelpy.backends.cpu.scheduling.comparisons import relax_compared_extrema
from kernelpy.backends.cpu.scheduling.costs import ByNest, Costs
from kernelpy.backends.cpu.scheduling.counters import copy_counters
from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.backends.cpu.scheduling.folding import fold_last_axis
from kernelpy.backends.cpu.scheduling.interior import split_interior, version_loops
from kernelpy.backends.cpu.scheduling.narrowing import is_narrow_load, narrow_integers
from kernelpy.backends.cpu.scheduling.one_thread import OneThread
from kernelpy.backends.cpu.scheduling.schedule import Schedule, Split, is_along_lanes, is_idempotent, takes_turns
from kernelpy.backends.cpu.scheduling.specialising import specialise
from kernelpy.backends.cpu.scheduling.staging import Stages, find_stages, stage_rows
from kernelpy.backends.cpu.scheduling.turns import nests, take_turns
from kernelpy.backends.cpu.scheduling.unrolling import unroll_short_loops
from kernelpy.backends.cpu.scheduling.updates import Estimate, share_updates
from kernelpy.backends.cpu.scheduling.widths import MAX_WIDTH, default_width, lanes_in_a_register
from kernelpy.backends.cpu.scheduling.wrapping import branch_on_wrapping
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Id, If, Instr, Program, Space, is_const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.traversal import instructions, loops, walk
from kernelpy.passes.simplify import clean_up

_CLOSE = 3  # the estimates may be wrong by this factor
_CLEARLY_BETTER = 1.5


def best_schedules(program: Program, example: Example, machine: Machine, cores: int) -> list[Schedule]:
    """The one that is likely to be fastest, and then any others that may be."""
    if suits_the_default(program, example, machine, cores):
        return [Schedule(program)]
    try:
        ranked = sorted(_estimates(program, example, machine, cores), key=lambda estimate: estimate.cycles)
    except RecursionError:  # hoisting a value recurses through all that it is computed from
        return [Schedule(program)]
    best = ranked[0]
    alike = [each for each in ranked if each.schedule.has_one_worker == best.schedule.has_one_worker]
    close = [each for each in alike if each.cycles <= _CLOSE * best.cycles]
    # The best of the other way to share the work stays, however it ranks.
    return [each.schedule for each in (*close, *[each for each in ranked if each not in alike][:1])]


def every_schedule(program: Program, example: Example, machine: Machine) -> list[Schedule]:
    """For the fuzzer: each kind of schedule that is legal, whatever it costs."""
    return [schedule for schedule, _ in _estimates(program, example, machine, 1, is_eager=True)]


def _estimates(
    program: Program, example: Example, machine: Machine, cores: int, *, is_eager: bool = False
) -> Iterator[Estimate]:
    program = clean_up(relax_compared_extrema(specialise(program, example)))
    yield from _on_one_grid(program, example, machine, cores, is_eager)
    program, example, folds = fold_last_axis(program, example)
    if folds:
        for schedule, cycles in _on_one_grid(program, example, machine, cores, is_eager):
            yield Estimate(replace(schedule, folds=folds), cycles)


def _on_one_grid(
    program: Program, example: Example, machine: Machine, cores: int, is_eager: bool
) -> Iterator[Estimate]:
    axes = with_bands(program, order_axes(program, example), example, cores)
    for each in (axes, *short_bands(axes, example)) if is_eager else (axes,):
        yield from _Scheduler(program, each, example, machine, cores, is_eager).estimates()


def suits_the_default(program: Program, example: Example, machine: Machine, cores: int) -> bool:
    """Whether lanes along the last axis are all busy and contiguous, or the kernel is too long to try anything else."""
    if compile_cost(program.body) > MAX_WHOLE_COST:
        return True
    slopes = Slopes(program, {program.positions(Id.GLOBAL)[-1]}, example.estimate)
    for instr in instructions(program.body):
        if isinstance(instr.target, Buffer):
            if instr.op.effect is Effect.ATOMIC or slopes.stride(instr) not in (-1, 0, 1):
                return False
            if is_narrow_load(instr) and instr in slopes:
                return False
        elif _may_mark_an_edge(instr) and any(map(slopes.of, instr.args)):
            return False
    if any(isinstance(s, If) and s in slopes.divergence and loops([s]) for s in walk(program.body)):
        return False
    fills_vectors = example.grid[-1] >= machine.vector_bits // 32
    return fills_vectors and (not loops(program.body) or example.threads >= MAX_WIDTH * cores)


def _loads_fields(program: Program) -> bool:
    """Whether it loads floats as `p[i, 0]` and `p[i, 1]`, whose arithmetic may then fit one short vector."""
    loads = (instr for instr in instructions(program.body) if instr.op is ops.LOAD and instr.dtype.is_float)
    return any(len(load.indices) > 1 and is_const(load.indices[-1], 1) for load in loads)


def _may_mark_an_edge(instr: Instr) -> bool:
    is_comparison = instr.op.rule is Rule.TEST and instr.op is not ops.IN_RANGE
    return is_comparison or instr.op in (ops.WRAP, ops.MIN, ops.MAX, ops.MOD)


class _Scheduler:
    def __init__(
        self, program: Program, axes: Axes, example: Example, machine: Machine, cores: int, is_eager: bool
    ) -> None:
        general = copy_counters(loop_over_short_axes(program, axes))
        unrolled, self.band = unroll_short_loops(general), None
        if axes.band_rows:
            general, unrolled, self.band, example = split_bands(general, unrolled, axes, example)
        self.example, self.machine, self.cores, self.is_eager = example, machine, cores, is_eager
        self.axis = axes.order[-1]
        self.base = Schedule(general, axes=axes.order, factors=tuple(axes.factors.items()))
        self.rows = math.prod(-(-example.grid[axis] // axes.factors.get(axis, 1)) for axis in axes.order[:-1])
        self.bounds, self.interior = split_interior(unrolled, self.axis, example)
        result = self.bounds.body[-1]
        assert isinstance(result, Instr)
        first, stop = (example.estimate(end) or 0 for end in result.args)
        self.length, self.interior_length = example.grid[self.axis], max(0, stop - first)

    def estimates(self) -> Iterator[Estimate]:
        versioned = version_loops(self.interior, [self.interior.body], self.example)
        alone = OneThread(versioned, [versioned.body], self.example, self.machine, is_eager=self.is_eager)
        yield from self.one_by_one(versioned, alone.scalar_costs)
        if alone.has_lanes:
            yield from self.one_by_one(alone.program(), alone.costs)
        if self.length > 1:
            yield from self.across_threads(alone)

    def one_by_one(self, interior: Program, costs: ByNest) -> list[Estimate]:
        interior = branch_on_wrapping(interior)
        schedule = replace(self.base, split=Split(self.bounds, interior, True, self.band), threads_are_lanes=False)
        estimates = self.shared_out(schedule, sum(costs.values()) * self.length, self.length)
        if not _loads_fields(interior) or any(map(is_along_lanes, loops(interior.body))):
            return estimates
        return [
            Estimate(replace(schedule, vectorises_fields=True), cycles) for schedule, cycles in estimates
        ] + estimates

    def across_threads(self, alone: OneThread) -> Iterator[Estimate]:
        program = self.interior
        if any(map(is_narrow_load, instructions(program.body))):
            program = clean_up(narrow_integers(program, Slopes.across_threads(program, self.axis)))
        staged, width, has_scalar_edges = self.in_vectors(program)
        costs = Costs(Slopes.across_threads(staged, self.axis), width, self.example, self.machine).by_nest(staged.body)
        edge_cost = sum(alone.scalar_costs.values())
        yield from self.in_lanes(staged, width, has_scalar_edges, sum(costs.values()), edge_cost)

        slower = [
            nest
            for nest in nests(program.body)
            if self.is_eager or costs[nest.where] > _CLEARLY_BETTER * width * alone.costs[nest.where]
            if not buffers(nest.body, Space.LOCAL)  # whose layout is for the lanes
        ]
        for nest in slower:
            costs[nest.where] = width * alone.costs[nest.where]
        if slower and (self.is_eager or _CLEARLY_BETTER * sum(costs.values()) < width * sum(alone.costs.values())):
            mixed = take_turns(program, slower)
            mixed = version_loops(mixed, _turns(mixed), self.example)
            mixed = OneThread(mixed, _turns(mixed), self.example, self.machine, is_eager=self.is_eager).program()
            staged, width, _ = self.in_vectors(mixed, width)
            yield from self.in_lanes(staged, width, True, sum(costs.values()), edge_cost)

    def in_vectors(self, program: Program, width: int | None = None) -> tuple[Program, int, bool]:
        """The program with its rows staged; its width; and whether its edges would be slow in vectors."""
        slopes = Slopes.across_threads(program, self.axis)
        native = lanes_in_a_register(program.body, slopes, self.machine)
        stages = find_stages(program, slopes, self.example, 4 * native)
        accesses = [i for i in instructions(program.body) if isinstance(i.target, Buffer)]
        is_regular = not stages and all(
            slopes.stride(access) in (None, 0) or (slopes.stride(access) in (-1, 1) and access.buffer.dtype.bits >= 32)
            for access in accesses
        )
        width = width or self.fitting(self.ideal_width(program, slopes, stages, native), is_regular)
        staged = clean_up(stage_rows(program, stages, self.example)) if stages else program
        return staged, width, not is_regular

    def ideal_width(self, program: Program, slopes: Slopes, stages: Stages, native: int) -> int:
        if any(stage.offsets for some in stages.values() for stage in some):
            return native  # each lane is a stream for the prefetcher
        if stages:
            return min(MAX_WIDTH, 4 * native)
        return max(
            default_width(program, slopes.divergence, self.machine),
            min(MAX_WIDTH, 2 * native) * (not loops(program.body)),
        )

    def fitting(self, width: int, is_masked: bool) -> int:
        """Narrower, if that is what it takes to fill the lanes and the cores."""
        while width > 2:
            is_half_empty = self.length <= width // 2
            is_short = not is_masked and 8 * self.left_over(width) > self.length
            if not (is_half_empty or is_short or self.rows * -(-self.length // width) < self.cores):
                break
            width //= 2
        return width

    def left_over(self, width: int) -> int:
        """The threads of a row's interior that no whole vector takes."""
        overlaps = self.interior_length >= width and is_idempotent(self.base.general)
        return 0 if overlaps else self.interior_length % width

    def in_lanes(
        self, interior: Program, width: int, has_scalar_edges: bool, each: float, edge_cost: float
    ) -> list[Estimate]:
        schedule = replace(self.base, split=Split(self.bounds, interior, has_scalar_edges, self.band), width=width)
        at_edges = (self.length - self.interior_length + self.left_over(width)) * has_scalar_edges
        vectors = -(-(self.length - at_edges) // width)
        return self.shared_out(schedule, vectors * each + at_edges * edge_cost, -(-self.length // width))

    def shared_out(self, schedule: Schedule, cycles_per_row: float, units_per_row: int) -> list[Estimate]:
        workers = max(1, min(self.cores, self.rows * units_per_row))
        return share_updates(schedule, cycles_per_row * self.rows, workers, self.example)


def _turns(program: Program) -> list[Block]:
    return [statement.then for statement in walk(program.body) if isinstance(statement, If) and takes_turns(statement)]
