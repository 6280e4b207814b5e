"""Gradients through branches, loops and local arrays."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from tests.support.gradients import assert_gradients, blank, gradients, values

ONE = {"out": np.float32([1])}


@kernel
def squared_sum(x, out):
    total = 0
    for j in range(len(x)):
        total += x[j]
    out[0] = total * total


@kernel
def product(x, out):
    total = 1
    for j in range(len(x)):
        total *= x[j]
    out[0] = total


@kernel
def sum_until(x, out):
    total, j = 0, 0
    while j < len(x):
        total += x[j] ** 2
        if total > 4:
            break
        j += 2
    out[0] = total


def test_a_sum_and_a_running_product(device):
    found = gradients(squared_sum, 1, device, ONE, ["x"], x=np.float32([1, 2, 4]), out=blank(1))
    assert found["x"].tolist() == [14, 14, 14]
    found = gradients(product, 1, device, ONE, ["x"], x=np.float32([2, 3, 4]), out=blank(1))
    assert found["x"].tolist() == [12, 8, 6]


def test_a_long_product_with_a_zero(device):
    x = values(1000, low=0.99, high=1.01)
    x[617] = 0
    assert_gradients(product, 1, device, x=x, out=blank(1))


@pytest.mark.parametrize("length", [0, 1, 3, 4, 5, 15, 16, 17, 65, 4097])
def test_every_length_finds_its_checkpoints(device, length):
    length = min(length, 129) if device == "reference" else length  # the interpreter is slow
    x = np.resize(np.float32([2, 4, -0.5, 0.125, 2]), length)  # every product is exact
    found = gradients(product, 1, device, ONE, ["x"], x=x, out=blank(1))
    np.testing.assert_array_equal(found["x"], x.prod() / x)


@pytest.mark.parametrize("accumulating", [squared_sum, sum_until])
def test_an_accumulating_loop_keeps_no_checkpoints(device, accumulating):
    x = values(11)
    assert_gradients(accumulating, 1, device, x=x, out=blank(1))
    assert "_kept" not in kp.vjp(accumulating).source("ir", x, blank(1), grads=ONE | {"x": blank(11)})
    assert "_kept" in kp.vjp(product).source("ir", x, blank(1), grads=ONE | {"x": blank(11)})


def damped(a, b):
    if a > 1.2:
        return a * b, b
    elif a > 0.9:
        return kp.sin(a), a * b
    return b, a


@kernel
def jumps(x, out):
    i = kp.global_id()
    a, b = x[i, 0], x[i, 1]
    for j in range(x.shape[1] - 1, i % 3, -2):
        if x[i, j] < 0.6:
            continue
        a, b = damped(a * x[i, j], b)
        if a > 1.9:
            b = b * a
            break
        while b < 1:
            b = b * 1.1 + 0.1 * a
            if b > 1.08:
                out[i] = a * b
                return
    out[i] = a + b * b


@kernel
def nested(x, out):
    i, h = kp.global_id(), 0.3
    for j in range(i + 17):
        for k in range(j % 4 + i):
            h = kp.tanh(h * x[k] + x[(j + k) % len(x)] - 1) + 0.9 * h
        out[i, j] = h


@kernel
def recurrent(x, w, out):
    i = kp.global_id()
    state = kp.local(2, x.dtype)
    for t in range(7):
        if t + i == 8:
            break
        new = kp.local(2, x.dtype)
        for row in range(2):
            new[row] = w[row] * state[1 - row] + x[t]
        state[0], state[1] = new[0], new[1] * 0.5
        if x[t] > 1:
            state[t % 2] *= state[(t + i) % 2]
    out[i] = state[0] * state[1]


def test_break_continue_and_return(device):
    assert_gradients(jumps, 24, device, x=values(24, 9), out=blank(24))


def test_nested_loops(device):
    assert_gradients(nested, 3, device, x=values(7), out=blank(3, 20))


def test_local_arrays(device):
    assert_gradients(recurrent, 4, device, x=values(7), w=values(2, low=-1, high=1), out=blank(4))
