"""An op sees its inputs as they were when it was called, whatever is deferred and whoever writes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import assert_close, check_against_torch, normal


@kp.kernel
def clear(x):
    x[kp.global_id()] = 0


def test_a_write_comes_after_the_pending_readers(device):
    x = T.asarray([1.0, 2.0, 3.0], device=device)
    of_whole, of_view, of_product = x * 2 + 1, x[1:] * 2, x @ x
    x[1:] += 10
    assert (of_whole.tolist(), of_view.tolist(), of_product.item()) == ([3, 5, 7], [4, 6], 14)
    before_kernel = x * 2
    clear[3](x)
    assert (before_kernel.tolist(), x.tolist()) == ([2, 24, 26], [0, 0, 0])


def test_a_kernel_that_only_reads_a_tensor_leaves_its_readers_pending():
    @kp.kernel
    def double(x, out):
        out[kp.global_id()] = 2 * x[kp.global_id()]

    x, out = T.asarray([1.0, 2.0]), T.empty(2)
    pending, before = x + 1, x.device.launches
    double[2](x, out)
    assert (x.device.launches - before, out.tolist(), pending.tolist()) == (1, [2, 4], [2, 3])


def test_the_library_takes_a_tensor_where_it_is(device):
    total = kp.lib.sum(T.asarray([1.0, 2.0], device=device))
    assert (total.device, total.numpy()) == (device, 3)
    with pytest.raises(TypeError, match="Tensor"):
        kp.lib.map(abs, T.ones(2, device=device), dtype=kp.f32)


def test_overlapping_views_are_read_before_they_are_written(device):
    host = np.arange(8, dtype=np.float32)
    x = T.asarray(host, device=device)
    for array in (x, host):
        array[1:] = array[:-1]
        array += array[::-1]
        array[:-1] = array[1:] * 2 + 1
    assert x.tolist() == host.tolist()


def test_ops_on_shared_memory_are_not_deferred():
    host = np.ones(3, np.float32)
    copied, shared = T.asarray(host), T.asarray(host, copy=False)
    doubled = shared * 2
    host[:] = 5
    assert (copied.tolist(), shared.tolist(), doubled.tolist()) == ([1] * 3, [5] * 3, [2] * 3)

    before, exported = copied * 2, np.from_dlpack(copied)
    after = copied * 3
    exported[:] = 7
    assert (before.tolist(), after.tolist(), copied.tolist()) == ([2] * 3, [3] * 3, [7] * 3)


def test_two_imports_of_one_array_may_overlap():
    host = np.arange(5, dtype=np.float32)
    T.from_dlpack(host[1:])[...] = T.from_dlpack(host[:-1])
    assert host.tolist() == [0, 0, 1, 2, 3]


_SLICES = [slice(0, 3), slice(1, 4), slice(3, 6), slice(0, 6, 2), slice(1, 6, 2)]
_PLACES = st.tuples(st.integers(0, 2), st.sampled_from(_SLICES))
_ACTIONS = st.tuples(st.sampled_from(["new", "add", "scale", "assign", "mix", "view"]), _PLACES, _PLACES)


def _perform(actions, tensors, is_torch):
    tensors, views = [x * 1 for x in tensors], []
    for action, (target, part), (source, other) in actions:
        x, y = tensors[target], tensors[source]
        if is_torch:  # which refuses overlaps, and writes to what it has saved
            x_before, y = x.clone(), y.clone()
        else:
            x_before = x
        if action == "new":
            tensors[target] = x_before * y + 1
        elif action == "add":
            x[part] += y[other]
        elif action == "scale" and is_torch:
            x[...] = x_before * y
        elif action == "scale":
            x *= y
        elif action == "assign":
            x[part] = y[other]
        elif action == "mix":
            x[part] = x_before[other] * y[part] + 1
        else:
            views.append(x[part][1:])
    return (torch.cat if is_torch else T.concat)([*tensors, *views])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(_ACTIONS, max_size=6))
@pytest.mark.slow
def test_any_sequence_of_writes_and_its_gradient(actions):
    inputs = [normal(6, seed=seed, dtype=np.float64) for seed in range(3)]
    ours, theirs = (lambda *x, t=is_torch: _perform(actions, x, t) for is_torch in (False, True))
    check_against_torch(kp.device("cpu"), ours, theirs, *inputs)


def test_a_write_through_a_view_reaches_the_gradient_of_every_other(device):
    def compute(x, y):
        base = x * 2
        row, corner = base[0], base.T[1:, :2]
        corner[...] = y * y
        return row * base

    check_against_torch(device, compute, compute, normal(3, 4), normal(2), order=2, unfused=False)


def test_a_tensor_gains_a_gradient_by_being_written():
    x, out = T.asarray([1.0, 2.0], requires_grad=True), T.zeros((2, 2))
    with T.no_grad():
        row = out[1]
    row[...] = x * x
    out.sum().backward()
    assert_close(x.grad, [2, 4])


def test_bad_writes_change_nothing():
    x, leaf = T.asarray([1, 2]), T.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"f32.*i32"):
        x += 0.5
    with pytest.raises(ValueError, match=r"\(2, 2\).*\(2,\)"):
        x += T.ones((2, 2), dtype=T.int32)
    with pytest.raises(ValueError, match="broadcast"):
        T.broadcast_to(x, (3, 2))[...] = 0
    for target in (leaf, leaf[:1]):
        with pytest.raises(RuntimeError, match="no_grad"):
            target *= 2
    assert (x.tolist(), leaf.tolist()) == ([1, 2], [1, 1])


@pytest.mark.parametrize("key", [..., [0], [True, False]])
def test_a_view_made_without_gradients_cannot_be_written_with_them(key):
    y = T.ones(2, requires_grad=True) * 2
    with T.no_grad():
        view = y[:]
    with pytest.raises(RuntimeError, match=r"a view made under T\.no_grad"):
        view[key] = 0
    y += 1
    assert (view.tolist(), view.requires_grad) == ([3, 3], False)


def test_a_broadcast_view_of_a_tensor_that_is_written_later_has_two_derivatives(device):
    def f(x):
        y = x * 2
        view = T.broadcast_to(y[1:], (4, 2))
        y[2] = x[0] * x[1]
        return T.sum(view * view)

    x = T.asarray([1.0, 2.0, 3.0], device=device)  # f is 4 * (4 * b**2 + a**2 * b**2) for x = (a, b, c)
    assert T.grad(f)(x).tolist() == [32, 80, 0]
    assert T.grad(lambda x: T.sum(T.grad(f)(x)))(x).tolist() == [64, 72, 0]
