"""The options of `nn.attention` and `nn.MultiheadAttention`."""

import json
import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.attention import attended, biased, chosen
from tests.support.pytorch import F, torch
from tests.support.tensors import assert_close, check_against_torch, normal

CPU, REFERENCE = kp.device("cpu"), kp.device("reference")  # the interpreter runs small ops sooner than they compile
CAP = 2.0


def leaves(*arrays):
    return [T.asarray(x, device=REFERENCE, requires_grad=True) for x in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_masks_windows_lengths_and_grouped_heads_against_pytorch(order):
    lengths = np.int32([7, 3])
    ahead = np.arange(7) - (np.arange(5)[:, None] + lengths[:, None, None, None] - 5)
    is_seen = torch.tensor((-2 <= ahead) & (ahead <= 0))

    def ours(q, k, v, mask):
        return nn.attention(q, k, v, True, mask=mask, scale=0.4, window=(2, None), lengths=[7, 3])

    def theirs(q, k, v, mask):
        sees_a_key = is_seen.any(-1, keepdim=True)
        bias = torch.where(is_seen | ~sees_a_key, mask, -math.inf)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, bias, scale=0.4, enable_gqa=True) * sees_a_key

    inputs = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 3), normal(4, 1, 7)
    check_against_torch(REFERENCE, ours, theirs, *inputs, order=order, unfused=False)


@pytest.mark.slow
def test_both_backward_passes_drop_what_the_forward_pass_dropped():
    """The result is linear in the values, so their gradient gives it back."""
    found, mask = [], T.asarray(chosen(3, 5), device=REFERENCE)
    for create_graph in (False, True):
        q, k, v = inputs = leaves(normal(2, 3, 4), normal(1, 5, 4), normal(1, 5, 2))
        out = nn.attention(q, k, v, mask=mask, dropout=0.5, generator=T.random.Generator(1))
        out.sum().backward(create_graph=create_graph)
        assert_close((v.grad * v).sum(), out.numpy().sum())
        found.append([x.grad.numpy() for x in inputs])
    for fused, taped in zip(*found, strict=True):
        assert_close(fused, taped)


@pytest.mark.slow
def test_a_score_function_has_a_first_derivative_and_refuses_a_second():
    arrays = normal(1, 2, 5, 4), normal(1, 2, 6, 4), normal(1, 2, 6, 3), normal(2), normal(1, 3)
    q, k, v, slopes, table = leaves(*arrays)
    nn.attention(q, k, v, score=biased, operands=(slopes, table)).sum().backward(create_graph=True)
    ends = [
        [attended(*arrays[:3], score=biased, operands=(arrays[3], arrays[4] + sign * step)).sum() for sign in (1, -1)]
        for step in 1e-6 * np.eye(3)
    ]
    assert_close(table.grad, [[(above - below) / 2e-6 for above, below in ends]])
    with pytest.raises(RuntimeError, match="a score function has no second derivative"):
        q.grad.sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_replay_draws_new_dropout_and_reads_new_lengths(frozen):
    x = T.asarray(normal(2, 6, 4))

    def step(lengths):
        return nn.attention(x, x, x, lengths=lengths, dropout=0.5)

    runs = []
    for f in (step, T.jit(step, frozen=frozen)):
        T.manual_seed(0)
        runs.append([f(T.asarray([length, 6])).tolist() for length in (6, 6, 6, 6, 2)])
    assert runs[0] == runs[1] and runs[0][2] != runs[0][3]


def capped(score, *_):
    return np.minimum(score, CAP)


def test_jit_sees_a_change_to_what_a_score_function_reads(monkeypatch):
    x = T.asarray(normal(6, 4))
    step = T.jit(lambda x: nn.attention(x, x, x, score=capped))
    for cap in (2.0, 2.0, 2.0, 2.0, 0.0):
        monkeypatch.setitem(globals(), "CAP", cap)
        assert_close(step(x), attended(*[x.numpy()] * 3, score=capped))


@pytest.mark.parametrize("score", [None, pytest.param(capped, marks=pytest.mark.slow)])
def test_the_module_agrees_with_numpy_with_and_without_its_weights(score):
    layer = nn.MultiheadAttention(8, 4, batch_first=True, num_kv_heads=2, scale=3.0, window=(3, 1))
    x, padding, bias = normal(2, 6, 8), np.arange(6) == np.int32([[0], [2]]), normal(6, 6)
    parts = np.split(x @ layer.in_proj_weight.numpy().T, [8, 12], axis=-1)
    q, k, v = (part.reshape(2, 6, -1, 2).swapaxes(1, 2) for part in parts)
    options = {"lengths": [6, 3], "score": score}
    whole = {"mask": np.where(padding[:, None, None], -np.inf, bias), "scale": 3.0, "window": (3, 1), **options}
    expected = attended(q, k, v, **whole).swapaxes(1, 2).reshape(x.shape) @ layer.out_proj.weight.numpy().T
    for need_weights in (False, True):
        out, weights = layer(*[T.asarray(x)] * 3, T.asarray(padding), need_weights, T.asarray(bias), **options)
        assert_close(out, expected)
    assert_close(weights, attended(q, k, np.eye(6), **whole).mean(axis=1))


@pytest.mark.slow
def test_the_memory_of_the_module_is_linear_with_padding():
    length, layer = 4096, nn.MultiheadAttention(4, 2, bias=False, num_kv_heads=1)
    x, padding = T.asarray(normal(length, 4)), T.arange(length) < 5
    CPU.reset_peak_memory()
    before = CPU.memory_used
    layer(x, x, x, padding, need_weights=False)[0].sum().backward()
    assert CPU.peak_memory - before < length * length // 4
    assert np.isfinite(gradient := layer.in_proj_weight.grad.numpy()).all() and gradient.all()


@pytest.mark.slow
def test_training_with_padding_and_dropout_fits_the_limits_of_a_browser(tmp_path):
    layer = nn.MultiheadAttention(4, 2, dropout=0.1)

    def gradient(x, padding):
        layer.zero_grad()
        layer(x, x, x, padding, need_weights=False)[0].sum().backward()
        return layer.in_proj_weight.grad

    T.export(gradient, T.zeros((3, 4)), T.arange(3) < 1, to=tmp_path / "bundle")
    shaders = json.loads(next((tmp_path / "bundle").glob("*.json")).read_text("utf-8"))["shaders"]
    assert "_attend" in [shader["name"] for shader in shaders]
    assert max(len(shader["bindings"]) + shader["log"] for shader in shaders) <= 8


def test_bad_arguments_are_refused():
    x = T.ones((3, 2, 4))
    with pytest.raises(TypeError, match="ndarray"):
        nn.attention(x, x, x, mask=np.ones((2, 2), bool))
    with pytest.raises(TypeError, match="operands of attention are a tuple or a list"):
        nn.attention(x, x, x, score=capped, operands=x)
    with pytest.raises(ValueError, match="num_kv_heads=3 must be positive, and divide num_heads=4"):
        nn.MultiheadAttention(8, 4, num_kv_heads=3)
    with pytest.raises(ValueError, match=r"must have shape \(2,\) here, but has \(3,\)"):
        nn.MultiheadAttention(4, 2)(x, x, x, lengths=[1, 2, 3])
    with pytest.raises(ValueError, match="a length of 4, but there are 3 keys"):
        nn.MultiheadAttention(4, 2)(x, x, x, lengths=[1, 4])
    with pytest.raises(TypeError, match="a pair of integers"):
        nn.MultiheadAttention(4, 2, window=2)(x, x, x)
