"""Plain launches on tensors: their gradients, and writes that reach a tensor by another way."""

from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.runtime.launch.dispatch import COMPILE_AFTER

GAIN = 2.0


@kp.kernel
def multiply(a, b, out):
    i = kp.global_id()
    out[i] = a[i] * b[i]


@kp.kernel
def add_to(x, out):
    out[kp.global_id()] += x[kp.global_id()]


@kp.kernel
def fill(out):
    out[kp.global_id()] = 10


@kp.kernel
def where_positive(x, out):
    if x[kp.global_id()] > 0:
        out[kp.global_id()] = 2 * x[kp.global_id()]


@pytest.fixture
def tensor(device):
    return lambda *numbers, grad=False: T.asarray(np.float32(numbers), device=device, requires_grad=grad)


@pytest.fixture
def x(tensor):
    return tensor(1, -2, 3, grad=True)


def squares(x):
    out = T.zeros_like(x)
    multiply[len(x)](x, x, out)
    return out


def gradient(y, x):
    """Each element of `y` has its own weight: 1, 10, 100."""
    x.grad = None
    (y * T.asarray(np.float32([1, 10, 100]), device=y.device)).sum().backward()
    return x.grad.tolist()


def test_a_launch_is_taped_between_ops(x):
    assert gradient(squares(x + 1) + x, x) == [5, -10, 900]


def test_a_launch_is_taped_only_if_it_needs_to_be(x):
    assert not squares(x.detach()).requires_grad
    with T.no_grad():
        assert not squares(x).requires_grad


def test_every_launcher_tapes_without_the_general_path(monkeypatch):
    kernel, x = kp.kernel(add_to.python_function), T.ones(3, requires_grad=True)
    kernel[3](x, T.zeros(3))
    monkeypatch.setattr(kernel._dispatcher, "_general", None)
    for _ in range(COMPILE_AFTER + 2):
        kernel[3](x, out := T.zeros(3))
        assert out.requires_grad
    assert gradient(out, x) == [1, 10, 100]


def test_an_overwritten_tensor_has_the_gradient_of_its_new_contents(x, tensor):
    y, b = x * 7, tensor(2, 2, 2)
    earlier, view = y * y, y[::-1]
    multiply[3](x, b, y)
    assert gradient(y, x) == [2, 20, 200]
    multiply[3](x, b, y)
    assert gradient(view, x) == [200, 20, 2]
    assert gradient(earlier, x) == [98, -1960, 29400]


def test_elements_that_are_left_alone_pass_their_gradient_on(x, tensor):
    multiply[2](x, tensor(2, 2, 2), y := x * 7)
    assert gradient(y, x) == [2, 20, 700]
    where_positive[3](x, y := x * 7)
    assert gradient(y, x) == [2, 70, 200]
    add_to[2](x, y := x * 7)
    assert gradient(y, x) == [8, 80, 700]


@pytest.mark.parametrize(("threads", "expected"), [(0, [7, 70, 700]), (1, [0, 70, 700]), (3, [0, 0, 0])])
def test_a_launch_without_inputs_overwrites_a_gradient(x, threads, expected):
    fill[threads](y := x * 7)
    assert gradient(y, x) == expected


def test_a_write_to_a_view_reaches_its_base(x):
    y = x * 7
    add_to[1](y[:1], y[2:])
    assert gradient(y, x) == [707, 70, 700]
    fill[2]((y := x * 7)[1:])
    assert gradient(y, x) == [7, 0, 0]
    y = T.zeros_like(x)
    add_to[2](x[:2], y[1:])
    assert gradient(y, x) == [10, 100, 0]


def test_a_loop_can_reuse_its_output(x):
    filled, chosen, summed = (T.zeros_like(x) for _ in range(3))
    for _ in range(2):
        multiply[3](x, x, filled)
        assert gradient(filled, x) == [2, -40, 600]
        where_positive[3](x * x, chosen)
        assert gradient(chosen, x) == [4, -80, 1200]
        fill[3](summed)
        add_to[3](x, summed)
        assert gradient(summed, x) == [1, 10, 100]
    add_to[3](x, summed)
    with pytest.raises(RuntimeError, match="has freed"):
        gradient(summed, x)


def test_an_output_that_is_filled_lets_go_of_its_old_graph(x):
    multiply[3](x, x, y := x * 7)
    assert y._edge.node.inputs[2] is None


def test_inputs_are_saved_as_they_were(x, tensor, device):
    host, bare, own = np.float32([2, 2, 2]), kp.asarray([2.0, 2.0, 2.0], device=device), tensor(2, 2, 2)
    for b in (host, bare, own):
        multiply[3](x, b, y := T.zeros_like(x))
        fill[3](b)
        assert gradient(y, x) == [2, 20, 200]


def test_structs_varargs_and_keywords(x, tensor):
    class Pair(NamedTuple):
        source: kp.Array
        target: kp.Array

    @kp.kernel
    def combine(pair, *terms, scale):
        i = kp.global_id()
        pair.target[i] = scale * pair.source[i] + terms[0][i] * terms[1][i]

    @kp.kernel
    def by_keyword(*terms, out):
        out[kp.global_id()] = terms[1][kp.global_id()]

    for _ in range(2):
        combine[3](Pair(x, y := T.zeros_like(x)), tensor(1, 1, 1), x * 2, scale=3.0)
        by_keyword[3](x, y, out=(z := T.zeros_like(x)))
        assert gradient(z, x) == [5, 50, 500]


def test_a_tuned_kernel_with_a_workgroup(x):
    @kp.autotune(workgroup=[4], power=[2])
    @kp.kernel
    def total(x, out, power: kp.Const):
        i = kp.global_id()
        summed = kp.group_sum(x[i] ** power if i < len(x) else 0)
        if i == 0:
            out[0] = summed

    total[3](x, y := T.zeros_like(x))
    assert gradient(y, x) == [2, -4, 6]


