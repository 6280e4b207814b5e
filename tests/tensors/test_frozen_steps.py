import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.tensors import assert_close, normal

frozen = functools.partial(T.jit, frozen=True)


def regression(device):
    w = T.asarray(normal(4), device=device, requires_grad=True)
    momentum = T.zeros(4, device=device)

    def step(x):
        w.grad = None
        loss = T.square((x * w).sum(axis=1) - 1).mean()
        loss.backward()
        with T.no_grad():
            momentum[...] = momentum * 0.5 + w.grad
            w[...] -= 0.1 * momentum
        return {"loss": loss, "rows": len(x)}

    return step, w


def test_a_replayed_step_is_the_step(device):
    runs = []
    for wrap in (lambda f: f, frozen):
        step, w = regression(device)
        step, results = wrap(step), []
        for number, rows in enumerate([8, 8, 8, 12, 8, 8, 8]):
            results.append(step(T.asarray(normal(rows, 4, seed=number), device=device)))
        runs.append([*(each["loss"].item() + each["rows"] for each in results), *w.tolist(), *w.grad.tolist()])
    assert_close(np.float32(runs[1]), runs[0], tolerance=1e-6)
    assert step.recordings == 2


def test_a_replay_takes_no_new_memory_and_reuses_its_own(device):
    def step(x):
        for _ in range(20):
            x = (x + 1)[:]
        return x

    x, step = T.asarray(normal(4096), device=device), frozen(step)
    before = device.memory_used
    step(x)
    held = device.memory_used - before
    assert held <= 4 * 4 * x.size
    assert_close(step(x), x.numpy() + 20)
    assert device.memory_used - before == held


def test_numpy_arguments_are_inputs(device):
    double = frozen(lambda x, *, shift: x * 2 + shift, device=device)
    for number in (1, 2):
        result = double(np.full(2, number, np.float32), shift=np.ones(2, np.float32))
        assert (result.tolist(), result.device) == ([2 * number + 1] * 2, device)
    assert double.recordings == 1


def test_a_step_without_arguments_runs_where_its_tensors_are(device):
    count = T.zeros((), device=device)

    @frozen
    def step():
        count[...] += 1

    for _ in range(3):
        step()
    assert (count.item(), step.recordings) == (3, 1)


def test_a_replay_comes_after_the_pending_readers_of_what_it_writes():
    total = T.zeros(2)

    @frozen
    def add(x):
        total[...] += x

    seen = []
    for _ in range(3):
        seen.append(total * 10)
        add(T.ones(2))
    assert [each.tolist() for each in seen] == [[0, 0], [10, 10], [20, 20]]


def test_what_was_pending_outside_is_computed_once():
    source = T.asarray([1.0])
    doubled = source * 2
    step = frozen(lambda x: x + doubled)
    assert step(T.ones(1)).item() == 3
    source += 100
    assert step(T.ones(1)).item() == 3
    doubled += 1
    assert (step(T.ones(1)).item(), step.recordings) == (4, 1)


def test_a_write_to_an_argument_reaches_it():
    @frozen
    def bump(x, y):
        x += y

    for start in (1, 5):
        x = T.asarray([start])
        bump(x, T.asarray([2]))
        assert x.item() == start + 2
    with pytest.raises(ValueError, match="clone"):
        bump(x, x)


def test_a_constant_starts_afresh_in_each_replay():
    @frozen
    def step(x):
        total = T.asarray([10.0, 20.0])
        total[1:] += x
        return total

    assert [step(T.asarray([n])).tolist() for n in (1.0, 2.0)] == [[10, 21], [10, 22]]
    assert step.recordings == 1


def test_state_that_the_first_call_makes_is_not_made_again():
    state = {}

    @frozen
    def accumulate(x):
        if not state:
            state["total"] = T.zeros(1)
        state["total"] += x
        return state["total"]

    assert [accumulate(T.ones(1)).item() for _ in range(4)] == [1, 2, 3, 4]
    assert accumulate.recordings == 2


@pytest.mark.slow
def test_state_that_is_replaced_is_right_and_slow_with_a_warning():
    class Counter:
        total = T.zeros(1)

        @frozen
        def add(self, x):
            self.total = self.total + x

    counter = Counter()
    with pytest.warns(RuntimeWarning, match="update state in place"):
        for _ in range(6):
            counter.add(T.ones(1))
    assert counter.total.item() == 6


def test_gradients_accumulate_across_replays():
    w = T.ones(1, requires_grad=True)
    step = frozen(lambda w, x: (w * x).backward())
    totals = []
    for _ in range(2):
        w.grad = None
        for number in (1.0, 2.0, 4.0):
            step(w, T.asarray([number]))
            totals.append(w.grad.item())
    assert (totals, step.recordings) == ([1, 3, 7] * 2, 2)


