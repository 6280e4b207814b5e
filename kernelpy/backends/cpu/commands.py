"""Runs a list of launches with one foreign call, into `commands.ll`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kernelpy.backends.compiling import compiling
from kernelpy.backends.cpu import interrupts, jit
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.polling import WORK_BETWEEN_POLLS
from kernelpy.backends.cpu.pool import GRAINS_BETWEEN_POLLS, Pool
from kernelpy.backends.device import Replay

AT_ONCE = 0  # the grain of a command that is one call, in the caller's thread
MIN_SHARED_ZEROS = 4 << 20  # bytes. One core cannot write them as fast as memory takes them.
_ZEROS_GRAIN = 256 << 10
_COMMAND = struct.Struct("<QQqqqq")
_RunCommands = ctypes.CFUNCTYPE(c_int32, c_char_p, c_int64, c_void_p, c_void_p, ctypes.POINTER(c_int64))


class Command(NamedTuple):
    run_units: int
    arguments: int
    units: int
    grain: int
    work: int  # the most that it does between polls of its own, if it runs at once
    is_shared: bool = False  # whether the pool's workers help


def zeroing(machine: Machine, address: int, nbytes: int) -> Command:
    is_shared = nbytes >= MIN_SHARED_ZEROS
    grain = _ZEROS_GRAIN if is_shared else AT_ONCE
    return Command(_library(machine)["zero_bytes"], address, nbytes, grain, nbytes, is_shared)


def link(
    machine: Machine, pool: Pool, commands: Sequence[Command], error: Callable[[int, int], BaseException]
) -> Replay:
    """`error` explains a failure, given the command's position and its status."""
    run_commands = _RunCommands(_library(machine)["run_commands"])
    packed, count = b"".join(_COMMAND.pack(*command) for command in commands), len(commands)
    needs_pool = any(command.grain != AT_ONCE for command in commands)

    def replay() -> None:
        launch, state = pool.started()[:2] if needs_pool else (None, None)  # a forked child has a pool of its own
        failed = c_int64()
        if status := run_commands(packed, count, launch, state, failed):
            raise error(failed.value, status)

    return replay


def _library(machine: Machine) -> jit.Library:
    with compiling("a graph"):
        return _load(machine)


@cache
def _load(machine: Machine) -> jit.Library:
    text = Path(__file__).with_name("commands.ll").read_text("ascii")
    text = text.replace("BUDGET", str(GRAINS_BETWEEN_POLLS * WORK_BETWEEN_POLLS))
    return jit.load(text, machine, interrupts.imports(machine), ("run_commands", "zero_bytes"), is_permanent=True)
