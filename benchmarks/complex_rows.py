"""The rows that hold complex arithmetic to the speed of the same code on pairs of floats."""

from functools import partial

import numpy as np

import kernelpy as kp
from benchmarks.data import check, poisoned, random
from benchmarks.machine import require_device
from benchmarks.row import M, Row, by_length
from benchmarks.targets import Faster
from benchmarks.timing import Times, compare, wall_clock

_STEPS = 64


@kp.kernel
def multiply(x, y, out):
    i = kp.global_id()
    out[i] = x[i] * y[i]


@kp.kernel
def multiply_pairs(x, y, out):
    i = kp.global_id()
    a, b, c, d = x[2 * i], x[2 * i + 1], y[2 * i], y[2 * i + 1]
    out[2 * i], out[2 * i + 1] = a * c - b * d, a * d + b * c


@kp.kernel
def iterate(x, y, out):
    i = kp.global_id()
    z, c = 0.25 * x[i], 0.125 * y[i]
    for _ in range(_STEPS):
        z = z * z + c
    out[i] = z


@kp.kernel
def iterate_pairs(x, y, out):
    i = kp.global_id()
    a, b, c, d = 0.25 * x[2 * i], 0.25 * x[2 * i + 1], 0.125 * y[2 * i], 0.125 * y[2 * i + 1]
    for _ in range(_STEPS):
        a, b = a * a - b * b + c, a * b + b * a + d
    out[2 * i], out[2 * i + 1] = a, b


def against_pairs(ours: kp.Kernel, by_hand: kp.Kernel, name: str, n: int) -> Times:
    device, batch = require_device(name), 1 if name == "cpu" else 20
    floats = [kp.asarray(x, device=device) for x in (random(2 * n), random(2 * n), poisoned(2 * n), poisoned(2 * n))]
    x, y, _, out = (kp.view_as_complex(x.reshape(n, 2)) for x in floats)
    calls = partial(ours[n], x, y, out), partial(by_hand[n], *floats[:3])
    for call in calls:
        call()
    check(out.numpy().view(np.float32), floats[2].numpy(), 1e-6)
    return compare(*(wall_clock(call, batch, device.synchronize) for call in calls))


def complex_rows() -> list[Row]:
    rows = []
    for device, lengths in (("cpu", (4 * M, 4_000_037)), *((gpu, (32 * M, 32_000_011)) for gpu in ("cuda", "webgpu"))):
        for ours, by_hand in ((multiply, multiply_pairs), (iterate, iterate_pairs)):
            name = f"{device}-complex-{ours.__name__}".removeprefix("cpu-")
            cases = by_length(partial(against_pairs, ours, by_hand, device), *lengths)
            rows.append(Row(name, device, "pairs of floats", Faster(0.97), cases))
    return rows
