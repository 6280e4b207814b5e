"""`pad`, `interpolate` and `grid_sample`, against PyTorch."""

import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.pytorch import F, torch
from tests.support.tensors import assert_close, check_against_torch, normal

REFERENCE = kp.device("reference")  # it compiles fastest, so it takes the many options
LINE, IMAGE, VOLUME = (2, 3, 7), (2, 3, 5, 7), (1, 2, 3, 4, 5)


def check(device, name, *inputs, order=1, tolerance=None, **options):
    """A square makes the second derivative depend on the gradient's own gradient."""
    ours, theirs = (lambda *x, f=f: getattr(f, name)(*x, **options) ** order for f in (nn, F))
    check_against_torch(device, ours, theirs, *inputs, order=order, unfused=False, tolerance=tolerance)


def channels_last(x):
    return x.transpose(0, 2, 3, 1).clone().transpose(0, 3, 1, 2)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(device, mode):
    check(device, "pad", normal(*IMAGE), pad=(3, 6, -1, 2), mode=mode)


@pytest.mark.parametrize(
    ("shape", "pad", "options"),
    [
        ((4,), (2, -1), {"value": -math.inf}),
        ((2, 0, 3), (1, 1, 2, 0, 0, -1), {"value": 2.5}),
        ((3, 2), (), {}),
        ((2, 4), (-3, 3), {"mode": "reflect"}),
        ((2, 1), (3, 2), {"mode": "replicate"}),
        ((2, 4), (-5, 3), {"mode": "replicate"}),
        ((2, 4), (3, -5), {"mode": "replicate"}),
        ((2, 4), (4, 4), {"mode": "circular"}),
        ((0, 2, 4), (1, 1), {"mode": "reflect"}),
        (VOLUME, (4, 4, 1, 2, 2, -1), {"mode": "reflect"}),
    ],
)
def test_unusual_pads(shape, pad, options):
    check(REFERENCE, "pad", normal(*shape), pad=pad, order=1 if options.get("value") == -math.inf else 2, **options)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8])
