"""What one process of a campaign does."""

from __future__ import annotations

import gc
import hashlib
import os
import signal
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import kernelpy as kp
from kernelpy.testing.programs.comparison import Comparison, check, is_refusal
from kernelpy.testing.programs.program import Program
from kernelpy.testing.programs.reducible import ReducibleProgram
from kernelpy.testing.programs.series import Family, generate
from kernelpy.testing.programs.shrinking import smaller_failures

_SHRINK_SECONDS = 60


@dataclass
class Failure:
    number: int
    program: Program
    devices: Sequence[str]  # the last one failed; it may have been compared with those before it
    reason: str

    def reproduction(self) -> str:
        heading = f"Program {self.number} failed on {self.devices[-1]}.\n{self.reason}"
        return "\n".join(
            [
                *(f"# {line}" for line in heading.splitlines()),
                "import numpy as np",
                "import kernelpy as kp",
                "from kernelpy.testing.programs import Data, Fill, Grade, Program, check",
                "",
                f"program = {self.program!r}",
                f"check(program, {', '.join(map(repr, self.devices))})",
                "",
            ]
        )


@dataclass
class Outcome:
    """The last word on a program. Before it, a worker sends each device's name and each failure as they come."""

    fingerprint: bytes
    compared: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


def serve(
    connection: Connection, cache: str, seed: int, length: int, family: Family, devices: Sequence[str], shrinks: bool
) -> None:
    """Tries each program whose number arrives, until the connection closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the campaign ends its workers
    # Nothing is compiled twice, so the user's caches, and the drivers', would fill up for nothing.
    os.environ.update(KERNELPY_CACHE_DIR=cache, CUPY_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
    os.environ.update(MESA_SHADER_CACHE_DISABLE="true", __GL_SHADER_DISK_CACHE="0")
    gc.set_threshold(50_000)  # compiling makes many objects and few cycles
    with suppress(EOFError, ConnectionError):
        while True:
            number = connection.recv()
            connection.send(_try(connection, number, generate(seed, number, length, family), devices, shrinks))


def _try(
    connection: Connection, number: int, whole: ReducibleProgram, devices: Sequence[str], shrinks: bool
) -> Outcome:
    program = whole.program()
    comparison, outcome = Comparison(program), Outcome(hashlib.sha256(program.source.encode()).digest())
    for device in devices:
        connection.send(device)
        try:
            if comparison.check(device):
                outcome.compared.append(device)
        except Exception as error:
            if is_refusal(error):
                outcome.refused.append(device)
                continue
            involved = [device] if _error(program, [device]) else [*outcome.compared, device]
            connection.send(Failure(number, program, involved, _describe(error)))
            if shrinks:
                _shrink(connection, number, whole, involved, type(error))
            break
    return outcome


def _shrink(
    connection: Connection, number: int, whole: ReducibleProgram, devices: list[str], kind: type[Exception]
) -> None:
    deadline = time.monotonic() + _SHRINK_SECONDS
    reasons: dict[str, str] = {}

    def fails(program: Program) -> bool:
        if program.source not in reasons and time.monotonic() < deadline:
            error = _error(program, devices)
            reasons[program.source] = _describe(error) if error and type(error) is kind else ""
        return bool(reasons.get(program.source))

    for program in smaller_failures(whole, fails):
        connection.send(Failure(number, program, devices, reasons[program.source]))


def _error(program: Program, devices: Sequence[str]) -> Exception | None:
    try:
        check(program, *devices)
    except Exception as error:
        return error
    return None


def _describe(error: Exception) -> str:
    """Our own messages say enough. Any other error, a bare `assert` included, needs its last frames."""
    if isinstance(error, AssertionError | kp.CompileError | kp.DeviceError | kp.RaceError) and error.args:
        return "".join(traceback.format_exception_only(error))
    return "".join(traceback.format_exception(error, limit=-4, chain=False))
