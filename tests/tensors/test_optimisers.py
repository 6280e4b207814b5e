import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.pytorch import torch
from tests.support.tensors import assert_close, normal

SHAPES = [(5, 7), (300,)]


def both(name, device="cpu", shapes=SHAPES, dtype=np.float32, **options):
    """Our optimiser and PyTorch's, each with its parameters."""
    starts = [normal(*shape, seed=number, dtype=dtype) for number, shape in enumerate(shapes)]
    ours = [T.asarray(x, device=device, requires_grad=True) for x in starts]
    theirs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in starts]
    return getattr(T.optim, name)(ours, **options), ours, getattr(torch.optim, name)(theirs, **options), theirs


def descend(optimiser, params):
    """A step on the sum of squares over two."""
    for param in params:
        param.grad = param.detach().clone()
    optimiser.step()


def assert_all_close(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)


def follow(optimiser, ours, oracle, theirs, steps=6):
    for _ in range(steps):
        descend(optimiser, ours), descend(oracle, theirs)
    assert_all_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.3}),
        ("AdamW", {"lr": 0.1, "dtype": np.float64}),
    ],
)
def test_trajectories(name, options):
    follow(*both(name, **options))


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9, "nesterov": True}), ("AdamW", {"betas": (0.8, 0.9)})]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_replays_follow_the_rate_and_the_other_settings(device, name, options, frozen):
    optimiser, ours, oracle, theirs = both(name, device, lr=0.1, weight_decay=0.1, **options)
    step = T.jit(lambda: descend(optimiser, ours), frozen=frozen)
    for number in range(6):
        oracle.param_groups[0]["lr"] = lr = 0.1 / (1 + number)
        if number % 2:
            optimiser.lr = lr
        else:
            optimiser.param_groups[0]["lr"] = lr
        if number == 4:
            optimiser.param_groups[0]["weight_decay"] = oracle.param_groups[0]["weight_decay"] = 0.5
        step(), descend(oracle, theirs)
    assert_all_close(ours, theirs)
    assert (step.recordings, optimiser.lr) == (2 if frozen else 1, lr)


def test_a_rate_may_be_computed_in_a_frozen_step_but_not_read_there():
    optimiser, ours, oracle, theirs = both("SGD")

    @T.jit(frozen=True)
    def step(number):
        optimiser.lr = 0.5 / number
        descend(optimiser, ours)

    for number in (1.0, 2.0, 4.0):
        oracle.param_groups[0]["lr"] = 0.5 / number
        step(T.asarray(number)), descend(oracle, theirs)
    assert_all_close(ours, theirs)
    assert (step.recordings, optimiser.lr) == (1, 0.125)
    with pytest.raises(kp.CaptureError, match="reading the learning rate"):
        T.jit(lambda: optimiser.lr * 0.9, frozen=True)()


def test_groups_and_parameters_that_miss_steps():
    _, ours, _, theirs = both("Adam", shapes=[(3,), (), (0, 2), (4,)])
    optimiser, oracle = (
        lib.Adam([{"params": params[:2]}, {"params": params[2:], "lr": 0.3, "eps": 0.1}], lr=0.1)
        for lib, params in ((T.optim, ours), (torch.optim, theirs))
    )
    for number in range(5):
        for each, params in ((optimiser, ours), (oracle, theirs)):
            each.zero_grad()
            descend(each, params[number % 2 :])
    assert_all_close(ours, theirs)


def test_many_parameters_share_launches(device):
    optimiser, ours, oracle, theirs = both("SGD", device, [(n,) for n in range(2, 11)], lr=0.1)
    follow(optimiser, ours, oracle, theirs, steps=1)
    before = device.launches
    optimiser.step()
    assert device.launches - before <= (2 if device.family != "webgpu" else 3)  # its least limit allows 3 in each


def test_views_of_one_memory_are_each_updated_there_after_its_readers():
    base = T.asarray(normal(5, 7))
    views = [nn.Parameter(base), nn.Parameter(base.mT)]
    pending = base + 0
    descend(T.optim.SGD(views, lr=0.25), views)
    assert_close(base, normal(5, 7) * 0.5)
    assert_close(pending, normal(5, 7))


def test_16_bit_floats_have_state_in_f32():
    optimiser, ours, *oracle = both("Adam", shapes=SHAPES[:1], dtype=np.float16, lr=0.1)
    follow(optimiser, ours, *oracle)
    assert (ours[0].dtype, optimiser.state[ours[0]]["exp_avg_sq"].dtype) == (T.float16, T.float32)


