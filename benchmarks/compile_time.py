"""The row that times a long kernel against a short one, from the text to the first result on the CPU."""

import os
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import kernelpy as kp
from benchmarks.data import check, poisoned, random
from benchmarks.timing import Times, compare

_THREADS = 5
# Arithmetic, a checked load and a branch, each depending on the last so that none can be dropped.
_STATEMENTS = """
    a = a * {factor} + b
    b = x[i + {offset}] - b * {factor}
    if a > b:
        a -= {factor}
    b += a * 0.125"""
_REPEAT = _STATEMENTS.count("\n")


def long_against_short(long: int, short: int) -> Times:
    # The cache would otherwise fill with kernels that nobody runs twice.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KERNELPY_CACHE_DIR=cache):
        _seconds_to_compile(_REPEAT)
        return compare(lambda: _seconds_to_compile(long), lambda: _seconds_to_compile(short), rounds=3)


def _seconds_to_compile(statements: int) -> float:
    # New factors make a new kernel, which no cache has seen.
    factors = 0.1 + 0.4 * random(statements // _REPEAT)
    body = "".join(_STATEMENTS.format(factor=factor, offset=k) for k, factor in enumerate(factors))
    text = f"def chain(x, out):\n    i = kp.global_id()\n    a = b = x[i]{body}\n    out[i] = a + b\n"
    x, out, expected = random(_THREADS + len(factors)), poisoned(_THREADS), poisoned(_THREADS)

    start = time.perf_counter()
    kp.kernel_from_source(text)[_THREADS](x, out)
    seconds = time.perf_counter() - start

    # A kernel means what the same Python means, so CPython can check it, one thread to a call.
    scope = {"kp": SimpleNamespace(global_id=iter(range(_THREADS)).__next__)}
    exec(text, scope)
    for _ in range(_THREADS):
        scope["chain"](x, expected)
    check(out, expected)
    return seconds
