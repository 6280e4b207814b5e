"""`lib.matmul` and `lib.attention`, against NumPy in f64."""

import math
import operator

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import lib
from kernelpy.lib.operands import Place
from kernelpy.lib.products.matrices import realigned
from tests.support.devices import only_on, require
from tests.support.values import assert_same, for_dtypes, small_numbers

COMPILED = ("cpu", "cuda", "webgpu")
EPSILON = {kp.f16: 2**-10, kp.bf16: 2**-7, kp.f32: 2**-23, kp.f64: 2**-52}


def whole(shape, dtype=np.float32, seed=0):
    return (small_numbers(shape, below=3, seed=seed) - 1).astype(dtype)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype.dtype)


def exact_product(a, b):
    return np.asarray(a.astype(float) @ b.astype(float)).astype(a.dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((13, 7), (7, 21)),
        ((17, 2100), (2100, 9)),
        ((1, 70), (70, 33)),
        ((33, 1100), (1100,)),
        ((70,), (70,)),
        ((3, 5), (2, 5, 40)),
        ((2, 1, 9, 5), (3, 5, 8)),
        ((9, 0), (0, 8)),
        ((0, 4), (4, 8)),
    ],
    ids=str,
)
def test_shapes_combine_as_in_numpy(device, left, right):
    a, b = whole(left), whole(right, seed=1)
    assert_same(lib.matmul(a, b, device=device), exact_product(a, b))


@only_on(*COMPILED)
@for_dtypes(kp.f16, kp.bf16, kp.f32, kp.f64)
def test_the_error_scales_with_the_sum_of_magnitudes(device, dtype):
    require(device, dtype)
    m, k, n = (333, 777, 1000) if not device.is_software else (40, 130, 50)
    a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
    result = lib.matmul(kp.asarray(a, device=device), kp.asarray(b, device=device))
    assert (result.device, result.dtype) == (device, dtype)
    a, b = a.astype(float), b.astype(float)
    bound = EPSILON[dtype] * abs(a @ b) + math.sqrt(k) * min(EPSILON[dtype], 2**-23) * (abs(a) @ abs(b))
    assert (abs(result.numpy().astype(float) - a @ b) <= bound).all()


@only_on(*COMPILED)
def test_tf32_is_used_on_request_alone(device):
    size = 40 if device.is_software else 301
    a, identity = np.full((size, size), 1 + 2**-10 + 2**-12, np.float32), np.eye(size, dtype=np.float32)
    assert_same(lib.matmul(a, identity, device=device), a)
    assert (lib.matmul(identity, a, tf32=True, device=device) == 1 + 2**-10).all()
    with pytest.raises(TypeError, match="tf32 is for products of f32, but this is one of f16"):
        lib.matmul(*[a.astype(np.float16)] * 2, tf32=True, device=device)


@only_on(*COMPILED)
@for_dtypes(kp.f16, kp.f32)
def test_views_are_multiplied_where_they_lie(device, dtype):
    host = whole((24, 24), dtype.dtype)
    x = kp.asarray(host, device=device)
    for left, right in [
        (lambda x: x.T, lambda x: x.T),
        (lambda x: x[1::2, 1:], lambda x: x[:0:-1]),
        (lambda x: x[2], lambda x: x.T),
    ]:
        assert_same(lib.matmul(left(x), right(x)).numpy(), exact_product(left(host), right(host)))


@only_on("cpu", "cuda")
@pytest.mark.parametrize(("m", "k", "n"), [(1030, 520, 2100), (256, 256, 256), (2, 3000, 1500), (1500, 3000, 3)])
@for_dtypes(kp.f16, kp.f32)
def test_each_size_of_tile(device, dtype, m, k, n):
    a, b = whole((m, k), dtype.dtype), whole((k, n), dtype.dtype, seed=1)
    assert_same(lib.matmul(a, b, device=device), exact_product(a, b))


