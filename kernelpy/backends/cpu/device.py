"""The `cpu` device."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_void_p
from dataclasses import replace
from typing import NoReturn
from weakref import WeakKeyDictionary

from kernelpy.backends.cpu import commands, interrupts, jit
from kernelpy.backends.cpu.emitter import Emitted, emit
from kernelpy.backends.cpu.interrupts import Status
from kernelpy.backends.cpu.machine import host
from kernelpy.backends.cpu.polling import WORK_BETWEEN_POLLS
from kernelpy.backends.cpu.pool import GRAINS_BETWEEN_POLLS, Pool, thread_count
from kernelpy.backends.cpu.vectoriser import LISTENER
from kernelpy.backends.device import SLOT_BYTES, Executable, Launch, NativeCall, Replay, Step, Storage, Translation
from kernelpy.backends.host import LIMITS, HostDevice
from kernelpy.backends.reports import Site

# In the additions of `work_per_thread`.
_MIN_SHARED_WORK = 1_000_000  # less is over before other threads could help
_MIN_GRAIN_WORK = 50_000
_GRAINS_PER_THREAD = 64


class CpuDevice(HostDevice):
    def __init__(self) -> None:
        self._machine, self._threads = host(), thread_count()
        adapter = f"{self._machine.model}, {self._machine.vector_bits}-bit vectors, {self._threads} threads"
        super().__init__("cpu", adapter, jit.VERSION, LIMITS, is_software=False)
        self.capabilities = replace(
            self.capabilities,
            cores=self._threads,
            vector_bits=self._machine.vector_bits,
            hides_latency=False,
            on_chip_shared_memory=False,
            tiles_in_registers=False,
            fast_atomics=False,
            fast_exp_keeps_nan=True,
            host_memory=True,
        )
        self._pool = Pool(self._machine, self._threads)
        self._compiled: WeakKeyDictionary[Executable, _Compiled] = WeakKeyDictionary()

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.unoptimised)
        emitted = emit(translation, self._machine)
        reports = _Reports(emitted.sites)
        imports = interrupts.imports(self._machine) | {LISTENER: id(reports.listener)}
        library = jit.load(emitted.text, self._machine, imports, ("run_all", "run_units"))
        compiled = _Compiled(emitted, library, reports, self._threads)
        run = compiled.executable(self._pool)
        self._compiled[run], self._native_calls[run] = compiled, compiled.native_call()
        return run

    def _link(self, steps: Sequence[Step]) -> Replay:
        listed = [
            self._compiled[step.run].command(step.block, step.grid)
            if isinstance(step, Launch)
            else commands.zeroing(self._machine, step.storage)
            for step in steps
        ]

        def error(position: int, status: int) -> BaseException:
            step, launch = steps[position], listed[position].arguments
            if not isinstance(step, Launch):  # only a signal can stop the list here
                return interrupts.raised.pop(launch)
            return self._compiled[step.run].reports.error(launch, status)

        return commands.link(self._machine, self._pool, listed, error)


class _Compiled:
    """A kernel's machine code, and the rule by which threads share its grid."""

    def __init__(self, emitted: Emitted, library: jit.Library, reports: _Reports, threads: int) -> None:
        self.reports = reports
        self._library = library
        self._units = emitted.units
        self._work_per_unit, self._has_long_loops = emitted.unpolled_work_per_unit, emitted.has_long_loops
        work, unit_threads = max(1.0, emitted.work_per_thread), math.prod(emitted.unit)
        max_serial_threads = max(unit_threads, _MIN_SHARED_WORK // min(work, _MIN_SHARED_WORK))
        # The pool polls between grains, so even a lone thread needs it for a grid that takes long.
        self._largest_grain = max(1, WORK_BETWEEN_POLLS // emitted.unpolled_work_per_unit)
        self._max_serial_threads = (
            GRAINS_BETWEEN_POLLS * self._largest_grain * unit_threads if threads == 1 else int(max_serial_threads)
        )
        self._least_grain = max(1, int(_MIN_GRAIN_WORK / (work * unit_threads)))
        self._most_grains = threads * _GRAINS_PER_THREAD

    def executable(self, pool: Pool) -> Executable:
        run_all = ctypes.CFUNCTYPE(c_int32, c_char_p)(self._library["run_all"])
        max_serial_threads, prod = self._max_serial_threads, math.prod

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            if prod(grid) <= max_serial_threads:
                status = run_all(block)
            else:
                units = self._units(grid)
                status = pool.launch(self._library["run_units"], block, units, self._grain(units))
            if status:
                self.reports.fail(_address(block), status)

        return run

    def native_call(self) -> NativeCall:
        """A small grid runs in the caller's thread."""
        return NativeCall(self._library["run_all"], ["block"], self.reports.fail, self._max_serial_threads)

    def command(self, block: bytes, grid: tuple[int, ...]) -> commands.Command:
        units = self._units(grid)
        grain = commands.ALONE if math.prod(grid) <= self._max_serial_threads else self._grain(units)
        work = units * self._work_per_unit + WORK_BETWEEN_POLLS * self._has_long_loops
        return commands.Command(self._library["run_units"], _address(block), units, grain, min(work, sys.maxsize))

    def _grain(self, units: int) -> int:
        return min(max(self._least_grain, units // self._most_grains), self._largest_grain)


def _address(block: bytes) -> int:
    return ctypes.cast(block, c_void_p).value or 0  # type: ignore[arg-type]


class _Reports:
    """Takes failed checks and prints from native code, which names its launch by the argument block's address."""

    def __init__(self, sites: Sequence[Site]) -> None:
        errors: dict[int, Exception] = {}

        def report(launch: int, number: int, words: int) -> None:
            site = sites[number]
            values = site.decode(ctypes.string_at(words, SLOT_BYTES * len(site.dtypes)))
            if site.message.error is None:
                site.print(values)
            else:
                errors.setdefault(launch, site.error(values))

        self._errors = errors
        self.listener = report

    def fail(self, launch: int, status: int) -> NoReturn:
        raise self.error(launch, status)

    def error(self, launch: int, status: int) -> BaseException:
        error = self._errors.pop(launch, None)
        if status & Status.RAISED:
            return interrupts.raised.pop(launch)
        if status & Status.OUT_OF_MEMORY:
            return MemoryError("there is no memory for the kernel's shared and local arrays")
        return error or RuntimeError("a check in the kernel failed, and another replay of its graph took the report")


def open_device(index: int) -> CpuDevice:
    return CpuDevice()
