"""The row that times a long kernel against a short one, from the text to the first result on the CPU."""

import os
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import numpy as np

import kernelpy as kp
from benchmarks.data import check, poisoned, random
from benchmarks.timing import Times, compare

_THREADS = 4
_KERNEL = """
def blend(a, b, factor):
    if a > b:
        return a * factor + b
    return b * factor - a

def chain(x, table, out):
    i = kp.global_id()
    a, b = x[i], x[i + 1]{body}
    out[i] = a + b
"""


class Shape(NamedTuple):
    """Statements to repeat. Each depends on the last, so that none can be dropped."""

    statements: str
    start: str = ""
    workgroup: int | None = None
    is_unrolled: bool = False
    tolerance: float = 0

    def kernel(self, statements: int) -> kp.Kernel:
        """New factors make a new kernel, which no cache has seen."""
        lines = self.statements.split("\n")
        factors = (0.1 + 0.4 * random(statements // len(lines))).tolist()
        if self.is_unrolled:
            body = [
                "for k, factor in enumerate(FACTORS):",
                *("    " + line.format(k="k", f="factor") for line in lines),
            ]
        else:
            body = [line.format(k=k, f=factor) for k, factor in enumerate(factors) for line in lines]
        text = _KERNEL.format(body="".join(f"\n    {line}" for line in [self.start, *body]))
        return kp.kernel_from_source(text, {"FACTORS": tuple(factors)}, workgroup=self.workgroup)


_MIX = "a = a * {f} + b\nb = x[i + {k}] - b * {f}\nif a > b:\n    a -= {f}\nb += a * 0.125"
SHAPES = {
    "mix": Shape(_MIX),
    "arithmetic": Shape("a = a * {f} + b\nb = b * {f} - a * 0.5"),
    "loads": Shape("a = a * {f} + x[i + {k}]"),
    "stores": Shape("table[{k}, i] = a + {f}"),
    "selects": Shape("if a > {f}:\n    a -= b\nelse:\n    a += {f}"),
    "branches": Shape("if a > {f}:\n    a -= x[i + {k}]\nelse:\n    a += {f}"),
    "loops": Shape("for j in range(len(out)):\n    a = a * {f} + b"),
    "barriers": Shape(
        "part[i] = a\nkp.barrier()\na = a * {f} + part[(i + 1) % 4] * 0.5\nkp.barrier()",
        start="part = kp.shared(4, kp.f32); i = kp.local_id()",
        workgroup=_THREADS,
    ),
    "helpers": Shape("a = blend(a, b, {f})"),
    "maths": Shape("a = kp.exp(-a * {f})", tolerance=2e-6),  # the interpreter has an `exp` of its own
    "unrolled": Shape(_MIX, is_unrolled=True),
}


def long_against_short(shape: Shape, long: int, short: int) -> Times:
    # The cache would otherwise fill with kernels that nobody runs twice.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KERNELPY_CACHE_DIR=cache):
        _seconds_to_compile(shape, short)
        return compare(lambda: _seconds_to_compile(shape, long), lambda: _seconds_to_compile(shape, short), rounds=3)


def _seconds_to_compile(shape: Shape, statements: int) -> float:
    """In processor time, since compiling uses one thread and never waits."""
    x = random(_THREADS + statements)
    results, expected = ([np.zeros((statements, _THREADS), np.float32), poisoned(_THREADS)] for _ in range(2))

    start = time.process_time()
    chain = shape.kernel(statements)
    chain[_THREADS](x, *results)
    seconds = time.process_time() - start

    chain[_THREADS](x, *expected, device="reference")
    for pair in zip(results, expected, strict=True):
        check(*pair, shape.tolerance)
    return seconds
