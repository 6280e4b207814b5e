"""The `cpu` device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_void_p

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.chunks import REPORT_SYMBOL
from kernelpy.backends.cpu.emitter import Emitted, Status, emit
from kernelpy.backends.cpu.machine import host
from kernelpy.backends.cpu.pool import Pool, thread_count
from kernelpy.backends.device import SLOT_BYTES, Executable, Storage, Translation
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
        super().__init__("cpu", adapter, jit.VERSION, LIMITS | {"threads": self._threads}, is_software=False)
        self._pool = Pool(self._machine, self._threads)

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.written)
        emitted = emit(translation, self._machine)
        reports = _Reports(emitted.sites)
        library = jit.load(emitted.text, self._machine, {REPORT_SYMBOL: reports.address}, ("run_all", "run_units"))
        return _launcher(emitted, library, reports, self._pool, self._threads)


def _launcher(emitted: Emitted, library: jit.Library, reports: _Reports, pool: Pool, threads: int) -> Executable:
    run_all = ctypes.CFUNCTYPE(c_int32, c_char_p)(library["run_all"])
    work, unit_threads, prod = max(1.0, emitted.work_per_thread), math.prod(emitted.unit), math.prod
    most_alone = math.inf if threads == 1 else max(unit_threads, _MIN_SHARED_WORK // min(work, _MIN_SHARED_WORK))
    least_grain = max(1, int(_MIN_GRAIN_WORK / (work * unit_threads)))

    def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        if prod(grid) <= most_alone:
            status = run_all(block)
        else:
            units = emitted.units(grid)
            grain = max(least_grain, units // (threads * _GRAINS_PER_THREAD))
            status = pool.launch(library["run_units"], block, units, grain)
        if status:
            raise reports.error(block, status)

    return run


class _Reports:
    """Hears from native code, which names its launch by the address of the argument block."""

    def __init__(self, sites: Sequence[Site]) -> None:
        errors: dict[int, Exception] = {}

        def hear(launch: int, number: int, words: int) -> None:
            site = sites[number]
            values = site.decode(ctypes.string_at(words, SLOT_BYTES * len(site.dtypes)))
            if site.message.error is None:
                site.print(values)
            else:
                errors.setdefault(launch, site.error(values))

        self._errors = errors
        self._callback = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_void_p)(hear)
        self.address = ctypes.cast(self._callback, c_void_p).value or 0

    def error(self, block: bytes, status: int) -> BaseException:
        error = self._errors.pop(ctypes.cast(block, c_void_p).value or 0, None)  # type: ignore[arg-type]
        if status & Status.OUT_OF_MEMORY:
            return MemoryError("there is no memory for the kernel's shared and local arrays")
        return error or RuntimeError("a check in the kernel failed, and its report was interrupted")


def open_device(index: int) -> CpuDevice:
    return CpuDevice()
