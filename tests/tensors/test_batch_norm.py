import gc
import math

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.pytorch import F, torch
from tests.support.tensors import assert_close, channels_last, check_against_torch, is_channels_last, normal

REFERENCE, CPU = kp.device("reference"), kp.device("cpu")


def block(library, x, skip, weight, bias):
    """Its result is used twice, so two gradients arrive."""
    out = library.relu(library.batch_norm(x, None, None, weight, bias, True) + skip)
    return out * skip + out


def check_block(device, shape, lay, dtype=np.float32, **options):
    def ours(x, skip, weight, bias):
        return block(nn, lay(x), lay(skip), weight, bias)

    arrays = normal(*shape) * 2 + 1, normal(*shape, seed=1), normal(shape[1]), normal(shape[1], seed=1)
    check_against_torch(device, ours, lambda *a: block(F, *a), *(x.astype(dtype) for x in arrays), **options)


@pytest.mark.parametrize("lay", [channels_last, pytest.param(T.asarray, marks=pytest.mark.slow)])
def test_a_residual_block(device, lay):
    check_block(device, (5, 8, 7, 8), lay, unfused=device is REFERENCE)


@pytest.mark.parametrize("device_of", [REFERENCE, pytest.param(CPU, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(
    ("shape", "lay"),
    [
        ((300, 3), T.asarray),
        ((9, 70), T.asarray),
        ((9, 5), lambda x: x.T.clone().T),
        ((1, 2, 9001), T.asarray),
        ((150, 1, 3), T.asarray),
        ((2, 4, 3, 1, 5), channels_last),
        ((4, 3, 5), lambda x: T.flip(T.flip(x, axis=2).clone(), axis=2)),
    ],
)
def test_shapes_and_layouts(device_of, shape, lay):
    check_block(device_of, shape, lay, np.float64, unfused=False)


def test_second_derivatives():
    ours, theirs = (lambda x, w, b, f=f: f.batch_norm(x, None, None, w, b, True) for f in (nn, F))
    check_against_torch(REFERENCE, ours, theirs, normal(3, 2, 4), normal(2), normal(2, seed=1), order=2, unfused=False)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64])
def test_other_floats_with_no_weight(dtype):
    ours, theirs = (lambda x, f=f: f.batch_norm(x, None, None, training=True) for f in (nn, F))
    check_against_torch(REFERENCE, ours, theirs, (normal(40, 16) * 300).astype(dtype), unfused=False)


@pytest.mark.parametrize("device_of", [REFERENCE, CPU], ids=str)
@pytest.mark.parametrize("lay", [channels_last, T.asarray])
def test_the_variance_survives_a_large_mean_and_an_outlier_at_the_start(device_of, lay):
    x = normal(3, 2, 3000) + np.float32([[1e5], [0]])
    x[0, 1, 0] = 1e4
    mean, variance = T.zeros(2, device=device_of), T.zeros(2, device=device_of)
    nn.batch_norm(lay(T.asarray(x, device=device_of)), mean, variance, training=True, momentum=1)
    np.testing.assert_allclose(mean.numpy(), x.mean((0, 2), np.float64), rtol=2e-6)
    np.testing.assert_allclose(variance.numpy(), x.var((0, 2), np.float64, ddof=1), rtol=5e-6)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_running_statistics_in_a_step(momentum, frozen):
    ours, theirs = nn.BatchNorm3d(2, momentum=momentum), torch.nn.BatchNorm3d(2, momentum=momentum)
    step = T.jit(T.no_grad()(ours.forward), frozen=frozen)
    for seed in range(4):
        x = normal(3, 2, 2, 3, 4, seed=seed) + seed
        assert_close(step(T.asarray(x)), theirs(torch.tensor(x)))
    assert step.recordings == 1
    for name, buffer in theirs.named_buffers():
        assert_close(getattr(ours, name), buffer)
    assert_close(ours.eval()(T.asarray(x)), theirs.eval()(torch.tensor(x)))


def test_an_unused_channel_may_hold_nan():
    host = normal(6, 2)
    host[3, 1] = math.nan
    x, layer = T.asarray(host, device=REFERENCE, requires_grad=True), nn.BatchNorm1d(2, device=REFERENCE)
    (layer(x)[:, 0] ** 3).sum().backward()
    for grad in (x.grad.numpy(), layer.weight.grad.numpy()[None], layer.bias.grad.numpy()[None]):
        assert np.isfinite(grad).all() and not grad[:, 1].any()


def test_a_block_takes_three_launches_each_way_and_saves_only_its_result():
    x, skip, first, second = (channels_last(T.asarray(normal(5, 8, 7, 8, seed=seed))).detach() for seed in range(4))
    layer = nn.BatchNorm2d(8)
    T.evaluate(*layer.state_dict().values())
    x.requires_grad_(), skip.requires_grad_()
    gc.collect()
    launches, used = CPU.launches, CPU.memory_used
    T.evaluate(out := nn.relu(layer(x) + skip))
    assert (CPU.launches - launches, CPU.memory_used - used) == (3, 4 * (x.size + 3 * 8))
    out.backward(first + second)
    assert CPU.launches - launches == 6 + 1  # and a copy for `skip.grad`
    assert is_channels_last(out) and is_channels_last(x.grad)
