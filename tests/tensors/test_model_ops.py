"""The ops of PyTorch that the array API lacks, against PyTorch."""

import math

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.pytorch import F, torch
from tests.support.steps import assert_like_eager
from tests.support.tensors import assert_close, check_against_torch, normal

REFERENCE = kp.device("reference")


@pytest.mark.parametrize(("shape", "axis"), [((4, 5), 0), ((2, 3, 4), (0, 2)), ((3, 0), 1), ((0, 3), 1)])
def test_logsumexp(shape, axis):
    check_against_torch(REFERENCE, lambda x: T.logsumexp(x, axis), lambda x: x.logsumexp(axis), normal(*shape), order=2)


def test_logsumexp_of_extreme_values(device):
    inf = math.inf
    x = np.float32([[1000, 1000, 0], [-1000, -inf, -1001], [-inf, -inf, -inf], [0, inf, 1], [0, math.nan, 1]])
    ours, theirs = T.asarray(x, device=device, requires_grad=True), torch.tensor(x, requires_grad=True)
    out, expected = ours.logsumexp(1, keepdims=True), theirs.logsumexp(1, keepdim=True)
    np.testing.assert_allclose(out.numpy(), expected.detach(), rtol=1e-6)
    out[:2].sum().backward()
    assert_close(ours.grad, [*theirs[:2].softmax(1).tolist(), *[[0] * 3] * 3])


@pytest.mark.slow
def test_logsumexp_keeps_a_narrow_float_and_makes_one_of_integers():
    x = (normal(3, 3000) + 12).astype(np.float16)  # whose exponentials overflow f16
    check_against_torch(REFERENCE, lambda x: T.logsumexp(x, 1), lambda x: x.logsumexp(1), x, unfused=False)
    assert T.logsumexp(T.asarray(x, device=REFERENCE)).dtype is T.float16
    assert_close(T.logsumexp(T.asarray([3, 3], device=REFERENCE)), 3 + math.log(2))


@pytest.mark.parametrize("length", [0, 1, 5, 6])
def test_the_lengths_of_pieces(length):
    ours, theirs = T.ones((2, length)), torch.ones(2, length)
    for name, given in [*(("chunk", n) for n in (1, 3, 4, 9)), ("split", 2), ("split", 9), ("split", [0, length, 0])]:
        assert [x.shape for x in getattr(ours, name)(given, -1)] == [x.shape for x in getattr(theirs, name)(given, -1)]


def test_the_gradient_of_pieces(device):
    def f(x):
        a, _, c = x.chunk(3, 1)
        return a[:, :1] * c * c

    check_against_torch(device, f, f, normal(4, 8), order=2 if device is REFERENCE else 1, unfused=False)


@pytest.mark.parametrize("pieces", [lambda x: T.split(x, 1), T.unstack])
def test_the_gradient_of_pieces_is_written_once(pieces):
    x = T.ones((16, 1024), requires_grad=True)
    T.evaluate(loss := T.stack(pieces(x)).sum())
    x.device.reset_peak_memory()
    memory, launches = x.device.memory_used, x.device.launches
    loss.backward()
    assert x.device.peak_memory - memory < 2.1 * 4 * x.size  # the gradients of the stack and of x
    assert x.device.launches - launches <= 18
    assert x.grad.min().item() == x.grad.max().item() == 1


def test_pieces_are_views_whose_writes_have_gradients():
    x, w = T.ones(4, requires_grad=True), T.asarray(3.0, requires_grad=True)
    a, b = (y := x * 2).chunk(2)
    a *= w
    y[2] = 0
    (y.sum() + b.sum()).backward()
    assert (y.tolist(), b.tolist(), x.grad.tolist(), w.grad.item()) == ([6, 6, 0, 2], [0, 2], [6, 6, 0, 4], 4)


def indices(below, *shape):
    return np.random.default_rng(0).integers(0, below, shape, np.int32)


def check_scatter_add(device, axis, x, index, src, **options):
    ours, theirs = (lambda x, i, s, f=f: f.scatter_add(x, axis, i, s) ** 2 for f in (T, torch))
    check_against_torch(device, ours, theirs, x, index, src, unfused=False, **options)


def test_scatter_add(device):
    check_scatter_add(device, 0, normal(3, 5), indices(3, 40, 5), normal(40, 5))


