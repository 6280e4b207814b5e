"""One kernel on the CPU: it finds the schedule for each launch, and compiles that when it is first needed."""

from __future__ import annotations

import copy
import math
import struct
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from kernelpy.analysis.effects import buffers
from kernelpy.backends.compiling import Job, compiler_lock, compiling
from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.commands import AT_ONCE
from kernelpy.backends.cpu.compiled import Compiled, Division, address_of
from kernelpy.backends.cpu.emitter import Emitted, emit, lowered
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.pool import GRAINS_BETWEEN_POLLS, Pool
from kernelpy.backends.cpu.private_copies import Layout
from kernelpy.backends.cpu.scheduling.choice import best_schedules, every_schedule
from kernelpy.backends.cpu.scheduling.example import Example, Geometry
from kernelpy.backends.cpu.scheduling.folding import folded
from kernelpy.backends.cpu.scheduling.schedule import Schedule
from kernelpy.backends.cpu.scheduling.updates import every_way_to_update, share_updates
from kernelpy.backends.cpu.trials import Trial
from kernelpy.backends.cpu.work import MIN_SHARED_WORK, grain, largest_grain, work_per_thread
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.bounded import insert_bounded
from kernelpy.ir.complex import as_written
from kernelpy.ir.nodes import Space
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import loops
from kernelpy.passes.tiles.rules import has_tiles

_MIN_TIMED_WORK = 64_000  # less takes a few microseconds, whatever the schedule
_ADDITIONS_PER_CYCLE = 16  # in a workgroup's vectors
_REMEMBERED = 256
_IR_BYTES_PER_SECOND = 300_000  # that LLVM compiles


class Candidate:
    """A schedule for one size class."""

    def __init__(self, schedule: Schedule, work_per_thread: float, *, is_shared: bool) -> None:
        self.schedule, self.work_per_thread = schedule, work_per_thread
        self.is_shared = is_shared and not schedule.has_one_worker
        self.emitted: Emitted | None = None
        self.compiled: Compiled | None = None


