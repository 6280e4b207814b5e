import numpy as np
import pytest

import kernelpy as kp
from kernelpy import lib
from tests.support.devices import require
from tests.support.tensors import assert_close, normal


def numbers(*shape, seed=0, dtype=np.complex64):
    return normal(*shape, seed=seed, dtype=dtype)


def wide(z):
    return z.astype(np.complex128)


def test_sums_and_products_along_axes(device):
    z = np.exp(numbers(3, 300 if device == "reference" else 9000) * np.complex64(0.01))
    assert_close(lib.sum(z, 1, device=device), wide(z).sum(1))
    assert_close(lib.cumsum(z, 1, device=device), wide(z).cumsum(1))
    assert_close(lib.cumprod(z[:2], 0, device=device), wide(z[:2]).cumprod(0))


def test_a_product_does_not_overflow_on_the_way(device):
    z = np.repeat(np.array([1e30j, 1e-30], np.complex64), 6)
    assert_close(lib.prod(z, device=device), np.complex64(-1))


def test_zeros_keep_their_signs_and_nothing_sums_to_zero():
    z = np.full(3, complex(-0.0, -0.0), np.complex64)
    assert np.signbit(lib.cumsum(z).view(np.float32)).all()
    assert (lib.sum(z[:0]), lib.prod(z[:0])) == (0, 1)


@pytest.mark.parametrize("reduce", [lib.sum, lib.prod])
def test_a_wider_result_leaves_a_mapped_function_as_it_is(reduce):
    x = np.arange(1, 5, dtype=np.int32)
    thirds = lib.Mapped(lambda n: n / 3 + 1j, (x,), x.shape, kp.c64)
    assert reduce(thirds, dtype=kp.c128) == reduce(lib.map(thirds.function, x, dtype=kp.c64), dtype=kp.c128)


def test_a_transposed_copy(device):
    z = numbers(70, 36)
    np.testing.assert_array_equal(lib.transpose(z, device=device), z.T, strict=True)


def stored_as(z, order):
    if order == "F" and z.ndim > 1:
        return np.ascontiguousarray(z.mT).mT
    return np.repeat(z, 2, axis=-1)[..., ::2] if order == "strided" else z


SHAPES = [
    ((9, 7), (7, 5)),
    ((2, 9), (9, 20)),
    ((20, 9), (9,)),
    ((9,), (9, 20)),
    ((9,), (9,)),
    ((3, 1, 4, 9), (2, 9, 2)),
    ((4, 1), (1, 3)),
    ((4, 0), (0, 3)),
    ((0, 2), (2, 3)),
]


@pytest.mark.parametrize("orders", ["C C", "F C", "C F", "F F", "strided strided"])
def test_products_of_any_shapes_and_layouts(orders):
    for shapes in SHAPES:
        a, b = (stored_as(numbers(*shape), order) for shape, order in zip(shapes, orders.split(), strict=True))
        product = lib.matmul(a, b, device="reference")
        assert_close(product, wide(a) @ wide(b))
        assert product.flags.c_contiguous


@pytest.mark.parametrize("dtype", [kp.c64, pytest.param(kp.c128, marks=pytest.mark.slow)])
def test_a_product_is_one_real_product(device, dtype):
    require(device, dtype.real)
    a, b = numbers(33, 40, dtype=dtype), numbers(40, 17, dtype=dtype)
    left, right = kp.asarray(a, device=device), kp.asarray(b, device=device)
    assert_close(lib.matmul(left, right).numpy(), wide(a) @ wide(b))
    assert_close(lib.matmul(right.T, left.T[:, :1]).numpy(), wide(b).T @ wide(a).T[:, :1])
    with kp.profile(quiet=True) as profile:
        lib.matmul(left, right)
    assert [event.name for event in profile.events].count("matmul") == 1


def test_an_epilogue():
    a, b, c = numbers(4, 3), numbers(3, 5), numbers(5)
    options = dict(operands=(c, 2j), dtype=(None, kp.f32), device="reference")
    shifted, size = lib.matmul(a, b, epilogue=lambda z, c, k: (z + c * k, abs(z)), **options)
    assert_close(shifted, a @ b + c * 2j)
    assert_close(size, abs(a @ b))


@pytest.mark.parametrize(
    "call",
    [
        lib.max,
        lib.argmin,
        lib.softmax,
        lib.layer_norm,
        lambda z: lib.sum(z, dtype=kp.f32),
        lambda z: lib.cumsum(z, dtype=kp.i32),
        lambda z: lib.matmul(z, z.real),
        lambda z: lib.matmul(z.real, z),
    ],
)
def test_what_needs_real_numbers_says_so(call):
    with pytest.raises(TypeError, match="c64"):
        call(numbers(2, 2))
