"""The conditions under which the compiler runs: one thread at a time, with room to recurse."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.errors import CompileError

_EXTRA_FRAMES = 3000  # enough for an `elif` chain of several hundred branches
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit half of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def exclusively() -> threading.RLock:
    return _lock


@contextmanager
def compiling(kernel: str) -> Iterator[None]:
    with _lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        try:
            yield
        except RecursionError:
            raise CompileError(
                f"{kernel} nests branches, loops or calls too deeply to compile",
                "Replace a long chain of branches with a loop or a lookup in an array.",
            ) from None
        except CompileError as error:  # its message has the user's line; our own frames would bury it
            raise error.with_traceback(None) from error.__cause__
        finally:
            sys.setrecursionlimit(limit)
