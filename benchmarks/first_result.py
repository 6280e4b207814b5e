"""The row that times a whole process: start Python, import, compile saxpy, run it and check it."""

from benchmarks.fresh_process import run_python
from benchmarks.machine import require_module
from benchmarks.timing import Times, compare, wall_clock

_DATA = """
import numpy as np

a, x = np.float32(2), np.random.default_rng().random(1001, np.float32)
y, out = 1 - x, np.full_like(x, np.nan)
"""
_OURS = """
import kernelpy as kp

@kp.kernel
def saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]

saxpy[len(x)](a, x, y, out)
"""
_NUMBA = """
import numba

@numba.njit(parallel={parallel})
def saxpy(a, x, y, out):
    for i in numba.prange(len(out)):
        out[i] = a * x[i] + y[i]

saxpy(a, x, y, out)
"""
_CHECK = """
assert (out == a * x + y).all()
"""


def against_numba(*, parallel: bool) -> Times:
    require_module("numba")
    ours = wall_clock(lambda: run_python("-c", _DATA + _OURS + _CHECK))
    peer = wall_clock(lambda: run_python("-c", _DATA + _NUMBA.format(parallel=parallel) + _CHECK))
    run_python("-c", "import numba")  # so that neither side is timed reading its files from disk
    ours()
    return compare(ours, peer, rounds=3)