@pytest.mark.parametrize(
    ("axis", "shape", "of_index"), [(-1, (3, 4), (2, 7)), (1, (2, 3, 2, 2), (1, 5, 2, 1)), (0, (3, 4), (0, 4))]
)
def test_scatter_add_with_an_index_smaller_than_the_others(axis, shape, of_index):
    def padded(f, x, index, src):  # PyTorch has no gradient for a larger source
        return f.scatter_add(x, axis, index, src if f is T else src[tuple(map(slice, of_index))]) ** 2

    inputs = normal(*shape), indices(shape[axis], *of_index), normal(*(length + 1 for length in of_index))
    check_against_torch(REFERENCE, *(lambda *x, f=f: padded(f, *x) for f in (T, torch)), *inputs, order=2)


@pytest.mark.parametrize("dtype", [np.int32, ml_dtypes.bfloat16])
def test_scatter_add_counts_exactly(device, dtype):
    x, src = T.zeros(2, dtype=dtype, device=device), T.ones(8192, dtype=dtype, device=device)
    out = x.scatter_add(0, T.arange(8192, device=device) % 2, src)
    assert (out.dtype, out.tolist(), x.tolist()) == (x.dtype, [4096, 4096], [0, 0])


def test_one_hot(device):
    labels = indices(5, 3, 4)
    assert_close(nn.one_hot(T.asarray(labels, device=device), 7), F.one_hot(torch.tensor(labels).long(), 7))
    assert nn.one_hot(T.asarray(2, dtype=T.uint8, device=device), dtype=T.float32).tolist() == [0, 0, 1]
    assert nn.one_hot(T.zeros((0, 2), dtype=T.int32, device=device), 3).shape == (0, 2, 3)


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_an_error(device, index):
    x, given = T.ones(3, device=device), T.asarray([0, index], device=device)
    with pytest.raises((AssertionError, IndexError), match=f"index {index} "):
        T.scatter_add(x, 0, given, x).numpy()
    with pytest.raises(AssertionError, match=f"the label {index} is out of range for 3 classes"):
        nn.one_hot(given, 3).numpy()


@pytest.mark.parametrize("axes", [(0, -1), (1, 1)])
def test_swapaxes(axes):
    check_against_torch(REFERENCE, lambda x: x.swapaxes(*axes), lambda x: x.transpose(*axes), normal(2, 3, 4))


def test_masked_fill():
    mask = normal(5) > 0
    ours, theirs = (lambda x, m: x.masked_fill(m, -math.inf)), (lambda x, m: x.masked_fill(m.bool(), -math.inf))
    check_against_torch(REFERENCE, ours, theirs, normal(3, 5), mask)
    assert T.ones(5, dtype=T.float16).masked_fill(T.asarray(mask), T.asarray(2.0)).dtype is T.float16


def check_group_norm(device, x, groups, **options):
    ours, theirs = (lambda x, w, b, f=f: f.group_norm(x, groups, w, b) for f in (nn, F))
    w, b = (normal(x.shape[1], seed=seed, dtype=x.dtype) for seed in range(2))
    check_against_torch(device, ours, theirs, x, w, b, unfused=False, **options)


@pytest.mark.slow
def test_group_norm(device):
    check_group_norm(device, normal(2, 6, 5, 7) + 30, 3)


@pytest.mark.parametrize(
    ("shape", "groups", "order"),
    [pytest.param((2, 6, 5), 2, 2, marks=pytest.mark.slow), ((3, 6), 1, 1), ((0, 4, 3), 4, 1)],
)
def test_the_shapes_of_group_norm(shape, groups, order):
    check_group_norm(REFERENCE, normal(*shape), groups, order=order)