def test_16_bit_tensors(x):
    assert gradient(squares(x.astype(T.float16)), x) == [2, -40, 600]


def test_a_launch_under_jit(x):
    out = T.zeros_like(x)

    @T.jit
    def step():
        x.grad = None
        where_positive[3](x * x, out)
        out.sum().backward()
        return x.grad

    for _ in range(3):
        assert step().tolist() == [4 * each for each in x.tolist()]
        with T.no_grad():
            x *= 2


def test_a_tensor_may_be_both_an_input_and_the_output(x):
    multiply[2](y := x * 7, x, y)
    assert gradient(y, x) == [14, -280, 700]


def test_what_vjp_refuses_is_raised_by_backward(x):
    @kp.kernel
    def largest(x, out):
        kp.atomic_max(out, 0, x[kp.global_id()])

    largest[3](x, y := T.zeros_like(x))
    assert y.tolist() == [3, 0, 0]
    with pytest.raises(RuntimeError, match=r"(?s)launch of largest has no gradient.*has no derivative"):
        gradient(y, x)
    assert x.grad is None


def test_a_read_of_an_unused_output_is_not_taken_for_a_constant():
    @kp.kernel
    def move(source, out):
        out[kp.global_id()] = source[kp.global_id()]
        source[kp.global_id()] = 0

    x = T.ones(3, requires_grad=True)
    move[3](x * 7, y := T.zeros(3))
    assert gradient(y, x) == [7, 70, 700]


def test_a_global_that_has_changed_is_refused(monkeypatch):
    @kp.kernel
    def amplify(x, out):
        out[kp.global_id()] = GAIN * x[kp.global_id()]

    amplify[3](x := T.ones(3, requires_grad=True), y := T.zeros(3))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(RuntimeError, match="has changed"):
        gradient(y, x)


def test_second_derivatives_are_refused(x):
    first = T.grad(lambda x: squares(x).sum())
    assert first(x).tolist() == [2, -4, 6]
    with pytest.raises(RuntimeError, match="second derivative"):
        T.grad(lambda x: first(x).sum())(x)
    kp.vjp(multiply)[3](x, x, T.zeros_like(x), grads={"out": T.ones_like(x), "a": (d_a := T.zeros_like(x))})
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient(d_a, x)


def test_a_raw_kernel_is_refused(x, device):
    @kp.raw_kernel(
        cuda='extern "C" __global__ void clear(float* out) { out[0] = 0; }',
        wgsl="@compute fn clear() { out[0] = 0.0; }",
        writes="out",
        workgroup=1,
    )
    def clear(out): ...

    if not clear._runs_on(kp.device(device)):
        with pytest.raises(kp.DeviceError):
            clear[1](x * 7)
        return
    clear[1](y := x * 7)
    with pytest.raises(RuntimeError, match="raw kernel"):
        gradient(y, x)


def test_a_launch_may_update_a_leaf(x):
    @kp.kernel
    def descend(w, grad, momentum):
        i = kp.global_id()
        momentum[i] += grad[i]
        w[i] -= momentum[i]

    momentum, edges = T.zeros_like(x), []
    for _ in range(2):
        gradient(x, x)
        descend[3](x, x.grad, momentum)
        edges.append(momentum._edge)
    assert x.is_leaf
    assert x.tolist() == [-2, -32, -297]
    assert edges[0] is edges[1]
    with pytest.raises(RuntimeError, match="writes a leaf"):
        gradient(momentum, x)


def test_a_write_to_a_view_from_no_grad_is_refused(x):
    y = x * 7
    with T.no_grad():
        view = y[1:]
    fill[2](view)
    with pytest.raises(RuntimeError, match="a view that was made under"):
        gradient(y, x)


def test_a_write_to_the_bare_array_is_seen(tensor):
    x = tensor(1, 2, 3)
    before = x + 1
    bare = kp.asarray(x[1:])
    after = x + 2
    fill[1](bare[1:])
    assert (before.tolist(), after.tolist(), x.tolist()) == ([2, 3, 4], [3, 4, 5], [1, 2, 10])


def test_a_saved_tensor_survives_a_write_to_its_bare_array(x, tensor):
    b = tensor(2, 2, 2)
    before = x * b
    bare = kp.asarray(b)
    after = x * b
    fill[3](bare)
    assert gradient(before + after, x) == [4, 40, 400]


@pytest.mark.parametrize("alias", [kp.from_dlpack, lambda x: np.from_dlpack(kp.asarray(x))])
def test_a_write_through_dlpack_is_seen(alias):
    x = T.ones(3)
    before = x + 1
    shared = alias(x)
    after = x + 2
    fill[3](shared)
    assert (before[0].item(), after[0].item(), x[0].item()) == (2, 3, 10)


@pytest.mark.parametrize("add", [lambda x, out: add_to[3](x, out), lambda x, out: out.__iadd__(x)])
def test_a_write_by_a_replay_is_seen(device, tensor, add):
    step, total = tensor(1, 1, 1), T.ones(3, device=device)
    before = total + 1
    with kp.capture(device) as graph:
        add(step, total)
        T.evaluate(doubled := total * 2)
    graph.replay()
    between = total + doubled
    graph.replay()
    assert [each[0].item() for each in (before, between, total, doubled)] == [2, 6, 3, 6]


def test_launches_library_calls_copies_and_jit_leave_ops_deferred(tensor):
    x = tensor(1, 2, 3)
    fill[3](x)
    kp.lib.sum(x)
    kp.asarray(x, kp.i32)
    T.jit(lambda: fill[3](x), device=x.device)()
    assert not x._value.memory.is_foreign
