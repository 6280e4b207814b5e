"""A kernel's machine code for one schedule, and the steps by which it runs a launch."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_void_p
from typing import NamedTuple, NoReturn

from kernelpy.backends.cpu import commands, interrupts, jit
from kernelpy.backends.cpu.commands import AT_ONCE, Command
from kernelpy.backends.cpu.emitter import Emitted
from kernelpy.backends.cpu.interrupts import Status
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.polling import WORK_BETWEEN_POLLS
from kernelpy.backends.cpu.pool import Pool
from kernelpy.backends.cpu.private_copies import Layout
from kernelpy.backends.cpu.vectoriser import LISTENER
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.host import aligned_block
from kernelpy.backends.memory_pool import Block
from kernelpy.backends.reports import Site


class Division(NamedTuple):
    """How one launch is shared out."""

    units: int
    grain: int
    is_shared: bool
    copies: Layout | None = None
    slots: bytes = b""  # that follow the kernel's own


class Compiled:
    def __init__(self, emitted: Emitted, object_code: bytes, machine: Machine, pool: Pool) -> None:
        self.emitted, self._machine, self._pool = emitted, machine, pool
        self.reports = Reports(emitted.sites)
        imports = interrupts.imports(machine) | {LISTENER: id(self.reports.listener)}
        exports = "run_all", "run_units", *["merge"] * emitted.has_merge
        self.library = jit.load(object_code, machine, imports, exports)
        self.run_all = ctypes.CFUNCTYPE(c_int32, c_char_p)(self.library["run_all"])

    def run(self, block: bytes, division: Division) -> None:
        units, grain, is_shared, copies, slots = division
        block += slots
        if copies:
            block, _memory = _with_copies(block, copies)
        if grain == AT_ONCE:
            status = self.run_all(block)
        else:
            status = self._pool.launch(self.library["run_units"], block, units, grain, is_shared)
        if copies and not status:
            status = self._pool.launch(self.library["merge"], block, copies.units, 1, copies.units > 1)
        if status:
            self.reports.fail(address_of(block), status)

    def commands(self, block: bytes, division: Division) -> tuple[list[Command], object]:
        """The same steps for a replay, and what must stay alive for them."""
        units, grain, is_shared, copies, slots = division
        block += slots
        work = min(
            units * self.emitted.unpolled_work_per_unit + WORK_BETWEEN_POLLS * self.emitted.has_long_loops, sys.maxsize
        )
        block, memory = _with_copies(block, copies) if copies else (block, None)
        steps = [Command(self.library["run_units"], address_of(block), units, grain, work, is_shared)]
        if copies and memory is not None:
            steps.insert(0, commands.zeroing(self._machine, memory[1], copies.flag_bytes))
            steps.append(Command(self.library["merge"], address_of(block), copies.units, 1, 0, copies.units > 1))
        return steps, (self, block, memory)


def _with_copies(block: bytes, copies: Layout) -> tuple[bytes, Block]:
    memory, address = aligned_block(copies.nbytes)
    memory[: copies.flag_bytes] = 0
    return block + copies.slots(address), (memory, address)


def address_of(block: bytes) -> int:
    return ctypes.cast(block, c_void_p).value or 0  # type: ignore[arg-type]


class Reports:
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
