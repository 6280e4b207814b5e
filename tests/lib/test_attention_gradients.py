"""`lib.attention_gradients`, against the textbook's formulas in f64, and those against PyTorch."""

import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import lib
from kernelpy.lib.operands import Place
from kernelpy.lib.products import flash
from tests.support.devices import only_on
from tests.support.pytorch import torch

EPSILON = {kp.f16: 2**-10, kp.bf16: 2**-7, kp.f32: 2**-23, kp.f64: 2**-52}


def normal(shapes, dtype):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype.dtype) for shape in shapes]


def mask(q, k, causal):
    m, n = q.shape[-2], k.shape[-2]
    return np.tri(m, n, n - m if causal else n, dtype=bool)


def by_the_book(q, k, v, d_out, causal):
    """The result and the three gradients."""
    q, k, v, d_out = (x.astype(float) for x in (q, k, v, d_out))
    scale, is_seen = 1 / math.sqrt(q.shape[-1]), mask(q, k, causal)
    probs = np.exp(q @ k.swapaxes(-1, -2) * scale) * is_seen
    probs /= np.maximum(probs.sum(axis=-1, keepdims=True), 1e-300)
    out = probs @ v
    d_scores = probs * (d_out @ v.swapaxes(-1, -2) - (out * d_out).sum(axis=-1, keepdims=True)) * scale
    return out, d_scores @ k, d_scores.swapaxes(-1, -2) @ q, probs.swapaxes(-1, -2) @ d_out


def assert_gradients(device, dtype, q, k, v, d_out, causal):
    out, *expected = by_the_book(q, k, v, d_out, causal)
    if not (sees_a_key := mask(q, k, causal).any(axis=-1, keepdims=True)).all():
        d_out = np.where(sees_a_key, d_out, np.nan).astype(dtype.dtype)
    gradients = lib.attention_gradients(q, k, v, out.astype(dtype.dtype), d_out, causal, device=device)
    for gradient, exact in zip(gradients, expected, strict=True):
        assert (gradient.dtype, gradient.shape) == (dtype, exact.shape)
        bound = EPSILON[dtype] * (2 if dtype.is_half else 20) * abs(exact).max(initial=1)
        np.testing.assert_allclose(gradient.astype(float), exact, 0, bound, equal_nan=False)


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize("dtype", [kp.f32, kp.f16], ids=str)
@pytest.mark.parametrize("is_long_in_keys", [True, False], ids=["keys", "queries"])
def test_a_million_equal_terms_keep_their_digits(device, dtype, is_long_in_keys):
    if device.is_software and device != "cpu":
        pytest.skip("lavapipe ends a thread's loops after 65,535 iterations")
    m, n = (1, 1_000_000) if is_long_in_keys else (1_000_000, 2)
    q, k, v, d_out = (np.full((length, 8), 0.1, dtype.dtype) for length in (m, n, n, m))
    k[::2, 1], v[::2, 0] = -0.3, 0.7
    d_out *= 1 if is_long_in_keys else 0.25
    out = lib.attention(q, k, v, device=device)
    found = out, *lib.attention_gradients(q, k, v, out, d_out, device=device)
    for ours, exact in zip(found, by_the_book(q, k, v, d_out, False), strict=True):
        bound = (4 * EPSILON[dtype] if dtype.is_half else 1e-4) * abs(exact).max() + 2**-23
        np.testing.assert_allclose(ours.astype(float), exact, 0, bound)


@pytest.mark.parametrize("causal", [False, True])
def test_the_formulas_are_pytorchs(causal):
    *operands, d_out = normal([(2, 5, 7), (2, 9, 7), (2, 9, 3), (2, 5, 3)], kp.f64)
    q, k, v = tensors = [torch.tensor(x, requires_grad=True) for x in operands]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(mask(q, k, causal)))
    out.backward(torch.tensor(d_out))
    for ours, theirs in zip(by_the_book(*operands, d_out, causal), [out, *(x.grad for x in tensors)], strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), 0, 1e-14)


@pytest.mark.slow
def test_the_mask_ends_at_the_last_key_and_batches_broadcast(device):
    """Where queries outnumber keys, the first see none, and even a NaN in their gradient goes no further."""
    for m, n, causal in [(21, 17, True), (3, 19, True), (5, 18, False)]:
        operands = normal([(2, 3, m, 7), (2, 1, n, 7), (3, n, 5), (2, 3, m, 5)], kp.f32)
        assert_gradients(device, kp.f32, *operands, causal)


