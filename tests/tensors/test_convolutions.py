"""The convolutions of `T.nn` against PyTorch's. `tests/lib/test_convolution.py` has their kernels."""

import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.tensors import assert_close, channels_last, check_against_torch, is_channels_last, normal

CPU = kp.device("cpu")


@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 8, 7, 6), (6, 4, 3, 3), (6,)], dict(stride=(2, 1), padding=(0, 2), dilation=(2, 1), groups=2)),
        ("conv_transpose2d", [(2, 8, 3, 4), (8, 3, 3, 3), (6,)], dict(stride=2, padding=1, output_padding=1, groups=2)),
    ],
    ids=["conv2d", "conv_transpose2d"],
)
def test_values_and_two_derivatives(device, name, shapes, options):
    ours, theirs = (lambda *a, f=f: getattr(f, name)(*a, **options) ** 2 for f in (nn, torch.nn.functional))
    check_against_torch(device, ours, theirs, *(normal(*shape) for shape in shapes), order=2, unfused=False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "shape", "arguments", "options"),
    [
        ("Conv1d", (2, 9), (2, 3, 4), dict(padding="same", dilation=3)),
        ("Conv1d", (1, 2, 9), (2, 3, 3), dict(padding=2, padding_mode="reflect")),
        ("Conv2d", (2, 5, 4), (2, 3, (2, 3)), dict(padding="same", padding_mode="circular")),
        ("Conv3d", (1, 2, 4, 3, 5), (2, 3, 2), dict(padding="valid", bias=False)),
        ("ConvTranspose1d", (2, 5), (2, 3, 2), dict(dilation=3, output_padding=2)),
        ("ConvTranspose1d", (1, 2, 5), (2, 3, 2), dict(stride=3, padding=2, output_padding=2)),
        ("ConvTranspose3d", (1, 2, 2, 3, 2), (2, 3, 2), dict(stride=2)),
    ],
    ids=str,
)
def test_a_layer_loads_pytorchs_and_trains_like_it(name, shape, arguments, options):
    theirs, ours = (getattr(library, name)(*arguments, **options) for library in (torch.nn, nn))
    ours.load_state_dict({key: T.asarray(x.numpy()) for key, x in theirs.state_dict().items()})
    check_against_torch(CPU, ours, theirs.double(), normal(*shape), unfused=False)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(own.grad, other.grad)


def test_output_size_chooses_among_the_sizes_that_a_stride_allows():
    layer, x = nn.ConvTranspose1d(2, 3, 2, stride=3), T.ones((1, 2, 5))
    assert [layer(x, output_size=size).shape[-1] for size in ([14], (1, 3, 16))] == [14, 16]
    with pytest.raises(ValueError, match=r"less than a stride above \(14,\)"):
        layer(x, output_size=[17])


def test_a_transposed_layer_starts_within_pytorchs_bounds():
    layer = nn.ConvTranspose2d(20, 100, 2)
    assert all(0.045 < float(T.max(abs(x))) <= 0.05 for x in layer.parameters())


def test_images_stay_channels_last_through_both_passes():
    x = channels_last(T.asarray(normal(2, 8, 7, 6))).detach().requires_grad_()
    layer = nn.Conv2d(8, 8, 3, padding=1)
    T.evaluate(x, *layer.parameters())
    with kp.profile(quiet=True) as profile:
        out = layer(nn.relu(layer(x)))
        out.backward(x.detach())
    assert is_channels_last(out) and is_channels_last(x.grad)
    assert "_convolve" in str(profile) and "transpose" not in str(profile)


@only_on("cpu", "cuda")
@pytest.mark.parametrize(("size", "groups"), [(2, 1), (1, 1), (2, 8)])
def test_under_autocast_a_weight_is_rounded_and_its_gradient_is_f32_with_no_cast(device, size, groups):
    x = channels_last(T.asarray(normal(2, 8, 5), dtype=T.bfloat16, device=device)).detach().requires_grad_()
    w = T.asarray(normal(8, 8 // groups, size), device=device, requires_grad=True)
    rounded = w.detach().astype(T.bfloat16).requires_grad_()
    expected = nn.conv1d(x, rounded, groups=groups)
    expected.backward(expected.detach())
    of_x, x.grad = x.grad, None
    with kp.profile(quiet=True) as profile:
        with T.autocast(T.bfloat16):
            out = nn.conv1d(x, w, groups=groups)
        out.backward(out.detach())
    assert "map" not in str(profile)
    assert w.grad.dtype is T.float32 and T.all(out == expected) and T.all(x.grad == of_x)
    assert_close(rounded.grad, w.grad.numpy(), 2**-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nn.conv3d(x, w), r"takes \(batch, channels, depth, height, width\)"),
        (lambda x, w: nn.conv1d(x, w[:, :1]), "cannot apply a weight"),
        (lambda x, w: nn.conv1d(x, w, T.ones(3)), "bias of conv1d must have shape"),
        (lambda x, w: nn.conv1d(x, w, padding=-1), "padding is"),
        (lambda x, w: nn.conv_transpose1d(x, w[:1]), "cannot apply a weight"),
        (lambda x, w: nn.conv_transpose1d(x, w, stride=2, output_padding=2), "output_padding must be less"),
        (lambda x, w: nn.conv_transpose1d(x, w, padding=3), "cut all of its result away"),
        (lambda x, w: nn.Conv1d(2, 2, 1, padding_mode="mirror"), "padding_mode is one of"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(T.ones((1, 2, 4)), T.ones((2, 2, 3)))


def test_another_order_is_transposed_by_tiles():
    x, layer = T.asarray(normal(2, 8, 7, 6), requires_grad=True), nn.Conv2d(8, 8, 3, padding=1)
    with kp.profile(quiet=True) as profile:
        layer(x).backward(x.detach())
    assert not is_channels_last(x.grad) and "transpose" in str(profile)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(2), nn.AdaptiveAvgPool2d(2)])
def test_an_empty_batch_trains_and_changes_no_statistic(pool):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), pool)
    (out := model(T.zeros((0, 4, 6, 6)))).sum().backward()
    assert out.shape == (0, 4, 2, 2) and not any(T.any(x.grad != 0) for x in model.parameters())
    assert model[1].running_var.tolist() == [1] * 4 and model[1].num_batches_tracked.item() == 1
