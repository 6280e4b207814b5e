"""The conditions under which the compiler runs: one thread at a time, with room to recurse."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpy.backends.lock import exclusively
from kernelpy.errors import CompileError

_EXTRA_FRAMES = 3000  # enough for `limits.NESTING`


@contextmanager
def compiling(kernel: str) -> Iterator[None]:
    with exclusively():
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
            raise CompileError(error.reason, error.hint, error.where) from error.__cause__
        finally:
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()
