"""The rows that time a replayed graph against the same launches made one by one."""

import numpy as np

import kernelpy as kp
from benchmarks import kernels
from benchmarks.data import check, random
from benchmarks.machine import require_device
from benchmarks.timing import Times, compare, wall_clock

_KERNELS = 200
_BATCH = 5


def against_launches(name: str, n: int) -> Times:
    """The time for each kernel of a chain, in which each needs the result of the one before."""
    device, add, host_step = require_device(name), kernels.add, np.floor(100 * random(n))  # whole, so sums are exact
    step = kp.asarray(host_step, device=device)
    ping, pong = kp.zeros(n, kp.f32, device), kp.zeros(n, kp.f32, device)

    def chain() -> None:
        for _ in range(_KERNELS // 2):
            add[n](ping, step, pong)
            add[n](pong, step, ping)

    with kp.capture(device) as graph:
        chain()
    for runs, run in enumerate((chain, graph.replay), 1):
        run()
        check(ping.numpy(), runs * _KERNELS * host_step)
    times = compare(*(wall_clock(run, _BATCH, device.synchronize) for run in (graph.replay, chain)))
    return Times(times.ours / _KERNELS, times.peer / _KERNELS)
