"""Starts the native thread pool of `pool.ll`. No Python runs on its threads."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernelpy.backends.compiling import compiling, usable_cores
from kernelpy.backends.cpu import interrupts, jit
from kernelpy.backends.cpu.machine import Machine
from kernelpy.errors import DeviceError

GRAINS_BETWEEN_POLLS = 32
_CACHE_LINE = 64
_POOL_LINES = 4
_SPINS = 10_000  # a few hundred microseconds, which outlasts the Python between two launches
_WAIT_MICROSECONDS = 50_000  # between the polls of a caller that waits for the workers
_MAX_THREADS = 1024
_IMPORTS = ("PyThread_acquire_lock", "PyThread_acquire_lock_timed", "PyThread_release_lock")

_Launch = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_char_p, c_int64, c_int64)


class Started(NamedTuple):
    """The addresses by which native code uses the pool, and `launch` for Python."""

    launch: int
    state: int
    call: Callable[..., int]


class _Pool(ctypes.Structure):
    _fields_ = (("threads", c_int64), ("shares", c_void_p))


class _Share(ctypes.Structure):
    _fields_ = (("state", c_int64 * 3), ("lock", c_void_p), ("pool", c_void_p), ("number", c_int64))


def thread_count() -> int:
    text = os.environ.get("KERNELPY_NUM_THREADS", "")
    if not text:
        return usable_cores()
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise DeviceError(f"KERNELPY_NUM_THREADS is {text!r}, but must be a number from 1 to {_MAX_THREADS}")
    return int(text)


class Pool:
    """Its threads start at the first launch that needs them, and again in a forked child."""

    def __init__(self, machine: Machine, threads: int) -> None:
        self._machine = machine
        self._threads = threads
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._started: Started | None = None

    def started(self) -> Started:
        if self._started is None:
            with compiling("the thread pool"):
                self._started = self._started or _start(_library(self._machine), self._threads)
        return self._started

    def launch(self, run_units: int, block: bytes, units: int, grain: int, is_shared: bool) -> int:
        """Returns a status. Unless it is shared, the caller runs every grain."""
        started = self._started or self.started()
        status: int = started.call(started.state if is_shared else None, run_units, block, units, grain)
        return status


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python("PyThread_allocate_lock", c_void_p)()
    _python("PyThread_acquire_lock", c_int32, c_void_p, c_int32)(lock, 1)
    return lock


def _forever(thing: Any) -> Any:
    """The workers outlive the interpreter, so what they use must never be freed."""
    _python("Py_IncRef", None, ctypes.py_object)(thing)
    return thing


def source(machine: Machine) -> str:
    text = Path(__file__).with_name("pool.ll").read_text("ascii")
    relax = "call void @llvm.aarch64.isb(i32 15)" if machine.is_arm else "call void @llvm.x86.sse2.pause()"
    for name, value in {"SPINS": _SPINS, "TIMEOUT": _WAIT_MICROSECONDS, "GRAINS": GRAINS_BETWEEN_POLLS}.items():
        text = text.replace(name, str(value))
    return text.replace("RELAX", relax) + jit.AS_WRITTEN


@cache
def _library(machine: Machine) -> Any:
    imports = jit.of_cpython(_IMPORTS) | interrupts.imports(machine)
    return _forever(jit.load(source(machine), machine, imports, ("launch", "worker")))


def _start(library: jit.Library, threads: int) -> Started:
    memory = _forever(ctypes.create_string_buffer(_CACHE_LINE * (1 + _POOL_LINES + threads)))
    address = -(-ctypes.addressof(memory) // _CACHE_LINE) * _CACHE_LINE
    pool = _Pool.from_address(address)
    pool.threads, pool.shares = threads, address + _CACHE_LINE * _POOL_LINES
    start_thread = _python("PyThread_start_new_thread", ctypes.c_ulong, c_void_p, c_void_p)
    for number in range(threads):
        share = _Share.from_address(pool.shares + _CACHE_LINE * number)
        share.lock, share.pool, share.number = _held_lock(), address, number
        if number:  # the first share is the caller's; and if a worker fails to start, the others take its share
            start_thread(library["worker"], ctypes.addressof(share))
    return Started(library["launch"], address, _Launch(library["launch"]))
