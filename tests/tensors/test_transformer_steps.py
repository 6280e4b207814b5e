"""What makes a transformer's step cheap: cross-entropy, GELU, the gradients of slices, and the layouts of attention."""

import collections
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from benchmarks.models.gpt import transformer
from tensor import nn
from tests.support.pytorch import F
from tests.support.steps import assert_like_eager, is_replayed
from tests.support.tensors import assert_close, check_against_torch, normal

REFERENCE = kp.device("reference")  # the interpreter runs small ops sooner than they compile


def launches_of(call):
    with kp.profile(quiet=True) as profile:
        call()
    return collections.Counter(event.name for event in profile.events)


def leaf(*shape, device=REFERENCE):
    return T.asarray(normal(*shape), device=device, requires_grad=True)


@pytest.mark.slow
def test_a_step_copies_nothing_and_has_no_elementwise_kernel_of_its_own():
    model = transformer(2, 3, layers=1, width=128, words=5)
    with T.default_device(REFERENCE):
        module, (x, labels) = model.build(nn).to(T.float16), (T.asarray(x, dtype=T.int32) for x in model.batch())
    module[0].weight.requires_grad = False
    T.evaluate(x, labels, *module.parameters())
    launches = launches_of(lambda: nn.cross_entropy(module(x), labels).backward())
    assert (launches["matmul"], launches["norm_gradients"], launches["kp.zeros"]) == (15, 3, 0)
    assert launches["map"] == 1  # the loss's own gradient


def test_a_residual_gradient_is_added_by_the_norms_kernel():
    x, seed = leaf(3, 8), leaf(3, 8).detach()
    T.evaluate(y := x + nn.rms_norm(x))
    assert launches_of(lambda: y.backward(seed)) == {"norm_gradients": 1, "add_strips": 1}
    assert_close(x.grad, seed.numpy() + kp.lib.rms_norm_gradients(x.numpy(), seed.numpy(), device=REFERENCE)[0])


def test_a_bias_in_f32_keeps_a_gradient_that_f16_cannot_hold():
    x, bias = T.asarray(normal(4, 3), dtype=T.float16, device=REFERENCE), leaf(3)
    nn.layer_norm(x, None, bias).backward(T.full_like(x, 40_000))
    assert bias.grad.tolist() == [160_000] * 3


# Cross-entropy


