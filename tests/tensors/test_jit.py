import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.support.tensors import assert_close, normal


def regression(device):
    w = T.asarray(normal(4), device=device, requires_grad=True)
    settings, momentum = types.SimpleNamespace(rate=0.1), T.zeros(4, device=device)

    def step(x):
        w.grad = None
        loss = T.square((x * w).sum(axis=1) - 1).mean()
        loss.backward()
        with T.no_grad():
            momentum[...] = momentum * 0.5 + w.grad
            w[...] -= settings.rate * momentum
        return {"loss": loss, "rows": len(x)}

    return step, w, settings


def test_a_replayed_step_is_the_step(device):
    runs = []
    for wrap in (lambda f: f, T.jit):
        step, w, settings = regression(device)
        step, results = wrap(step), []
        for number, rows in enumerate([8, 8, 8, 12, 8, 8, 8]):
            settings.rate = 0.1 if number < 5 else 0.05
            results.append(step(T.asarray(normal(rows, 4, seed=number), device=device)))
        runs.append([*(each["loss"].item() + each["rows"] for each in results), *w.tolist(), *w.grad.tolist()])
    assert_close(np.float32(runs[1]), runs[0], tolerance=1e-6)
    assert step.recordings == 3


def test_a_replay_takes_no_new_memory_and_reuses_its_own(device):
    def step(x):
        for _ in range(20):
            x = (x + 1)[:]
        return x

    x, step = T.asarray(normal(4096), device=device), T.jit(step)
    before = device.memory_used
    step(x)
    held = device.memory_used - before
    assert held <= 4 * 4 * x.size
    assert_close(step(x), x.numpy() + 20)
    assert device.memory_used - before == held


def test_numpy_arguments_are_inputs(device):
    double = T.jit(lambda x, *, shift: x * 2 + shift, device=device)
    for number in (1, 2):
        result = double(np.full(2, number, np.float32), shift=np.ones(2, np.float32))
        assert (result.tolist(), result.device) == ([2 * number + 1] * 2, device)
    assert double.recordings == 1


def test_a_step_without_arguments_runs_where_its_tensors_are(device):
    count = T.zeros((), device=device)

    @T.jit
    def step():
        count[...] += 1

    for _ in range(3):
        step()
    assert (count.item(), step.recordings) == (3, 1)


def test_a_replay_comes_after_the_pending_readers_of_what_it_writes():
    total = T.zeros(2)

    @T.jit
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
    step = T.jit(lambda x: x + doubled)
    assert step(T.ones(1)).item() == 3
    source += 100
    assert step(T.ones(1)).item() == 3
    doubled += 1
    assert (step(T.ones(1)).item(), step.recordings) == (4, 1)


def test_a_write_to_an_argument_reaches_it():
    @T.jit
    def bump(x, y):
        x += y

    for start in (1, 5):
        x = T.asarray([start])
        bump(x, T.asarray([2]))
        assert x.item() == start + 2
    with pytest.raises(ValueError, match="clone"):
        bump(x, x)


def test_a_constant_starts_afresh_in_each_replay():
    @T.jit
    def step(x):
        total = T.asarray([10.0, 20.0])
        total[1:] += x
        return total

    assert [step(T.asarray([n])).tolist() for n in (1.0, 2.0)] == [[10, 21], [10, 22]]
    assert step.recordings == 1


def test_state_that_the_first_call_makes_is_not_made_again():
    state = {}

    @T.jit
    def accumulate(x):
        if not state:
            state["total"] = T.zeros(1)
        state["total"] += x
        return state["total"]

    assert [accumulate(T.ones(1)).item() for _ in range(4)] == [1, 2, 3, 4]
    assert accumulate.recordings == 2


def test_state_that_is_replaced_is_right_and_slow_with_a_warning():
    class Counter:
        total = T.zeros(1)

        @T.jit
        def add(self, x):
            self.total = self.total + x

    counter = Counter()
    with pytest.warns(RuntimeWarning, match="update state in place"):
        for _ in range(6):
            counter.add(T.ones(1))
    assert counter.total.item() == 6


def test_python_values_that_change_record_again():
    scale, shifts = 2, [0]
    step = T.jit(lambda x, sign: (x * scale + shifts[0]) * sign)
    x = T.ones(())
    assert [step(x, 1).item(), step(x, -1).item(), step(x, 1).item(), step.recordings] == [2, -2, 2, 2]
    scale = 3
    assert step(x, 1).item() == 3
    shifts[0] = T.asarray(10.0)
    assert step(x, 1).item() == 13


def test_gradients_accumulate_across_replays():
    w = T.ones(1, requires_grad=True)
    step = T.jit(lambda w, x: (w * x).backward())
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

    @T.jit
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
    inner = T.jit(T.square)
    outer = T.jit(T.grad(lambda x: inner(x).sum()))
    assert [outer(T.asarray([n])).item() for n in (1.0, 3.0)] == [2, 6]
    assert outer.recordings == 1
    with pytest.raises(ValueError, match="no gradient flows out"):
        T.grad(lambda x: inner(x * 2).sum())(T.ones(1))


