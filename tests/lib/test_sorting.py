"""Stable sorts, and the top k."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.lib.along_axes import radix_sort
from tests.support.devices import only_on, require
from tests.support.values import assert_same, edge_values, for_dtypes


def with_repeats(dtype, *shape):
    rng = np.random.default_rng(0)
    x = rng.choice(edge_values(dtype), shape)
    if dtype.is_float and x.size:
        x.reshape(-1)[::2] = rng.normal(size=(x.size + 1) // 2)
    return x


def order_of(x, axis=-1, descending=False):
    x = x if x.dtype.kind in "biu" else x.astype(np.float64)
    if descending:
        return x.shape[axis] - 1 - np.flip(order_of(np.flip(x, axis), axis), axis)
    return x.argsort(axis, kind="stable").astype(np.int32)


def check_argsort(device, x, axis=-1, descending=True):
    assert_same(kp.lib.argsort(x, axis, descending=descending, device=device), order_of(x, axis, descending))


def check_sort(device, x, axis=-1):
    assert_same(kp.lib.sort(x, axis, device=device), np.take_along_axis(x, order_of(x, axis), axis))


def check_topk(device, x, k, axis=-1):
    for largest in (False, True):
        order = order_of(x, axis, largest).take(range(k), axis)
        values, indices = kp.lib.topk(x, k, axis, largest=largest, device=device)
        assert_same(indices, order)
        assert_same(values, np.take_along_axis(x, order, axis))


def launches(function, *arguments, **options):
    with kp.profile(quiet=True) as profile:
        function(*arguments, **options)
    return [event.name for event in profile.events]


@for_dtypes(kp.bool, kp.i8, kp.u64, kp.f16, kp.f64)
def test_short_rows_follow_numpys_order(device, dtype):
    require(device, dtype)
    for descending in (False, True):
        check_argsort(device, with_repeats(dtype, 70, 7), descending=descending)


def test_short_rows_keep_the_signs_of_zeros(device):
    check_sort(device, with_repeats(kp.f32, 70, 7))


@pytest.mark.parametrize("shape", [(3, 1000), (1, 17_001)], ids=["in one workgroup", "in segments"])
def test_long_rows(device, shape):
    check_argsort(device, with_repeats(kp.f32, *shape))
    check_sort(device, with_repeats(kp.f32, *shape))


@only_on("cuda", "webgpu", "reference")
def test_many_segments_scan_their_counts(device, monkeypatch):
    x = with_repeats(kp.u8, 2, 16_385)
    monkeypatch.setattr(radix_sort, "_FEW_SEGMENTS", 1)
    assert "scan_segments" in launches(check_argsort, device, x)


@pytest.mark.slow
@only_on("cpu", "cuda")
@for_dtypes(kp.bool, kp.bf16, kp.i64)
def test_long_rows_of_other_widths(device, dtype):
    check_argsort(device, with_repeats(dtype, 2, 130))
    check_argsort(device, with_repeats(dtype, 2, 16_385))
    check_topk(device, with_repeats(dtype, 2, 130), 2)


@only_on("cpu")
@pytest.mark.parametrize(("shape", "axis"), [((70_000,), 0), ((2, 200, 3), 1), ((0, 3), 0), ((2, 9, 0), 1)], ids=str)
def test_any_axis(device, shape, axis):
    x = with_repeats(kp.f32, *shape)
    check_sort(device, x, axis)
    check_topk(device, x.T, shape[axis] * 2 // 3, -1 - axis)


def test_without_an_axis():
    x = with_repeats(kp.f32, 2, 3).T
    assert_same(kp.lib.sort(x, None), np.sort(x, None, kind="stable"))
    assert_same(kp.lib.topk(x, 3, None, largest=False).indices, order_of(x.flatten())[:3])


@pytest.mark.parametrize(
    ("shape", "k"), [((70, 7), 3), ((1, 33_001), 300), ((3, 1000), 400), ((3, 1000), 600)], ids=str
)
def test_the_top_k(device, shape, k):
    check_topk(device, with_repeats(kp.f32, *shape), k)


@pytest.mark.slow
def test_the_top_k_by_chunks_when_the_winners_tie_with_the_padding(device):
    x = with_repeats(kp.f32, 3, 2100)
    x[0, :-2], x[1] = np.nan, np.linspace(-1, 1, 2100)
    assert "_find_minima" in launches(check_topk, device, x, 4)


def test_the_top_k_in_any_order(device):
    x = with_repeats(kp.f32, 3, 1000)
    values, indices = kp.lib.topk(x, 400, sorted=False, device=device)
    assert_same(np.sort(indices), np.sort(order_of(x, descending=True)[:, :400]))
    assert_same(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("k", [-1, 4])
def test_k_must_fit_the_row(k):
    with pytest.raises(ValueError, match=rf"cannot take {k} of the 3 elements along axis -1 of \(2, 3\)"):
        kp.lib.topk(np.zeros((2, 3)), k)


@only_on("cuda", "reference")
def test_a_gpu_sorts_a_row_on_chip_and_selects_before_it_sorts(device):
    x = with_repeats(kp.f32, 3, 1000)
    assert launches(kp.lib.argsort, x, device=device) == ["sort_in_workgroup"]
    assert launches(check_argsort, device, with_repeats(kp.u8, 2, 16_385)) == ["count_digits", "scatter"]
    assert launches(kp.lib.topk, x, 8, device=device) == ["select_in_workgroup", "_sort_by_network", "_pick"]
