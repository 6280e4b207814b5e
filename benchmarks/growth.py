"""The rows for how time and memory grow with the data."""

import tracemalloc
from collections.abc import Callable

import kernelpy as kp
import tensor as T
from benchmarks import kernels
from benchmarks.data import check, poisoned, random
from benchmarks.tensors import chain
from benchmarks.timing import Timer, Times, compare, wall_clock

FACTOR = 10


def add_time(n: int) -> Times:
    """Of NumPy arrays, against a tenth of them. It fails if a launch copies one."""

    def timer(length: int) -> Timer:
        x, y, out = random(length), random(length), poisoned(length)
        kernels.add[length](x, y, out)
        check(out, x + y)
        if _bytes_taken(lambda: kernels.add[length](x, y, out)) >= x.nbytes:
            raise AssertionError("a launch took as much memory as a copy of an array")
        return wall_clock(lambda: kernels.add[length](x, y, out))

    return compare(timer(n), timer(n // FACTOR))


def chain_memory(n: int) -> Times:
    """In bytes, against the result alone."""
    x, y = T.asarray(random(n)), T.asarray(random(n))
    return Times(_peak_on_device(lambda: T.evaluate(chain(T, x, y))), 4 * n)


def attention_memory(length: int) -> Times:
    """In bytes, forwards and backwards, against a tenth of the length."""

    def peak(tokens: int) -> int:
        q, k, v = (T.asarray(x, requires_grad=True) for x in random(3, 1, 2, tokens, 64))
        return _peak_on_device(lambda: T.nn.attention(q, k, v, causal=True).sum().backward())

    return Times(peak(length), peak(length // FACTOR))


def _peak_on_device(work: Callable[[], object]) -> int:
    device = kp.device("cpu")
    device.reset_peak_memory()
    before = device.memory_used
    work()
    return device.peak_memory - before


def _bytes_taken(work: Callable[[], object]) -> int:
    """By the device, NumPy and Python."""
    tracemalloc.start()
    try:
        return _peak_on_device(work) + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
