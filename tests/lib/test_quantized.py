import numpy as np
import pytest

import kernelpy as kp
from kernelpy import lib
from kernelpy.lib.products import quantized_matmul
from tests.support.devices import only_on


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def decoded(q):
    """The layout as the manual gives it."""
    data = q.data.numpy() if isinstance(q.data, kp.Array) else q.data
    shifts = 32 - q.bits * np.arange(1, 32 // q.bits + 1, dtype=np.int32)
    codes = data[:, :, :-1, None] << shifts[:, None] >> (32 - q.bits)
    blocks = codes.reshape(*data.shape[:2], 32, 64).astype(np.float32) * data[:, :, -1:].view(np.float32)
    channels = blocks.transpose(0, 3, 1, 2).reshape(64 * len(data), -1)
    return (channels if q.axis else channels.T)[: q.shape[0], : q.shape[1]]


def assert_product(actual, x, q, tolerance=1e-6):
    x, w = x.astype(np.float64), decoded(q).astype(np.float64)
    assert actual.shape == (x @ w).shape
    assert (abs(actual - x @ w) <= tolerance * (abs(x) @ abs(w))).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_each_block_is_as_close_as_plain_rounding_or_closer(device, bits):
    x = normal(66, 40) * np.float32(10) ** np.arange(-33, 33, dtype=np.float32)[:, None]
    x[3] = 0
    q = lib.quantize(x, bits, device=device)
    np.testing.assert_array_equal(back := lib.dequantize(q, device=device), decoded(q))
    for block in (np.s_[:, :32], np.s_[:, 32:]):
        exact = x[block].astype(np.float64)
        step = abs(exact).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-300
        plain = np.linalg.norm(np.rint(exact / step) * step - exact, axis=1)
        assert (np.linalg.norm(back[block] - exact, axis=1) <= plain * 1.001).all()


def test_what_is_not_finite_makes_its_own_block_nan(device):
    x = normal(3, 40)
    x[0, 5], x[2, 39] = np.inf, np.nan
    is_nan = np.isnan(lib.dequantize(lib.quantize(x, device=device), device=device))
    np.testing.assert_array_equal(is_nan, [np.arange(40) < 32, np.zeros(40), np.arange(40) >= 32])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_largest_floats_stay_finite(device, dtype):
    x = normal(66, 40)
    x /= abs(x).max(axis=1, keepdims=True)
    largest = float(np.finfo(dtype).max)
    back = decoded(lib.quantize((x * largest).astype(dtype), 4, device=device))
    np.testing.assert_allclose(back / largest, x, atol=0.2)
    assert np.isfinite(back.astype(dtype)).all()


@pytest.mark.parametrize(
    ("left", "n", "bits", "axis"),
    [((64,), 65, 8, 0), ((2, 5, 135), 3, 4, 0), ((2, 70), 35, 8, 1), ((97, 37), 66, 8, 0), ((9, 70), 35, 4, 1)],
)
def test_products(device, left, n, bits, axis):
    x, q = normal(*left), lib.quantize(normal(left[-1], n), bits, axis)
    assert_product(lib.matmul(x, q, device=device), x, q)


@only_on("cuda", "webgpu")
@pytest.mark.parametrize("limit", [0, quantized_matmul._MAX_SMALL], ids=["large", "small"])
def test_a_vector_times_a_narrow_matrix(device, limit, monkeypatch):
    """Only a large one has its sum split between two launches."""
    monkeypatch.setattr(quantized_matmul, "_MAX_SMALL", limit)
    x, q = normal(1, 3000), lib.quantize(normal(3000, 70 + bool(limit)), 4, 0)
    before = device.launches
    assert_product(lib.matmul(x, q, device=device), x, q)
    assert device.launches - before == (1 if limit else 2)


@pytest.mark.parametrize(
    ("m", "bits", "dtype"),
    [(1, 4, kp.bf16), (6, 4, kp.bf16), (20, 8, kp.f16), (50, 4, kp.f16), (100, 8, kp.bf16), (300, 4, kp.bf16)],
    ids=str,
)
def test_no_weight_is_rounded_beside_16_bit_floats(device, m, bits, dtype):
    """The last channels are NaN, and must not reach those whose words lie just before theirs."""
    weights = normal(300, 136)
    weights[0, 128:] = np.nan
    x, q = normal(m, 300).astype(dtype.dtype), lib.quantize(weights, bits, 0)
    actual = lib.matmul(x, q, dtype=kp.f32, device=device)
    exact, scale = x.astype(float) @ decoded(q)[:, :128], abs(x.astype(float)) @ abs(decoded(q)[:, :128])
    low, high = ((exact + sign * 1e-6 * scale).astype(dtype.dtype) for sign in (-1, 1))
    assert ((low <= actual[:, :128]) & (actual[:, :128] <= high)).all()
    assert np.isnan(actual[:, 128:]).all()


def shifted(product, bias):
    return product + bias


def test_a_long_product_of_16_bit_floats_with_an_epilogue(device):
    x, q = normal(2100, 1).astype(np.float16).T, lib.quantize(normal(2100, 3), 8, 0)
    bias = np.float32([100, 200, 300])
    actual = lib.matmul(x, q, epilogue=shifted, operands=[bias], dtype=kp.f32, device=device)
    assert_product(actual - bias, x, q, 1e-4)


def test_rows_are_looked_up_and_checked(device):
    q = lib.quantize(normal(70, 5), 4, 0)
    np.testing.assert_array_equal(lib.dequantize(q, np.int32([69, 0, 69]), device=device), decoded(q)[[69, 0, 69]])
    for row in (70, -1):
        with pytest.raises(AssertionError, match=f"no row {row} among 70"):
            lib.dequantize(q, np.int32([row]), device=device)


def test_empty_matrices(device):
    q = lib.quantize(normal(0, 3), 8, 0, device=device)
    assert lib.dequantize(q, device=device).shape == (0, 3)
    np.testing.assert_array_equal(lib.matmul(normal(0), q, device=device), np.zeros(3))
    assert lib.matmul(normal(2, 3), q.T, device=device).shape == (2, 0)


def test_what_is_refused():
    x, q = normal(4, 4), lib.quantize(normal(4, 4))
    for error, message, call in [
        (ValueError, "only a matrix", lambda: lib.quantize(x[0])),
        (ValueError, "8 or 4 bits", lambda: lib.quantize(x, 2)),
        (ValueError, "axis 0 or 1", lambda: lib.quantize(x, 8, 2)),
        (TypeError, "takes floats", lambda: lib.quantize(x.astype(np.int32))),
        (ValueError, "needs i32 data of shape", lambda: lib.Quantized(q.data, (4, 40), 8, 1)),
        (ValueError, "cannot multiply the shapes", lambda: lib.matmul(x[:, :3], q)),
        (TypeError, "multiplies floats", lambda: lib.matmul(x.astype(np.int32), q)),
        (TypeError, "only the right operand", lambda: lib.matmul(q, x)),
        (TypeError, "vector of integers", lambda: lib.dequantize(q, x[0])),
        (AssertionError, f"no row {2**32}", lambda: lib.dequantize(q, np.int64([2**32]))),
    ]:
        with pytest.raises(error, match=message):
            call()
