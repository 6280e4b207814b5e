"""What loops of tensor ops may cost, in compilations, memory, Python calls and launches."""

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.runtime.capture import Graph
from kernelpy.runtime.launch.dispatch import COMPILE_AFTER
from tensor import nn
from tests.support.devices import only_on
from tests.support.launchers import python_calls, wait_for_compilation
from tests.support.steps import training
from tests.support.tensors import assert_close, normal


@pytest.fixture
def compiled(device, monkeypatch):
    """The kernels that the device has been given to compile."""
    found, compile_kernel = [], type(device)._compile
    monkeypatch.setattr(type(device), "_compile", lambda self, code: found.append(code) or compile_kernel(self, code))
    return found


def decay(p, is_in_place):
    if not is_in_place:
        return p * 0.8 - 2
    p *= 0.8
    p -= 2
    return p


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_loop_that_reads_stops_compiling(device, compiled, is_in_place):
    p, expected = T.asarray(normal(50), device=device), normal(50)
    for iteration in range(25):
        p, expected = decay(p, is_in_place), expected * 0.8 - 2
        assert float(T.sum(p * p)) == pytest.approx(np.sum(expected * expected), rel=1e-5)
        if iteration < 3:
            compiled.clear()
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("keeps_sums", [False, True])
def test_a_loop_that_never_reads_compiles_a_few_kernels(device, compiled, is_in_place, keeps_sums):
    p, sums = T.asarray(normal(50), device=device), []
    for _ in range(200):
        p = decay(p, is_in_place)
        if keeps_sums:
            sums.append(T.sum(p * p))
    assert_close(p, np.full(50, -10))
    assert len(compiled) <= 8


def conjugate_gradients(a, b, is_in_place):
    x, r, p, squared = T.zeros_like(b), b.clone(), b.clone(), T.sum(b * b)
    while True:
        product = a @ p
        alpha = squared / T.sum(p * product)
        if is_in_place:
            x += alpha * p
            r -= alpha * product
        else:
            x, r = x + alpha * p, r - alpha * product
        squared, before = T.sum(r * r), squared
        if is_in_place:
            p *= squared / before
            p += r
        else:
            p = r + (squared / before) * p
        yield x, float(T.sqrt(squared))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_conjugate_gradients_stop_compiling(device, compiled, is_in_place):
    a, b = normal(40, 40) @ normal(40, 40).T / 40 + np.eye(40, dtype=np.float32), normal(40)
    solver = conjugate_gradients(T.asarray(a, device=device), T.asarray(b, device=device), is_in_place)
    for iteration in range(25):
        x, residual = next(solver)
        if iteration < 3:
            compiled.clear()
    assert not compiled
    assert residual < 1e-5
    assert_close(x, np.linalg.solve(a, b))


SMALL_RESULTS = {
    "slice": lambda big: big[:2] * 2,
    "two slices": lambda big: T.tanh(big[0] + big[1]) * 2,
    "product": lambda big: big @ T.ones((512, 1), device=big.device),
    "product with an epilogue": lambda big: big @ T.ones((512, 1), device=big.device) + 1,
}


@pytest.mark.parametrize("result", SMALL_RESULTS.values(), ids=SMALL_RESULTS)
def test_small_pending_results_free_their_inputs(device, result):
    host, before = np.zeros((512, 512), np.float32), device.memory_used
    results = [result(T.asarray(host + n, device=device)) for n in range(20)]
    device.synchronize()
    assert device.memory_used - before < 3 * host.nbytes
    assert_close(results[7], result(T.asarray(host + 7)).numpy())


@pytest.mark.parametrize("part", [..., 0], ids=["whole", "row"])
def test_a_running_total_frees_what_it_has_added(device, part):
    host, before, total = np.ones((512, 512), np.float32), device.memory_used, 0
    for _ in range(30):
        total = total + T.asarray(host, device=device)[part]
        device.synchronize()
        assert device.memory_used - before < 8 * host.nbytes
    assert_close(total, 30 * host[part])


@only_on("cpu")
def test_an_eager_op_makes_few_python_calls(device):
    a, b = T.asarray(normal(61), device=device), T.asarray(normal(61), device=device)
    with T.fusion(False):
        for _ in range(COMPILE_AFTER + 2):
            a + b
        wait_for_compilation()
        a + b
        calls = python_calls(lambda: a + b)
    assert len(calls) <= 12, calls


@only_on("cpu", "cuda")
def test_a_warm_step_launches_afresh_only_what_touches_its_inputs_and_results(device, monkeypatch):
    replayed, replay = [], Graph.replay
    monkeypatch.setattr(kp.Graph, "replay", lambda graph: replayed.append(graph.launches) or replay(graph))
    with T.default_device(device):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    optimiser = T.optim.SGD(model.parameters(), momentum=0.5)
    step = T.jit(training(model, optimiser))
    for number in range(6):
        batch = T.asarray(normal(4, 8, seed=number), device=device), T.asarray([0, 1, 2, 3], device=device)
        replayed.clear()
        before = device.launches
        step(*batch)
    assert 1 <= len(replayed) <= 4
    assert device.launches - before - sum(replayed) <= 6 < sum(replayed)