@only_on("cpu")
@pytest.mark.parametrize("m", [5, 8, 13])
def test_a_few_rows_times_a_large_matrix_or_its_transpose(device, m):
    a, b = whole((m, 1100)), whole((1100, 2100), seed=1)
    for right in (b, b.T.copy().T):
        assert_same(lib.matmul(a, right, device=device), exact_product(a, b))


@only_on("cpu")
def test_the_last_strip_may_have_any_width(device):
    a, b = whole((90, 70)), whole((70, 256), seed=1)
    for n in range(192, 257):
        assert_same(lib.matmul(a, b[:, :n], device=device), exact_product(a, b[:, :n]))


def scaled_relu(product, bias, is_kept, scale):
    return kp.where(is_kept, max(product + bias, 0) * scale, -1)


@kp.kernel
def apply_scaled_relu(products, bias, is_kept, scale, out):
    i = kp.global_id()
    out[i] = scaled_relu(products[i], bias[i], is_kept[i], scale)


@only_on(*COMPILED)
@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((2, 70, 130), (130, 136), kp.f16),
        ((20, 2100), (2100, 9), kp.f32),
        ((3, 70), (70, 36), kp.f32),
        ((2, 33, 70), (70,), kp.f16),
    ],
    ids=str,
)
def test_an_epilogue_gives_the_bits_of_a_kernel_after_the_product(device, left, right, dtype):
    a, b = (kp.asarray(normal(shape, dtype, seed), device=device) for seed, shape in enumerate((left, right)))
    products = lib.matmul(a, b).numpy()
    bias, is_kept = normal(products.shape[-1:], kp.f32)[::-1], normal((*products.shape[:-1], 1), kp.f32) > -1
    flat = [np.broadcast_to(x, products.shape).flatten() for x in (products, bias, is_kept)]
    expected = np.empty(products.shape, np.float32)
    for scale in map(np.float32, (0.3, 7)):
        before = device.launches
        lib.matmul(a, b)
        launches = device.launches - before
        result = lib.matmul(a, b, epilogue=scaled_relu, operands=(bias, is_kept, scale), dtype=np.float32)
        assert device.launches == before + 2 * launches
        apply_scaled_relu[products.size](*flat, scale, expected.reshape(-1), device=device)
        assert_same(result.numpy(), expected)


@only_on(*COMPILED)
def test_an_epilogue_may_give_any_dtype_or_ignore_the_product(device):
    a = whole((9, 9), np.float16)
    product = exact_product(a, a)
    assert_same(lib.matmul(a, a, epilogue=operator.gt, operands=[a], dtype=kp.bool, device=device), product > a)
    result = lib.matmul(a, a, epilogue=lambda _, x: x, operands=[np.int32(-3)], dtype=kp.i16, device=device)
    assert_same(result, np.full((9, 9), -3, np.int16))


@only_on("cuda", "webgpu", "reference")
@pytest.mark.parametrize(("m", "k", "n"), [(4, 77, 24), (2, 300, 19), (1, 140_001, 3)])
def test_gemv_takes_a_matrix_in_either_layout(device, m, k, n):
    a, b = whole((m, k)), whole((k, n), seed=1)
    transposed = kp.asarray(b.T.copy(), device=device).T
    assert_same(lib.matmul(a, b, device=device), exact_product(a, b))
    assert_same(lib.matmul(a, transposed).numpy(), exact_product(a, b))


def test_unaligned_rows_are_realigned_in_one_launch(device):
    hosts = whole((2, 5, 13), np.float16), whole((3, 3), np.float16), whole((7, 9), np.float16)[:, ::-1]
    arrays, before = [kp.asarray(x, device=device) for x in hosts], device.launches
    copies = realigned(Place.of(device), arrays, (True, False, True))
    assert (device.launches - before, [x.strides[-2] for x in copies]) == (1, [32, 6, 32])
    for copy, host in zip(copies, hosts, strict=True):
        assert_same(copy.numpy(), host)


