import gc
import threading

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.tensors import assert_close, normal


def leaf(data, device="cpu"):
    return T.asarray(data, device=device, requires_grad=True)


def test_gradients_are_summed_over_broadcast_axes(device):
    column, row = leaf(normal(3, 1), device), leaf(normal(1, 2), device)
    (column + row).sum().backward()
    assert (column.grad.tolist(), row.grad.tolist()) == ([[2]] * 3, [[3, 3]])


def test_a_write_to_a_saved_tensor_is_harmless(device):
    x = leaf(2.0, device)
    cube, power = x**3, T.exp(x)
    with T.no_grad():
        x[...] = 10
        power[...] = 0
    cube.backward()
    assert_close(x.grad, 12)
    power.backward()
    assert_close(x.grad, 12 + np.exp(2))


def test_a_write_by_another_library_is_harmless():
    host = np.full(1, 2, np.float32)
    x = T.asarray(host, copy=False, requires_grad=True)
    square = x * x
    host[:] = 10
    square.backward()
    assert x.grad.item() == 4


def test_a_graph_may_be_very_deep():
    x = y = leaf([1.0, 2.0])
    for _ in range(10_000):
        y = (y + 1)[:]
    y.sum().backward()
    assert x.grad.tolist() == [1, 1]
    for _ in range(10_000):
        x = x * x
    del x  # freeing it must not overflow the stack either


def test_backward_frees_the_graph_without_the_collector():
    x, cpu = leaf(normal(1 << 14)), kp.device("cpu")
    gc.collect()
    gc.disable()
    try:
        before = cpu.memory_used
        with T.fusion(False):
            loss = T.exp(T.tanh(T.sin(x))).sum()
        assert cpu.memory_used - before > 2 * 4 * x.size
        loss.backward()
        x.grad = None
        assert cpu.memory_used - before < 1024
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_a_retained_graph_accumulates():
    x = leaf([1.0, 2.0])
    y = x * x
    y.backward(T.asarray([1.0, 10.0]), retain_graph=True)
    y.backward(T.asarray([1.0, 0.0]))
    assert x.grad.tolist() == [4, 40]


def test_each_leaf_has_a_gradient_of_its_own():
    a, b, seed = leaf([1.0]), leaf([2.0]), T.asarray([1.0])
    (a + b).backward(seed)
    a.grad *= 5
    seed *= 7
    assert (a.grad.item(), b.grad.item()) == (5, 1)


def test_the_seed_may_be_a_gradient_that_the_pass_adds_to():
    a, b = leaf([1.0]), leaf([2.0])
    b.grad = T.asarray([3.0])
    (a + b).backward(b.grad)
    assert (a.grad.item(), b.grad.item()) == (3, 6)


def test_a_gradient_has_the_dtype_and_device_of_its_leaf(device):
    x = T.asarray([1.0, 2.0], dtype=T.float16, requires_grad=True)
    (x.to(device) * T.asarray([3.0, 4.0], device=device)).sum().backward()
    assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([3, 4], T.float16, "cpu")


def test_what_requires_a_gradient():
    x, seen = leaf([1.0]), []
    assert [y.requires_grad for y in (x * 2, x[0], x > 0, x.astype(T.int32), x.detach())] == [1, 1, 0, 0, 0]
    with T.no_grad():
        assert not (x * 2).requires_grad and not x[0].requires_grad
        with T.enable_grad():
            assert (x * 2).requires_grad
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert seen == [True]
    assert not T.no_grad()(T.exp)(x).requires_grad


def test_mistakes_name_their_cause():
    x = leaf([1.0, 2.0])
    with pytest.raises(RuntimeError, match=r"shape \(2,\)"):
        (x * 2).backward()
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        x.detach().sum().backward()
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        x.backward(T.ones(1))
    with pytest.raises(TypeError, match="i32"):
        T.asarray([1], requires_grad=True)
    with pytest.raises(RuntimeError, match="detach"):
        (x * 2).requires_grad = False
    with pytest.raises(ValueError, match=r"\(3,\)"):
        x.grad = T.ones(3)
    with pytest.raises(TypeError, match=r"shape \(2,\)"):
        T.grad(T.exp)(x)
    assert x.grad is None


def test_grad_nests(device):
    def f(x):
        return x * x * x * x

    x = T.asarray(2.0, device=device)
    assert [g(x).item() for g in (T.grad(f), T.grad(T.grad(f)), T.grad(T.grad(T.grad(f))))] == [32, 48, 48]
    assert not T.grad(f)(x).requires_grad


def test_nested_gradients_of_one_tensor_are_not_confused():
    assert T.grad(lambda x: x * T.grad(lambda y: x + y)(x))(T.asarray(3.0)).item() == 1
    assert T.grad(lambda x: T.grad(lambda y: x * y * y)(T.asarray(2.0)))(T.asarray(3.0)).item() == 4


def test_grad_takes_trees_and_leaves_grad_alone():
    weights, scale = {"a": T.asarray([1.0, 2.0]), "unused": [T.ones(3)]}, leaf(3.0)
    value, (of_weights, of_scale) = T.value_and_grad(lambda w, s: (w["a"] * s).sum(), (0, 1))(weights, scale)
    assert (value.item(), of_scale.item(), scale.grad) == (9, 3, None)
    assert (of_weights["a"].tolist(), of_weights["unused"][0].tolist()) == ([3, 3], [0, 0, 0])
    of_weights["a"].sum().backward()
    assert scale.grad.item() == 2


def test_grad_of_a_function_that_writes_to_its_argument():
    def f(x):
        x *= x
        return x.sum()

    x = leaf([3.0])
    assert (T.grad(f)(x).item(), x.item()) == (6, 3)
    with pytest.raises(RuntimeError, match="leaf"):
        T.grad(f)(x.detach())


def test_grad_under_no_grad():
    with T.no_grad():
        assert T.grad(T.square)(leaf(3.0)).item() == 6


def test_a_leaf_that_was_frozen_for_a_while_gets_its_gradient():
    w = T.ones(1, requires_grad=True)
    before = w * 2
    meanwhile = w.requires_grad_(False) * 4
    (before + meanwhile + w.requires_grad_() * 8).backward()
    assert w.grad.item() == 10


def test_no_grad_covers_a_generator_and_not_its_caller():
    @T.no_grad()
    def generate():
        try:
            yield (yield T.is_grad_enabled())
        finally:
            seen.append(T.is_grad_enabled())

    seen, items = [], generate()
    assert (next(items), T.is_grad_enabled(), items.send(5)) == (False, True, 5)
    items.close()
    assert seen == [False]
