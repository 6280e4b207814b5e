"""A function that kernels lack is refused at the user's own line, by the name that they know, with a hint."""

import math
import random
import re

import numpy as np
import pytest

import kernelpy as kp
import tensor as T


def refusal(line, **names):
    text = f"def k(x):\n    s, v, t = x[0, 0], kp.vec3(x[0]), kp.tile.load(x, (0, 0), (4, 4))\n    {line}"
    with pytest.raises(kp.CompileError) as caught:
        kp.kernel_from_source(text, names).source("ir", np.ones((4, 3), np.float32))
    assert (caught.value.where.line, caught.value.where.caller) == (3, None)
    return caught.value


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        ("np.linalg.eig(x)", "outside the kernel"),
        ("np.dot(t, t)", "a @ b"),
        ("np.cross(v, v, axis=0)", "kp.vec3(x[i])"),
        ("np.vecdot(v, v)", "a @ b"),
        ("np.add.reduce(v)", "sum(v)"),
        ("np.random.rand()", "kp.random"),
        ("np.nextafter(s, 1)", "plain Python function"),
        ("np.round(s, 2)", "no options"),
        ("np.sqrt(s, out=x)", "no options"),
        ("math.ulp(s)", "plain Python function"),
        ("random.random()", "kp.random"),
        ("kp.zeros(3)", "kp.local"),
        ("kp.lib.sum(x)", "in a loop"),
        ("T.exp(s)", "kp.exp"),
        ("kp.Vector(s, s)", "kp.vec2"),
        ("kp.Matrix(s, s, s, s)", "kp.mat2"),
    ],
)
def test_a_call(call, hint):
    error = refusal(call, T=T, random=random)
    assert error.reason.startswith(call.partition("(")[0]) and hint in error.hint


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        ("scipy.special.cbrt(s)", "kp.cbrt"),
        ("scipy.special.logsumexp(v)", "outside the kernel"),
        ("scipy.linalg.det(x)", "kp.determinant"),
    ],
)
def test_scipy(call, hint):
    error = refusal(call, scipy=pytest.importorskip("scipy"))
    assert error.reason.startswith(call.partition("(")[0]) and hint in error.hint


def test_special_functions_by_their_usual_names():
    special = pytest.importorskip("scipy.special")
    names = "erf erfc erfinv expit gamma gammaln j0 j1 i0 i1".split()
    functions = (*(getattr(special, name) for name in names), math.gamma, math.lgamma, np.i0)

    @kp.kernel
    def kernel(x):
        for at, function in enumerate(functions):
            x[at] = function(x[at])

    x = np.full(len(functions), 0.3)
    kernel[1](x, device="reference")
    np.testing.assert_allclose(x, [function(0.3) for function in functions], 1e-14)


@pytest.mark.parametrize("line", ["t[:2, :] = 0", "t[0, 0] += 1"])
def test_an_assignment_to_a_part_of_a_tile(line):
    assert re.search(r"tile of f32.*kp\.where", str(refusal(line)), re.DOTALL)


def test_numpys_products_of_vectors_and_matrices(device):
    def products(a, b, m):
        return np.dot(a, b), *np.cross(a, b), *np.dot(m, a), *np.matmul(a, m), *np.outer(a, b).flat

    @kp.kernel
    def k(x, out):
        for i, number in enumerate(products(kp.vec3(x[0]), kp.vec3(x[1]), kp.mat3(x))):
            out[i] = number

    x, out = np.float32([[1, 2, 3], [-4, 5, 7], [2, 0, 9]]), np.zeros(19, np.float32)
    k[1](x, out, device=device)
    assert out.tolist() == list(products(x[0], x[1], x))


def test_a_ufunc_of_constants_may_have_two_results():
    out = np.zeros(2, np.float32)
    kp.kernel_from_source("def k(out):\n    out[0], out[1] = np.modf(1.25)")[1](out, device="reference")
    assert out.tolist() == [0.25, 1]
