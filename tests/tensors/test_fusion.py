import contextlib
import functools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tests.support.devices import only_on
from tests.support.tensors import assert_close, normal


@contextlib.contextmanager
def launching(device, count):
    before = device.launches
    yield
    assert device.launches - before == count


@contextlib.contextmanager
def compiling_nothing(monkeypatch, device):
    with monkeypatch.context() as patch:
        patch.setattr(type(device), "_compile", lambda *_: pytest.fail("a kernel was compiled"))
        yield


def chain(library, x, y, scale=1.5):
    return library.tanh(x * scale + y) * x - library.exp(y)


def test_a_chain_is_one_kernel_and_allocates_only_its_result(device):
    a, b = normal(64, 16), normal(16)
    x, y = T.asarray(a, device=device), T.asarray(b, device=device)
    device.reset_peak_memory()
    before = device.memory_used
    with launching(device, 1):
        result = chain(T, x, y)
        T.evaluate(result)
    assert device.peak_memory - before == a.nbytes
    assert_close(result, chain(np, a, b))
    with T.fusion(False), launching(device, 6):
        chain(T, x, y)


def test_a_backward_chain_is_one_kernel(device):
    x = T.asarray(normal(100), device=device, requires_grad=True)
    total = chain(T, x, x).sum()
    with launching(device, 1):
        total.backward()


def test_a_chain_fuses_into_a_reduction_and_into_a_product(device):
    a, b, c = normal(9, 7), normal(7, 6), normal(6)
    x, w, bias = (T.asarray(each, device=device) for each in (a, b, c))
    with launching(device, 1):
        assert_close(T.exp(x * 2).sum(axis=1), np.exp(a * 2).sum(1))
    result = T.tanh(x @ w + bias)
    with launching(device, 1):
        assert_close(result, np.tanh(a @ b + c))


def test_a_product_that_is_used_twice_is_computed_once():
    x = T.asarray(normal(9, 9))
    shifted = x @ x + 1
    first, second = T.tanh(shifted), shifted * 2
    del shifted
    with kp.profile(quiet=True) as profile:
        T.evaluate(first, second)
    assert [event.name for event in profile.events].count("matmul") == 1
    assert_close(second, (x.numpy() @ x.numpy() + 1) * 2)


def test_products_that_cannot_share_an_epilogue():
    a, b = normal(9, 9), normal(2, 9, 9)
    x, y = T.asarray(a), T.asarray(b)
    assert_close(x @ x - x.T @ x, a @ a - a.T @ a)
    assert_close(x @ x + y, a @ a + b)


def test_a_new_size_or_number_compiles_nothing(device, monkeypatch):
    T.evaluate(chain(T, T.asarray(normal(40), device=device), T.asarray(normal(40), device=device)))
    with compiling_nothing(monkeypatch, device):
        for shape, scale in [((1,), 2.0), ((1001,), -1), ((7, 5), 0.25), ((2, 3, 4), 0)]:
            a, b = normal(*shape), normal(*shape, seed=1)
            result = chain(T, T.asarray(a, device=device), T.asarray(b, device=device), scale)
            assert_close(result, chain(np, a, b, scale))


def test_more_operands_than_a_kernel_can_bind(device):
    rows = normal(100, 5)
    total = functools.reduce(operator.add, (T.asarray(row, device=device) for row in rows))
    assert_close(total, rows.sum(0))


def test_a_long_loop_takes_few_kernels_and_no_recursion():
    x, cpu = T.asarray([1, 2]), kp.device("cpu")
    before = cpu.launches
    for _ in range(3000):
        x = x + x - x + 1
    assert x.tolist() == [3001, 3002]
    assert cpu.launches - before < 9000 / 20


def test_in_place_ops_on_a_pending_tensor_stay_in_the_chain():
    x = T.asarray([1.0, 2.0])
    with launching(x.device, 1):
        y = x * 2
        y += 1
        y *= x
        assert y.tolist() == [3, 10]
    with launching(x.device, 1):
        x -= y * 0.5
    assert x.tolist() == [-0.5, -3]


_STEPS = [operator.add, operator.mul, operator.truediv, T.maximum, lambda x, y: T.where(x < y, T.exp(x), y - 0.1)]
_ENDS = [T.positive, lambda x: x.sum(axis=0), lambda x: x.max(axis=-1), lambda x: x.mean()]


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_fusing_changes_no_bit(device):
    @settings(max_examples=8, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.tuples(st.sampled_from(_STEPS), st.integers(0, 2)), min_size=2, max_size=4),
        st.sampled_from(_ENDS),
        st.sampled_from([T.float32, T.float16, T.bfloat16]),
        st.tuples(st.integers(2, 300), st.integers(2, 70)),
        st.booleans(),
    )
    def check(steps, end, dtype, shape, is_product):
        hosts = normal(*shape), normal(shape[1]), normal(*shape[::-1]), normal(shape[1], shape[1])
        full, row, transposed, square = (T.asarray(host, dtype=dtype, device=device) for host in hosts)

        def compute():
            x = full @ square if is_product else full
            for step, operand in steps:
                x = step(x, (full, row, transposed.T)[operand])
            return end(x).numpy().astype(np.float32)

        with T.fusion(False):
            unfused = compute()
        np.testing.assert_array_equal(compute(), unfused)

    check()
