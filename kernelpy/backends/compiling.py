"""The conditions under which the compiler runs: one thread at a time, with room to recurse."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.backends.held_signals import HeldSignals
from kernelpy.errors import CompileError

_EXTRA_FRAMES = 3000  # enough for `limits.NESTING`
# A signal handler that launches may start the very compilation that it interrupted, and so may each later one.
# So past the depth to which the compiler's own steps nest, handlers wait until the outermost compilation has ended.
_DEEPEST = 3
_depth = 0
_signals = HeldSignals()

compiler_lock = _lock = threading.RLock()  # held to compile, and to open a device
if hasattr(os, "register_at_fork"):  # a child must not inherit half of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def compiling(kernel: str) -> Iterator[None]:
    global _depth
    with compiler_lock:
        limit, was_collecting, depth = sys.getrecursionlimit(), gc.isenabled(), _depth
        gc.disable()  # each collection would walk all the IR so far, and find nothing
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        try:
            _depth = depth + 1
            if depth >= _DEEPEST:
                _signals.hold()
            yield
        except RecursionError:
            raise CompileError(
                f"{kernel} nests branches, loops or calls too deeply to compile",
                "Replace a long chain of branches with a loop or a lookup in an array.",
            ) from None
        except CompileError as error:
            # Our own frames would bury the user's line, and `contextmanager` puts them back on the same exception.
            raise CompileError(error.reason, error.hint, error.where) from error.__cause__
        finally:
            _depth = depth
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()
            if not depth:
                _signals.release()
