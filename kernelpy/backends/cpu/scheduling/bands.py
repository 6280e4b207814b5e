"""Cuts the grid into *bands* of rows. A vector of threads runs down its band, before the next vector along the row.

    out[i, j] = x[j, i]   ->   for j in range(first, first + rows): out[i, j] = x[j, i]

That pays where the rows share data, or where one array lies along the rows of the grid and another across them. In
both cases `staging` then finds rows of an array that the new loop walks, and transposes them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelpy.analysis.slopes import Slopes
from kernelpy.backends.cpu.records import MAX_STRIDE
from kernelpy.backends.cpu.scheduling.axes import Axes, executions, loop_over_axis
from kernelpy.backends.cpu.scheduling.example import SMALL, Example
from kernelpy.backends.cpu.scheduling.interior import split_interior
from kernelpy.backends.cpu.scheduling.schedule import Band
from kernelpy.backends.cpu.work import work_per_thread
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Id, Param, Program, Space
from kernelpy.ir.traversal import instructions, loops

_MOST_SHARING = 64
_CROSSING_ROWS = 1024  # so that the processor sees streams in the arrays that lie across the rows
_CROSSING_WORK = 500  # of a thread, which hides one access that misses the cache
_STORE = 0.9  # a transposed store is a little faster than a transposed load
_FUZZED_ROWS = 20  # more than one block of a transposition, and less than most grids


def with_bands(program: Program, axes: Axes, example: Example, cores: int) -> Axes:
    """The same axes, if bands would not pay."""
    if len(axes.order) < 2:
        return axes
    if rows := _rows_that_share(program, axes, example, cores):
        return replace(axes, band_rows=rows)
    return _crossing(program, axes, example) or axes


def short_bands(axes: Axes, example: Example) -> Iterator[Axes]:
    """For the fuzzer: short bands, with the lanes along either of the last two axes."""
    last = axes.order[-2:]
    if len(last) == 2 and all(example.grid[axis] > 1 and axis not in axes.short for axis in last):
        across, along = last if sum(example.grid) % 2 else last[::-1]
        yield _banded(axes, across, along, _FUZZED_ROWS)


def _banded(axes: Axes, across: int, along: int, rows: int) -> Axes:
    others = (axis for axis in axes.order if axis not in (across, along))
    return replace(axes, order=(*others, across, along), band_rows=rows)


def _rows_that_share(program: Program, axes: Axes, example: Example, cores: int) -> int:
    """How many are to walk the same rows of an array together, as in `b[j, k]` for every `i`."""
    if axes.order[-2] in axes.short:
        return 0
    along, across = (Slopes.across_threads(program, axis) for axis in axes.order[:-3:-1])
    looped = (instr for loop in loops(program.body) for instr in instructions(loop.body) if instr.op is ops.LOAD)
    if not any(along.stride(load) is None and load not in across for load in looped):
        return 0
    count = min(_MOST_SHARING, example.grid[axes.order[-2]], example.threads // (_MOST_SHARING * cores))
    return 1 << count.bit_length() - 1 if count >= 4 else 0


def _crossing(program: Program, axes: Axes, example: Example) -> Axes | None:
    """Bands across the lanes' axis and another, if some accesses are near along each and far along the other."""
    accesses = [
        (instr, times * (1 if instr.op is ops.LOAD else _STORE))
        for instr, times in executions(program.body, example)
        if isinstance(instr.target, Buffer) and instr.target.space is Space.GLOBAL
    ]
    lanes = axes.order[-1]
    strides = {}
    for axis in (axis for axis in axes.order if example.grid[axis] >= SMALL and axis not in axes.short):
        slopes = Slopes(program, {program.positions(Id.GLOBAL)[axis]}, example.estimate)
        strides[axis] = [abs(slopes.stride(access) or 0) for access, _ in accesses]

    def crossed(across: int, along: int) -> float:
        """The accesses of a thread that lanes `along` one axis would have to transpose."""
        found = zip(accesses, strides[across], strides[along], strict=True)
        return sum(times for (_, times), near, far in found if 0 < near <= MAX_STRIDE < far)

    if lanes not in strides:
        return None
    other = max(strides, key=lambda axis: crossed(axis, lanes))
    if work_per_thread(program.body, example.likely_iterations) >= _CROSSING_WORK * crossed(other, lanes):
        return None
    is_swapped = 0 < crossed(lanes, other) < crossed(other, lanes)
    return _banded(axes, *((lanes, other) if is_swapped else (other, lanes)), _CROSSING_ROWS)


def split_bands(
    general: Program, unrolled: Program, axes: Axes, example: Example
) -> tuple[Program, Program, Band, Example]:
    """Both programs with a loop down the band. The second is only for the interior across the rows."""
    across, along = axes.order[-2:]
    rows = Param(general.grid[across].dtype, slot=-1, is_size=True, name="rows")
    bounds, interior = split_interior(unrolled, across, example, general.positions(Id.GLOBAL)[along])
    general, interior = (loop_over_axis(each, across, axes.band_rows, rows) for each in (general, interior))
    return general, interior, Band(axes.band_rows, rows, bounds), example.with_length(general, rows, axes.band_rows)