def test_padding_and_nearest_take_any_dtype(device, dtype):
    host = (normal(1, 1, 3, 5) > 0).astype(dtype)
    padded = nn.ZeroPad2d(1)(T.asarray(host, device=device))
    expected = np.pad(host, [(0, 0), (0, 0), (1, 1), (1, 1)]).repeat(2, 2).repeat(2, 3)
    np.testing.assert_array_equal(nn.Upsample(scale_factor=2)(padded).numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"size": (11, 4), "mode": "bilinear"},
        {"size": (2, 3), "mode": "bicubic", "antialias": True},
    ],
)
def test_interpolate(device, options):
    check(device, "interpolate", normal(*IMAGE), **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (LINE, {"size": 3}),
        (LINE, {"size": 17, "mode": "nearest-exact"}),
        (LINE, {"scale_factor": 1.7, "mode": "linear"}),
        (LINE, {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
        (LINE, {"scale_factor": 1.1, "mode": "linear"}),
        (LINE, {"size": 1, "mode": "linear", "align_corners": True}),
        (IMAGE, {"scale_factor": (0.6, 1.3)}),
        (IMAGE, {"size": (9, 3), "mode": "bilinear", "align_corners": True}),
        (IMAGE, {"scale_factor": (1.5, 0.45), "mode": "bilinear", "antialias": True}),
        (IMAGE, {"scale_factor": (1.1, 2.5), "mode": "bicubic"}),
        (IMAGE, {"size": (8, 3), "mode": "bicubic", "align_corners": True}),
        (IMAGE, {"size": (3, 9), "mode": "area"}),
        ((1, 2, 1, 1), {"size": (4, 5), "mode": "bicubic"}),
        ((0, 2, 3, 3), {"size": 5, "mode": "bilinear"}),
        (VOLUME, {"size": (5, 2, 7), "mode": "trilinear"}),
        (VOLUME, {"size": 2, "mode": "area"}),
    ],
)
def test_the_options_of_interpolate(shape, options):
    check(REFERENCE, "interpolate", normal(*shape), order=2 if shape is LINE else 1, **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_as_pytorch_does(mode):
    for old, new in [(14, 46), (26, 22), (6, 74), (333, 1001), (1000, 7)]:
        x = np.arange(old, dtype=np.float32)[None, None]
        expected = F.interpolate(torch.tensor(x), new, mode=mode)
        assert nn.interpolate(T.asarray(x), new, mode=mode).tolist() == expected.tolist()
    for factor in 1.1, 2.1:  # the length rounds to the same, and to double
        expected = F.interpolate(torch.tensor(x[..., :7]), scale_factor=factor, mode=mode)
        assert nn.interpolate(T.asarray(x[..., :7]), scale_factor=factor, mode=mode).tolist() == expected.tolist()


def test_nan_and_infinity_reach_only_their_neighbours(device):
    x = normal(1, 1, 9, 9)
    x[0, 0, 2, 2], x[0, 0, 6, 6] = math.nan, math.inf
    check(device, "interpolate", x, scale_factor=2, mode="bilinear")


def points(*shape):
    return normal(*shape, len(shape) - 1) * 1.2


@pytest.mark.parametrize("shape", [IMAGE, pytest.param(VOLUME, marks=pytest.mark.slow)])
def test_grid_sample(device, shape):
    x, grid = normal(shape[0], 9, *shape[2:]), points(shape[0], *[3, 4, 2][: len(shape) - 2])
    check(device, "grid_sample", x, grid, padding_mode="zeros" if shape is IMAGE else "reflection", align_corners=False)


@pytest.mark.parametrize(
    ("shape", "mode", "padding_mode", "align_corners", "order"),
    [
        (IMAGE, "bilinear", "border", True, 1),
        (IMAGE, "nearest", "reflection", False, 1),
        (IMAGE, "bicubic", "reflection", True, 1),
        pytest.param(IMAGE, "bicubic", "zeros", False, 2, marks=pytest.mark.slow),
        ((1, 2, 1, 1), "bilinear", "reflection", True, 1),
        ((0, 2, 3, 3), "bilinear", "zeros", False, 1),
        (VOLUME, "nearest", "zeros", True, 1),
    ],
)
def test_the_options_of_grid_sample(shape, mode, padding_mode, align_corners, order):
    grid = points(shape[0], *[3, 4, 2][: len(shape) - 2])
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check(REFERENCE, "grid_sample", normal(*shape), grid, order=order, **options)


@pytest.mark.parametrize(("padding_mode", "expected"), [("zeros", [1, 0, 0, 0]), ("border", [1, 4, 1, 4])])
def test_points_that_are_not_finite(device, padding_mode, expected):
    x = T.asarray([[[[1.0, 2, 3, 4]]]], device=device)
    grid = T.asarray([[[[first, 0] for first in (math.nan, math.inf, -math.inf, 1e30)]]], device=device)
    assert nn.grid_sample(x, grid, "bilinear", padding_mode, True).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("size", "align_corners"), [((2, 1, 3, 4), False), pytest.param((2, 1, 3, 2, 4), True, marks=pytest.mark.slow)]
)
def test_affine_grid(size, align_corners):
    check(REFERENCE, "affine_grid", normal(2, len(size) - 2, len(size) - 1), size=size, align_corners=align_corners)


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
def test_16_bit_floats_are_summed_in_f32(device):
    dtype = T.bfloat16
    x = T.ones((1, 1, 1, 1), dtype=dtype, device=device, requires_grad=True)
    grid = T.zeros((1, 64, 64, 2), dtype=dtype, device=device)
    for out in nn.interpolate(x, 64, mode="bilinear"), nn.grid_sample(x, grid), nn.pad(x, (31, 32) * 2, "replicate"):
        x.grad = None
        out.backward(T.ones_like(out))
        assert (out.dtype, out.min().item(), out.max().item(), x.grad.item()) == (x.dtype, 1, 1, 4096)


@pytest.mark.parametrize(
    "f", [lambda f, x: f.pad(x, (1, 2, 2, 0), "reflect"), lambda f, x: f.interpolate(x, (8, 9), mode="bilinear")]
)
def test_channels_stay_last(device, f):
    out = f(nn, channels_last(T.asarray(normal(*IMAGE), device=device)))
    assert kp.asarray(out).strides[1] == 4
    assert_close(out, f(F, torch.tensor(normal(*IMAGE))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.pad(x, (1,)), ValueError, "two widths"),
        (lambda x: nn.pad(x, (1,) * 10), ValueError, "two widths"),
        (lambda x: nn.pad(x, (1.5, 1)), TypeError, "integer"),
        (lambda x: nn.pad(x, (1, 1), "edge"), ValueError, "'replicate', 'circular', not 'edge'"),
        (lambda x: nn.pad(x, (1, 1), "reflect", 2), ValueError, "no value"),
        (lambda x: nn.pad(x, (-3, -2)), ValueError, "cannot pad axis 3 .* by -3 and -2"),
        (lambda x: nn.pad(x, (0, 0, 3, 0), "reflect"), ValueError, "cannot pad axis 2"),
        (lambda x: nn.pad(x, (5, 0), "circular"), ValueError, "cannot pad axis 3"),
        (lambda x: nn.pad(x[..., :0], (1, 1), "replicate"), ValueError, "cannot pad axis 3"),
        (lambda x: nn.interpolate(x), ValueError, "either size"),
        (lambda x: nn.interpolate(x, 2, 2.0), ValueError, "either size"),
        (lambda x: nn.interpolate(x, (2, 2, 2)), ValueError, "one for each axis"),
        (lambda x: nn.interpolate(x, 2.5), TypeError, "integer"),
        (lambda x: nn.interpolate(x, scale_factor=0.1), ValueError, r"cannot resize \(3, 4\) to \(0, 0\)"),
        (lambda x: nn.interpolate(x, 2, mode="linear"), ValueError, "takes 3 axes"),
        (lambda x: nn.interpolate(x, 2, mode="cubic"), ValueError, "not 'cubic'"),
        (lambda x: nn.interpolate(x, 2, align_corners=False), ValueError, "no align_corners"),
        (lambda x: nn.interpolate(x, 2, antialias=True), ValueError, "no antialias"),
        (lambda x: nn.interpolate(x > 0, 2, mode="bilinear"), TypeError, "takes floats"),
        (lambda x: nn.grid_sample(x, x), ValueError, "but got the shapes"),
        (lambda x: nn.grid_sample(x, x[..., :2].astype(T.float16)), TypeError, "both f32 and f16"),
        (lambda x: nn.grid_sample(x, x[..., :2], padding_mode="wrap"), ValueError, "not 'wrap'"),
        (lambda x: nn.grid_sample(x[..., :0], x[..., :2]), ValueError, "with pixels"),
        (lambda x: nn.grid_sample(x[None], x[None, ..., :3], "bicubic"), ValueError, "two dimensions"),
        (lambda x: nn.affine_grid(x[0], (2, 1, 3, 3)), ValueError, "cannot apply matrices"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((1, 2, 3, 4)))
