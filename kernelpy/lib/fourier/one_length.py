"""Kernels for a GPU that are compiled for the radix of their pass.

A thread holds its butterflies in registers. The first stage reads global memory and the last one writes it, so shared
memory only carries elements from one stage to the next. Neighbouring threads take neighbouring butterflies of a column
where its elements are neighbours in memory, and otherwise neighbouring columns.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.fourier import factors, tables
from kernelpy.lib.fourier.butterflies import Butterfly, butterfly
from kernelpy.lib.fourier.passes import Column, Layout, Numbers, Schedule, Steps, Tables, column_at
from kernelpy.lib.operands import Place
from kernelpy.lib.schedules import ceil_div, next_power_of_two

_STAGE_RADIX = 16  # at most, unless it is a prime
_COLUMNS_BYTES = 64 << 10  # at most, if there are several; more than one workgroup then fits a multiprocessor
_LEAST_THREADS = 128
_LEAST_RUN_BYTES = 32  # that neighbouring threads access together
_RUN_BYTES = 64
_BANK_BYTES = 128  # shared memory serves this much at once
_RECENT_KERNELS = 64


def largest_row(capabilities: kp.Capabilities, dtype: kp.DType) -> int:
    """That one workgroup holds, with room left in its shared memory for padding."""
    return min(capabilities.shared_bytes * 3 // 5 // dtype.itemsize, capabilities.workgroup_threads * _STAGE_RADIX)


def largest_radix(capabilities: kp.Capabilities, dtype: kp.DType) -> int:
    """Of a pass that takes neighbouring columns together."""
    return min(largest_row(capabilities, dtype) * dtype.itemsize, _COLUMNS_BYTES) // _LEAST_RUN_BYTES


class Stage(NamedTuple):
    radix: int
    transform: Butterfly
    span: int
    stride: int  # which is also the number of butterflies in a column
    roots: int  # where its half of the table starts
    gap: int  # follows each `radix * span` outputs, so that neighbouring threads write to different banks

    def padded(self, position: Any) -> Any:
        return position + position // (self.radix * self.span) * self.gap if self.gap else position


def _divide(length: int, least_threads: int) -> tuple[tuple[int, ...], int]:
    """The radices of a column's stages, and the number of threads that leaves the fewest idle in them."""
    if length <= 2 or length < least_threads:
        return (length,), 1
    radices = factors.balanced(length, min(_STAGE_RADIX, max(2, length // least_threads)))
    if len(radices) == 1 and least_threads > 1:  # a short prime; stages of 1 only share out the accesses
        radices = 1, length, 1
    butterflies = [length // radix for radix in radices]
    threads = min(butterflies, key=lambda n: sum(n * ceil_div(count, n) / count for count in butterflies))
    return radices, max(threads, least_threads)


def _stages(radices: tuple[int, ...], roots: int, banks: int) -> tuple[Stage, ...]:
    length, stages = math.prod(radices), []
    for radix, span in factors.with_spans(radices):
        gap = (span - span * radix) % (banks if span > 1 else 2) if span < banks else 0
        stages.append(Stage(radix, butterfly(radix), span, length // radix, roots, gap))
    return tuple(stages)


class Workgroup(NamedTuple):
    threads: int  # for each column
    columns: int
    pitch: int  # of the columns in shared memory
    stages: tuple[Stage, ...]
    inverse_stages: tuple[Stage, ...]  # in reverse order, so the first takes what the last has left in registers

    @staticmethod
    @lru_cache(1024)
    def of(capabilities: kp.Capabilities, layout: Layout, length: int) -> Workgroup:
        itemsize, is_rows = layout.dtype.itemsize, layout.reads_rows and layout.writes_rows
        radices, threads = _divide(length, _LEAST_RUN_BYTES // itemsize if is_rows else 1)
        banks = _BANK_BYTES // itemsize
        both = _stages(radices, 0, banks), _stages(radices[::-1], length, banks)
        padded = max(stage.padded(length - 1) + 1 for stages in both for stage in stages)

        wanted = max(1 if is_rows else _RUN_BYTES // itemsize, next_power_of_two(ceil_div(_LEAST_THREADS, threads)))
        most = min(_COLUMNS_BYTES // itemsize // length, capabilities.shared_bytes // itemsize // (padded + banks))
        columns = min(wanted, next_power_of_two(max(1, most) + 1) // 2)
        threads = ceil_div(threads, ceil_div(threads, capabilities.workgroup_threads // columns))
        # Each column starts in the bank after those that the threads of the one before use at the same time.
        pitch = padded + ((threads if is_rows else max(1, banks // columns)) - padded) % banks
        return Workgroup(threads, columns, pitch, *both)

    # The rest runs in kernels.

    def locate(self, along_rows: bool) -> Any:
        """This thread's column in the workgroup, and its place among the threads of that."""
        thread = kp.u32(kp.local_id())
        return divmod(thread, self.threads) if along_rows else divmod(thread, self.columns)[::-1]

    def butterflies(self, stage: Stage, thread: Any) -> Any:
        """The number of each that this thread computes, and whether it exists. Past the end, the last is repeated."""
        whole, rest = divmod(stage.stride, self.threads)
        found = [(thread + n * self.threads, True) for n in range(whole)]
        extra = thread + whole * self.threads
        return [*found, (min(extra, stage.stride - 1), extra < stage.stride)] if rest else found


def schedule(place: Place, layout: Layout, steps: Steps, numbers: Numbers, given: Tables) -> Schedule:
    group = Workgroup.of(place.capabilities, layout, int(numbers.radix))
    roots = tables.roots_by_stage(tuple(stage.radix for stage in group.stages), layout.dtype, place.device)
    grid = ceil_div(int(numbers.columns), group.columns) * group.columns * group.threads
    has_barrier = len(group.stages) > 1  # between its reads and its writes
    return Schedule(_kernel(group, layout, steps), (grid,), (numbers, given._replace(roots=roots)), has_barrier)


@lru_cache(_RECENT_KERNELS)
def _kernel(group: Workgroup, layout: Layout, steps: Steps) -> kp.Kernel:
    first, last = group.stages[0], (group.inverse_stages if steps.convolves else group.stages)[-1]

    @kp.kernel(workgroup=group.columns * group.threads, checked=False, fast_math=True)
    def fft(source: Any, target: Any, numbers: Numbers, tables: Tables) -> None:
        def column_of(place: Any) -> tuple[Column, Any]:
            number = numbers.columns.dtype(kp.group_id()) * group.columns + place
            return column_at(number, layout, steps, numbers, tables), number < numbers.columns

        memory = kp.shared(group.columns * group.pitch, layout.dtype)
        # A thread may change its column for the last stage, which is how a pass transposes.
        reader, writer = group.locate(layout.reads_rows), group.locate(layout.writes_rows)
        column = column_of(reader[0])[0]
        loaded = _each(group, first, reader[1], lambda t, *_: column.read(source, t, column.is_read(t)))
        x = _each(group, first, reader[1], lambda t, n, u: column.prepared(t, loaded[n][u]))
        if steps.convolves:
            y = _transformed(group, group.stages, memory, tables.roots, x, reader, reader)
            x = _each(group, group.stages[-1], reader[1], lambda t, n, u: column.filtered(t, y[n][u]))
            kp.barrier()
        stages = group.inverse_stages if steps.convolves else group.stages
        y = _transformed(group, stages, memory, tables.roots, x, reader, writer)
        column, exists = column_of(writer[0])
        for (j, is_butterfly), outputs in zip(group.butterflies(last, writer[1]), y, strict=True):
            if exists and is_butterfly:
                for u in kp.unroll(range(last.radix)):
                    t = j + u * last.stride
                    column.write(target, t, column.finished(t, outputs[u]), column.is_written(t))

    return fft


def _each(group: Workgroup, stage: Stage, thread: Any, visit: Any) -> Any:
    """`visit(position, butterfly, input)` for each input of each of this thread's butterflies."""
    butterflies = enumerate(group.butterflies(stage, thread))
    return [[visit(j + u * stage.stride, n, u) for u in range(stage.radix)] for n, (j, _) in butterflies]


def _transformed(group: Workgroup, stages: Any, memory: Any, roots: Any, x: Any, reader: Any, writer: Any) -> Any:
    """The outputs of the last stage, from the inputs of the first."""
    y = [stages[0].transform(inputs) for inputs in x]
    for number in kp.unroll(range(1, len(stages))):
        if number > 1:
            kp.barrier()
        _hand_over(group, stages[number - 1], memory, y, *reader)
        kp.barrier()
        place = writer if number == len(stages) - 1 else reader
        y = _stage(group, stages[number - 1], stages[number], memory, roots, *place)
    return y


def _hand_over(group: Workgroup, stage: Stage, memory: Any, y: Any, column: Any, thread: Any) -> None:
    for (j, exists), outputs in zip(group.butterflies(stage, thread), y, strict=True):
        block, k = divmod(j, stage.span)
        start = column * group.pitch + block * (stage.radix * stage.span + stage.gap) + k
        if exists:
            for u in kp.unroll(range(stage.radix)):
                memory[start + u * stage.span] = outputs[u]


def _stage(group: Workgroup, before: Stage, stage: Stage, memory: Any, roots: Any, column: Any, thread: Any) -> Any:
    def inputs(j: Any) -> Any:
        start, step = column * group.pitch + before.padded(j), before.padded(stage.stride)
        x = [memory[start + u * step] for u in range(stage.radix)]
        k = stage.roots + j % stage.span
        return [x[u] * roots[k + u * stage.span] if u else x[u] for u in range(stage.radix)]

    return [stage.transform(inputs(j)) for j, _ in group.butterflies(stage, thread)]
