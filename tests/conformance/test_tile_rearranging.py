"""Slices, reshapes, joins, scans and sorts of tiles, against NumPy."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.ir import ops
from kernelpy.passes.tiles.products import to_registers
from tests.support.compiling import count, translation
from tests.support.devices import only_on, require
from tests.support.values import assert_same, counting, edge_values, for_dtypes, small_numbers


@kp.kernel
def applied(x, function: kp.Const, shape: kp.Const, *outs):
    results = function(tile.load(x, (0, 0), shape))
    for k in kp.unroll(range(len(outs))):
        assert results[k].shape == (outs[k].shape[0], outs[k].shape[1])
        tile.store(outs[k], (0, 0), results[k])


def results_of(device, function, x, expected):
    outs = [np.zeros_like(each) for each in expected]
    applied[1](x, function, x.shape, *outs, device=device)
    return outs


def assert_gives(device, function, x, *expected):
    for number, (out, wanted) in enumerate(zip(results_of(device, function, x, expected), expected, strict=True)):
        assert_same(out, wanted, f"result {number}")


def sliced(t):
    return t[2:5, :], t[:, 3:], t[::-1, 1::3], t[-2:99, 40:2:-7], t[:, :16], t[1:2, 5:6]


def reshaped(t):
    return t.reshape(1, -1), t.reshape((35, 6)), t.reshape(-1, 1), t.reshape(10, 21).T.reshape(5, 42)


def test_slices_and_reshapes_are_numpy_s(device):
    x, y = counting(9, 70), counting(6, 35)
    assert_gives(device, sliced, x, *sliced(x))
    assert_gives(device, reshaped, y, *reshaped(y))


def test_tiles_are_joined_in_the_type_to_which_they_promote(device):
    def joined(t):
        return tile.concat([t, t[:2, :] * 0.5, t[3, :]]), tile.concat((t[:, 9:], -t[:, :9]), axis=1)

    x = counting(5, 18, dtype=np.int16)
    assert_gives(device, joined, x, np.float32([*x, *x[:2] / 2, x[3]]), np.hstack([x[:, 9:], -x[:, :9]]))


def test_indices_that_are_known_only_at_run_time_are_checked(device):
    @kp.kernel
    def picked(x, j, out):
        t = tile.load(x, (0, 0), (6, 10))
        tile.store(out, (0, 0), t[tile.rows(6), (t + j) % 10 - 5] + t[j, :] + t[tile.rows(6), j] + t[-1, j])

    x, out = small_numbers((6, 10)), np.zeros((6, 10), np.int32)
    picked[1](x, -4, out, device=device)
    assert_same(out, np.take_along_axis(x, (x - 4) % 10 - 5, 1) + x[-4] + x[:, [-4]] + x[-1, -4])
    with pytest.raises(IndexError, match=r"index 6 is out of range for axis 0 of a tile of shape \(6, 10\)"):
        picked[1](x, 6, out, device=device)


def running(t):
    signs = kp.where(t > 60, 1.0, -1.0)
    return tile.cumsum(t, 0), tile.cumsum(t, 1), tile.cumprod(signs, -1), tile.argmin(t, 0), tile.argmax(t, 1)


@pytest.mark.parametrize("shape", [(1, 130), (11, 21)], ids=str)
def test_running_sums_and_the_first_extremes(device, shape):
    x = small_numbers(shape, np.int8, below=128) | 96
    signs = np.where(x > 60, 1, -1).astype(np.float32)
    sums = (x.cumsum(axis, np.int32) for axis in (0, 1))
    places = x.argmin(0, keepdims=True).astype(np.int32), x.argmax(1, keepdims=True).astype(np.int32)
    assert_gives(device, running, x, *sums, signs.cumprod(1), *places)


class Affine(NamedTuple):
    scale: int
    shift: int


def then(first, second):
    """One map after another, which does not commute."""
    return Affine(first.scale * second.scale, first.shift * second.scale + second.shift)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_function_combines_neighbours_in_their_order(device, axis):
    def recurrence(t):
        maps = Affine(t | 1, kp.u32(tile.columns(23)))
        return tile.scan(then, maps, axis).shift, tile.reduce(then, maps, axis).shift

    x = small_numbers((7, 23), np.uint32)
    scales, states = (
        np.moveaxis(each, axis, 0).copy() for each in np.broadcast_arrays(x | 1, counting(23, dtype=np.uint32))
    )
    for k in range(1, len(states)):
        states[k] += states[k - 1] * scales[k]
    assert_gives(device, recurrence, x, np.moveaxis(states, 0, axis), np.moveaxis(states[-1:], 0, axis))


def test_a_function_sees_only_the_pairs_that_it_must_combine(device):
    def join(earlier, later):
        return earlier[0], later[1] + (0,)[later[0] - earlier[1] - 1]

    def spans(t):
        return tile.scan(join, (t, t), 1)[1], tile.reduce(join, (t, t), 1)[0]

    x = counting(1, 13)
    assert_gives(device, spans, x, x, x[:, :1])


def ordered(t):
    return tile.sort(t), tile.argsort(t, 0), tile.argsort(t, descending=True), *tile.topk(t, 3), tile.argmax(t, 1)


@for_dtypes(kp.bool, kp.i8, kp.u32, kp.i64, kp.bf16, kp.f32)
def test_sorts_of_edge_values_are_numpy_s_stable_ones(device, dtype):
    require(device, dtype)
    x = np.random.default_rng(0).choice(edge_values(dtype, subnormals=device.family != "webgpu"), (3, 13))
    ranks = np.unique(x.astype(float) if dtype.is_float else x, return_inverse=True)[1].reshape(x.shape)
    up, down = (np.argsort(keys, axis, kind="stable").astype(np.int32) for keys, axis in ((ranks, 0), (-ranks, 1)))
    expected = x, up, down, np.take_along_axis(x, down[:, :3], 1), down[:, :3], down[:, :1]
    in_order, *others = results_of(device, ordered, x, expected)
    np.testing.assert_array_equal(in_order.astype(float), np.sort(x.astype(float)))
    for out, wanted in zip(others, expected[1:], strict=True):
        assert_same(out, wanted)


def test_a_sort_keeps_the_signs_of_zeros_and_every_subnormal(device):
    def both_ways(t):
        return tile.sort(t), tile.sort(t, descending=True)

    rising = np.float32([[-math.inf, -1e-45, -0.0, 0.0, 1e-45, 3e-45, math.inf, math.nan]])
    assert_gives(device, both_ways, rising[:, [3, 7, 5, 2, 0, 6, 1, 4]], rising, rising[:, ::-1])


@only_on("reference", "cpu", "cuda")
@pytest.mark.parametrize(("length", "k"), [(1, 1), (100, 1), (77, 5), (70, 40)])
def test_the_top_k_of_any_length(device, length, k):
    def extremes(t):
        return *tile.topk(t, k), tile.topk(t.T, k, 0, largest=False)[1].T

    x = small_numbers((2, length), np.float32, below=50)
    down, up = (np.argsort(keys, kind="stable")[:, :k].astype(np.int32) for keys in (-x, x))
    assert_gives(device, extremes, x, np.take_along_axis(x, down, 1), down, up)


def lowered_for_a_gpu(function, x, *shared_bytes):
    out = np.zeros_like(function(x)[0])
    return to_registers(translation(applied, x, function, x.shape, out).optimised, *shared_bytes)


def test_halves_that_each_thread_already_holds_need_no_shared_memory():
    def folded(t):
        return (t[:, :64] - t[:, 64:],)

    def shifted(t):
        return (t[:, :64] - t[:, 1:65],)

    assert count(lowered_for_a_gpu(folded, counting(64, 128)), ops.BARRIER) == 0
    assert count(lowered_for_a_gpu(shifted, counting(64, 128)), ops.BARRIER) > 0


def test_a_cpu_sorts_and_slices_by_shuffles():
    def moved(t):
        return (tile.topk(t[::-1, ::2], 8)[1] + tile.cumsum(t, 1)[:, 3:11],)

    x = counting(8, 256)
    text = applied.source("llvm", x, moved, x.shape, counting(8, 8), grid=1)
    assert "shufflevector" in text
    assert "masked.gather" not in text


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("t[1]", "takes two indices"),
        ("t[:, None]", "takes two indices"),
        ("t[:, 1]", r"would be a row in NumPy.*t\[:, j : j \+ 1\]"),
        ("t[:, tile.columns(2)]", "cannot stand beside a slice"),
        ("t[4, :]", r"index 4 is out of range for axis 0 of a tile of shape \(4, 8\)"),
        ("t[t, 0]", "an index must be an integer"),
        ("t[:, 9:]", "is empty"),
        ("tile.topk(t, 0)", "k must be from 1 to 8"),
        ("t.sum(1)", "the functions of kp.tile"),
        ("tile.load(x, (tile.rows(2), 0), (2, 2))", "To gather or scatter"),
        ("x[tile.argmax(t, 0) :]", "To gather or scatter"),
        ("tile.sum(x[tile.rows(2), :], 0)", "To gather or scatter"),
        ("t[:, len(x) :]", "must be known at compile time"),
        ("t[::0, :]", "step cannot be zero"),
        ("t.reshape(5, -1)", "cannot reshape a .*It has 32 elements"),
        ("t.reshape(2, 2, 8)", "cannot have the shape"),
        ("tile.concat(t)", "expected a tuple of tiles"),
        ("tile.concat((t, t.T))", r"cannot join tiles of shapes \(4, 8\) and \(8, 4\) along axis 0"),
        ("tile.topk(t, 9)", "cannot take the top 9 of 8"),
        ("tile.sort(t, None)", "needs one axis"),
        ("tile.cumsum(1.0, 0)", "expected a tile"),
        ("tile.reduce(lambda a, b: (a, b), t, 0)", "returns a tuple of 2 in place of a"),
        ("tile.scan(lambda a, b: a[0], (t, t), 0)", "in place of a tuple of 2"),
        ("tile.reduce(lambda a, b: t, t, 0)", r"expected a tile of shape \(2, 8\)|do not fit"),
        ("tile.load(x, (0, 0), (4, 1), mask=t > 0)", r"mask of shape \(4, 8\) does not fit a tile of shape \(4, 1\)"),
        ("tile.load(x[tile.rows(4)], 0, 8)", "a tile of indices cannot pick"),
    ],
)
def test_a_mistake_is_refused_with_its_line(expression, message):
    text = f"def wrong(x):\n    t = tile.load(x, (0, 0), (4, 8))\n    {expression}"
    with pytest.raises(kp.CompileError, match=f"(?s)(?=.*line 3).*({message})"):
        kp.kernel_from_source(text, dict(tile=tile))[1](np.zeros((4, 8), np.float32))
