import gc
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.pytorch import F, torch
from tests.support.tensors import SEEDED, assert_close, channels_last, check_against_torch, is_channels_last, normal

REFERENCE = kp.device("reference")


def check(device, name, x, *arguments, lay=T.asarray, order=1, **options):
    """Rounding makes ties. Squaring gives a second derivative."""

    def ours(x):
        return getattr(nn, name)(lay(x), *arguments, **options) ** order

    def theirs(x):
        return getattr(F, name)(x, *arguments, **options) ** order

    check_against_torch(device, ours, theirs, np.round(x) - 1, order=order, unfused=False)


@pytest.mark.parametrize(
    ("name", "arguments", "lay"),
    [
        ("max_pool2d", (3, 2, 1), channels_last),
        ("avg_pool2d", (3, 2, 1, True, False), T.asarray),
        pytest.param("adaptive_max_pool2d", ((3, 4),), T.asarray, marks=pytest.mark.slow),
        pytest.param("adaptive_avg_pool2d", ((3, 4),), channels_last, marks=pytest.mark.slow),
    ],
)
def test_pools_on_every_device(device, name, arguments, lay):
    check(device, name, normal(2, 8, 7, 6), *arguments, lay=lay)


@st.composite
def sliding(draw):
    rank = draw(st.integers(1, 3))
    size, stride = (draw(st.tuples(*[st.integers(1, 4)] * rank)) for _ in range(2))
    padding = tuple(draw(st.integers(0, n // 2)) for n in size)
    dilation = tuple(draw(st.integers(1, 2)) for _ in size)
    image = [draw(st.integers(0, 4)) + gap * (n - 1) + 1 for n, gap in zip(size, dilation, strict=True)]
    options = {"stride": stride, "padding": padding, "ceil_mode": draw(st.booleans())}
    return rank, normal(2, 2, *image), size, dilation, options, draw(st.sampled_from([T.asarray, channels_last]))


@settings(SEEDED, max_examples=6)
@given(sliding(), st.booleans(), st.sampled_from([None, 5]))
def test_drawn_windows(drawn, counts_padding, divisor):
    rank, x, size, dilation, options, lay = drawn
    check(REFERENCE, f"max_pool{rank}d", x, size, lay=lay, dilation=dilation, **options)
    options |= {"count_include_pad": counts_padding} | ({"divisor_override": divisor} if rank > 1 else {})
    check(REFERENCE, f"avg_pool{rank}d", x, size, lay=lay, **options)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    ("shape", "sizes"), [((2, 3), (7,)), ((2, 2, 5, 7, 3), (2, 3, None)), ((1, 2, 17, 18), (1, 1)), ((1, 1, 700), (2,))]
)
def test_adaptive_windows(kind, shape, sizes):
    check(REFERENCE, f"adaptive_{kind}_pool{len(sizes)}d", normal(*shape), sizes)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_second_derivatives(name):
    check(REFERENCE, name, normal(2, 3, 7, 6), 3, 2, 1, order=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.MaxPool2d(3, 2, 1, (1, 2), return_indices=True, ceil_mode=True),
        lambda nn: nn.AdaptiveMaxPool3d((2, 5, 3), return_indices=True),
        lambda nn: nn.AdaptiveMaxPool2d(1, return_indices=True),
    ],
)
def test_indices_beside_nan_and_infinity(make):
    x = np.round(normal(3, 17, 18, 2).transpose(3, 0, 1, 2))
    x[0, 0], x[1, 1, 3, 4] = -math.inf, math.nan
    ours = make(nn)(channels_last(T.asarray(x, device=REFERENCE)))
    for actual, expected in zip(ours, make(torch.nn)(torch.tensor(x)), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_a_maximum_reads_a_pending_input_and_saves_a_byte_for_each_output(device):
    host = normal(2, 16, 8, 8)
    x = channels_last(T.asarray(host.astype(ml_dtypes.bfloat16), device=device)).detach().requires_grad_()
    gc.collect()
    launches, used = device.launches, device.memory_used
    out = nn.max_pool2d(nn.relu(x), 3, 2, 1)
    assert (device.launches - launches, device.memory_used - used) == (1, 3 * out.size)
    assert is_channels_last(out)
    assert_close(out, F.max_pool2d(torch.tensor(host).relu(), 3, 2, 1))


@pytest.mark.parametrize("frozen", [False, True])
def test_pooling_in_a_step(frozen):
    layers = nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1))
    f = T.grad(lambda x: layers(x).sum())
    step = T.jit(f, frozen=frozen)
    for seed in range(4):
        x = T.asarray(normal(2, 3, 12, seed=seed))
        np.testing.assert_array_equal(step(x).numpy(), f(x).numpy())
    assert step.recordings == 1


def test_an_empty_batch():
    x = T.zeros((0, 3, 4, 4), device=REFERENCE, requires_grad=True)
    (nn.max_pool2d(x, 2) + nn.adaptive_avg_pool2d(x, 2)).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.max_pool3d(x, 2), ValueError, "batch, channels, depth"),
        (lambda x: nn.max_pool2d(x, 2, padding=2), ValueError, "half its window"),
        (lambda x: nn.max_pool2d(x, 5), ValueError, "cannot fit a window"),
        (lambda x: nn.max_pool1d(x.astype(T.int32), 2), TypeError, "takes floats"),
        (lambda x: nn.avg_pool2d(x, (1, 2, 3)), ValueError, "kernel_size is one integer or two"),
        (lambda x: nn.avg_pool2d(x, 2, divisor_override=0), ValueError, "cannot be 0"),
        (lambda x: nn.adaptive_avg_pool2d(x, (1, 2, 3)), ValueError, "each of 2 axes"),
        (lambda x: nn.adaptive_avg_pool2d(x, 0), ValueError, "at least 1"),
        (lambda x: nn.adaptive_max_pool2d(x[:, :0], 1), ValueError, "no elements"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((2, 3, 4)))
