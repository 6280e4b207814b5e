"""Assignments to vectors and matrices give what Python gives, or are refused."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.conformance.test_vectors import assert_agrees, tabulate, whole_floats


class Body(NamedTuple):
    at: object
    mass: object


def changed(v, m):
    """It is also NumPy code."""
    v, m, k = v.copy(), m.copy(), int(abs(v[0])) % 3
    v[1] = 7
    v[k] += 1
    v[-1 - k] *= v[0]
    v[3:] = m[1, :2]
    m[k, 1 - k] = v[2]
    m[k][2] -= 1
    m[2 - k] = v[:3]
    m[:, k] += m[0]
    m[1:, :2] = 2 * m[:2, 1:]
    if k:
        m[0] = 0
    elif v[0] > 0:
        m[0] = (1, 2, 3)
    for step in range(k + 1):
        if v[step] > 0:
            m[step, step] += 1
            continue
        v[step] = m[0, 0]
    for at, number in enumerate(v):
        v[at] = number + at
    return v, m


def test_items_and_slices_change_as_in_numpy(device):
    assert_agrees(device, changed, changed, kp.vec(5), whole_floats(5), kp.mat3, whole_floats(3, 3))


def test_running_the_kernel_in_python_changes_the_same():
    compiled, in_python = np.zeros((2, 3, 14), np.float32)
    for launch, out in (tabulate, compiled), (tabulate.python, in_python):
        launch[out.shape](changed, (kp.vec(5), kp.mat3), out, whole_floats(5), whole_floats(3, 3))
    np.testing.assert_array_equal(in_python, compiled)


def test_names_swaps_structs_and_literals(device):
    def ours(v, m):
        body, m, counts, k = Body(v.copy(), 2), m.copy(), kp.vec3(0), int(abs(v.x)) % 2
        body.at.x, body.at.y = v.y, v.x
        body.at.zx += kp.vec2(10, 20)
        old = m[0]
        m[0], m[k] = m[k], m[0]
        m[0] = m[0] + 1
        for number in v:
            for _ in range(2):
                counts[int(abs(number)) % 3] += number / 2
        return body.at, m, old, counts

    def theirs(v, m):
        k = int(abs(v[0])) % 2
        return v[[1, 0, 2]] + [20, 0, 10], m[[k, 1 - k]] + [[1], [0]], m[0], np.bincount(abs(v).astype(int) % 3, v, 3)

    assert_agrees(device, ours, theirs, kp.vec3, whole_floats(3), kp.mat2, whole_floats(2, 2))


def test_numpys_constructors(device):
    def function(v):
        m = np.eye(3, 2, -1) + np.array([[v[0], 1], [2, v[1]], [3, 4]]) + np.full((3, 2), v[2])
        total = np.zeros(2) + np.ones_like(m[0])
        for row in range(3):
            total += m[row]
            total[row % 2] *= 2
        wide = np.zeros(2)
        wide[0], wide[1] = np.float16(1), v[0] + 4097
        typed = wide, np.uint8(200) * np.array([77, 150])
        return m * total, *typed, np.diag(np.diag(total) + np.identity(2)), np.trace(m.T @ m)

    assert_agrees(device, function, function, kp.vec3, whole_floats(3))


def zeroed(v):
    v.x = 0


def compiled(body):
    text = "def k(x, n, g):\n    v, w, m = kp.vec3(x[0]), kp.vec3(x[1]), kp.mat3(x)\n    " + body.replace(
        "; ", "\n    "
    )
    kernel = kp.kernel_from_source(text, {"zeroed": zeroed, "UP": kp.vec3(0, 1, 0), "Body": Body})
    return kernel.source("ir", np.zeros((3, 3), np.float32), 1, kp.vec3(1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("w = v; w.x = 1; v.x", "v may share a vec3 with w, which line 4 changes"),
        ("u = v if n else w; w.x = 1; u.x", "u may share"),
        ("a, b = kp.vec2(0), kp.vec2(0); u = a if n else b; u.x = 1; b.x", "b may share"),
        ("u = (v, w)[n]; u.x = 1; w.x", "w may share"),
        ("p = Body(v, 1); v.x = 1; p.at", "p may share"),
        ("row = m[n]; m[2, 0] = 1; row.x", "row may share"),
        ("row = m[0]; row.x = 1; m[0, 0]", "m may share"),
        ("t = m.T; t[0, 1] = 1; m[0, 0]", "m may share"),
        ("f = lambda u=v: u.x; v.x = 1; f()", "f may share"),
        ("for row in m: row.x = 1", "m may share"),
        ("u = v; for _ in range(n):;  x[0, 0] = u.x;  v.x += 1", "u may share"),
        ("for _ in range(n):;  v.x += 1;  x[0, 0] = w.x;  v = w = v + 1", "w may share"),
        ("a, u = w, -v; for _ in range(n): u, v = v, w; u.x = 1; a.x", "a may share"),
        ("a = b = np.zeros(3); a += v; b.x", "b may share"),
        ("v.x, w = 1, v", "changes a vec3 before it assigns it to w"),
        ("for k, c in enumerate(v): v[2] += c", "changes an item before it reaches it"),
        ("zeroed(v)", r"zeroed\(\) cannot change a vec3 that it did not make"),
        ("def f(): v.x = 1; f()", r"f\(\) cannot change"),
        ("g.x = 1", r"k\(\) cannot change"),
        ("u = UP if n else v; u.x = 1", r"k\(\) cannot change"),
        ("v.xy.x = 1", "cannot assign to a part of v.xy"),
        ("m.T[0] = v", "cannot assign to a part of m.T"),
        ("v.w = 1", "a vec3 has no .w"),
        ("v[3] = 1", "index 3 is out of range for a vec3"),
        ("m[0] = v.xy", "a vec2 does not match a vec3"),
        ("u = np.array([0, 0]); u[0] = v.x", "needs a cast"),
        ("m * v", r"m @ kp.diag\(v\)"),
        ("u = v.astype(kp.i32); u.x = 0.5", "storing f32 in a vec3 of i32 needs a cast"),
    ],
)
def test_what_would_differ_from_python_is_refused(text, message):
    with pytest.raises(kp.CompileError, match=message):
        compiled(text)


def test_a_run_time_index_is_checked(device):
    @kp.kernel
    def kernel(x, k):
        v = kp.vec3(x)
        v[k] = 1
        x[()] = v

    with pytest.raises(IndexError, match="index 3 is out of range for a vec3"):
        kernel[1](np.zeros(3, np.float32), 3, device=device)


def test_a_kernel_sees_a_change_that_is_made_between_launches():
    captured, constant, argument, out = kp.vec2(0), Body(kp.vec2(0), 0), kp.mat(5, 1)(0), np.zeros(1, np.int32)

    @kp.kernel
    def kernel(out, constant: kp.Const, argument):
        out[0] = captured.x + constant.at.x + argument[4, 0]

    for change in ("", "captured.x += 1", "constant.at.x += 1", "argument[4] += 1"):
        exec(change, {"captured": captured, "constant": constant, "argument": argument})
        for _ in range(4):
            kernel[1](out, constant, argument, device="cpu")
            assert out[0] == captured.x + constant.at.x + argument[4, 0]
    assert out[0] == 3


def scale(x, v, w: kp.Const, out):
    out[0] = x[0] * v.x * w.x


@pytest.mark.parametrize("is_op", [False, True])
def test_a_gradient_is_for_the_vector_as_it_was_at_the_launch(is_op):
    kernel, x, v, out = kp.kernel(scale), T.ones(1).requires_grad_(), kp.vec2(2.0), T.zeros(1)
    if is_op:
        out = T.custom_op(kernel, grid=lambda *_: 1, outputs=lambda *_: {"out": ((1,), kp.f32)})(x, v, v)
    else:
        kernel[1](x, v, v, out)
    v.x = 5
    out.sum().backward()
    assert x.grad.item() == 4


def test_outside_kernels_a_changed_vector_is_still_a_tuple():
    v, typed = kp.vec2(0), kp.vec2(np.float16(0))
    v.y = 2
    assert (np.eye(3)[v], np.arange(9).reshape(3, 3)[v], np.zeros(v).shape, 2 in v) == (0, 2, (0, 2), True)
    v.x, typed.x = 0.5, np.float64(0.5)
    assert (repr(v), typed.dtype) == ("vec2(0.5, 2.0)", kp.f16)
    assert repr(pickle.loads(pickle.dumps(kp.mat(1, 5)(1)))) == "mat1x5(vec5(1, 1, 1, 1, 1))"
    assert kp.vec(3) is kp.vec3 and kp.mat(2) is kp.mat(2, 2) is kp.mat2