@pytest.mark.slow
def test_group_norm_takes_the_statistics_of_f16_in_f32():
    check_group_norm(REFERENCE, (normal(2, 4, 50) * 300).astype(np.float16), 2)
    x = T.ones((2, 4, 3), dtype=T.float16, device=REFERENCE)
    assert nn.group_norm(x, 2).dtype is T.float16
    with T.autocast():
        assert nn.GroupNorm(2, 4, device=REFERENCE)(x).dtype is T.float32


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_recorded_steps_are_like_eager_ones(device):
    def make():
        w = T.asarray(normal(2, 4, 5, 5), device=device, requires_grad=True)

        def step(x, labels):
            w.grad = None
            a, b = nn.interpolate(nn.pad(x * w, (1, 1, 1, 1), "reflect"), 5, mode="bilinear").chunk(2, 1)
            scores = nn.grid_sample(x, nn.group_norm(a * b, 2).transpose(0, 2, 3, 1)).reshape(2, -1)
            totals = T.scatter_add(scores, 1, labels[:, None], scores)
            (loss := (totals * nn.one_hot(labels, 100)).logsumexp()).backward()
            return loss, w.grad

        def drive(step, seed):
            return step(T.asarray(normal(2, 4, 5, 5, seed=seed), device=device), T.asarray([seed, 1], device=device))

        return step, drive

    step, _ = assert_like_eager(make)
    assert step.recordings == 1
    f, drive = make()
    frozen = T.jit(f, frozen=True)
    for seed in range(3):
        assert drive(frozen, seed)[1].tolist() == drive(f, seed)[1].tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: T.split(x, [1, 1], 1), ValueError, r"into the lengths \(1, 1\)"),
        (lambda x: T.split(x, [4, -1], 1), ValueError, "into the lengths"),
        (lambda x: T.split(x, 0), ValueError, "pieces of length 0"),
        (lambda x: T.split(x, 1, 2), np.exceptions.AxisError, "axis 2"),
        (lambda x: T.chunk(x, 0), ValueError, "at least 1 chunk"),
        (lambda x: T.scatter_add(x, 0, x, x), TypeError, "integers as indices"),
        (lambda x: T.scatter_add(x, 0, x.astype(int), x > 0), TypeError, "cannot add bool to f32"),
        (lambda x: T.scatter_add(x, 0, x.astype(int), x[:1]), ValueError, "must fit within src"),
        (lambda x: T.scatter_add(x[:, :1], 0, x.astype(int), x), ValueError, "must fit within src"),
        (lambda x: nn.one_hot(x, 3), TypeError, "integers as labels"),
        (lambda x: nn.one_hot(x.astype(int), 0), ValueError, "at least 1 class"),
        (lambda x: nn.one_hot(x[:0].astype(int)), ValueError, "needs num_classes"),
        (lambda x: T.jit(nn.one_hot, frozen=True)(x.astype(int)), kp.CaptureError, "pass num_classes"),
        (lambda x: x.masked_fill(x, 0), TypeError, "mask of bools"),
        (lambda x: x.astype(int).masked_fill(x > 0, 0.5), TypeError, "cannot put 0.5"),
        (lambda x: nn.group_norm(x, 2), ValueError, "3 channels cannot be divided into 2"),
        (lambda x: nn.group_norm(x, 1, x), ValueError, "weight of group_norm"),
        (lambda x: nn.group_norm(x[0], 1), ValueError, "batch, channels"),
        (lambda x: T.random.categorical(x, top_k=-1), ValueError, "top_k cannot be negative"),
        (lambda x: T.random.categorical(x, top_p=1.5), ValueError, "top_p is from 0 to 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((2, 3)))


# Sampling


def allowed(logits, top_k, top_p):
    """The rules of transformers, for one row. Among equals, the first is the likelier."""
    if top_k:
        logits = np.where(logits < np.sort(logits)[-min(top_k, len(logits))], -np.inf, logits)
    order = np.argsort(-logits, kind="stable")
    probabilities = np.exp(logits[order] - logits.max(), dtype=np.float64)
    is_kept = probabilities[::-1].cumsum()[::-1] / probabilities.sum() > (0 if top_p is None else 1 - top_p)
    return {order[0], *order[is_kept]}


TIED = np.float32([0, 1, 1, -np.inf, 2, 1, 1, 0])


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(1, None), (2, None), (99, 1), (0, None), (None, 0), (None, 0.6), (None, 0.9), (2, 0.6)]
)
def test_top_k_and_top_p_allow_what_transformers_does(top_k, top_p):
    rows = np.stack([TIED, normal(8) / 2 + 100], axis=1)
    logits = T.broadcast_to(T.asarray(rows, device=REFERENCE), (300, 8, 2))
    drawn = T.random.categorical(logits, 1, top_k=top_k, top_p=top_p, generator=T.random.Generator(0)).numpy()
    assert [set(each) for each in drawn.T] == [allowed(row, top_k, top_p) for row in rows.T]


@pytest.mark.slow
@only_on("cpu", "cuda", "webgpu")
def test_a_frozen_step_samples_with_the_probabilities_that_are_left(device):
    row, top_k, generator = normal(100) * 2, 20, T.random.Generator(0)
    sample = T.jit(lambda x: T.random.categorical(x, top_k=top_k, top_p=0.7, generator=generator), frozen=True)
    drawn = np.stack([sample(T.asarray(np.tile(row, (300, 1)), device=device)).numpy() for _ in range(8)])
    weights = np.exp(row) * np.isin(np.arange(100), list(allowed(row, top_k, 0.7)))
    assert set(drawn.flat) == set(*weights.nonzero()) and (drawn[-1] != drawn[-2]).any()
    np.testing.assert_allclose(np.bincount(drawn.flat, minlength=100) / drawn.size, weights / weights.sum(), atol=0.03)
