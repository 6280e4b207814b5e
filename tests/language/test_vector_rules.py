"""What the front end makes of vectors and structs, and what it refuses."""

import copy
import re
from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp


class Pair(NamedTuple):
    a: object
    b: object


class Ordered(Pair):
    def __lt__(self, other):
        return self.b < other.b


def compiled(body, target="ir", dtype=np.float32):
    text = "def k(x, n):\n    v, m = kp.vec4(x[0]), kp.mat2x3(n)\n    " + body.replace("; ", "\n    ")
    kernel = kp.kernel_from_source(text, {"Pair": Pair, "Ordered": Ordered, "F32": kp.vec2(np.float32(1))})
    return kernel.source(target, np.zeros((2, 4), dtype), 1)


EVERYWHERE = [
    ("v + v.xy", "a vec2 does not match a vec4"),
    ("v * m", "a mat2x3 does not match a vec4"),
    ("v + (1, 2, 3, 4)", "a tuple does not match a vec4"),
    ("1 if v > 0 else 0", "a vec4 is neither true nor false"),
    ("not v", "a vec4 is neither true nor false"),
    ("Pair(v, 1) == Pair(-v, 1)", "a vec4 is neither true nor false"),
    ("kp.vec3(v)", "a vec4 does not match a vec3"),
    ("kp.vec3(1, 2)", "a vec3 has 3 components, but is given 2"),
    ("kp.mat2x3(v.xy, v.xy, v.xy)", "the rows of a mat2x3 have 3 components"),
    ("kp.vec2('a', 1)", "a component must be a number"),
    ("m @ v", "cannot multiply a mat2x3 by a vec4"),
    ("2 @ v", "@ cannot combine"),
    ("kp.dot(v, m)", r"kp.dot\(\) needs a vector"),
    ("kp.cross(v, v)", "two vec3 or two vec2"),
    ("kp.inverse(m)", "needs a square matrix"),
    ("v.xy.z", "a vec2 has no .z"),
    ("v.xy._replace(z=1)", "no component z"),
    ("v[4]", "out of range"),
    ("kp.vec(17)", "each from 1 to 16"),
    ("kp.mat(0, 2)", "each from 1 to 16"),
    ("kp.solve(m @ m.T, v)", "needs 2 rows on the right"),
    ("kp.eigh(m)", "needs a square matrix"),
    ("kp.qr(m, 'raw')", "'reduced' or 'complete' or 'r'"),
    ("kp.svd(m * 1j)", "cannot be decomposed"),
]


@pytest.mark.parametrize(("text", "message"), EVERYWHERE)
def test_a_mistake_is_refused_in_a_kernel_and_outside(text, message):
    with pytest.raises(kp.CompileError, match=message):
        compiled(text)
    with pytest.raises((TypeError, AttributeError, IndexError), match=message):
        eval(text, {"kp": kp, "Pair": Pair, "v": kp.vec4(1.0), "m": kp.mat2x3(1)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kp.svd(m, n > 0)", "must be the constant True or False"),
        ("p = Pair(n, n); p.a = 1", "a Pair cannot be changed in place"),
        ("Pair(n, n).c", "a Pair has no .c"),
        ("Ordered(n, n)", "Ordered defines __lt__"),
        ("x[0, 0] = v", "a vec4 lies along the last axis of an array, but x has 2 and is indexed along 2"),
        ("kp.vec4(x)", "lies along the last axis"),
        ("kp.local((2, 3), kp.f32)[0] = v", r"has the shape \(2, 3\), but for a vec4 it must end in 4"),
        ("kp.local(4, kp.i32)[()] = v", "needs a cast"),
        ("w = v if n else v.xy; w.x", "a vec4 or a vec2 chosen at run time"),
        ("w = v.xy if n else (1, 2); w[0]", "a vec2 or a tuple chosen at run time"),
        ("int(v)", "expected a number, but this is a vec4"),
    ],
)
def test_a_mistake_in_a_kernel_is_refused(text, message):
    with pytest.raises(kp.CompileError, match=message):
        compiled(text)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("kp.vec2(n, v.x)", "f16"),
        ("kp.vec2(1, 0.5) * v.x", "f16"),
        ("v.xy * F32", "f32"),
        ("m / 2", "f32"),
        ("m", "i32"),
    ],
)
def test_the_components_have_one_type(text, dtype):
    assert f"of {dtype}" in compiled(f"print('of', ({text}).dtype)", dtype=np.float16)


def test_a_vector_of_four_moves_in_one_access_on_a_gpu():
    source = compiled("x[n] = 2 * v", "cuda")
    assert source.count("kp_Pack<f32, 4>*)&x[") == len(re.findall(r"\bx\[", source)) == 2


def test_outside_kernels_numpy_scalars_give_vectors_and_larger_arrays_give_arrays():
    v = kp.vec2(np.float32(3), 4)
    for result in (np.float32(2) * v, np.sqrt(4 * v * v), np.array([3, 4], np.float32) + v, copy.deepcopy(v + v)):
        assert (repr(result), result.dtype) == ("vec2(6.0, 8.0)", kp.f32)
    assert (np.ones((5, 2)) * v).tolist() == [[3, 4]] * 5
    assert all(kp.isnan(kp.normalize(kp.vec2(0.0))))
