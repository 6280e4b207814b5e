import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.pytorch import F, torch
from tests.support.tensors import assert_close, check_against_torch, normal

# For what is made of ops that other tests run on every device. It compiles several times faster than those.
REFERENCE = kp.device("reference")

few_examples = settings(
    max_examples=3, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

ACTIVATIONS = {
    "relu": (nn.relu, lambda x: F.relu(x)),
    "leaky_relu": (nn.leaky_relu, lambda x: F.leaky_relu(x)),
    "gelu": (nn.gelu, lambda x: F.gelu(x)),
    "tanh_gelu": (lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "silu": (nn.silu, lambda x: F.silu(x)),
    "softplus": (nn.softplus, lambda x: F.softplus(x)),
    "sharp_softplus": (nn.Softplus(2.5), lambda x: F.softplus(x, 2.5)),
}


def labels_below(classes, *shape):
    return np.random.default_rng(0).integers(0, classes, shape, np.int32)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    check_against_torch(REFERENCE, *ACTIVATIONS[name], np.append(normal(30) * 3, np.float32([0, -50, 50])), order=2)


@pytest.mark.parametrize("name", ["gelu", "tanh_gelu", "silu", "softplus", "sharp_softplus"])
def test_smooth_activations_out_to_extreme_values(device, name):
    (ours, theirs), usual = ACTIVATIONS[name], torch.tensor(normal(30) * 3, requires_grad=True)
    x = T.asarray([120, -120, 1e30, -1e30, *usual.tolist()], device=device, requires_grad=True)
    (y := ours(x)).backward(T.ones_like(x))
    (expected := theirs(usual)).sum().backward()
    assert y.tolist()[:4] == [120, 0, np.float32(1e30), 0]
    assert x.grad.tolist()[:4] == [1, 0, 1, 0]
    assert_close(y[4:].numpy(), expected)
    assert_close(x.grad[4:].numpy(), usual.grad)


@pytest.mark.parametrize(("name", "axis"), [("softmax", -1), ("log_softmax", 0)])
def test_softmax(name, axis):
    ours, theirs = (lambda x, f=f: getattr(f, name)(x, axis) for f in (nn, F))
    check_against_torch(REFERENCE, ours, theirs, normal(5, 7), order=2)


def test_softmax_of_extreme_values(device):
    x = T.asarray([[-math.inf, 0, 0], [1.1e12, 0.3e12, 0], [-math.inf] * 3], device=device)
    np.testing.assert_array_equal(nn.softmax(x).numpy(), [[0, 0.5, 0.5], [1, 0, 0], [math.nan] * 3])


@few_examples
@given(batch=st.lists(st.integers(0, 6), max_size=2), inputs=st.integers(1, 9), outputs=st.integers(1, 9))
def test_linear(batch, inputs, outputs):
    arguments = normal(*batch, inputs), normal(outputs, inputs, seed=1), normal(outputs, seed=2)
    check_against_torch(REFERENCE, nn.linear, F.linear, *arguments, unfused=False)


def test_linear_to_the_second_derivative():
    arguments = normal(2, 5, 7) / 3, normal(6, 7), normal(6)
    ours, theirs = (lambda *a: T.tanh(nn.linear(*a))), (lambda *a: torch.tanh(F.linear(*a)))
    check_against_torch(REFERENCE, ours, theirs, *arguments, order=2, unfused=False)


def test_the_gradient_of_a_bias_over_partial_workgroups(device):
    bias, grad = T.zeros(11, device=device, requires_grad=True), normal(70, 11)
    nn.linear(*(T.asarray(normal(n, 3), device=device) for n in (70, 11)), bias).backward(
        T.asarray(grad, device=device)
    )
    assert_close(bias.grad, grad.sum(0))


def test_a_layer_is_one_launch_and_sees_its_weights_as_they_were():
    x, w, b = (T.asarray(each, requires_grad=True) for each in (normal(5, 7), normal(6, 7), normal(6)))
    expected, before = np.maximum(normal(5, 7) @ normal(6, 7).T + normal(6), 0), x.device.launches
    T.evaluate(nn.relu(nn.linear(x, w, b)))
    assert x.device.launches - before == 1
    pending = nn.relu(nn.linear(x, w, b))
    with T.no_grad():
        w[...] = 0
    assert_close(pending, expected)


def test_embedding(device):
    order = 2 if device is REFERENCE else 1
    ours, theirs = (lambda i, w: nn.embedding(i, w, 2) ** 2), (lambda i, w: F.embedding(i, w, 2) ** 2)
    check_against_torch(
        device, ours, theirs, np.int32([[2, 0, 4], [0, 0, 1]]), normal(6, 5), order=order, unfused=False
    )


@pytest.mark.parametrize(("index", "error"), [(6, IndexError), (-1, AssertionError)])
def test_an_embedding_index_out_of_range_is_an_error(device, index, error):
    with pytest.raises(error, match=str(index)):
        nn.embedding(T.asarray([0, index], device=device), T.ones((6, 5), device=device)).numpy()


@few_examples
@given(rows=st.integers(1, 9), length=st.integers(3, 7).map(lambda n: 2 * n + 1))
def test_layer_norm(rows, length):
    arguments = normal(rows, length) + 3, normal(length), normal(length, seed=1)
    check_against_torch(
        REFERENCE, nn.layer_norm, lambda x, w, b: F.layer_norm(x, (length,), w, b), *arguments, unfused=False
    )


@pytest.mark.slow
def test_norms_to_the_second_derivative():
    x, w, b, options = normal(5, 7), normal(7), normal(7, seed=1), {"order": 2, "unfused": False}
    check_against_torch(REFERENCE, nn.layer_norm, lambda x: F.layer_norm(x, (7,)), x, order=2)
    check_against_torch(REFERENCE, nn.rms_norm, lambda x, w: F.rms_norm(x, (7,), w), x, w, **options)
    ours, theirs = (lambda x, w, b, f=f: f(x, None, None, w, b, True) for f in (nn.batch_norm, F.batch_norm))
    check_against_torch(REFERENCE, ours, theirs, x, w, b, **options)


def torch_attention(q, k, v, causal):
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2] if causal else 99)
    return torch.softmax((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -math.inf), -1) @ v