@pytest.mark.parametrize(
    ("classes", "dtype"), [(45, np.float32), pytest.param(2051, ml_dtypes.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_rows_that_start_within_a_vector(device, classes, dtype):
    logits, labels = (normal(5, classes) * 3).astype(dtype), np.int32([0, classes - 1, -100, 7, classes - 2])
    ours, theirs = (lambda x, y, f=f: f(x * 1, y, reduction="sum") for f in (nn.cross_entropy, F.cross_entropy))
    check_against_torch(device, ours, theirs, logits, labels, unfused=False)


def test_a_large_offset_costs_no_digits():
    small, labels = np.round(normal(2, 40) * 8) / 8, T.asarray([3, 39], device=REFERENCE)
    both = T.value_and_grad(lambda x: nn.cross_entropy(x, labels, label_smoothing=0.25))
    for found, expected in zip(*(both(T.asarray(small + c, device=REFERENCE)) for c in (1e6, 0)), strict=True):
        assert_close(found, expected.numpy())


def test_the_gradient_takes_the_place_of_logits_that_nothing_else_holds():
    x = leaf(64, 100)
    loss = nn.cross_entropy(x + 0, T.zeros(64, dtype=T.int32, device=REFERENCE))
    REFERENCE.reset_peak_memory()
    before = REFERENCE.memory_used
    loss.backward()
    assert REFERENCE.peak_memory - before < 1000 and x.grad.numpy().any()


@pytest.mark.parametrize(
    "hold", [lambda x: x, T.Tensor.detach, lambda x: x[:], lambda x: x + 0, kp.asarray], ids=lambda _: ""
)
def test_logits_that_are_held_keep_their_values(hold):
    x = leaf(2, 3)
    T.evaluate(logits := x * 2)
    loss, held = nn.cross_entropy(logits, T.asarray([0, 1], device=REFERENCE)), hold(logits)
    del logits
    loss.backward()
    np.testing.assert_array_equal(held.numpy(), x.numpy() * 2)


def test_logits_that_another_gradient_needs_keep_their_values():
    def twice(f):
        return lambda x, y: (lambda logits: (logits**3).sum() + f(logits, y) + f(logits, y))(x * 2)

    inputs = normal(2, 3), np.int32([0, 1])
    check_against_torch(REFERENCE, twice(nn.cross_entropy), twice(F.cross_entropy), *inputs, unfused=False)
    x = leaf(2, 3)
    (loss := nn.cross_entropy(x * 2, T.asarray([0, 1], device=REFERENCE))).backward(retain_graph=True)
    once = x.grad.numpy()
    loss.backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * once)


# GELU


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_and_its_slope_at_every_16_bit_float(dtype, approximate):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = T.asarray(halves, device=REFERENCE, requires_grad=True)
    (y := nn.gelu(x, approximate)).backward(T.ones_like(y))
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float64)
        t = np.clip(wide, -40, 40)
        if approximate == "none":
            gate, rise = np.vectorize(math.erfc)(-t / 2**0.5) / 2, np.exp(-t * t / 2) / (2 * math.pi) ** 0.5
        else:
            gate = 1 / (1 + np.exp(-((8 / math.pi) ** 0.5) * (t + 0.044715 * t**3)))
            rise = gate * (1 - gate) * (8 / math.pi) ** 0.5 * (1 + 3 * 0.044715 * t**2)
        values, slopes = np.maximum(wide, -40) * gate, gate + t * rise
    info = ml_dtypes.finfo(dtype)
    within = {"rtol": float(info.eps), "atol": float(info.smallest_subnormal if dtype is np.float16 else info.tiny)}
    np.testing.assert_allclose(y.numpy().astype(np.float64), values, **within)
    np.testing.assert_allclose(x.grad.numpy().astype(np.float64), slopes, **within)


def test_a_product_stores_the_input_of_its_activation_too(device):
    arrays = [(normal(*shape) / 2).astype(np.float16) for shape in ((2, 5, 8), (6, 8), (6,))]
    x, weight, bias = (T.asarray(each, device=device, requires_grad=True) for each in arrays)
    y = nn.gelu(before := nn.linear(x, weight, bias))
    assert launches_of(lambda: T.evaluate(y, before)) == {"matmul": 1}
    with T.fusion(False):
        assert_close(before, nn.linear(x, weight, bias).numpy())
        assert_close(y, nn.gelu(before).numpy())


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 1, 4), (2, 3, 1), (2, 3, 4)], ids=str)
def test_the_operands_of_a_stacked_batch_broadcast(shape):
    a, b, c = normal(2, 3, 5), normal(5, 4), normal(*shape)
    x, y, z = (T.asarray(each, device=REFERENCE) for each in (a, b, c))
    assert_close(x @ y + z, a @ b + c)


# Slices

BOUNDS = st.none() | st.integers(-5, 5)
ITEMS = st.integers(-4, 3) | st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 1, 2, -1]))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(keys=st.lists(st.tuples(ITEMS) | st.tuples(ITEMS, st.none(), ITEMS), min_size=1, max_size=4), turn=st.booleans())
def test_the_gradients_of_any_slices_add_up(keys, turn):
    x, expected = leaf(4, 4), np.zeros((4, 4))
    viewed, counts = (x.T, expected.T) if turn else (x, expected)
    sum((viewed[key] * number).sum() for number, key in enumerate(keys, 1)).backward()
    for number, key in enumerate(keys, 1):
        counts[key] += number
    np.testing.assert_array_equal(x.grad.numpy(), expected)


