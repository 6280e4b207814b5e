import math

import numpy as np
import pytest

import tensor as T
from tests.support.pytorch import torch
from tests.support.steps import is_replayed
from tests.support.tensors import assert_close, normal

SETTINGS = dict(init_scale=256.0, growth_factor=4.0, growth_interval=2)
FACTORS = math.inf, 1.0, 0.5, 2.0, math.nan, 1e37, 1.0, 1.0  # of each step's gradient
OPTIMISERS = {"AdamW": dict(lr=0.1), "SGD": dict(lr=0.1, momentum=0.9, weight_decay=0.1)}


def stepper(params, optimiser, scaler, clip):
    def step(factor):
        optimiser.zero_grad()
        scaler.scale((params[0] * params[0]).sum() + (params[1] * factor).sum()).backward()
        if clip:
            scaler.unscale_(optimiser)
            clip(params, 1.0)
        scaler.step(optimiser)
        scaler.update()

    return step


@pytest.mark.parametrize(
    ("name", "wrap", "clips"),
    [("AdamW", T.jit, False), ("AdamW", T.jit(frozen=True), False), ("SGD", lambda f: f, True)],
    ids=["jit", "frozen", "eager"],
)
def test_it_skips_and_scales_as_pytorch_does(device, name, wrap, clips):
    starts = normal(3, 5), normal(7)
    ours = [T.asarray(x, device=device, requires_grad=True) for x in starts]
    theirs = [torch.tensor(x, requires_grad=True) for x in starts]
    mine, other = T.optim.GradScaler(**SETTINGS), torch.amp.GradScaler("cpu", **SETTINGS)
    step = wrap(stepper(ours, getattr(T.optim, name)(ours, **OPTIMISERS[name]), mine, clips and T.nn.clip_grad_norm_))
    optimiser = getattr(torch.optim, name)(theirs, **OPTIMISERS[name])
    expected = stepper(theirs, optimiser, other, clips and torch.nn.utils.clip_grad_norm_)
    for factor in FACTORS:
        step(given := T.asarray(factor, device=device))
        expected(factor)
        assert {key: x.item() for key, x in mine.state_dict().items()} == other.state_dict()
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_close(actual, wanted)
    if wrap is T.jit:
        assert is_replayed(lambda: step(given))


def parts(dtype=T.float32, kind=T.optim.SGD, **settings):
    x = T.ones(2, dtype=dtype, requires_grad=True)
    return x, kind([x], lr=1), T.optim.GradScaler(**settings)


def test_it_keeps_gradients_that_would_underflow_in_f16():
    for enabled, expected in ((False, 0), (True, 2.0**-30)):
        x, optimiser, scaler = parts(enabled=enabled)
        with T.autocast(T.float16):
            loss = (x @ T.ones((2, 1))).sum() * 2.0**-30
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        assert x.grad.tolist() == [expected] * 2


def test_a_step_of_the_users_and_a_master_copy_are_skipped_too():
    class Halving(T.optim.SGD):
        @T.no_grad()
        def step(self):
            self.param_groups[0]["params"][0][...] *= 0.5

    for options, expected in ((dict(kind=Halving), 0.5), (dict(dtype=T.bfloat16), 0)):
        x, optimiser, scaler = parts(**options)
        for factor in (math.inf, 1, math.nan):
            optimiser.zero_grad()
            scaler.scale(x.sum() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
        assert x.tolist() == [expected] * 2


def test_gradients_of_any_layout_are_unscaled():
    params = [T.ones((2, 3), requires_grad=True) for _ in range(2)]
    optimiser, scaler = T.optim.SGD(params), T.optim.GradScaler(init_scale=2)
    scaler.scale(params)
    params[0].grad, params[1].grad = T.asarray(a := normal(3, 2)).T, T.asarray(b := normal(2, 5))[:, ::2]
    scaler.unscale_(optimiser)
    np.testing.assert_array_equal([x.grad.numpy() for x in params], [a.T / 2, b[:, ::2] / 2])


def test_the_scale_never_grows_to_infinity_and_is_saved(tmp_path):
    x, optimiser, scaler = parts(init_scale=2.0**126, growth_interval=1)
    for _ in range(2):
        scaler.scale(x.sum() * 0).backward()
        scaler.step(optimiser)
        scaler.update()
    T.save(scaler.state_dict(), tmp_path / "scaler")
    scaler.update(8.0)
    assert scaler.get_scale() == 8
    for each in (scaler, T.optim.GradScaler()):
        each.load_state_dict(T.load(tmp_path / "scaler"))
        assert (each.scale(T.ones(())).item(), each.get_growth_interval()) == (2.0**127, 1)


def test_misuse_is_named():
    x, optimiser, scaler = parts()
    with pytest.raises(RuntimeError, match="no loss has been scaled"):
        scaler.step(optimiser)
    scaler.scale(x.sum()).backward()
    with pytest.raises(RuntimeError, match=r"scaler\.step"):
        scaler.update()
    scaler.step(optimiser)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already"):
            call(optimiser)
    x, optimiser, scaler = parts(T.float16)
    scaler.scale(x.sum()).backward()
    with pytest.raises(ValueError, match="f16"):
        scaler.step(optimiser)
    for name in ("init_scale", "growth_factor", "backoff_factor", "growth_interval"):
        with pytest.raises(ValueError, match=name.removeprefix("init_")):
            T.optim.GradScaler(**{name: 0})
    with pytest.raises(ValueError, match="missing scale"):
        scaler.load_state_dict({})
