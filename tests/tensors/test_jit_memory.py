"""Under plain `T.jit`, arguments, views and results share memory just as they do without it."""

import types

import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.steps import CALLS, assert_like_eager, training
from tests.support.tensors import normal


def test_kept_tensors_and_gradients_are_never_overwritten(device):
    def make():
        w, state = T.ones(2, device=device, requires_grad=True), types.SimpleNamespace(total=0, kept=[])

        def f(x):
            w.grad = None
            (loss := (w * x).sum()).backward()
            state.total = state.total + loss.detach()
            state.kept.append(loss)

        def drive(step, number):
            step(T.full(2, number, device=device))
            state.kept += [w.grad] * (number > 2)
            return state.total, state.kept

        return f, drive

    assert_like_eager(make)


def test_results_keep_their_aliases():
    state = T.zeros(4)

    @T.jit
    def step(x):
        y = x + 1
        return state[1:], y[:1], y[:2], x

    for number in range(CALLS):
        x = T.zeros(2)
        of_state, first, both, same = step(x)
        of_state[0], first[0] = number, 7
        assert (state[1].item(), both.tolist(), same is x) == (number, [7, 1], True)


def test_a_view_keeps_the_base_that_the_step_has_dropped():
    w = T.ones(2, requires_grad=True)

    @T.jit
    def step():
        y = w * 2
        with T.no_grad():
            return y[:1]

    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match="view made under"):
            step()[0] = 1


def test_arguments_may_alias_each_other_and_the_state():
    def make():
        state = T.ones(4)

        def f(a, b):
            before = b * 1
            a += 1
            state[...] *= 2
            return before, b + 0

        pairs = [(state[:2], T.ones(2))] * 3 + [(state[:2], state[1:3])] * 3
        return f, lambda step, number: (step(*pairs[number]), state)

    assert_like_eager(make)


def test_pending_readers_of_what_a_replay_writes_run_first():
    total, seen = T.zeros(2), []
    add = T.jit(lambda x: total.__iadd__(x))
    for _ in range(CALLS):
        seen.append(total * 10)
        add(T.ones(2))
    assert [each[0].item() for each in seen] == [0, 10, 20, 30, 40]


def test_a_changing_slice_of_the_data_records_nothing():
    data = T.arange(40.0)
    step = T.jit(lambda start: (data[start : start + 4] * 2).sum())
    assert ([step(4 * n).item() for n in range(CALLS)], step.recordings) == ([12 + 32 * n for n in range(CALLS)], 1)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_write_to_a_numpy_argument_reaches_it(device, frozen):
    step, x = T.jit(lambda x: x.__iadd__(1), device=device, frozen=frozen), np.zeros(2, np.float32)
    for _ in range(CALLS):
        step(x)
    assert x.tolist() == [CALLS] * 2


def test_a_change_to_a_container_reaches_it():
    batch = {"x": np.ones(1, np.float32), "log": []}

    @T.jit
    def step(batch):
        batch["log"].append(1)
        batch["y"] = batch["x"] + len(batch["log"])

    for _ in range(3):
        step(batch)
    assert (type(batch["x"]), batch["log"], batch["y"].item()) == (np.ndarray, [1, 1, 1], 4)


def test_numpy_arguments_go_where_the_weights_are(device):
    w = T.ones((2, 2), device=device)
    step = T.jit(lambda x, y: (x / 2).reshape(1, 2) @ w + y)
    for n in range(CALLS):
        result = step(np.full(2, n, np.float32), np.ones(2, np.float32))
        assert (result.tolist(), result.device) == ([[n + 1] * 2], device)


@only_on("cpu")
@pytest.mark.filterwarnings("ignore:the frozen step")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_recordings_for_different_shapes_share_their_memory(device, frozen, order):
    def held(sizes):
        T.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 3))
        step = T.jit(training(model, T.optim.SGD(model.parameters())), frozen=frozen)
        before = device.memory_used
        for rows in sizes:
            for _ in range(3):
                step(T.ones((rows, 64)), T.zeros(rows, dtype=T.int32))
        return device.memory_used - before

    assert held(range(400, 500, 8)[::order]) < 4 * held([496])


@pytest.mark.parametrize("frozen", [False, True])
def test_asarray_still_copies_a_numpy_argument(frozen):
    @T.jit(frozen=frozen)
    def step(batch):
        x = T.asarray(batch["x"].reshape(2, 1))
        x -= 0.25
        return x.sum()

    batch = {"x": np.ones(2, np.float32), "names": np.array(["a", "b"])}
    assert ([step(batch).item() for _ in range(CALLS)], batch["x"].tolist()) == ([1.5] * CALLS, [1, 1])


def test_a_write_to_numpy_arguments_that_overlap_is_refused():
    data = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match="overlaps another"):
        T.jit(lambda a, b: a.__iadd__(1) + b)(data[:3], data[1:])
    assert not data.any()


def test_a_moving_write_and_a_moving_row_of_a_weight_record_nothing(device):
    def make():
        cache, table = T.zeros((8, 4), device=device), T.asarray(normal(8, 4), device=device, requires_grad=True)

        @T.no_grad()
        def f(position):
            cache[position] = table[position] + cache[position // 2]
            return cache.sum(axis=0)

        return f, lambda step, number: step(number)

    assert assert_like_eager(make)[0].recordings == 1


def test_slices_that_coincide_only_while_they_are_recorded():
    def make():
        x = T.arange(8.0)

        def f(a, b):
            x[a : a + 2] = x[b : b + 2]

        return f, lambda step, number: (step(0, 0 if number < 3 else number - 2), x)

    assert_like_eager(make)
