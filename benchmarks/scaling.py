"""The row that times Mandelbrot on many threads against one. A process fixes its thread count at the start."""

import statistics
import sys
import zlib

import numpy as np

from benchmarks import kernels
from benchmarks.cpu import mandelbrot_step
from benchmarks.data import POISON, poisoned
from benchmarks.fresh_process import run_python
from benchmarks.timing import Timer, Times, compare, sample_block, wall_clock


def against_one_thread(size: int, threads: int) -> Times:
    checksums = set()

    def timer_with(count: int) -> Timer:
        def timer() -> float:
            seconds, checksum = run_python("-m", __name__, str(size), KERNELPY_NUM_THREADS=str(count)).split()
            checksums.add(checksum)
            if len(checksums) > 1:
                raise AssertionError("the picture depends on the number of threads")
            return float(seconds)

        return timer

    return compare(timer_with(threads), timer_with(1), rounds=3)


def _print_time_and_checksum(size: int) -> None:
    step, out = mandelbrot_step(size), poisoned(size, size, dtype=np.int32)
    timer = wall_clock(lambda: kernels.mandelbrot[size, size](step, out))
    timer()
    if (out == POISON).any():
        raise AssertionError("some pixels were not written")
    print(statistics.median(sample_block(timer, seconds=0.25)), zlib.crc32(out))


if __name__ == "__main__":
    _print_time_and_checksum(int(sys.argv[1]))
