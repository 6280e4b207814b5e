"""A function of each element of broadcast operands."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import assert_same, small_numbers


def mix(a, b):
    return 3 * a - b


def numbers(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def on_device(x, device):
    """The same view of a copy of its base."""
    base = x if x.base is None else x.base
    return kp.asarray(base, device=device).as_strided(x.shape, x.strides, x.ctypes.data - base.ctypes.data)


PAIRS = {
    "contiguous": (numbers(3, 5, 7), numbers(3, 5, 7) // 2),
    "bias": (numbers(2, 3, 40), numbers(40)),
    "for each row": (numbers(5, 40), numbers(5, 1)),
    "short rows": (numbers(50, 3), numbers(3)),
    "reversed and transposed": (numbers(20, 6)[::-1, ::-2].T, np.broadcast_to(numbers(3, 1), (3, 20))),
    "five axes": (numbers(2, 1, 3, 1, 16), numbers(4, 1, 2, 1)),
    "in tiles": (numbers(1000), numbers(1000, 530).T),
    "no axes": (numbers(), numbers()),
    "empty": (numbers(0, 3), numbers(3)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_operands_broadcast(device, name):
    a, b = PAIRS[name]
    assert_same(kp.lib.map(mix, a, b, dtype=kp.i32, device=device), np.asarray(mix(a, b)))
    result = kp.lib.map(mix, on_device(a, device), on_device(b, device), dtype=np.int32)
    assert result.device is device
    assert_same(result.numpy(), np.asarray(mix(a, b)))


@only_on("reference")
def test_random_views(device):
    rng = np.random.default_rng(0)

    def view(shape):
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
        whole = small_numbers([shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)])
        return whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))

    for _ in range(40):
        shape = rng.integers(1, 5, rng.integers(6))
        a, b = (view(np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :]) for _ in range(2))
        out = view(shape)
        assert kp.lib.map(mix, a, b, out=out, device=device) is out
        assert_same(out, np.broadcast_to(mix(a, b), shape))


def test_in_place_on_a_view(device):
    data = numbers(4, 6, 8)
    x = kp.asarray(data, device=device)
    part = x[1:, :, ::2].transpose(2, 0, 1)
    kp.lib.map(mix, part, np.int32(1), out=part)
    kp.lib.map(mix, x[1:, :, ::2].transpose(2, 0, 1), np.int32(2), out=part)
    data[1:, :, ::2] = mix(mix(data[1:, :, ::2], 1), 2)
    assert_same(x.numpy(), data)


def test_without_arrays(device):
    out = kp.empty((2, 3), kp.u8, device)
    assert_same(kp.lib.map(lambda: 7, out=out).numpy(), np.full((2, 3), 7, np.uint8))
    assert_same(kp.lib.map(lambda a: a + a, np.uint8(200), dtype=kp.f32, device=device).numpy(), np.float32(144))


def test_the_result_is_converted_and_assertions_hold(device):
    def halve(a):
        assert a < 10, "too large"
        return a / 2

    assert_same(kp.lib.map(halve, np.float32([-3, 5]), dtype=kp.i32, device=device), [-1, 2])
    with pytest.raises(AssertionError, match="too large"):
        kp.lib.map(halve, np.float32([11]), dtype=kp.i32, device=device)


def test_new_shapes_and_scalars_take_one_launch_and_no_compilation(device, monkeypatch):
    def scale(a, b):
        return a * b

    kp.lib.map(scale, numbers(9), np.int32(2), dtype=kp.i32, device=device)
    monkeypatch.setattr(device, "_compile", None)
    for factor, shape in enumerate([(100,), (3, 1, 5), (1, 1), (), (0, 2)]):
        x, before = numbers(*shape) + 1, device.launches
        result = kp.lib.map(scale, np.asarray(x), np.int32(factor), dtype=kp.i32, device=device)
        assert_same(result, np.asarray(x * factor))
        assert device.launches - before == (0 not in shape)


@only_on("reference")
@pytest.mark.parametrize(
    ("shapes", "loads"),
    [
        ([(3, 5), (3, 5)], 2),
        ([(3, 8), (8,)], 2),
        ([(3, 8), (3, 1), (3, 1), (3, 1), ()], 1),
        ([(3, 7), (7,)], 1),
        ([(2, 1, 3, 8), (2, 1, 8)], 2),
    ],
    ids=str,
)
def test_a_gpu_moves_whole_vectors(device, shapes, loads, monkeypatch):
    sources = []

    def subscript(kernel, grid):
        return lambda *arguments, device: sources.append(kernel.source("cuda", *arguments, grid=grid))

    monkeypatch.setattr(kp.Kernel, "__getitem__", subscript)
    kp.lib.map(lambda *values: sum(values), *(kp.empty(shape, kp.f32, device) for shape in shapes), dtype=kp.f32)
    assert sources[0].count("= *(const kp_Pack<f32, 4>*)") == loads
    assert sources[0].count("*(kp_Pack<f32, 4>*)&out") == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: kp.lib.map(abs, x), TypeError, "dtype= or out="),
        (lambda x: kp.lib.map(abs, x, dtype=kp.f32, out=x), TypeError, "out holds i32"),
        (lambda x: kp.lib.map(abs, [1], out=x), TypeError, "not a list"),
        (lambda x: kp.lib.map(abs, x, out=1), TypeError, "out must be"),
        (lambda x: kp.lib.map(abs, np.ma.array(x).T, out=x.copy().T), TypeError, "mask"),
        (lambda x: kp.lib.map(mix, x, x.T, dtype=kp.i32), ValueError, "cannot be broadcast"),
        (lambda x: kp.lib.map(abs, x, out=x[0].copy()), ValueError, "does not broadcast"),
        (lambda x: kp.lib.map(abs, x[::-1], out=x), ValueError, "overlaps"),
        (lambda x: kp.lib.map(abs, x[0], out=x, device="reference"), ValueError, "overlaps"),
        (lambda x: kp.lib.map(abs, 1, out=np.broadcast_to(x, (2, 2, 3))), ValueError, "more than once"),
        (lambda x: kp.lib.map(abs, 1, out=np.broadcast_to(x, (2, 3)).T), ValueError, "read-only"),
        (lambda x: kp.lib.map(abs, kp.asarray(x), out=x, device="reference"), ValueError, "is on cpu"),
    ],
)
def test_mistakes_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(numbers(2, 3))
