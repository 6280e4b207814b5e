"""Lets Ctrl-C, or any other signal, reach a running kernel, through `interrupts.ll`.

No handler is installed. Machine code *polls* now and then, and on the main thread a poll runs Python's own
handlers. If one raises, the launch stops and raises that exception; otherwise it goes on.
"""

from __future__ import annotations

import ctypes
import enum
import os
import re
import sys
import threading
from functools import cache

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.machine import Machine

POLL = "kernelpy_poll"  # (argument block, address of the status)
REPORT = "kernelpy_report"  # (listener, argument block, address of the status, site, values)
# On x86 a poll saves every register, so that a loop keeps its values where it would without the call.
SAVES_REGISTERS = '"no_caller_saved_registers"'
_INTERVAL_NANOSECONDS = 200_000_000  # a busy Python thread makes each poll wait 5 ms for the GIL

raised: dict[int, BaseException] = {}  # by the address of the launch's argument block


class Status(enum.IntEnum):
    """How a launch ended, as bits. Its threads share one, and stop once it is not `DONE`."""

    DONE = 0
    FAULTED = 1
    OUT_OF_MEMORY = 2
    RAISED = 4


def source(machine: Machine) -> str:
    with open(os.path.join(os.path.dirname(__file__), "interrupts.ll"), encoding="ascii") as file:
        text = file.read()
    if sys.version_info >= (3, 13):
        text += "declare i32 @PyTime_MonotonicRaw(ptr)\n"
        read_clock = "call i32 @PyTime_MonotonicRaw(ptr %now.at)\n  %now = load i64, ptr %now.at"
    else:
        text += "declare i64 @_PyTime_GetMonotonicClock()\n"
        read_clock = "%now = call i64 @_PyTime_GetMonotonicClock()"
    if not machine.is_arm:  # LLVM would restore the vectors, and then clear their upper halves with `vzeroupper`
        features = ",".join(filter(None, [machine.features, "-vzeroupper"]))
        text = text.replace("ATTRIBUTES", f'{SAVES_REGISTERS} "target-features"="{features}"')
    text = text.replace("ATTRIBUTES", "")
    text = text.replace("READ_CLOCK", read_clock).replace("ULONG", f"i{8 * ctypes.sizeof(ctypes.c_ulong)}")
    return text.replace("INTERVAL", str(_INTERVAL_NANOSECONDS)).replace("RAISED", str(Status.RAISED.value))


def imports(machine: Machine) -> dict[str, int]:
    """What code that polls or reports needs for `jit.load`."""
    return {name: _library(machine)[name] for name in (POLL, REPORT)}


@cache
def _library(machine: Machine) -> jit.Library:
    text = source(machine)
    needed = jit.of_cpython(re.findall(r"^declare \w+ @(\w+)", text, re.MULTILINE)) | {"raised": id(raised)}
    library = jit.load(text, machine, needed, (POLL, REPORT, "main_thread"), is_permanent=True)
    main_thread = ctypes.c_ulong.from_address(library["main_thread"])
    main_thread.value = threading.main_thread().ident or 0
    if hasattr(os, "register_at_fork"):  # the thread that forks is the child's main thread
        os.register_at_fork(after_in_child=lambda: setattr(main_thread, "value", threading.get_ident()))
    return library