@pytest.mark.parametrize("read", [bool, float, T.Tensor.numpy, np.asarray, lambda x: T.asarray(np.ones(1))])
def test_reading_a_value_is_an_error_that_changes_nothing(device, read):
    w, kept = T.ones(1, device=device, requires_grad=True), []

    @frozen
    def step(x):
        kept.append(loss := (w * x).sum())
        loss.backward()
        with T.no_grad():
            w[...] -= w.grad
        read(loss)

    with pytest.raises(kp.CaptureError, match=r"T\.jit cannot record"):
        step(T.ones(1, device=device))
    assert (w.item(), w.grad) == (1, None)
    with pytest.raises(kp.CaptureError, match="never computed"):
        kept[0].item()


def test_jit_nests_and_takes_gradients():
    inner = frozen(T.square)
    outer = frozen(T.grad(lambda x: inner(x).sum()))
    assert [outer(T.asarray([n])).item() for n in (1.0, 3.0)] == [2, 6]
    assert outer.recordings == 1
    with pytest.raises(ValueError, match="no gradient flows out"):
        T.grad(lambda x: inner(x * 2).sum())(T.ones(1))


def test_freezing_a_parameter_records_again():
    a, b = T.ones(1, requires_grad=True), T.ones(1, requires_grad=True)

    @frozen
    def step(x):
        a.grad = b.grad = None
        (a * x + b * x).backward()

    for is_trained in (True, False, True, False):
        b.requires_grad = is_trained
        step(T.ones(1))
        assert (b.grad is not None) == is_trained
    assert step.recordings == 2


def test_a_step_may_take_the_gradient_of_its_argument():
    @frozen
    def slope(x):
        (x.requires_grad_() * x).backward()
        return x.grad

    assert ([slope(T.asarray([n])).item() for n in (1.0, 3.0)], slope.recordings) == ([2, 6], 1)


def test_a_failed_call_does_not_hinder_later_writes():
    w, kept = T.asarray([1.0]), []
    with pytest.raises(kp.CaptureError):
        frozen(lambda x: (kept.append(w * x), x.item()))(T.ones(1))
    w += 1  # as while a debugger or a notebook holds the traceback
    assert w.item() == 2
    for use in (T.sum, T.negative, lambda x: w.__setitem__(..., x)):
        with pytest.raises(kp.CaptureError, match="never computed"):
            use(kept[0])


def test_threads_may_share_a_step():
    step = frozen(lambda x: x * 2)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: step(T.full(2**16, n))[0].item(), range(200))) == list(range(0, 400, 2))


@pytest.mark.parametrize("change", [lambda cache: cache.update(h=cache["h"] + 1), dict.clear])
def test_changing_a_dict_among_the_arguments_is_an_error(change):
    with pytest.raises(kp.CaptureError, match="a list or a dict among the arguments"):
        frozen(change)({"h": T.ones(1)})


def test_the_python_runs_once_for_each_signature():
    calls, scale = [], 2
    step = frozen(lambda x, sign: calls.append(sign) or x * scale * sign)
    assert [step(T.ones(()), sign).item() for sign in (1, -1, 1)] == [2, -2, 2]
    scale = 3
    assert (step(T.ones(()), 1).item(), calls) == (2, [1, -1])


def test_new_memory_for_a_model_or_an_optimiser_records_again():
    model = T.nn.Linear(2, 2)
    optimiser = T.optim.SGD(model.parameters(), lr=1, momentum=0.5)

    @frozen
    def step(x):
        optimiser.zero_grad()
        model(x.astype(model.bias.dtype)).sum().backward()
        optimiser.step()

    step(T.ones(2))
    views = model.state_dict(), optimiser.state_dict()  # which keep the old memory alive
    optimiser.load_state_dict({name: x * 0 if name.startswith("state") else x for name, x in views[1].items()})
    for change in (0, 0.5):
        before = model.bias.numpy()
        step(T.ones(2))
        assert_close(model.bias, before - 1 - change, tolerance=1e-6)
        model.to(T.float64)


@pytest.mark.slow
def test_an_argument_that_is_kept_is_not_overwritten():
    last = [T.zeros(())]

    @frozen
    def change(x):
        before, last[0] = last[0], x
        return x - before

    assert [change(T.asarray(float(n * n))).item() for n in range(1, 5)] == [1, 3, 5, 7]


def test_another_thread_cannot_read_what_is_only_recorded():
    @functools.partial(T.jit, frozen=True)
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(T.sort(x).tolist).result()

    with pytest.raises(kp.CaptureError, match="another thread is recording"):
        step(T.ones(3))
