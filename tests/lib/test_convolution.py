"""`lib.conv` and its gradients, against loops over the taps in NumPy. Small whole numbers keep them exact."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
from kernelpy import lib
from kernelpy.lib.convolving.geometry import Axis
from kernelpy.lib.convolving.phases import phases_of
from tests.support.devices import only_on, require
from tests.support.values import assert_same, for_dtypes, signed

COMPILED = "cpu", "cuda", "webgpu"


def by_taps(x, w, stride=1, padding=0, dilation=1, groups=1):
    """The result, a gradient for it, and the gradients that this gives to `x` and `w`."""
    rank, (batch, _, *image) = x.ndim - 2, x.shape
    strides, dilations = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    ends = [np.broadcast_to(own, 2) for own in ([padding] * rank if isinstance(padding, int) else padding)]
    padded = np.pad(x.astype(float).reshape(batch, groups, -1, *image), [(0, 0)] * 3 + ends)
    weights = w.astype(float).reshape(groups, -1, *w.shape[1:])
    counts = (np.array(padded.shape[3:]) - dilations * (np.array(w.shape[2:]) - 1) - 1) // strides + 1
    out = np.zeros((batch, *weights.shape[:2], *counts))
    gradient, of_padded, of_weights = signed(out.shape, float, seed=2), np.zeros_like(padded), np.zeros_like(weights)
    axes = "xyz"[:rank]
    for tap in itertools.product(*map(range, w.shape[2:])):
        starts = dilations * tap
        at, own = (..., *map(slice, starts, starts + (counts - 1) * strides + 1, strides)), (..., *tap)
        out += np.einsum(f"ngc{axes},gkc->ngk{axes}", padded[at], weights[own])
        of_padded[at] += np.einsum(f"ngk{axes},gkc->ngc{axes}", gradient, weights[own])
        of_weights[own] = np.einsum(f"ngk{axes},ngc{axes}->gkc", gradient, padded[at])
    of_x = of_padded[(..., *(slice(own[0], own[0] + length) for own, length in zip(ends, image, strict=True)))]
    shape = batch, len(w), *counts
    results = out.reshape(shape), gradient.reshape(shape), of_x.reshape(x.shape), of_weights.reshape(w.shape)
    return [each.astype(x.dtype) for each in results]


def check(device, x_shape, w_shape, dtype=kp.f32, **options):
    x, w = signed(x_shape, np.float32).astype(dtype.dtype), signed(w_shape, np.float32, seed=1).astype(dtype.dtype)
    out, gradient, of_x, of_w = by_taps(x, w, **options)
    for actual, expected in (
        (lib.conv(x, w, **options, device=device), out),
        (lib.conv_input_gradient(x_shape, w, gradient, **options, device=device), of_x),
        (lib.conv_weight_gradient(x, w_shape, gradient, **options, device=device), of_w),
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


CASES = {
    "plain": ((2, 16, 9, 8), (24, 16, 3, 3), dict(padding=1)),
    "few channels, strided": ((2, 3, 13, 12), (5, 3, 5, 4), dict(stride=2, padding=[2, (0, 3)])),
    "strided": ((2, 5, 9, 6), (64, 5, 3, 3), dict(stride=2, padding=1)),
    "depthwise": ((2, 8, 7, 9), (8, 1, 3, 3), dict(padding=1, groups=8)),
}
MORE_CASES = {
    "one axis, dilated": ((3, 5, 40), (7, 5, 4), dict(stride=4, padding=5, dilation=6)),
    "three axes, grouped": ((1, 10, 5, 6, 4), (6, 5, 2, 3, 1), dict(stride=(1, 2, 1), padding=1, groups=2)),
    "pointwise": ((2, 12, 5, 6), (20, 12, 1, 1), {}),
    "pointwise, strided": ((2, 16, 7, 6), (16, 16, 1, 1), dict(stride=2)),
    "strided, grouped": ((1, 4, 2, 7, 11), (128, 2, 2, 3, 2), dict(stride=(2, 1, 3), padding=[1, 2, (1, 3)], groups=2)),
    "strided, with gaps": ((2, 16, 7, 6), (64, 16, 1, 3), dict(stride=2)),
    "patches": ((2, 4, 9, 8), (16, 4, 4, 4), dict(stride=4)),
    "depthwise, strided": ((2, 6, 9, 11), (12, 1, 3, 5), dict(stride=2, padding=2, dilation=(2, 1), groups=6)),
    "depthwise, long": ((1, 4, 90), (4, 1, 40), dict(padding=20, groups=4)),
    "only padding": ((1, 3, 1, 1), (2, 3, 1, 3), dict(stride=9, padding=4)),
    "wide": ((3, 272, 15, 15), (136, 272, 3, 1), dict(padding=[1, 0])),
    "many pixels": ((5, 16, 90, 90), (8, 16, 3, 3), dict(padding=1)),
}


@only_on(*COMPILED)
@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_CASES)])
def test_the_result_and_both_gradients(device, name):
    x_shape, w_shape, options = (CASES | MORE_CASES)[name]
    check(device, x_shape, w_shape, **options)


@only_on("cuda")
@for_dtypes(kp.bf16, kp.f16, kp.f64)
@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_on_tensor_cores(device, name, dtype):
    x_shape, w_shape, options = (CASES | MORE_CASES)[name]
    check(device, x_shape, w_shape, dtype, **options)


@only_on("cuda")
@pytest.mark.parametrize(("channels", "outputs", "side"), [(64, 64, 56), (128, 128, 28), (256, 512, 14), (24, 200, 30)])
def test_the_tiles_of_large_layers(device, channels, outputs, side):
    check(device, (11, channels, side, side), (outputs, channels, 3, 1), kp.bf16, padding=1)


@only_on("cpu", "webgpu")
@pytest.mark.slow
@for_dtypes(kp.bf16, kp.f16, kp.f64)
def test_other_floats(device, dtype):
    require(device, dtype)
    x_shape, w_shape, options = CASES["plain" if dtype is kp.bf16 else "depthwise"]
    check(device, x_shape, w_shape, dtype, **options)


@only_on("reference")
@pytest.mark.parametrize("groups", [1, 4])
def test_no_access_races_or_leaves_its_array(device, groups):
    check(device, (1, 4, 4, 3), (4, 4 // groups, 3, 2), stride=(2, 1), padding=1, groups=groups)


@only_on(*COMPILED)
@pytest.mark.parametrize("name", CASES)
def test_a_nan_reaches_only_the_windows_that_hold_it(device, name):
    x_shape, w_shape, options = CASES[name]
    x, w = np.ones(x_shape, np.float32), np.ones(w_shape, np.float32)
    x[0, 0, 0, 0] = x[-1, -1, -1, -1] = np.nan
    out, gradient, _, of_w = by_taps(x, w, **options)
    assert_same(lib.conv(x, w, **options, device=device) != out, np.isnan(out))
    assert_same(lib.conv_weight_gradient(x, w_shape, gradient, **options, device=device) != of_w, np.isnan(of_w))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.builds(Axis, *[st.integers(1, n) for n in (12, 6, 7, 5)], st.integers(-6, 3), st.integers(1, 6)), st.booleans()
)
def test_the_phases_hold_each_term_of_the_transpose_once(axis, are_joined):
    pairs = itertools.product(range(axis.outputs), range(axis.taps))
    expected = [(axis.start + i * axis.stride + tap * axis.dilation, i, tap) for i, tap in pairs]
    terms = []
    for own, count, last_tap, tap_step, first in phases_of(axis, are_joined=are_joined):
        for n, phase, k in itertools.product(range(own.outputs), range(count), range(own.taps)):
            output = first + n * axis.stride + phase * axis.dilation
            terms.append((output, own.start + n + k * own.dilation, last_tap + phase - k * tap_step))
    assert all(0 <= output < axis.length for output, _, _ in terms)
    assert sorted(x for x in terms if 0 <= x[1] < axis.outputs) == sorted(
        x for x in expected if 0 <= x[0] < axis.length
    )


@only_on("cpu", "cuda")
def test_the_windows_are_never_copied(device):
    x = kp.asarray(np.ones((4, 96, 96, 48), np.float32), device=device).transpose(0, 3, 1, 2)
    w = kp.asarray(np.ones((48, 48, 5, 5), np.float32), device=device)
    device.reset_peak_memory()
    before = device.memory_used
    out = lib.conv(x, w, padding=2)
    assert out.strides == x.strides
    assert device.peak_memory - before < 1.2 * x.nbytes


@only_on(*COMPILED)
def test_the_phases_of_a_strided_gradient_share_a_launch(device):
    x_shape, w_shape, options = CASES["strided"]
    w, gradient = kp.zeros(w_shape, device=device), kp.zeros((2, 5, 3, 64), device=device).transpose(0, 3, 1, 2)
    with kp.profile(quiet=True) as profile:
        lib.conv_input_gradient(x_shape, w, gradient, **options)
    assert len(profile.events) == 2


def test_an_empty_batch_gives_a_gradient_of_zeros():
    x, w, gradient = (np.ones(shape, np.float32) for shape in ((0, 2, 5), (3, 2, 2), (0, 3, 4)))
    assert lib.conv(x, w).shape == gradient.shape
    assert lib.conv_input_gradient(x.shape, w, gradient).shape == x.shape
    assert_same(lib.conv_weight_gradient(x, w.shape, gradient), np.zeros_like(w))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: lib.conv(x, w.astype(np.float16)), TypeError, "floats of one dtype"),
        (lambda x, w: lib.conv(x[0, 0], w[0, 0]), ValueError, "1 to 3 more axes"),
        (lambda x, w: lib.conv(x, w, groups=2), ValueError, "cannot apply a weight"),
        (lambda x, w: lib.conv(x, w, dilation=3), ValueError, "cannot fit a window"),
        (lambda x, w: lib.conv(x, w, stride=(1, 0)), ValueError, "stride is"),
        (lambda x, w: lib.conv(x, w, padding=(1, 1, 1)), ValueError, "padding is"),
        (lambda x, w: lib.conv_input_gradient(x.shape, w, x), ValueError, r"the convolution gives \(1, 4, 2, 2\)"),
        (lambda x, w: lib.conv_weight_gradient(x, w.shape, x), ValueError, "the gradient has shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((1, 2, 4, 4), np.float32), np.ones((4, 2, 3, 3), np.float32))