def test_a_run_resumes_exactly_from_a_file(tmp_path):
    first, ours, *_ = both("Adam", lr=0.1, betas=(0.8, 0.9))
    second, others, *_ = both("Adam")
    step = T.jit(lambda: descend(second, others))
    step(), descend(first, ours), descend(first, ours)
    T.save(first.state_dict(), tmp_path / "adam")
    second.load_state_dict(T.load(tmp_path / "adam"))
    for other, param in zip(others, ours, strict=True):
        other.detach()[...] = param.detach()
    step(), descend(first, ours)
    for other, param in zip(others, ours, strict=True):
        np.testing.assert_array_equal(other.numpy(), param.numpy())


def test_the_saved_format():
    optimiser, ours, *_ = both("AdamW", shapes=[(3,), (2,)])
    descend(optimiser, ours[1:])
    assert {name: (x.shape, str(x.dtype)) for name, x in optimiser.state_dict().items()} == {
        **{f"param_groups.0.{name}": ((), "f64") for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay")},
        "param_groups.0.betas": ((2,), "f64"),
        "param_groups.0.size": ((), "i32"),
        "state.1.step": ((), "i32"),
        "state.1.exp_avg": ((2,), "f32"),
        "state.1.exp_avg_sq": ((2,), "f32"),
    }


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("state.1.exp_avg", None, "missing state.1.exp_avg"),
        ("state.2.step", 1, "unexpected state.2.step"),
        ("state.1.exp_avg", [0.0], r"has shape \(1,\) instead of \(300,\)"),
        ("param_groups.0.size", 3, "has 2 parameters, but the state is for 3"),
        ("param_groups.0.eps", -1.0, "eps must be"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(key, value, message):
    (source, ours, *_), (target, *_) = both("Adam", lr=0.5), both("Adam")
    descend(source, ours)
    state = {name: x for name, x in source.state_dict().items() if name != key}
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(state if value is None else state | {key: T.asarray(value)})
    assert (target.state, target.lr) == ({}, 1e-3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: T.optim.SGD([]), ValueError, "no parameters"),
        (lambda x: T.optim.SGD(x), TypeError, "not one tensor"),
        (lambda x: T.optim.SGD([x, x]), ValueError, "twice"),
        (lambda x: T.optim.SGD([x * 2]), ValueError, "leaves"),
        (lambda x: T.optim.SGD([x], lr=math.nan), ValueError, "lr must be"),
        (lambda x: T.optim.SGD([x], nesterov=True), ValueError, "needs a momentum"),
        (lambda x: T.optim.Adam([x], betas=(0.9, 1)), ValueError, "betas"),
        (lambda x: T.optim.Adam([{"params": [x], "amsgrad": True}]), ValueError, "no setting 'amsgrad'"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(T.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("name", "limits"),
    [("norm", (1,)), ("norm", (1e3,)), ("norm", (1, math.inf)), ("norm", (1, 3)), ("value", (0.5,))],
)
def test_clipping(name, limits):
    optimiser, ours, oracle, theirs = both("SGD")
    descend(optimiser, ours), descend(oracle, theirs)
    actual, expected = (
        getattr(lib, f"clip_grad_{name}_")(x, *limits) for lib, x in ((nn, ours), (torch.nn.utils, theirs))
    )
    if name == "norm":
        assert_close(actual, expected)
    assert_all_close([x.grad for x in ours], [x.grad for x in theirs])


def test_a_recorded_network_trains_as_in_pytorch_in_few_launches(device):
    ours, theirs = (lib.Sequential(lib.Linear(7, 6), lib.ReLU(), lib.Linear(6, 7)) for lib in (nn, torch.nn))
    starts = {name: normal(*x.shape) for name, x in ours.to(device).state_dict().items()}
    ours.load_state_dict({name: T.asarray(x) for name, x in starts.items()})
    theirs.load_state_dict({name: torch.tensor(x) for name, x in starts.items()})
    optimiser, oracle = T.optim.Adam(ours.parameters(), 0.05), torch.optim.Adam(theirs.parameters(), 0.05)

    def train(model, optimiser, loss_of, x, labels):
        optimiser.zero_grad()
        (loss := loss_of(model(x), labels)).backward()
        optimiser.step()
        return loss

    step = T.jit(lambda x, labels: train(ours, optimiser, nn.cross_entropy, x, labels), device=device)
    for number in range(4):
        x, labels, before = normal(5, 7, seed=number), np.arange(5, dtype=np.int32) + number % 3, device.launches
        expected = train(theirs, oracle, torch.nn.CrossEntropyLoss(), torch.tensor(x), torch.tensor(labels).long())
        assert_close(step(x, labels), expected)
    assert step.recordings == 1
    assert device.launches - before <= (15 if device.family != "webgpu" else 18)  # it may bind parameters singly