def attended(q, k, v, causal):
    q, k, v = (x.astype(float) for x in (q, k, v))
    (m, dim), n = q.shape[-2:], k.shape[-2]
    is_seen = np.tri(m, n, n - m if causal else n, bool)
    scores = np.where(is_seen, q @ k.swapaxes(-1, -2) / math.sqrt(dim), -np.inf)
    with np.errstate(invalid="ignore"):
        probs = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.where(is_seen, probs / probs.sum(axis=-1, keepdims=True), 0) @ v


def assert_attends(device, dtype, shapes, causal):
    q, k, v = (normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    result = lib.attention(q, k, v, causal, device=device)
    assert result.dtype == dtype
    tolerance = EPSILON[dtype] * (2 if dtype.is_half else 20)
    np.testing.assert_allclose(result.astype(float), attended(q, k, v, causal), tolerance, tolerance)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_aligns_the_mask_to_the_last_key_and_broadcasts(device, causal):
    for queries, keys in [(1, 70), (14, 14), (9, 5), *[(77, 77)] * (device == "cpu")]:
        assert_attends(device, kp.f32, [(2, 3, queries, 7), (2, 1, keys, 7), (3, keys, 5)], causal)


@only_on("cpu", "cuda")
@pytest.mark.parametrize(
    ("dtype", "dim"), [(kp.bf16, 64), (kp.f16, 128), (kp.f16, 20), (kp.bf16, 256), (kp.f32, 80), (kp.f64, 32)], ids=str
)
def test_attention_over_many_tiles(device, dtype, dim):
    for causal in (False, True):
        assert_attends(device, dtype, [(2, 333, dim), (2, 401, dim), (2, 401, dim)], causal)


@only_on("cpu", "cuda")
@pytest.mark.parametrize("shape", [(35, 200, 32), (1, 1100, 32)], ids=["partial bands of heads", "tallest tiles"])
def test_causal_attention_whose_first_tile_hangs_over(device, shape):
    assert_attends(device, kp.bf16, [shape] * 3, True)


def test_attention_takes_huge_scores(device):
    q, k, v = np.float32([[1e6]]), np.float32([[1.1e6], [0.3e6]]), np.float32([[3], [5]])
    assert lib.attention(q, k, v, device=device).tolist() == [[3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lib.matmul(whole((2, 2, 2)), whole((3, 2, 2))), ValueError, r"batch axes .* \(3, 2, 2\)"),
        (lambda x: lib.matmul(x, x), ValueError, r"shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: lib.matmul(x, x[0, 0]), ValueError, "shapes"),
        (lambda x: lib.matmul(x, x.T.astype(np.float16)), TypeError, "f32 and f16"),
        (lambda x: lib.matmul(x.astype(int), x.T.astype(int)), TypeError, "floats"),
        (lambda x: lib.matmul(x, x.T, operands=[x]), TypeError, "only for an epilogue"),
        (
            lambda x: lib.matmul(x, x.T, epilogue=max, operands=[x]),
            ValueError,
            r"shape \(2, 3\) does not broadcast to the shape \(2, 2\)",
        ),
        (lambda x: lib.attention(x, x.T, x), ValueError, "shapes"),
        (lambda x: lib.attention(x, x, x.astype(float)), TypeError, "one dtype"),
        (lambda x: lib.attention(x, x, whole((2, 300))), ValueError, "from 1 to 256"),
    ],
)
def test_bad_operands_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(whole((2, 3)))


@only_on("cpu", "cuda")
@pytest.mark.parametrize("rows", [1, 8])
def test_a_product_over_millions_of_terms_keeps_its_digits(device, rows):
    """Equal terms are the worst case. Summed in one sequence, these would be wrong by several percent."""
    k = 4_000_000
    a, b = np.full((rows, k), 0.1, np.float32), np.ones((k, 5), np.float32)
    np.testing.assert_allclose(kp.lib.matmul(a, b, device=device), k / 10, 5e-4)
