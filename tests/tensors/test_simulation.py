"""Gradients through time, of loops of launches that update tensors in place."""

import gc
import math

import numpy as np
import pytest
from PIL import Image

import elastic
import kernelpy as kp
import tensor as T
from tests.support.devices import only_on
from tests.support.steps import is_replayed
from tests.support.tensors import assert_close, normal

WRAPPERS = {"eager": lambda f: f, "jit": T.jit, "frozen": T.jit(frozen=True)}
CELLS, DT = 4, 0.125


@kp.kernel
def deposit(x, field):
    i = kp.global_id()
    field[i % CELLS] += kp.sin(x[i]) * CELLS / len(x)


@kp.kernel
def push(x, v, field, stiffness, clock):
    i = kp.global_id()
    clock[i] += 1
    v[i] += DT * (field[i % CELLS] * v[i] - stiffness[()] * x[i] / clock[i])
    x[i] += DT * v[i]


def advance(x, v, stiffness, clock, steps):
    for _ in range(steps):
        deposit[len(x)](x, field := T.zeros(CELLS, device=x.device))
        push[len(x)](x, v, field, stiffness, clock)


def simulate(x, v, stiffness, steps, segments=0):
    x, v, clock = x.clone(), v.clone(), T.zeros(len(x), dtype=T.int32, device=x.device)
    for _ in range(segments):
        T.checkpoint(advance, x, v, stiffness, clock, steps // segments)
    if not segments:
        advance(x, v, stiffness, clock, steps)
    return (x * v).sum()


def with_tensor_ops(x, v, stiffness, steps):
    x, v = x.reshape(-1, CELLS), v.reshape(-1, CELLS)
    for step in range(steps):
        v = v + DT * (T.sin(x).mean(axis=0) * v - stiffness * x / (step + 1))
        x = x + DT * v
    return (x * v).sum()


def differentiated(f, count, device, *args):
    x = T.asarray(normal(count, seed=0), device=device)
    v, stiffness = (T.asarray(each, device=device, requires_grad=True) for each in (normal(count, seed=1), 2.0))

    def step():
        v.grad = stiffness.grad = None
        f(x, v, stiffness, *args).backward()
        return v.grad, stiffness.grad

    return step


@pytest.mark.parametrize("segments", [0, 3])
@pytest.mark.parametrize("wrap", WRAPPERS)
@only_on("cpu", "cuda")
def test_the_gradient_is_that_of_the_same_tensor_ops(device, wrap, segments):
    with T.fusion(False):
        expected = differentiated(with_tensor_ops, 8, "reference", 6)()
    step = WRAPPERS[wrap](differentiated(simulate, 8, device, 6, segments))
    for _ in range(4):
        for found, wanted in zip(step(), expected, strict=True):
            assert_close(found, wanted.numpy())
    assert wrap != "jit" or is_replayed(step)


@only_on("cpu", "cuda")
@pytest.mark.parametrize("wrap", ["eager", pytest.param("frozen", marks=pytest.mark.slow)])
def test_with_checkpoints_memory_grows_as_the_square_root_of_the_steps(device, wrap):
    count = 2**14

    def peak(steps, segments):
        step = WRAPPERS[wrap](differentiated(simulate, count, device, steps, segments))
        gc.collect()
        before = device.memory_used
        device.reset_peak_memory()
        for _ in range(1 if wrap == "eager" else 3):
            step()
        return (device.peak_memory - before) / (4 * count)

    few, many = (peak(steps, math.isqrt(steps)) for steps in (16, 64))
    assert many < 2 * few
    assert many < 64 < peak(64, 0) / 2


@kp.kernel
def products(x, lengths):
    i = kp.global_id()
    for j in range(1, lengths[i]):
        x[i, j] *= x[i, j - 1]


@pytest.mark.parametrize("wrap", ["eager", "jit"])
def test_rows_whose_lengths_are_data(wrap):
    x, lengths = T.asarray([[2.0, 3.0, 4.0]], requires_grad=True), T.asarray([1])

    @WRAPPERS[wrap]
    def step():
        x.grad = None
        products[1](y := x.clone(), lengths)
        y.sum().backward()
        return x.grad

    for length, expected in [(2, [4, 2, 1])] * 3 + [(3, [16, 10, 6])]:
        lengths[0] = length
        assert step().tolist() == [expected]


def test_views_and_bare_arrays_are_updated_in_place():
    def loss(call, state):
        state, clock = state.clone(), np.zeros(8, np.int32)
        for _ in range(2):
            call(lambda: push[8](state[0], state[1], T.ones(CELLS), T.ones(()), clock))
            call(advance, state[0], state[1], T.ones(()), T.ones(8, dtype=T.int32), 2)
        return (state[0] * state[1]).sum()

    state = T.asarray(normal(2, 8), requires_grad=True)
    direction, h = T.asarray(normal(2, 8, seed=1)), 1e-2
    for call in (lambda f, *args: f(*args), T.checkpoint):
        with T.no_grad():
            expected = (loss(call, state + h * direction) - loss(call, state - h * direction)).item() / (2 * h)
        state.grad = None
        loss(call, state).backward()
        assert (state.grad * direction).sum().item() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("wrap", ["eager", "jit"])
def test_a_checkpoint_that_updates_views_keeps_one_copy_of_their_base(wrap):
    count, device, stiffness, kept = 2**12, kp.device("cpu"), T.ones(()), []
    start = T.asarray(normal(count, 2).T, requires_grad=True)

    def part(state, clock):
        for _ in range(4):
            advance(state[0], state[1], stiffness, clock, 1)
            state[0, ::-2] *= T.broadcast_to(state[1, :1], (count // 2,)).clone()

    def gradient(call):
        state, clock, start.grad = start * 0.5, T.zeros(count, dtype=T.int32), None
        for _ in range(2):
            call(part, state, clock)
            if wrap == "eager":
                gc.collect()
                kept.append(device.memory_used / (4 * count))
        (state[0] * state[1]).sum().backward()
        return start.grad

    expected, step = gradient(lambda f, *args: f(*args)).numpy(), WRAPPERS[wrap](lambda: gradient(T.checkpoint))
    for _ in range(3):
        assert_close(step(), expected)
    if wrap == "eager":
        assert kept[3] - kept[2] < 3.5 < 12 < kept[1] - kept[0]


def test_a_checkpoint_may_overwrite_a_view_twice():
    @kp.kernel
    def square(x, out):
        out[kp.global_id()] = x[kp.global_id()] ** 2

    x, rows = T.asarray([1.0, 2.0], requires_grad=True), T.zeros((2, 2))
    T.checkpoint(lambda row: [square[2](source, row) for source in (x, x * 3)], rows[1])
    rows.sum().backward()
    assert x.grad.tolist() == [18, 36]


def test_complex_elements_that_are_left_alone_pass_their_gradient_on():
    @kp.kernel
    def double(z, out):
        out[kp.global_id()] = 2 * z[kp.global_id()]

    z = T.ones(2, dtype=T.complex64, requires_grad=True)
    a, b = z.clone(), z * 3
    for _ in range(3):
        double[1](a, b)
        a, b = b, a
    (a.real + 2 * a.imag).sum().backward()
    assert z.grad.tolist() == [8 + 16j, 3 + 6j]


def test_a_custom_op_may_read_its_output_back():
    @kp.kernel
    def cube(x, out):
        i = kp.global_id()
        out[i] = out[i] + x[i]
        out[i] *= out[i] * x[i]

    op = T.custom_op(cube, outputs=lambda x: {"out": (x.shape, x.dtype)}, grid=lambda x: x.shape)
    x, seed = T.asarray([1.0, 2.0], requires_grad=True), T.ones(2)
    op(x).backward(seed)
    assert (x.grad.tolist(), seed.tolist()) == ([3, 12], [1, 1])


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_the_elastic_ring_has_a_right_gradient_through_a_bounce_and_is_drawn(device, tmp_path, monkeypatch):
    monkeypatch.setattr(elastic, "START", (0.5, 0.17))
    with T.default_device(device):
        shape, throw = elastic.ring(), T.asarray([0.5, -3.0], requires_grad=True)

        def height(throw):
            return elastic.simulate(shape, throw, 16)[-1][:, 1].mean()

        height(throw).backward()
        with T.no_grad():
            step = T.asarray([0, 0.01])
            expected = (height(throw + step) - height(throw - step)).item() / 0.02
    assert throw.grad[1].item() == pytest.approx(expected, rel=0.02)
    assert expected < 0.9 * 16 * elastic.DT  # which it would be in free flight

    monkeypatch.setattr(elastic, "TARGET", (0.502, 0.166))
    before, after = elastic.main(
        ["--device", device.name, "--steps", "4", "--throws", "3", "--output", str(tmp_path / "a.png")]
    )
    assert after < before / 2
    assert Image.open(tmp_path / "a.png").size == (2 * elastic.PIXELS, elastic.PIXELS)