class CpuKernel:
    def __init__(self, translation: Translation, machine: Machine, pool: Pool, workers: int) -> None:
        self._library, self.machine, self._pool, self.workers = translation.library, machine, pool, workers
        program = self._source = translation.optimised
        self._is_cooperative = program.workgroup is not None or has_tiles(program)
        self.program = lowered(program, self._library, machine) if self._is_cooperative else program
        self._updated = buffers(self.program.body, Space.GLOBAL, Effect.ATOMIC)
        self.has_atomics = bool(self._updated)
        self._work = max(1.0, work_per_thread(self.program.body))
        has_matrices = any(len(as_written(array).shape) > 1 for array in program.arrays)
        has_choices = self.has_atomics or loops(program.body) or has_matrices
        least_work = _MIN_TIMED_WORK if has_choices and not self._is_cooperative else MIN_SHARED_WORK
        # A grid up to this size runs in the caller's thread with the default schedule, which takes no look at it.
        self.max_small_threads = max(
            int(least_work / self._work), math.prod(program.workgroup or [self._is_cooperative])
        )
        self._geometry: Geometry | None = None
        self._code: dict[Hashable, Compiled] = {}
        self._jobs: dict[str, Job] = {}  # for the code that is still to be loaded, by its text
        self._start_choosing(may_be_plain=False)

    def _start_choosing(self, *, may_be_plain: bool) -> None:
        self._may_be_plain = may_be_plain
        self.small = Candidate(Schedule(self.program, has_one_worker=may_be_plain), self._work, is_shared=False)
        self._trials: dict[Hashable, Trial[Candidate]] = {}  # by size class
        self._launches: dict[tuple[int, ...], tuple[Trial[Candidate], dict[Candidate, Division]]] = {}

    def with_plain_updates(self) -> CpuKernel:
        """The same kernel, for launches whose updates need not be atomic if one worker makes them all."""
        plain = copy.copy(self)
        plain._start_choosing(may_be_plain=True)
        return plain

    def run(self, block: bytes, grid: tuple[int, ...]) -> None:
        if math.prod(grid) <= self.max_small_threads:
            small = self.small.compiled or self._compiled(self.small)
            if status := small.run_all(block):
                small.reports.fail(address_of(block), status)
            return
        trial, divisions = self._look_up(block)
        candidate = trial.current
        compiled = candidate.compiled or self._compiled(candidate)
        division = divisions.get(candidate) or divisions.setdefault(
            candidate, self.divide(candidate, compiled.emitted, block, grid)
        )
        if trial.is_over:
            return compiled.run(block, division)
        start = time.perf_counter()
        compiled.run(block, division)
        seconds = time.perf_counter() - start
        trial.record(candidate, seconds, math.prod(grid), self.workers if division.is_shared else 1)

    def choice(self, block: bytes, grid: tuple[int, ...], *, is_next: bool = False) -> Candidate:
        """The fastest that is known for this launch, or the one that is to run it next."""
        if math.prod(grid) <= self.max_small_threads:
            return self.small
        trial, _ = self._look_up(block)
        return trial.current if is_next else trial.best

    def prepared(self, candidate: Candidate, block: bytes, grid: tuple[int, ...]) -> tuple[Compiled, Division]:
        compiled = self._compiled(candidate)
        return compiled, self.divide(candidate, compiled.emitted, block, grid)

    def updated_addresses(self, block: bytes) -> Iterator[range]:
        example = self._example(block)
        for array in self._updated:
            (address,), (lowest, count) = struct.unpack_from("<Q", block, SLOT_BYTES * array.slot), example.span(array)
            yield range(address + lowest * array.dtype.itemsize, address + (lowest + count) * array.dtype.itemsize)

    def every_way(self, block: bytes, grid: tuple[int, ...]) -> Iterator[Callable[[bytes], None]]:
        """Runs of this launch by every schedule that is legal, however slow, and in the smallest grains."""
        example, schedules = self._example(block), [Schedule(self.program)]
        if not self._is_cooperative:
            with compiling(self.program.name):
                schedules += every_schedule(self.program, example, self.machine)
        for schedule in every_way_to_update(schedules):
            candidate = Candidate(schedule, math.inf, is_shared=True)
            yield partial(self._run_in_small_grains, candidate, grid)

    def _run_in_small_grains(self, candidate: Candidate, grid: tuple[int, ...], block: bytes) -> None:
        compiled, division = self.prepared(candidate, block, grid)
        compiled.run(block, division._replace(grain=3))

    def job(self, candidate: Candidate) -> Job | None:
        """LLVM's part of compiling it, if that is still to do."""
        if candidate.compiled is None:
            with compiling(self.program.name):
                emitted = self._emitted(candidate)
                if (emitted.text, *emitted.sites) not in self._code and not jit.is_cheap(emitted.text, self.machine):
                    return self._jobs.setdefault(emitted.text, self._new_job(emitted))
        return None

    def _new_job(self, emitted: Emitted) -> Job:
        return Job(
            self.program.name, len(emitted.text) / _IR_BYTES_PER_SECOND, jit.object_code, emitted.text, self.machine
        )

    def _emitted(self, candidate: Candidate) -> Emitted:
        candidate.emitted = candidate.emitted or emit(candidate.schedule, self._library, self.machine)
        return candidate.emitted

    def _compiled(self, candidate: Candidate) -> Compiled:
        if candidate.compiled is None:
            with compiling(self.program.name):
                emitted = self._emitted(candidate)
                key = emitted.text, *emitted.sites
                if (compiled := self._code.get(key)) is None:
                    job = self._jobs.pop(emitted.text, None) or self._new_job(emitted)
                    compiled = Compiled(emitted, job.result(), self.machine, self._pool)
                candidate.compiled = candidate.compiled or compiled  # another launch may be using its own by now
                insert_bounded(self._code, key, candidate.compiled, _REMEMBERED)
        return candidate.compiled

    def _read(self, block: bytes) -> tuple[Geometry, tuple[int, ...]]:
        geometry = self._geometry = self._geometry or Geometry(self._source)
        return geometry, geometry.read(block)

    def _example(self, block: bytes) -> Example:
        geometry, numbers = self._read(block)
        return geometry.example(self._source, numbers, may_be_plain=self._may_be_plain)

    def _look_up(self, block: bytes) -> tuple[Trial[Candidate], dict[Candidate, Division]]:
        geometry, numbers = self._read(block)
        if (found := self._launches.get(numbers)) is None:
            has_one_schedule = self._is_cooperative and not self.has_atomics
            size_class = None if has_one_schedule else geometry.size_class(numbers)
            if (trial := self._trials.get(size_class)) is None:
                with compiling(self.program.name):
                    trial = self._trials.get(size_class) or self._start_trial(self._example(block))
                    insert_bounded(self._trials, size_class, trial, _REMEMBERED)
            with compiler_lock:  # far cheaper than `compiling`; a loop that passes its counter comes here every time
                insert_bounded(self._launches, numbers, found := (trial, {}), _REMEMBERED)
        return found

    def _start_trial(self, example: Example) -> Trial[Candidate]:
        program, workers = self.program, self.workers
        likely = work_per_thread(program.body, example.likely_iterations)
        if self._is_cooperative:
            ways = share_updates(Schedule(program), likely * example.threads / _ADDITIONS_PER_CYCLE, workers, example)
            return Trial([self._candidate(way.schedule, self._work) for way in ways])
        work = work_per_thread(program.body, example.iterations)
        ranked = partial(self._ranked, example, work)
        if likely * example.threads >= MIN_SHARED_WORK:
            return Trial(ranked())
        # The launch is probably too short to repay a search, which therefore waits until it proves otherwise.
        return Trial([self._candidate(Schedule(program), work) if work == math.inf else self.small], ranked)

    def _ranked(self, example: Example, work: float) -> list[Candidate]:
        with compiling(self.program.name):
            return [
                self._candidate(each, work)
                for each in best_schedules(self.program, example, self.machine, self.workers)
            ]

    def _candidate(self, schedule: Schedule, work: float) -> Candidate:
        candidate = Candidate(schedule, work, is_shared=self.workers > 1)
        if schedule == self.small.schedule:
            candidate.compiled = self.small.compiled
        return candidate

    def divide(self, candidate: Candidate, emitted: Emitted, block: bytes, grid: tuple[int, ...]) -> Division:
        folds, private = candidate.schedule.folds, candidate.schedule.private_arrays
        lengths, slots, copies = list(grid), b"", None
        if folds or private:
            example = self._example(block)
            lengths, rows = folded(grid, folds, example)
            slots = struct.pack(f"<{len(rows)}q", *rows)
            copies = Layout(private, [example.span(each.array) for each in private], self.workers) if private else None
        units, unpolled = emitted.units(lengths), emitted.unpolled_work_per_unit
        is_shared = candidate.is_shared and units > 1
        if not is_shared and units <= GRAINS_BETWEEN_POLLS * largest_grain(unpolled):
            return Division(units, AT_ONCE, False, copies, slots)
        work = candidate.work_per_thread * math.prod(emitted.unit)
        return Division(units, grain(units, work, unpolled, self.workers), is_shared, copies, slots)
