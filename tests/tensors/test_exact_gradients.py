"""Gradients and updates that must be neither lost nor turned into NaN."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.tensors import assert_close, normal


@pytest.mark.parametrize(
    ("function", "slope"),
    [(T.sqrt, 1), (T.log, 4), (lambda x: 1 / x, -16), (lambda x: x**0.5, 1), (lambda x: T.exp(T.log(x)) * x, 0.5)],
)
def test_a_gradient_of_zero_stays_zero_through_any_slope(device, function, slope):
    x = T.asarray([-1.0, 0.0, 0.25], device=device, requires_grad=True)
    (first,) = T.grad(lambda x: T.where(x > 0, function(x), 0).sum(), (0,))(x)
    assert_close(first, np.float32([0, 0, slope]))


def test_a_gradient_of_zero_keeps_its_own_derivative_and_others_keep_their_nan():
    x = T.asarray([-1.0, 0.25])
    by_weight = T.grad(lambda w: T.grad(lambda x: (w * T.sqrt(x)).sum())(x).sum())(T.zeros(2))
    assert by_weight.tolist() == [0, 1]
    assert math.isnan(T.grad(lambda x: T.sqrt(x).sum())(x)[0].item())


def test_threads_add_to_one_gradient(device):
    weight, interval = T.ones(100, device=device, requires_grad=True), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: (weight * 1).sum().backward(), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert weight.grad.tolist() == [200] * 100


def test_queries_that_see_no_key_give_zeros(device):
    q, k = (T.asarray(normal(length, 4), device=device, requires_grad=True) for length in (5, 2))
    out = nn.attention(q, k, k, causal=True)
    out.sum().backward()
    assert not out.numpy()[:3].any() and not q.grad.numpy()[:3].any()
    assert np.isfinite(k.grad.numpy()).all() and out.numpy()[3:].all()


@pytest.mark.slow
def test_a_padded_first_token_leaves_the_gradients_finite(device):
    layer = nn.MultiheadAttention(4, 1, batch_first=True, device=device)
    x, padding = T.asarray(normal(1, 3, 4), device=device), T.asarray([[True, False, False]], device=device)
    out, weights = layer(x, x, x, key_padding_mask=padding, is_causal=True)
    out.sum().backward()
    assert weights[0, :2].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert np.isfinite(layer.in_proj_weight.grad.numpy()).all()


def descend(optimiser, weight, steps):
    for _ in range(steps):
        weight.grad = T.ones_like(weight)
        optimiser.step()


@pytest.mark.parametrize("dtype", [T.bfloat16, T.float16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_steps_below_the_precision_of_a_parameter_add_up(device, name, dtype):
    weight = T.full(3, 8.0, dtype=dtype, device=device).requires_grad_()
    optimiser = getattr(T.optim, name)([weight], lr=2**-10)
    descend(optimiser, weight, 64)
    assert weight.tolist() == [8 - 2**-4] * 3
    with T.no_grad():
        weight[1] = 5
    descend(optimiser, weight, 64)
    assert weight.tolist() == [8 - 2**-3, 5 - 2**-4, 8 - 2**-3]


@pytest.mark.parametrize("has_master", [True, False])
@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("SGD", {"momentum": 1e-9}), ("Adam", {})])
def test_a_state_loads_with_or_without_its_master_copy(name, options, has_master):
    weight = T.full(1, 8.0, dtype=T.bfloat16).requires_grad_()
    first, second = (getattr(T.optim, name)([weight], lr=2**-10, **options) for _ in range(2))
    descend(first, weight, 10)
    second.load_state_dict({key: x for key, x in first.state_dict().items() if has_master or "master" not in key})
    descend(second, weight, 10)
    assert weight.item() == (8 - 2**-5 if has_master else 8)


def test_a_child_may_override_train():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    assert [module.training for module in nn.Sequential(Frozen(), nn.Dropout()).eval().train()] == [False, True]


def test_a_child_may_refer_to_its_parent():
    parent = nn.Sequential(child := nn.Dropout())
    child.owner = parent
    assert (parent.eval().training, child.training) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_infinite_gradient_of_a_masked_row_goes_no_further(device, create_graph):
    q, k = (T.asarray(x, device=device, requires_grad=True) for x in ([[1.0]] * 3, [[1.0], [2.0]]))
    T.sqrt(nn.attention(q, k, k, True)).sum().backward(create_graph=create_graph)
    assert np.isfinite(k.grad.numpy()).all() and q.grad[0].item() == 0


def test_scores_that_overflow_are_not_taken_for_a_mask():
    q, k = T.asarray([[1e20]]), T.asarray([[-1e20]])
    assert math.isnan(nn.attention(q, k, k).item())


def _losses(x, **options):
    return nn.cross_entropy(x, T.asarray([0, 1, 2], device=x.device), reduction="none", **options)


ROW_FUNCTIONS = {
    "softmax": nn.softmax,
    "log_softmax": nn.log_softmax,
    "layer_norm": lambda x: nn.layer_norm(x, x[2]),
    "rms_norm": lambda x: nn.rms_norm(x, x[2]),
    "batch_norm": lambda x: nn.batch_norm(x.T, None, None, training=True).T,
    "prod": lambda x: T.prod(x, axis=1),
    "cumulative_prod": lambda x: T.cumulative_prod(x, axis=1),
    "var": lambda x: T.var(x, axis=1),
    "std": lambda x: T.std(x, axis=1),
    "cross_entropy": lambda x: _losses(x, label_smoothing=0.1),
    "mse_loss": lambda x: nn.mse_loss(x, T.ones_like(x), reduction="none"),
    "l1_loss": lambda x: nn.l1_loss(x, T.ones_like(x), reduction="none"),
    "logistic_loss": lambda x: nn.binary_cross_entropy_with_logits(x, T.ones_like(x), reduction="none"),
}
BAD_ROWS, GOOD_ROW = [[-math.inf] * 3, [1, math.nan, math.inf]], [0.5, 2, -1]


def assert_no_gradient_in_unused_rows(name, device):
    gradient = T.grad(lambda x: ROW_FUNCTIONS[name](x)[2].sum())
    found, clean = (gradient(T.asarray([*rows, GOOD_ROW], device=device)) for rows in (BAD_ROWS, [GOOD_ROW] * 2))
    assert found.tolist() == clean.tolist() and not found.numpy()[:2].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_rows_that_are_left_out_afterwards_get_no_gradient(name):
    assert_no_gradient_in_unused_rows(name, "cpu")


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "prod"])
def test_every_device_keeps_a_gradient_of_zero(device, name):
    assert_no_gradient_in_unused_rows(name, device)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_a_row_of_nan_that_is_used_has_a_gradient_of_nan(name):
    weights = T.asarray([1.0, -1.0, 0.0])
    gradient = T.grad(lambda x: (ROW_FUNCTIONS[name](x)[1] * weights).sum())(T.asarray([*BAD_ROWS, GOOD_ROW]))
    assert np.isnan(gradient.numpy()[1, :2]).all()


def test_ignored_rows_and_unused_products_get_no_gradient():
    labels, x = T.asarray([-100, -100, 1]), T.asarray([*BAD_ROWS, GOOD_ROW])
    loss, gradient = T.value_and_grad(lambda x: nn.cross_entropy(x, labels, label_smoothing=0.1))(x)
    assert math.isfinite(loss.item()) and not gradient.numpy()[:2].any()
    assert T.grad(lambda x: T.cumulative_prod(x)[0])(x[1]).tolist() == [1, 0, 0]


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_nan_in_the_values_reaches_no_query_that_sees_no_key(need_weights):
    layer, x = nn.MultiheadAttention(4, 1), T.asarray(normal(3, 4))
    value = T.full((2, 4), math.nan)
    assert not layer(x, x[:2], value, is_causal=True, need_weights=need_weights)[0].numpy()[0].any()


def test_a_nan_in_the_padding_reaches_no_query():
    layer, x = nn.MultiheadAttention(4, 1), T.asarray(normal(3, 4))
    padding = T.asarray([False, False, True])
    padded = T.where(padding[:, None], math.nan, x)
    assert layer(x, padded, padded, padding)[0].tolist() == layer(x, x, x, padding)[0].tolist()
