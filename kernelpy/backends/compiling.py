"""How the compiler runs: in one thread at a time, with signal handlers put off, and with room to recurse."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.errors import CompileError
from kernelpy.signals import signals_held

_EXTRA_FRAMES = 3000  # enough for `limits.NESTING`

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