def test_attention_with_shared_keys():
    inputs = normal(2, 5, 8), normal(1, 7, 8), normal(1, 7, 4)
    ours, theirs = (lambda q, k, v, f=f: f(q, k, v, True) for f in (nn.attention, torch_attention))
    check_against_torch(REFERENCE, ours, theirs, *inputs, unfused=False)


def test_attention_to_the_second_derivative_beside_queries_that_see_no_key():
    def ours(q, k, v):
        return nn.attention(q, k, v, causal=True)[:, 2:]

    def theirs(q, k, v):
        return torch_attention(q[:, 2:], k, v, True)

    inputs = normal(2, 7, 8), normal(2, 5, 8), normal(2, 5, 8, seed=1)
    check_against_torch(REFERENCE, ours, theirs, *inputs, order=2, unfused=False)


def test_the_memory_of_attention_is_linear():
    cpu, length = kp.device("cpu"), 2048
    q, k, v = (T.asarray(normal(1, length, 8, seed=seed), requires_grad=True) for seed in range(3))
    cpu.reset_peak_memory()
    before = cpu.memory_used
    nn.attention(q, k, v, causal=True).sum().backward()
    assert cpu.peak_memory - before < length * length // 4


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 7, 2, 2), {"reduction": "none", "ignore_index": 2, "label_smoothing": 0.2}),
        ((4100, 7), {"ignore_index": 0}),
        ((7,), {"reduction": "sum"}),
    ],
)
def test_the_options_of_cross_entropy(shape, options):
    labels = labels_below(7, *(shape[:1] + shape[2:] if shape[1:] else ()))
    ours, theirs = (lambda x, y, f=f: f(x, y, **options) for f in (nn.cross_entropy, F.cross_entropy))
    check_against_torch(REFERENCE, ours, theirs, normal(*shape) * 3, labels, unfused=False)


def test_cross_entropy(device):
    inputs, order = (normal(300, 7) * 3, labels_below(7, 300)), 2 if device is REFERENCE else 1
    check_against_torch(device, nn.cross_entropy, F.cross_entropy, *inputs, order=order, unfused=device is REFERENCE)
    each = nn.cross_entropy(*(T.asarray(x, device=device) for x in inputs), reduction="none")
    assert_close(each, F.cross_entropy(torch.tensor(inputs[0]), torch.tensor(inputs[1]).long(), reduction="none"))


def test_cross_entropy_beside_masked_classes_and_ignored_rows(device):
    logits = T.asarray([[0, -math.inf, 0], [-math.inf] * 3], device=device, requires_grad=True)
    (loss := nn.cross_entropy(logits, T.asarray([0, -100], device=device))).backward()
    assert_close(loss, math.log(2))
    assert_close(logits.grad, [[-0.5, 0, 0.5], [0, 0, 0]])
    assert math.isnan(nn.cross_entropy(logits, T.asarray([-100, -100], device=device)).item())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int64])
def test_cross_entropy_takes_any_integers(dtype):
    check_against_torch(
        kp.device("cpu"),
        nn.cross_entropy,
        F.cross_entropy,
        normal(5, 7),
        labels_below(7, 5).astype(dtype),
        unfused=False,
    )


