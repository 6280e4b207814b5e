"""RMS norm, and the gradients of both norms."""

import math

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
from kernelpy.lib.along_axes import norm_gradients
from kernelpy.lib.schedules import ThreadGroup
from tests.support.tensors import normal

EPS = 0.1
FUNCTIONS = {True: kp.lib.layer_norm_gradients, False: kp.lib.rms_norm_gradients}


def expected_gradients(is_centred, x, d_out, weight, eps=EPS):
    def centred(rows):
        return rows - rows.mean(-1, keepdims=True) * is_centred

    x, d_out, weight = (each.astype(np.float64) for each in (x, d_out, weight))
    scale = (np.mean(centred(x) ** 2, -1, keepdims=True) + eps) ** -0.5
    standard, inner = centred(x) * scale, d_out * weight
    d_x = scale * (centred(inner) - standard * np.mean(inner * standard, -1, keepdims=True))
    return (d_x, *(terms.reshape(-1, x.shape[-1]).sum(0) for terms in (d_out * standard, d_out)))[: 2 + is_centred]


def assert_near(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.astype(np.float64), other, rtol=0, atol=tolerance * np.abs(other).max())


@pytest.mark.parametrize("shape", [(9, 77), pytest.param((1, 70_001), marks=pytest.mark.slow)], ids=str)
def test_rms_norm(device, shape):
    x, weight = normal(*shape) + 1, normal(shape[-1], seed=1)
    expected = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + EPS) * weight
    np.testing.assert_allclose(kp.lib.rms_norm(x, weight, EPS, device=device), expected, rtol=1e-6, atol=1e-6)


# On a GPU: several rows in a subgroup; one; a row in several subgroups; and one too long for the registers.
@pytest.mark.parametrize(
    ("is_centred", "shape", "dtype"),
    [
        (True, (3, 67, 37), np.float32),
        pytest.param(True, (1101, 392), np.float32, marks=pytest.mark.slow),
        pytest.param(False, (3, 1032), ml_dtypes.bfloat16, marks=pytest.mark.slow),
        pytest.param(True, (2, 9001), np.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_gradients(device, is_centred, shape, dtype):
    x, d_out, add = (normal(*shape, seed=seed).astype(dtype) for seed in range(3))
    weight = normal(shape[-1], seed=3)
    found = FUNCTIONS[is_centred](x, d_out, weight, EPS, add=add, device=device)
    d_x, *others = expected_gradients(is_centred, x, d_out, weight)
    assert [each.dtype for each in found] == [dtype] + [np.float32] * len(others)
    assert_near(found, (d_x + add.astype(np.float64), *others), 2e-6 if dtype is np.float32 else 2**-8)


def test_a_large_mean_an_outlier_and_unused_rows(device):
    x, d_out, weight = normal(4, 37) + 10_000, normal(4, 37, seed=1), normal(37, seed=2)
    x[1, 0], x[2], x[3, 5], d_out[2:] = 20_000, math.inf, math.nan, 0
    d_x, *others = kp.lib.layer_norm_gradients(x, d_out, weight, EPS, add=np.zeros_like(x), device=device)
    expected_d_x, *expected = expected_gradients(True, x[:2], d_out[:2], weight)
    assert_near((*d_x[:2], *others), (*expected_d_x, *expected), 2e-6)
    assert not d_x[2:].any()


def test_strided_and_empty_operands():
    x, d_out = normal(5, 6).T, np.broadcast_to(normal(5, seed=1), (6, 5))
    found = kp.lib.rms_norm_gradients(x, d_out, eps=EPS, device="reference")
    assert_near(found, expected_gradients(False, x, d_out, np.ones(5)), 2e-6)
    for shape in (0, 5), (5, 0):
        d_x, d_weight = kp.lib.rms_norm_gradients(*np.zeros((2, *shape), np.float32), device="reference")
        assert d_x.shape == shape and d_weight.tolist() == [0] * shape[1]


def test_bad_operands():
    with pytest.raises(ValueError, match=r"d_out has the shape \(3,\), but x has \(2, 3\)"):
        kp.lib.layer_norm_gradients(normal(2, 3), normal(3))
    with pytest.raises(TypeError, match="rows of floats, but x is i32"):
        kp.lib.rms_norm_gradients(np.int32([1]), normal(1))


def test_a_row_is_loaded_in_packs_with_no_branch_between_them():
    kernel = norm_gradients._in_registers(ThreadGroup(32, 8, 3, per_workgroup=1), kp.f32, False, False, False)
    x, d_out, d_x = (np.empty((8, 768), np.float16) for _ in range(3))
    text = kernel.source("cuda", x, d_out, x, x, EPS, d_x, np.empty((8, 1, 768), np.float32), grid=(8, 32))
    loads = text[text.index("&d_out[") : text.rindex("&x[")]
    assert text.count("8>*)&d_out[") == text.count("8>*)&x[") == 3 and "if (" not in loads
