"""Plain `T.jit` gives the results and the side effects of the function, and replays when its ops repeat."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.launchers import python_calls
from tests.support.steps import CALLS, as_numbers, assert_like_eager, is_replayed, training
from tests.support.tensors import assert_close, normal

GAIN = 2.0


def test_a_training_step_is_recorded_once_and_replayed(device):
    def make():
        with T.default_device(device):
            model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
        optimiser = T.optim.Adam(model.parameters())
        batches = [T.asarray(normal(6, 4, seed=n), device=device) for n in range(CALLS + 1)]
        labels = T.asarray([0, 1, 2] * 2, device=device)

        def drive(step, number):
            model[2].p, optimiser.lr = 0.1 + number / 10, 0.1 / (1 + number)
            optimiser.param_groups[0]["betas"] = 0.9 - number / 100, 0.99
            return step(batches[number], labels), model[0].weight, model[3].bias.grad

        return training(model, optimiser), lambda step, number: drive(step, number)

    step, _ = assert_like_eager(make)
    assert step.recordings == 1


def convolutional():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers), T.randn(3, 1, 6, 6)


def attending():
    class Attending(nn.Module):
        def __init__(self):
            self.embed, self.norm, self.attend = nn.Embedding(5, 4), nn.LayerNorm(4), nn.MultiheadAttention(4, 2)

        def forward(self, tokens):
            x = self.norm(self.embed(tokens) + T.arange(4))
            return T.concat([self.attend(x, x, x, need_weights=False)[0][:, 0], x.mean(axis=1)], axis=1)

    return Attending(), T.randint(0, 5, (3, 2))


@pytest.mark.parametrize("build", [convolutional, attending])
def test_the_layers_of_real_models_are_replayed(build):
    def make():
        (model, x), labels = build(), T.asarray([0, 1, 2])
        f = training(model, T.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
        return f, lambda step, _: (step(x, labels), *model.buffers())

    assert is_replayed(assert_like_eager(make)[1])


def test_any_python_state_is_seen_and_a_changing_number_records_nothing(device, monkeypatch):
    class Settings:
        gain = 1.0

    def make():
        nested, batches, log, rng = {"a": {"b": 0}}, iter(range(99)), [], np.random.default_rng(0)

        def f(x, shift):
            log.append(len(log))
            y = T.where(x > rng.random(), x * Settings.gain, next(batches)) + nested["a"]["b"] - shift
            return (
                T.clip(y, max=GAIN * 9)
                + T.full((), 1.5 * shift, device=device)
                + T.arange(len(log), len(log) + 2, device=device)
            )

        def drive(step, number):
            Settings.gain, nested["a"]["b"] = (0.0, -0.0, 1.5)[number % 3], number
            monkeypatch.setitem(globals(), "GAIN", number / 2)
            return step(T.asarray([0.25, 0.75], device=device), number), list(log)

        return f, drive

    assert assert_like_eager(make)[0].recordings == 1


def test_a_number_that_changes_after_it_has_been_steady(device):
    step, x = T.jit(lambda x, scale: ((x * scale)[:] + 1)[:] / 2), T.ones(2, device=device)
    assert [step(x, scale)[0].item() for scale in (1, 1, 1, 1, 3, 5)] == [1, 1, 1, 1, 2, 3]


def test_other_branches_and_shapes_each_get_a_recording():
    step = T.jit(lambda x, is_first: (x + 1 if is_first else x * 3).sum())
    for _ in range(3):
        assert [step(T.ones(n), flag).item() for n in (2, 3) for flag in (True, False)] == [4, 6, 6, 9]
    assert step.recordings == 4


def test_values_may_be_read_in_the_step(device):
    def make():
        w = T.ones(3, device=device, requires_grad=True)

        def f(x):
            loss = (w * x).sum()
            if loss > 4:
                loss = loss * x[x > 0].sum()
            loss.backward()
            return loss.item(), w.grad.tolist()

        return f, lambda step, number: step(T.asarray([number - 1.0, 1, 1], device=device))

    assert_like_eager(make)


def test_each_leaf_gets_its_own_gradient_whatever_the_order_of_their_use():
    first, second = T.ones(2, requires_grad=True), T.ones(2, requires_grad=True)
    step = T.jit(lambda: (second * 2 + first * 3).sum().backward())
    for calls in range(1, CALLS + 1):
        step()
        assert (first.grad.tolist(), second.grad.tolist()) == ([3 * calls] * 2, [2 * calls] * 2)


def test_a_result_keeps_the_grad_that_it_is_given():
    @T.jit
    def step(x):
        y = x * 2
        y.grad = x
        return y

    assert [step(T.asarray([1.0])).grad.item() for _ in range(CALLS)] == [1] * CALLS


def test_a_model_is_replayed_and_gradients_still_flow_out_of_it():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), T.ones(3, requires_grad=True)
    slope = T.grad(lambda x: model(x).sum())(x)
    step = T.jit(model)
    for _ in range(CALLS):
        step(x)
    assert is_replayed(lambda: step(x))
    for _ in range(2):
        x.grad, result = None, step(x)
        result.sum().backward()
        assert x.grad.tolist() == slope.tolist()
    assert_close(T.grad(lambda x: step(x * 1).sum())(x), slope.numpy())


def test_the_results_of_a_replay_share_one_graph():
    w = T.asarray(normal(3, 3), requires_grad=True)
    step = T.jit(lambda: (first := w @ w, T.tanh(first)))
    gradients = []
    for first, second in [step() for _ in range(CALLS)]:
        w.grad = None
        (second * w + first).sum().backward()
        gradients.append(w.grad.tolist())
        with pytest.raises(RuntimeError, match="freed"):
            first.sum().backward()
    assert gradients == gradients[:1] * CALLS


def test_a_graph_that_a_step_retains_may_be_used_again():
    w = T.ones(2, requires_grad=True)

    @T.jit
    def step():
        w.grad, loss = None, (w * w).sum()
        loss.backward(retain_graph=True)
        return loss

    assert [step().backward() or w.grad.tolist() for _ in range(CALLS)] == [[4, 4]] * CALLS


def test_functional_gradients_are_replayed():
    step = T.jit(T.value_and_grad(lambda x: T.square(x).sum()))
    assert [as_numbers(step(T.asarray([n]))) for n in (1.0, 2.0, 3.0)] == [[1, [2]], [4, [4]], [9, [6]]]
    x = T.asarray([1.0])
    assert is_replayed(lambda: step(x))


@kp.kernel
def scale(x, shift, out):
    i = kp.global_id()
    out[i] = GAIN * x[i] * x[i] + shift


@pytest.mark.parametrize("as_op", [False, True])
def test_a_users_kernel_is_replayed_and_follows_its_globals(device, as_op, monkeypatch):
    op = T.custom_op(scale, outputs=lambda x, shift: {"out": (x.shape, x.dtype)}, grid=lambda x, shift: x.shape)
    w = T.ones(2, device=device, requires_grad=True)

    @T.jit
    def step(shift):
        w.grad, out = None, op(w, shift) if as_op else T.zeros_like(w)
        if not as_op:
            scale[2](w, shift, out)
        (loss := out.sum()).backward()
        return loss

    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        for shift in map(float, range(4)):
            assert (step(shift).item(), w.grad.tolist()) == (2 * (gain + shift), [2 * gain] * 2)
        assert is_replayed(lambda: step(1.0))
    assert step.recordings == 2


def test_a_global_that_changes_between_two_launches(monkeypatch):
    @T.jit
    def step(x):
        results = []
        for gain in (2.0, 3.0):
            monkeypatch.setitem(globals(), "GAIN", gain)
            scale[1](x, 0.0, out := T.zeros(1))
            results.append(out)
        return results

    assert [as_numbers(step(T.ones(1))) for _ in range(CALLS)] == [[[2], [3]]] * CALLS


def test_a_global_that_changes_before_the_backward_pass_of_a_replay(monkeypatch):
    @T.jit
    def step(w):
        scale[1](w, 0.0, out := T.zeros(1))
        return out

    w = T.ones(1, requires_grad=True)
    results = [step(w) for _ in range(CALLS)]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    for result in results:
        with pytest.raises(RuntimeError, match="has changed"):
            result.backward()


def test_a_users_backward_runs_at_every_call():
    slopes, w = iter(range(CALLS)), T.ones(1, requires_grad=True)
    op = T.custom_op(
        scale,
        outputs=lambda x, shift: {"out": (x.shape, x.dtype)},
        grid=lambda x, shift: x.shape,
        backward=lambda grad, out, x, shift: (grad * next(slopes), None),
    )
    step = T.jit(lambda: op(w, 0.0).backward())
    assert [step() or w.grad.item() for _ in range(CALLS)] == [0, 1, 3, 6, 10]


def test_a_graph_in_the_step_sees_the_writes_before_it():
    x, out = T.zeros(1), kp.zeros(1)
    T.evaluate(x)
    with kp.capture() as graph:
        scale[1](x, 0.0, out)

    @T.jit
    def step():
        x[...] += 1
        graph.replay()

    assert [step() or out.numpy()[0] for _ in range(CALLS)] == [GAIN * n**2 for n in range(1, CALLS + 1)]


def test_what_ran_before_an_error_stays():
    total = T.zeros(1)

    @T.jit
    def step(fails):
        total[...] += 1
        if fails:
            T.ones(2) + T.ones(3)

    for number in range(CALLS):
        with pytest.raises(ValueError, match="broadcast") if number > 2 else warnings.catch_warnings():
            step(number > 2)
    assert total.item() == CALLS


def test_a_failed_check_in_a_replay_leaves_the_model_usable():
    model = nn.Linear(2, 3)
    step, x = T.jit(training(model, T.optim.SGD(model.parameters(), lr=0.1))), T.ones((1, 2))
    for _ in range(CALLS):
        step(x, T.asarray([1]))
    before = model.weight.tolist()
    with pytest.raises(AssertionError, match="label 7"):
        step(x, T.asarray([7]))
    assert (model.weight.tolist(), model.weight.grad) == (before, None)
    assert step(x, T.asarray([1])).item() > 0


def test_threads_may_share_a_step_and_its_leaves():
    w = T.zeros(1000, requires_grad=True)
    step = T.jit(lambda n: ((w + n).sum().backward(), w + n)[1].detach())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: step(n)[0].item(), range(200))) == list(range(200))
    assert w.grad.tolist() == [200] * 1000


def test_another_thread_may_read_a_result_during_the_call():
    with ThreadPoolExecutor(1) as pool:
        step = T.jit(lambda x: pool.submit((x * 2).item).result() + x)
        assert [step(T.asarray(n)).item() for n in range(CALLS)] == [0, 3, 6, 9, 12]


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_accumulate_over_two_shapes_without_a_warning(frozen):
    w = T.ones(2, requires_grad=True)
    step = T.jit(lambda x: (x * w).sum().backward(), frozen=frozen)
    with warnings.catch_warnings(action="error"):
        for rows in [(3, 5, 3), (5, 3, 5)] * 3:
            w.grad = None
            for count in rows:
                step(T.ones((count, 2)))
            assert w.grad.tolist() == [sum(rows)] * 2
    assert step.recordings <= 4


def test_a_launch_refuses_a_number_at_once():
    @T.jit
    def step(shift):
        try:
            scale[1](T.zeros(1), shift, out := T.zeros(1))
        except OverflowError:
            return None
        return out

    assert as_numbers([step(shift) for shift in (1.0, 2.0, 3.0, 1e60, 4.0)]) == [[1], [2], [3], None, [4]]


def test_a_step_that_never_repeats_rests_and_then_replays_when_it_does():
    step = T.jit(lambda x: x + 1)
    assert all(step(T.ones(n)).size == n for n in range(100))
    assert step.recordings < 50
    x = T.ones(3)
    assert all(step(x)[0].item() == 2 for _ in range(100))
    assert "replay" in python_calls(lambda: step(x))
