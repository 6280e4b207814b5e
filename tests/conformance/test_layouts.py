"""Any view is taken as it is, from the host or on a device, and writes land in the original."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, assert_same, counting, floats, for_dtypes, ints, small_numbers

VIEWS = {
    "whole": lambda x: x,
    "without the first column": lambda x: x[:, 1:],
    "aligned block": lambda x: x[2:9, 16:],
    "ragged end": lambda x: x[:, :21],
    "transposed": lambda x: x.T,
    "rows reversed": lambda x: x[::-1],
    "columns reversed": lambda x: x[:, ::-1],
    "stepped": lambda x: x[1::3, 40:3:-2],
    "one column": lambda x: x[:, 5:6],
    "new axis": lambda x: x[None, 3],
    "empty": lambda x: x[:0],
}


@kp.kernel
def blend(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] + out[i, j] + out.dtype(j % 4)


def blended(x, out):
    return x + out + (np.arange(x.shape[1]) % 4).astype(out.dtype)


@for_dtypes(kp.u8, kp.f16, kp.f32)
@pytest.mark.parametrize("residence", ["host", "device"])
def test_every_view_as_input_and_as_output(device, dtype, residence):
    def place(x):
        return x.copy() if residence == "host" else kp.asarray(x, device=device)

    whole = small_numbers((12, 48), dtype)
    for name, view in VIEWS.items():
        plain = small_numbers(view(whole).shape, dtype, seed=1)
        out = place(plain)
        blend[plain.shape](view(place(whole)), out, device=device)
        assert_same(out, blended(view(whole), plain), f"reading {name}")

        out, expected = place(whole), whole.copy()
        view(expected)[...] = blended(plain, view(whole))
        blend[plain.shape](place(plain), view(out), device=device)
        assert_same(out, expected, f"writing {name}")


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def field_of_records(x):
    records = np.zeros(x.shape, [("before", "u1"), ("value", x.dtype), ("after", "u2")])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, unaligned, field_of_records, lambda x: x.astype(">f4"), lambda x: x.astype(">f4")[::-1]],
    ids=["Fortran", "unaligned", "record field", "big-endian", "big-endian and reversed"],
)
def test_unusual_numpy_arrays(device, arrange):
    x, out = arrange(small_numbers((5, 7), np.float32)), arrange(small_numbers((5, 7), np.float32, seed=1))
    expected = blended(x, out)
    blend[x.shape](x, out, device=device)
    assert_same(out.astype(np.float32), expected)


def test_big_endian_integers_are_summed_by_value(device):
    @kp.kernel
    def total(x, out):
        out[0] = x[0] + x[1]

    out = ints(0)
    total[1](np.array([1, 2], ">i4"), out, device=device)
    assert_same(out, [3])


def test_broadcast_and_overlapping_inputs(device):
    row, windows = counting(7), np.lib.stride_tricks.sliding_window_view(counting(11), 7)
    for x in (
        np.broadcast_to(row, (5, 7)),
        np.broadcast_to(row[:5, None], (5, 7)),
        np.broadcast_to(row[3], (5, 7)),
        windows,
    ):
        out = np.zeros((5, 7), np.int32)
        blend[5, 7](x, out, device=device)
        assert_same(out, blended(x, np.zeros_like(out)))


def test_memory_mapped_files(device, tmp_path):
    x = small_numbers((5, 7))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "out.npy", x)
    out = np.load(tmp_path / "out.npy", mmap_mode="r+")
    blend[x.shape](np.load(tmp_path / "x.npy", mmap_mode="r"), out, device=device)
    out.flush()
    assert_same(np.load(tmp_path / "out.npy"), blended(x, x))


def test_arrays_with_no_axes(device):
    @kp.kernel
    def double(x, out):
        out[()] = 2 * x[()] + x.ndim + x.size

    out, on_device = np.array(0, np.int32), kp.asarray(ints(5, 6, 7), device=device)
    double[out.shape](np.array(20, np.int32), out, device=device)
    double[1](on_device[0], on_device[2])
    assert out == 41
    assert_same(on_device, [5, 6, 11])


def test_an_empty_array_beside_a_full_one(device):
    @kp.kernel
    def total(x, unused_out, out):
        for k in range(len(x)):
            unused_out[k] = x[k]
        out[0] = len(x) + 7

    out, on_device = ints(0), kp.zeros(1, kp.i32, device)
    total[1](ints(), ints(), out, device=device)
    total[1](kp.empty(0, kp.i32, device), kp.empty(0, kp.i32, device), on_device)
    assert out.item() == on_device.numpy().item() == 7


def test_what_an_array_says_about_itself(device):
    @kp.kernel
    def describe(x, out):
        for k, fact in enumerate((*x.shape, x.ndim, x.size, len(x), x.dtype == kp.i16, x[1, -2, 3, -1, 0], len(x[0]))):
            out[k] = fact

    x, out = counting(2, 3, 4, 5, 6, dtype=np.int16).transpose(1, 0, 4, 3, 2), np.zeros(11, np.int32)
    describe[1](x, out, device=device)
    assert_same(out, [3, 2, 6, 5, 4, 5, 720, 3, 1, x[1, -2, 3, -1, 0], 2])


@kp.kernel
def add(x, y, out):
    i = kp.global_id()
    out[i] = x[i] + y[i]


def test_one_array_passed_several_times_is_updated_in_place(device):
    for x in (counting(70), kp.asarray(counting(70), device=device)):
        add[70](x, x, x, device=device)
        add[70](x[:], counting(70), x[:], device=device)
        assert_same(x, 3 * counting(70))


def test_a_store_is_seen_through_the_arrays_other_name(device):
    @kp.kernel
    def overwrite(a, b):
        i = kp.global_id()
        before = b[i]
        a[i] = 5
        b[i] += before

    x = counting(70)
    overwrite[70](x, x, device=device)
    assert_same(x, counting(70) + 5)


@for_dtypes(kp.u8, kp.i32)
def test_views_that_share_no_element(device, dtype):
    start = small_numbers(96, dtype, below=20)
    for x in (start.copy(), kp.asarray(start, device=device)):
        expected = start.copy()
        for a, b, out in [np.s_[0::3, 1::3, 2::3], np.s_[:32, 32:64, 64:], np.s_[33:65, 34:66, 1:33]]:
            expected[out] = expected[a] + expected[b]
            add[32](x[a], x[b], x[out], device=device)
        assert_same(x, expected)


def test_two_interleaved_outputs(device):
    @kp.kernel
    def split(even, odd):
        i = kp.global_id()
        even[i], odd[i] = 2 * i, 2 * i + 1

    for x in (np.zeros(200, np.uint8), kp.zeros(200, kp.u8, device)):
        split[100](x[::2], x[1::2], device=device)
        assert_same(x, counting(200, dtype=np.uint8))


def test_an_overlap_with_a_written_array_is_refused_before_anything_runs(device):
    for x in (counting(4), kp.asarray(counting(4), device=device)):
        launches = device.launches
        with pytest.raises(ValueError, match="overlaps"):
            add[3](x[:3], x[:3], x[1:], device=device)
        assert device.launches == launches
        assert_same(x, counting(4))


def test_twelve_arrays_one_of_them_unused(device):
    @kp.kernel
    def many(a, b, c, d, e, unused, f, g, h, j, k, out):
        i = kp.global_id()
        out[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i] + j[i] + k[i]

    out = floats(0, 0)
    many[2](*(floats(2**n, n) for n in range(11)), out, device=device)
    assert_same(out, [2047 - 32, 55 - 5])


@for_dtypes(*DTYPES)
def test_a_scalar_argument_of_each_type(device, dtype):
    @kp.kernel
    def fill(before, value, after, out):
        out[kp.global_id()] = value if before + after == 3 else out[0]

    require(device, dtype)
    for value in np.array([-1.5, 3e4] if dtype.is_float else [-1, 0, 2**62 + 2**30 + 77]).astype(dtype):
        out = np.zeros(5, dtype)
        fill[5](1, value, 2, out, device=device)
        assert_same(out, np.full(5, value))