def test_slices_have_second_derivatives():
    def f(x):
        return x[0] * x[1] ** 2 + x[:, 1:].sum() * x[2]

    check_against_torch(REFERENCE, f, f, normal(3, 2), order=2, unfused=False)


def test_slices_that_cover_a_tensor_are_each_written_once():
    x = leaf(6, 3)
    T.evaluate(total := sum((row * row).sum() for row in x))
    assert launches_of(total.backward) == {"map": 6}


# Attention


def stacked(x):
    return x.reshape(*x.shape[:2], 3, 2, 4).transpose(2, 0, 3, 1, 4)


def by_head(x):
    return x.reshape(*x.shape[:2], 2, 3, 4).transpose(3, 0, 2, 1, 4)


def grouped(x):
    return [part.reshape(*x.shape[:2], -1, 4).transpose(0, 2, 1, 3) for part in T.split(x, [16, 4, 4], axis=-1)]


def split_in_groups(x):
    return [part.reshape(*x.shape[:2], -1, 3).transpose(0, 2, 1, 3) for part in T.split(x, [12, 6, 6], axis=-1)]


def repeated(x):
    q, _, v = stacked(x)
    return q, q, v


def with_a_gap(x):
    return stacked(x)[..., :3]


@pytest.mark.parametrize("views", [stacked, by_head, grouped, split_in_groups, repeated, with_a_gap])
@pytest.mark.parametrize(
    "options", [{"causal": True}, pytest.param({"window": (1, 1)}, marks=pytest.mark.slow)], ids=str
)
def test_views_of_one_projection_have_the_gradients_of_copies(views, options):
    def gradient(prepare):
        return T.grad(lambda x: (nn.attention(*map(prepare, views(x)), **options) ** 2).sum())(leaf(2, 5, 24))

    assert_close(gradient(lambda x: x), gradient(lambda x: T.asarray(x).reshape(-1).clone().reshape(x.shape)).numpy())


@pytest.mark.parametrize("views", [stacked, by_head, split_in_groups])
def test_the_views_around_attention_copy_nothing(views):
    x, seed = leaf(1, 17, 24), leaf(1, 17, 8 + 4 * (views is split_in_groups)).detach()

    def both_passes():
        nn.attention(*views(x)).transpose(0, 2, 1, 3).reshape(seed.shape).backward(seed)

    assert launches_of(both_passes).total() == 3


@pytest.mark.slow
def test_shared_gradients_and_overwritten_logits_under_jit(device):
    def make():
        x, labels = leaf(2, 5, 24, device=device), T.arange(10, device=device) % 8

        def step():
            x.grad, logits = None, nn.attention(*stacked(x * 2)).transpose(0, 2, 1, 3).reshape(10, 8) * 2
            loss = nn.cross_entropy(logits, labels)
            del logits
            loss.backward()
            return loss, x.grad

        return step, lambda step, _: step()

    assert is_replayed(assert_like_eager(make)[1])


def test_the_library_writes_to_views_and_checks_them():
    q, k = (kp.asarray(normal(1, 4, length, 4), device=REFERENCE) for length in (2, 6))
    out = kp.empty((1, 2, 4, 4), kp.f32, REFERENCE).transpose(0, 2, 1, 3)
    kp.lib.attention(q, k[:, :2], k[:, :2], out=out)  # its grouped heads are folded
    np.testing.assert_array_equal(out.numpy(), kp.lib.attention(q, k[:, :2], k[:, :2]).numpy())
    with pytest.raises(ValueError, match=r"out must be f32 of shape \(1, 4, 6, 4\)"):
        kp.lib.attention(k, k, k, out=out)
    with pytest.raises(ValueError, match="into has arrays for q, k or v, each of which is in wrt"):
        kp.lib.attention_gradients(q, k, k, out, out, wrt=["k"], into={"q": out})
    with pytest.raises(TypeError, match="a tuple of dtypes for an epilogue with several results"):
        kp.lib.matmul(q, q, dtype=(kp.f32, kp.f32))
