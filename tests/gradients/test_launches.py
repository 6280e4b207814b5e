"""What a backward launch takes, and what it refuses."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from tests.support.gradients import blank, values


@kernel
def square(x, out, count, power: kp.Const = 2):
    i = kp.global_id()
    out[i] = x[i] ** power
    count[i] += 1


def test_repeated_launches_add_up_and_still_check_shapes(device, monkeypatch):
    x, out, d_out = (kp.asarray(np.float32([1, 2, 3]), device=device) for _ in range(3))
    count, d_x, backward = kp.zeros(3, kp.i32, device), kp.zeros(3, kp.f32, device), kp.vjp(square)
    backward[3](x, out, count, grads={"out": d_out, "x": d_x})
    with monkeypatch.context() as patch:
        patch.delattr(kp.Kernel, "_read_arguments")  # which only the general path calls
        backward[3](x, out=out, count=count, grads={"out": d_out, "x": d_x})
    with pytest.raises(ValueError, match=r"grads\['x'\] has shape \(4,\), but x has shape \(3,\)"):
        backward[3](x, out, count, grads={"out": d_out, "x": kp.zeros(4, kp.f32, device)})
    assert (d_x.numpy().tolist(), out.numpy().tolist(), count.numpy().any()) == ([4, 16, 36], [1, 2, 3], False)


def test_a_capture_replays_a_backward_kernel_that_marks_its_stores(device):
    @kernel
    def reverse(x, out):
        out[-1 - kp.global_id()] = 2 * x[kp.global_id()]

    x, out, d_x = (kp.zeros(3, kp.f32, device) for _ in range(3))
    d_out = kp.asarray(np.float32([1, 2, 3]), device=device)
    with kp.capture(device) as graph:
        kp.vjp(reverse)[3](x, out, grads={"out": d_out, "x": d_x})
    graph.replay()
    graph.replay()
    assert d_x.numpy().tolist() == [12, 8, 4]


def test_a_change_of_a_global_recompiles():
    factor = 2

    @kernel
    def scale(x, out):
        out[0] = factor * x[0]

    d_x = blank(1)
    for factor in (2, 2, 5):  # noqa: B007
        kp.vjp(scale)[1](blank(1), blank(1), grads={"out": np.float32([1]), "x": d_x})
    assert d_x[0] == 9


@pytest.mark.parametrize(("target", "word"), [("ir", "@d_x"), ("cuda", "d_x"), ("wgsl", "d_x"), ("llvm", "fmul")])
def test_source(target, word):
    assert word in kp.vjp(square).source(
        target, blank(3), blank(3), np.int32([0]), grads={"out": blank(3), "x": blank(3)}
    )


X, D_OUT, WIDE = values(3), values(3, seed=1), blank(4)


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (None, TypeError, "needs gradients by name"),
        ({"x": blank(3)}, ValueError, "no gradient for square_vjp to start from; the kernel writes count, out"),
        ({"out": D_OUT, "y": blank(3)}, ValueError, r"grads\['y'\] is for no parameter of square, which has x, out"),
        ({"out": D_OUT, "count": blank(3)}, TypeError, "which is i32; only floats"),
        ({"out": D_OUT, "power": blank()}, TypeError, "which is a kp.Const"),
        ({"out": D_OUT, "x": np.zeros(3)}, TypeError, "holds f64, but must hold f32"),
        ({"out": 1.0, "x": blank(3)}, TypeError, "must be an array"),
        ({"out": D_OUT, "x": blank(3, 1)}, ValueError, "has 2 axes, but x has 1"),
        ({"out": WIDE, "x": blank(3)}, ValueError, r"has shape \(4,\), but out has shape \(3,\)"),
        ({"out": D_OUT, "x": X}, ValueError, "cannot also be the argument x"),
        ({"out": D_OUT, "x": D_OUT}, ValueError, r"cannot also be grads\['out'\]"),
        ({"out": WIDE[:3], "x": WIDE[1:]}, ValueError, "overlaps"),
        ({"out": D_OUT, "x": np.broadcast_to(np.float32(0), 3)}, ValueError, "more than once"),
    ],
)
def test_a_wrong_gradient_is_named(grads, error, message):
    with pytest.raises(error, match=message):
        kp.vjp(square)[3](X, blank(3), np.zeros(3, np.int32), grads=grads)


@pytest.mark.parametrize(
    ("body", "message", "culprit"),
    [
        ("out[i] = x[i] * kp.atomic_add(y, 0, 1)", "what kp.atomic_add.. returns", "kp.atomic_add(y, 0, 1)"),
        ("kp.atomic_max(out, 0, x[i])", "kp.atomic_max.. on out has no derivative", "kp.atomic_max(out, 0, x[i])"),
        ("out[i] = kp.bitcast(kp.bitcast(x[i], kp.i32) >> 1, kp.f32)", "lost in the bits", "kp.bitcast(x[i], kp.i32)"),
        ("out[i] = kp.subgroup_shuffle(x[i], 1)", "no derivative", "kp.subgroup_shuffle(x[i], 1)"),
        ("s = kp.shared(4, kp.f32); s[i] = x[i]; out[i] = s[i] ** 2; s[i] = 0", "shared array s", "s[i]"),
        ("out[i] = kp.detach(x)[i]", "not arrays", "kp.detach(x)"),
        ("out[i] = kp.group_sum(x[i]) if i else 0", "may skip", "kp.group_sum(x[i])"),
    ],
)
def test_what_has_no_right_gradient_is_refused_at_its_line(body, message, culprit):
    refused = kp.kernel_from_source(f"def refused(x, y, out):\n    i = kp.global_id()\n    {body}", workgroup=4)
    with pytest.raises(kp.CompileError, match=message) as caught:
        kp.vjp(refused)[4](values(4), values(4), blank(4), grads={"out": values(4), "x": blank(4)})
    where = caught.value.where
    assert (where.line, where.text[where.column : where.end_column], bool(caught.value.hint)) == (3, culprit, True)


def test_an_array_that_is_written_under_two_names_is_refused():
    x = values(3)

    @kernel
    def twice(x, first, second):
        first[0], second[0] = x[0], 0

    with pytest.raises(kp.CompileError, match="written under both names"):
        kp.vjp(twice)[1](values(3), x, x, grads={"first": values(3), "x": blank(3)})


def test_a_half_gradient_is_not_summed_in_half():
    @kernel
    def spread(x, out):
        out[kp.global_id()] = x[0]

    x, out, d_x = np.ones(1, np.float16), np.ones(5000, np.float16), blank(1)
    with pytest.raises(kp.CompileError, match="Give it a gradient of f32"):
        kp.vjp(spread)[5000](x, out, grads={"out": out, "x": x.copy()})
    kp.vjp(spread)[5000](x, out, grads={"out": out, "x": d_x})
    assert d_x[0] == 5000


def test_a_gradient_in_f64_does_not_widen_a_float_and_so_change_the_path():
    @kernel
    def gate(a, x, out):
        out[0] = a * x[0] if x[0] <= a else 0

    with pytest.raises(TypeError, match=r"grads\['a'\] holds f64, but must hold f32"):
        kp.vjp(gate)[1](0.1, np.float32([0.1]), blank(1), grads={"out": values(1), "a": np.zeros(())})


def test_empty_arrays_are_not_one_array(device):
    x, count = kp.empty(0, kp.f32, device), kp.empty(0, kp.i32, device)
    before = device.launches
    kp.vjp(square)[0](x, x, count, grads={"out": x, "x": x})
    assert device.launches == before
