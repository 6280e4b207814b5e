import functools
import gc
import random

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.steps import assert_like_eager, is_replayed, training
from tests.support.tensors import assert_close, check_against_torch, normal

WRAPPERS = {"eager": lambda f: f, "jit": T.jit, "frozen": T.jit(frozen=True)}


def plainly(f, *args, **keywords):
    return f(*args, **keywords)


@only_on("reference", "cuda")
def test_two_derivatives_match_pytorch(device):
    def ours(x, w):
        return T.checkpoint(lambda x: T.tanh(x @ w) * x, x)

    def theirs(x, w):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(lambda x: torch.tanh(x @ w) * x, x, use_reentrant=False)

    check_against_torch(device, ours, theirs, normal(3, 4), normal(4, 4), order=2, unfused=False)


@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_training_with_dropout_batch_norm_and_autocast_is_unchanged(device, wrap):
    def train(call, wrap):
        T.manual_seed(0)
        block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8)).to(device)
        model = T.autocast()(lambda x: call(lambda x: T.tanh(call(block, x)), x))
        step = wrap(training(model, T.optim.SGD(block.parameters(), 0.1)))
        x, labels = T.asarray(normal(8, 8), device=device), T.arange(8, device=device)
        losses = [step(x, labels).item() for _ in range(4)]
        return losses, {name: x.tolist() for name, x in block.state_dict().items()}, T.rand(device=device).item()

    assert train(T.checkpoint, WRAPPERS[wrap]) == train(plainly, WRAPPERS["eager"])


@only_on("cpu", "cuda")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_it_saves_memory(device, wrap):
    def peak(call):
        layers = [nn.Linear(32, 32, device=device) for _ in range(36)]
        blocks = [nn.Sequential(*(nn.Sequential(x, nn.Tanh()) for x in layers[at : at + 6])) for at in range(0, 36, 6)]
        model = functools.partial(functools.reduce, lambda x, block: call(block, x), blocks)
        step = WRAPPERS[wrap](training(model, T.optim.SGD(nn.ModuleList(layers).parameters())))
        x, labels = T.asarray(normal(4096, 32), device=device), T.arange(4096, device=device) % 32
        gc.collect()
        before = device.memory_used
        device.reset_peak_memory()
        for _ in range(3):
            step(x, labels)
        return (device.peak_memory - before) / (4 * x.size)

    assert peak(T.checkpoint) < 20 < 36 < peak(plainly)


def test_nested_checkpoints_keep_only_the_outer_inputs():
    x, device = T.asarray(normal(1000), requires_grad=True), kp.device("cpu")
    inner = T.jit(lambda x: nn.softmax(nn.softmax(x)))
    gc.collect()
    before = device.memory_used
    y = T.checkpoint(lambda x: T.checkpoint(inner, T.checkpoint(inner, x)), x)
    assert device.memory_used - before == 4 * y.size


def test_a_step_is_replayed_while_numbers_and_indices_change():
    def make():
        w, table = T.asarray(normal(4, 4), requires_grad=True), T.asarray(normal(8, 4))

        def step(number):
            w.grad = None
            T.checkpoint(lambda: T.sin(T.tanh(table[number] @ w) * (number + 0.5))).sum().backward()
            return w.grad

        return step, lambda step, number: step(number)

    step, call = assert_like_eager(make)
    assert is_replayed(call)
    assert step.recordings == 1


def test_the_function_runs_once_so_later_changes_do_not_matter():
    x, calls = T.asarray([1.0, 2.0], requires_grad=True), []

    def f(x, *, power):
        calls.append(None)
        return {"y": T.sin(x * len(calls) * weight) ** power, "note": "any"}

    weight = T.ones(2)
    y = T.checkpoint(f, x, power=1)["y"].sum()
    weight += 5
    y.backward(retain_graph=True)
    y.backward()
    assert len(calls) == 1
    assert_close(x.grad, 2 * np.cos([1, 2]))


@kp.kernel
def scale_kernel(x, factors, out):
    i = kp.global_id()
    out[i] = x[i] * x[i] * factors[i]


def launch(x, factors):
    scale_kernel[x.size](x.reshape(-1), factors, out := T.zeros(x.size))
    return out.reshape(x.shape)


def write_in_place(x, y):
    x *= y
    return T.sin(x)


def write_an_alias(x, y):
    first, row = T.sin(x), x[0]
    x *= 2
    return first * row


def write_shared_memory(x, y):
    shared = T.from_dlpack(host := np.ones(3, np.float32))
    first = T.sin(x * shared)
    host += 1
    return T.sin(first * shared)


STEPS = [
    lambda x, y: T.tanh(x @ y),
    lambda x, y: nn.softmax(x) * y,
    lambda x, y: nn.dropout(x) * y,
    lambda x, y: T.sin(x.T * y[0]),
    lambda x, y: T.sin(x) * float(y.detach()[0, 0]),
    lambda x, y: launch(T.tanh(x), y.reshape(-1)),
    lambda x, y: launch(T.tanh(x), np.ones(9, np.float32)),
    lambda x, y: T.grad(lambda x: T.sin(x * y).sum())(x),
    lambda x, y: T.sin(x.to("reference")).to("cpu"),
    write_in_place,
    write_an_alias,
    write_shared_memory,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_are_unchanged(seed):
    def run(call, wrap):
        x, y = (T.asarray(normal(3, 3, seed=each), requires_grad=True) for each in (0, 1))

        def part(x, rng, depth):
            for _ in range(rng.randint(1, 3)):
                x = call(part, x, rng, depth + 1) if rng.random() < 0.5 - depth / 6 else rng.choice(STEPS)(x, y)
            return x

        @wrap
        def step():
            x.grad = y.grad = None
            out = call(lambda x: STEPS[seed](part(STEPS[seed](x, y), random.Random(seed), 0), y), x + y)
            out.sum().backward()
            return out, x.grad, y.grad

        T.manual_seed(0)
        with T.fusion(False):  # so that the programs share their kernels
            return [[each.tolist() for each in step()] for _ in range(3)]

    assert run(T.checkpoint, T.jit) == run(T.checkpoint, WRAPPERS["eager"]) == run(plainly, WRAPPERS["eager"])


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="function first"):
        T.checkpoint(T.ones(1), T.sin)