def assert_gradients_of_strided_heads(device, dtype, dim, value_dim):
    operands = normal([(333, 2, dim), (401, 2, dim), (401, 2, value_dim), (333, 2, value_dim)], dtype)
    for causal in (False, True):
        assert_gradients(device, dtype, *(x.swapaxes(0, 1) for x in operands), causal)


@only_on("cpu", "cuda")
def test_many_tiles(device):
    assert_gradients_of_strided_heads(device, kp.f16, 20, 70)


@only_on("cuda")
@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [(kp.bf16, 64, 64), (kp.f16, 128, 128), (kp.bf16, 256, 256), (kp.f32, 80, 80), (kp.f64, 32, 256)],
    ids=str,
)
def test_each_size_of_tile(device, dtype, dim, value_dim):
    assert_gradients_of_strided_heads(device, dtype, dim, value_dim)


@only_on("cpu", "cuda")  # lavapipe takes seconds to compile each
def test_empty_operands_have_gradients_of_zero(device):
    for batch, m, n, value_dim in [(2, 0, 4, 5), (2, 4, 0, 5), (2, 4, 4, 0), (0, 4, 4, 5)]:
        shapes = [(batch, 3, m, 7), (batch, 1, n, 7), (3, n, value_dim), (batch, 3, m, value_dim)]
        assert_gradients(device, kp.f32, *normal(shapes, kp.f32), causal=True)


def test_both_passes_agree_on_huge_scores(device):
    """Each query picks one key, whose value gets all of its gradient."""
    q, k, v, d_out = normal([(2, 3, 9, 7), (2, 1, 9, 7), (3, 9, 5), (2, 3, 9, 5)], kp.f32)
    q, k = q * 1e6, k * 1e6
    picks = np.eye(9)[np.where(mask(q, k, True), q @ k.swapaxes(-1, -2), -np.inf).argmax(axis=-1)]
    *_, d_v = lib.attention_gradients(q, k, v, np.float32(picks @ v), d_out, True, device=device)
    np.testing.assert_allclose(d_v, picks.swapaxes(-1, -2) @ d_out, 0, 1e-5)


def assert_gradients_from_statistics(device, queries, keys, causal):
    shapes = (2, 1, queries, 32), (1, 2, keys, 32), (1, 2, keys, 32), (2, 2, queries, 32)
    q, k, v, d_out = (kp.asarray(x, device=device) for x in normal(shapes, kp.f16))
    out, statistics = lib.attention(q, k, v, causal, return_statistics=True)
    assert (statistics is not None) == (device.family == "cuda")
    if statistics is None:
        statistics = flash.attend_plainly(Place.of(device), q, k, v, out, causal, keeps_statistics=True)
    gradients = lib.attention_gradients(q, k, v, out, d_out, causal, statistics=statistics)
    for gradient, exact in zip(gradients, by_the_book(*(x.numpy() for x in (q, k, v, d_out)), causal)[1:], strict=True):
        np.testing.assert_allclose(gradient.numpy(), exact, 0, 2 * EPSILON[kp.f16] * abs(exact).max(), equal_nan=False)
    with pytest.raises(ValueError, match=r"statistics here are f32 of shape \(4, 2, "):
        lib.attention_gradients(q, k, v, out, d_out, causal, statistics=statistics[0])


@pytest.mark.slow
def test_kept_statistics(device):
    assert_gradients_from_statistics(device, 30, 20, True)


@only_on("cuda")
@pytest.mark.parametrize(("queries", "keys", "causal"), [(600, 700, True), (130, 257, False)])
def test_kept_statistics_of_larger_tiles(device, queries, keys, causal):
    assert_gradients_from_statistics(device, queries, keys, causal)


@only_on("cuda")
def test_kept_statistics_agree_on_huge_scores(device):
    q, k, v, d_out = normal([(3, 600, 64)] * 4, kp.bf16)
    q, k = (np.ldexp(x.astype(np.float32), 20).astype(x.dtype) for x in (q, k))
    out, statistics = lib.attention(q, k, v, True, return_statistics=True, device=device)
    kept, found = (
        lib.attention_gradients(q, k, v, out, d_out, True, statistics=x, device=device) for x in (statistics, None)
    )
    np.testing.assert_array_equal(kept[2], found[2])


def test_bad_operands_are_refused():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=r"the shape \(2, 3\) .* but d_out has \(3, 2\)"):
        lib.attention_gradients(x, x, x, x, x.T)
    with pytest.raises(TypeError, match="q is f32 and out f64"):
        lib.attention_gradients(x, x, x, x.astype(float), x)
    with pytest.raises(ValueError, match="attention_gradients cannot combine"):
        lib.attention_gradients(x, x.T, x, x, x)