@pytest.mark.parametrize("label", [7, -1])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_label_out_of_range_is_an_error(device, label, reduction):
    logits, labels = T.asarray(normal(2, 7), device=device), T.asarray([0, label], device=device)
    with pytest.raises(AssertionError, match=f"the label {label} is out of range for 7 classes"):
        nn.cross_entropy(logits, labels, reduction=reduction).numpy()


@pytest.mark.parametrize(
    ("name", "reduction"), [("mse_loss", "mean"), ("l1_loss", "sum"), ("binary_cross_entropy_with_logits", "none")]
)
def test_losses_of_elements(name, reduction):
    ours, theirs = (lambda x, y, f=f: getattr(f, name)(x, y, reduction=reduction) for f in (nn, F))
    logits = np.append(normal(9), np.float32([0, 100, -100]))
    check_against_torch(REFERENCE, ours, theirs, logits, np.linspace(0, 1, 12, dtype=np.float32), unfused=False)


@few_examples
@given(size=st.tuples(st.integers(1, 4), st.integers(1, 4)), image=st.tuples(st.integers(1, 9), st.integers(1, 9)))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv2d_of_one_image_keeps_its_size(size, image):
    ours, theirs = (lambda x, w, f=f: f(x, w, padding="same") ** 2 for f in (nn.conv2d, F.conv2d))
    check_against_torch(REFERENCE, ours, theirs, normal(2, *image), normal(3, 2, *size), order=2, unfused=False)


@pytest.mark.slow
def test_16_bit_floats_keep_their_dtype_and_take_statistics_in_f32():
    x, w = (normal(5, 300) * 100).astype(np.float16), normal(300).astype(np.float16)  # whose squares overflow f16
    for ours, theirs, *inputs in [
        (nn.layer_norm, lambda x, w: F.layer_norm(x, (300,), w), x, w),
        (nn.rms_norm, lambda x, w: F.rms_norm(x, (300,), w), x, w),
        (nn.cross_entropy, F.cross_entropy, x.astype(ml_dtypes.bfloat16), labels_below(300, 5)),
    ]:
        assert ours(*(T.asarray(each, device=REFERENCE) for each in inputs)).dtype is T.asarray(inputs[0]).dtype
        check_against_torch(REFERENCE, ours, theirs, *inputs, unfused=False)


def test_dropout():
    x = T.ones((100, 100), requires_grad=True)
    (y := nn.dropout(x, 0.75, generator=T.random.Generator(0))).sum().backward()
    assert set(np.unique(y.numpy())) == {0, 4}
    assert abs(y.numpy().mean() - 1) < 0.07
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())
    assert not nn.dropout(x, 1).numpy().any()
    assert nn.dropout(x, training=False) is x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.linear(x, T.ones((3, 2))), ValueError, r"shape \(3, 2\) to an input of shape \(2, 3\)"),
        (lambda x: nn.linear(x, x, T.ones(1)), ValueError, r"bias of linear must have shape \(2,\)"),
        (lambda x: nn.linear(x.astype(T.float16), x), TypeError, "both f16 and f32"),
        (lambda x: nn.linear(x, x.to("reference")), ValueError, "both cpu and reference"),
        (lambda x: nn.linear(x.numpy(), x), TypeError, "not ndarray"),
        (lambda x: nn.embedding(x, x), TypeError, "integer indices"),
        (lambda x: nn.layer_norm(x, T.ones(2)), ValueError, "weight of layer_norm"),
        (lambda x: nn.batch_norm(x[:1], None, None, training=True), ValueError, "several values"),
        (lambda x: nn.gelu(x, "fast"), ValueError, "'none' or 'tanh'"),
        (lambda x: nn.dropout(x, 1.5), ValueError, "from 0 to 1"),
        (lambda x: nn.mse_loss(x, x[0]), ValueError, "target of mse_loss"),
        (lambda x: nn.mse_loss(x, x, reduction="average"), ValueError, "'average'"),
        (lambda x: nn.cross_entropy(x, x), TypeError, "class indices"),
        (lambda x: nn.cross_entropy(x, T.asarray([0, 1, 2])), ValueError, r"\(2, 3\) and \(3,\)"),
        (lambda x: nn.conv2d(x[None], T.ones((1, 2, 1, 1))), ValueError, "cannot apply a weight"),
        (lambda x: nn.conv2d(x[None], T.ones((1, 1, 3, 3))), ValueError, "cannot fit a window"),
        (lambda x: nn.conv2d(x[None], T.ones((1, 1, 1, 1)), stride=0), ValueError, "stride is"),
        (lambda x: nn.conv2d(x[None], T.ones((1, 1, 1, 1)), None, 2, "same"), ValueError, "stride of 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((2, 3)))
