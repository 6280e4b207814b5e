"""How the compiler runs: in one thread at a time, with signal handlers put off, and with room to recurse."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.signals import signals_held

_EXTRA_FRAMES = 3000  # enough for `limits.NESTING`
_MAX_WORKERS = 16  # by default; the front end could not keep more of them busy

compiler_lock = _lock = threading.RLock()  # held to compile, and to open a device
if hasattr(os, "register_at_fork"):  # a child must not inherit half of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def compiling(kernel: str) -> Iterator[None]:
    """Store the result within the block, or a signal handler that runs at its end may compile it all again."""
    with signals_held(), compiler_lock:
        limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
        gc.disable()  # each collection would walk all the IR so far, and find nothing
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        try:
            yield
        except RecursionError:
            raise CompileError(
                f"{kernel} nests branches, loops or calls too deeply to compile",
                "Replace a long chain of branches with a loop or a lookup in an array.",
            ) from None
        except CompileError as error:
            # Our own frames would bury the user's line, and `contextmanager` puts them back on the same exception.
            bare = type(error)(error.reason, error.hint)  # under Dask, `copy.copy` would keep them
            vars(bare).update(vars(error))
            raise bare from error.__cause__
        finally:
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()


class Job:
    """A part of compiling a kernel that needs no device, so that a worker process can do it."""

    def __init__(self, kernel: str, seconds: float, function: Callable[..., Any], *args: Any) -> None:
        """`seconds` is a guess at its time."""
        self._kernel, self._function, self._args = kernel, function, args
        self.seconds, self.is_done = seconds, False

    def finish(self, result: Any) -> None:
        self._result, self.is_done = result, True

    def result(self) -> Any:
        """It is computed here, unless it has arrived."""
        if not self.is_done:
            with compiling(self._kernel):
                self.finish(self._function(*self._args))
        return self._result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    """The most processes that compile for one step."""
    text = os.environ.get("KERNELPY_COMPILE_WORKERS", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"KERNELPY_COMPILE_WORKERS is {text!r}, but must be a whole number; 0 starts none")
    # The executable of a frozen application would run that application.
    if os.name != "posix" or not sys.executable or getattr(sys, "frozen", False):
        return 0
    return int(text) if text else min(cores, _MAX_WORKERS) if (cores := usable_cores()) > 1 else 0
