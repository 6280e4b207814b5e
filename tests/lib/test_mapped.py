"""Reductions that compute their elements as they read them."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.lib import Mapped
from tests.support.devices import only_on, require
from tests.support.values import assert_same, small_numbers


def affine(a, b, c):
    return a * b + c


def normal(shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def computed(mapped, device):
    out = np.empty(mapped.shape, mapped.dtype)
    return kp.lib.map(mapped.function, *mapped.operands, out=out, device=device)


# Rows of whole vectors; a row of several segments; columns; and axes that are apart.
CASES = [
    ((9, 200), (200,), 1, kp.f32),
    ((300, 71), (300, 1), None, kp.f32),
    ((2, 150, 67), (2, 1, 67), 1, kp.f16),
    ((5, 3, 12), (3, 1), (0, 2), kp.f32),
]


@only_on("cpu", "cuda", "reference")
@pytest.mark.parametrize(("shape", "other", "axis", "dtype"), CASES, ids=str)
def test_a_sum_has_the_bits_of_the_arrays(device, shape, other, axis, dtype):
    mapped = Mapped(affine, (normal(shape), normal(other), np.float32(0.1)), shape, dtype)
    expected = kp.lib.sum(computed(mapped, device), axis, device=device.name)
    assert_same(np.asarray(kp.lib.sum(mapped, axis, device=device)), np.asarray(expected))


def test_extremes_and_their_positions(device):
    a, b = small_numbers((67, 150), below=30)[::-1].T, small_numbers(67)
    mapped, x = Mapped(affine, (kp.asarray(b, device=device), a, 1), a.shape, kp.i32), affine(b, a, 1)
    assert_same(kp.lib.min(mapped, 0).numpy(), x.min(0))
    assert_same(kp.lib.argmax(mapped, 0, keepdims=True).numpy(), x.argmax(0, keepdims=True).astype(np.int32))


@only_on("reference")
def test_pythons_integers_are_checked_as_in_a_map(device):
    with pytest.raises(OverflowError, match="too large for a Python integer"):
        kp.lib.sum(Mapped(int, [np.float32([3e9, 1])], (2,), kp.i32), device=device)


def test_any_axes(device):
    a, b = small_numbers((4, 3, 2)).T, small_numbers((3, 1))
    mapped, x = Mapped(affine, (a, b, 2), (2, 1, 2, 3, 4), kp.i32), np.broadcast_to(affine(a, b, 2), (2, 1, 2, 3, 4))
    for axis in (None, 0, 1, -2, (0, -1), (2, 3), ()):
        assert_same(kp.lib.sum(mapped, axis, keepdims=True, device=device), x.sum(axis, np.int64, keepdims=True))
    assert kp.lib.argmax(mapped, device=device) == x.argmax()


def test_without_arrays_or_elements(device):
    assert_same(kp.lib.prod(Mapped(abs, (-2,), (2, 5), kp.i32), 1, device=device).numpy(), [32, 32])
    assert kp.lib.sum(Mapped(abs, (-2,), (0, 5), kp.i32), device=device.name) == 0
    with pytest.raises(ValueError, match="no elements"):
        kp.lib.max(Mapped(abs, (-2,), (0, 5), kp.i32), device=device)


@pytest.mark.parametrize(("dtype", "third"), [(kp.f32, np.float32(1 / 3) * 5), (kp.f64, 1 / 3 * 5)], ids=str)
def test_the_default_float_is_that_of_the_map(device, dtype, third):
    require(device, kp.f64)
    require(device, kp.u64)
    mapped = Mapped(lambda a: a * (1 / 3), (np.int32([5]),), (1,), dtype)
    assert kp.lib.sum(mapped, dtype=kp.f64, device=device) == third


@only_on("cpu", "cuda")
def test_more_elements_than_i32_can_count(device):
    column = (np.arange(2**15 + 1) == 2**15).astype(np.int32)[:, None]
    mapped = Mapped(abs, (column,), (2**15 + 1, 2**16), kp.i32)
    assert kp.lib.sum(mapped, device=device) == 2**16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: kp.lib.sum(Mapped(abs, (x,), (3, 2), kp.f32)), ValueError, "does not broadcast"),
        (lambda x: Mapped(abs, x, (2, 3), kp.f32), TypeError, "tuple of operands"),
        (lambda x: Mapped(abs, (), (-1,), kp.f32), ValueError, "cannot have the shape"),
        (lambda x: kp.lib.cumsum(Mapped(abs, (x,), (2, 3), kp.f32)), TypeError, "only a reduction"),
    ],
)
def test_mistakes_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(normal((2, 3)))
