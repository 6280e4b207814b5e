"""Times two ways of doing one job under the same conditions."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# Does the job once, or a batch of it, and returns the seconds for one.
Timer = Callable[[], float]

_BLOCK_SECONDS = 0.1
_NAP_SECONDS = 0.02
_MOST_NAPS = 25


class Times(NamedTuple):
    ours: float
    peer: float


def wall_clock(call: Callable[[], object], batch: int = 1, wait: Callable[[], object] = lambda: None) -> Timer:
    """Times `batch` calls and the `wait` for them to finish."""

    def timer() -> float:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        wait()
        return (time.perf_counter() - start) / batch

    return timer


def compare(ours: Timer, peer: Timer, rounds: int = 5) -> Times:
    """The median of each, taken in alternating blocks so that a change in the machine's load hits both.

    The caller has run both already, to check their results, so nothing is left to compile.
    """
    our_samples, peer_samples = [], []
    for _ in range(rounds):
        our_samples += sample_block(ours)
        peer_samples += sample_block(peer)
    return Times(statistics.median(our_samples), statistics.median(peer_samples))


def sample_block(timer: Timer, seconds: float = _BLOCK_SECONDS) -> list[float]:
    _wait_until_idle()
    deadline = time.perf_counter() + seconds
    samples = [timer()]
    while time.perf_counter() < deadline:
        samples.append(timer())
    # The first pays for waking the threads. That is lost in a job so long that it fills the block.
    return samples[1:] or samples


def _wait_until_idle() -> None:
    """A thread pool spins after a call, OpenBLAS's for 0.1 s, and would take cores from the other side."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return
