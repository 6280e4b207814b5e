"""From its first call on, a step needs little more memory than the arrays that are in use at once."""

import gc
import itertools
import random

import numpy as np
import pytest

import tensor as T
from kernelpy.interop.traces.placement import Lifetime, plan
from tensor import nn
from tests.support.devices import only_on
from tests.support.steps import CALLS, training

ROWS, WIDTHS = 512, (128, 512, 128, 256, 1024, 128)


def peak_of(device, step, *batches):
    gc.collect()
    device.reset_peak_memory()
    before = device.memory_used
    results = [step(*batch).item() for batch in batches for _ in range(CALLS)]
    return device.peak_memory - before, results


def network(device):
    T.manual_seed(0)
    with T.default_device(device):
        layers = [layer for pair in itertools.pairwise(WIDTHS) for layer in (nn.Linear(*pair), nn.ReLU())]
        model = nn.Sequential(*layers[:-1])
    T.evaluate(*model.parameters())
    return model


def batch(device, rows=ROWS):
    x = np.random.default_rng(0).random((rows, WIDTHS[0]), np.float32)
    return T.asarray(x, device=device), T.asarray(np.arange(rows, dtype=np.int32) % WIDTHS[-1], device=device)


@only_on("cpu", "cuda")
@pytest.mark.parametrize(("frozen", "allowed"), [(False, 1.02), (True, 1.15)])
def test_training_needs_the_memory_of_eager_ops_and_its_gradients(device, frozen, allowed):
    def run(wrap):
        model = network(device)
        return peak_of(device, wrap(training(model, T.optim.SGD(model.parameters(), lr=0.1))), batch(device))

    (eager, expected), (peak, losses) = run(lambda f: f), run(lambda f: T.jit(f, frozen=frozen))
    gradients = 4 * sum(x.size for x in network(device).parameters())
    assert losses == pytest.approx(expected, rel=1e-5)
    assert peak <= allowed * (eager + gradients)
    # Each layer's result, and the gradient of the widest on either side of its ReLU.
    assert eager <= 4 * ROWS * (sum(WIDTHS) + 2 * max(WIDTHS)) + gradients


@only_on("cpu", "cuda")
def test_inference_needs_two_layers_at_a_time(device):
    model = network(device)
    peak, _ = peak_of(device, T.jit(T.no_grad()(lambda x, _: model(x).sum())), batch(device))
    assert peak <= 1.02 * 4 * ROWS * max(map(sum, itertools.pairwise(WIDTHS)))


@only_on("cpu", "cuda")
def test_a_step_that_fills_the_device_can_meet_a_new_shape(device):
    model, batches = network(device), [batch(device, rows) for rows in (ROWS, ROWS - 8, ROWS)]
    f = T.no_grad()(lambda x, _: model(x).sum())
    eager, expected = peak_of(device, f, *batches)
    device.memory_limit = device.memory_used + int(1.1 * eager)
    try:
        assert peak_of(device, T.jit(f), *batches)[1] == pytest.approx(expected, rel=1e-5)
    finally:
        device.memory_limit = None


@pytest.mark.parametrize("can_split", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_temporaries_that_are_in_use_at_once_never_overlap(seed, can_split):
    draw = random.Random(seed).randrange
    lifetimes = [Lifetime(draw(1 << draw(16)), first := draw(40), first + draw(10)) for _ in range(60)]
    given = [draw(20_000) for _ in range(seed % 3)]
    places, added = plan(lifetimes, given, can_split=can_split)
    for each, (block, offset) in zip(lifetimes, places, strict=True):
        assert offset + each.nbytes <= (given + added)[block]
        assert offset % 512 == 0 if can_split else offset == 0
    for (a, p), (b, q) in itertools.combinations(zip(lifetimes, places, strict=True), 2):
        if p.block == q.block and a.first <= b.last and b.first <= a.last:
            assert can_split
            assert p.offset + a.nbytes <= q.offset or q.offset + b.nbytes <= p.offset