def test_freezing_a_parameter_records_again():
    a, b = T.ones(1, requires_grad=True), T.ones(1, requires_grad=True)

    @T.jit
    def step(x):
        a.grad = b.grad = None
        (a * x + b * x).backward()

    for is_trained in (True, False, True, False):
        b.requires_grad = is_trained
        step(T.ones(1))
        assert (b.grad is not None) == is_trained
    assert step.recordings == 2


def test_a_step_may_take_the_gradient_of_its_argument():
    @T.jit
    def slope(x):
        (x.requires_grad_() * x).backward()
        return x.grad

    assert ([slope(T.asarray([n])).item() for n in (1.0, 3.0)], slope.recordings) == ([2, 6], 1)


def test_a_call_that_changes_python_state_is_not_replayed():
    cursor = types.SimpleNamespace(position=0)

    @T.jit
    def advance(x):
        cursor.position += 1
        return x * cursor.position

    for _ in range(2):
        cursor.position = 0
        assert [advance(T.ones(())).item() for _ in range(2)] == [1, 2]


def test_a_call_that_restores_its_model_is_replayed():
    model = T.nn.Sequential(T.nn.Dropout(), T.nn.LayerNorm(1))

    @T.jit
    def validate(x):
        result = model.eval().requires_grad_(False)[0](x)
        model.train().requires_grad_()
        return result

    assert ([validate(T.ones(())).item() for _ in range(3)], validate.recordings) == ([1, 1, 1], 1)


@pytest.mark.parametrize("kind", ["class", "module", "slots", "nested"])
def test_an_attribute_that_the_step_names_is_guarded(kind):
    inner = {
        "class": type("Settings", (), {}),
        "module": types.ModuleType("settings"),
        "slots": type("Settings", (), {"__slots__": ("scale",)})(),
        "nested": types.SimpleNamespace(),
    }[kind]
    outer = types.SimpleNamespace(inner=inner)
    step = T.jit(lambda x: x * outer.inner.scale)
    for inner.scale in (2, 3, 2):
        assert step(T.ones(())).item() == inner.scale
    assert step.recordings == 2


def test_the_variables_of_an_inner_step_are_guarded():
    scale = 2
    inner = T.jit(lambda x: x * scale)
    outer = T.jit(lambda x: inner(x))
    assert outer(T.ones(())).item() == 2
    scale = 3
    assert outer(T.ones(())).item() == 3


def test_a_failed_call_does_not_hinder_later_writes():
    w, kept = T.asarray([1.0]), []
    with pytest.raises(kp.CaptureError):
        T.jit(lambda x: (kept.append(w * x), x.item()))(T.ones(1))
    w += 1  # as while a debugger or a notebook holds the traceback
    assert w.item() == 2
    for use in (T.sum, T.negative, lambda x: w.__setitem__(..., x)):
        with pytest.raises(kp.CaptureError, match="never computed"):
            use(kept[0])


def test_threads_may_share_a_step():
    step = T.jit(lambda x: x * 2)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: step(T.full(2**16, n))[0].item(), range(200))) == list(range(0, 400, 2))


def test_a_list_of_layers_is_guarded():
    class Stack(T.nn.Module):
        def forward(self, x):
            return self.layers[0](x)

    model = Stack()
    model.layers, step = [T.nn.ReLU()], T.jit(model)
    assert step(T.asarray(-1.0)).item() == 0
    model.layers[0] = T.nn.Sequential()
    assert step(T.asarray(-1.0)).item() == -1


@pytest.mark.parametrize("change", [lambda cache: cache.update(h=cache["h"] + 1), dict.clear])
def test_changing_a_dict_among_the_arguments_is_an_error(change):
    with pytest.raises(kp.CaptureError, match="a list or a dict among the arguments"):
        T.jit(change)({"h": T.ones(1)})


GAIN, SETTINGS = 2, types.SimpleNamespace(inner=types.SimpleNamespace(shift=0))


class Shifter:
    @staticmethod
    def shifted(x):
        return x + SETTINGS.inner.shift


class Gain(T.nn.Module):
    def __init__(self):
        self.helper = Shifter()

    @property
    def gain(self):
        return GAIN

    def forward(self, x):
        return self.helper.shifted(x * self.gain)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_the_globals_that_only_methods_name_are_guarded(wrap, monkeypatch):
    step, one = T.jit(wrap(T.nn.Sequential(T.nn.ReLU(), Gain()))), T.ones(())
    assert [step(one).item(), step(one).item(), step.recordings] == [2, 2, 1]
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert step(one).item() == 3
    monkeypatch.setattr(SETTINGS.inner, "shift", 10)
    assert [step(one).item(), step(one).item(), step.recordings] == [13, 13, 3]
