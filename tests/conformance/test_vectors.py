"""Vectors and matrices, against NumPy and against the same functions run as plain Python."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import assert_same, counting, ints, small_numbers

COUNT = 37
UP = kp.vec3(0, 1, 0)


def whole_floats(*shape, seed=0):
    """Whose sums and products are exact on every device."""
    return small_numbers((COUNT, *shape), np.float32, below=9, seed=seed) - 4


def numbers_of(results):
    return np.concatenate([np.ravel(np.asarray(result, np.float32)) for result in results])


@kp.kernel
def tabulate(function: kp.Const, kinds: kp.Const, out, *operands):
    i, j, numbers = kp.global_id(0), kp.global_id(1), ()
    for result in function(*[kind(x[i]) for kind, x in zip(kinds, operands, strict=True)]):
        numbers += result.flat if isinstance(result, (kp.Vector, kp.Matrix)) else (result,)
    out[i, j] = numbers[j]


def assert_agrees(device, function, with_numpy, *pairs, tolerance=0):
    kinds, operands = pairs[::2], pairs[1::2]
    rows = list(zip(*operands, strict=True))
    expected = np.array([numbers_of(with_numpy(*row)) for row in rows])
    in_python = [numbers_of(function(*(kind(x) for kind, x in zip(kinds, row, strict=True)))) for row in rows]
    out = np.full_like(expected, np.nan)
    tabulate[out.shape](function, kinds, out, *operands, device=device)
    np.testing.assert_allclose(out, expected, tolerance, tolerance, equal_nan=False)
    np.testing.assert_allclose(in_python, expected, tolerance, tolerance, equal_nan=False)


def test_operators_and_functions_work_on_each_component(device):
    def function(a, b):
        arithmetic = a + b, 2 - a, a * b[0], b[1] * a, a / 4, a // 2, a % 3, a**2, -a, abs(a), a < b, 1 >= a, a == b
        return *arithmetic, np.maximum(a, b), np.floor(a / 2), np.square(a), ~(a > 0) | (b > 0), sum(a), any(a > 3)

    def ours(a, b):
        choices = kp.min(a, 1), kp.max(a), kp.clip(a, b, 2), kp.where(a > b, a, 0), kp.sign(a), kp.fma(a, b, 1)
        return *function(a, b), *choices, *kp.divmod(a, 2), (a.astype(kp.i32) << 1) & 6, kp.isnan(a)

    def theirs(a, b):
        choices = np.minimum(a, 1), a.max(), np.clip(a, b, 2), np.where(a > b, a, 0), np.sign(a), a * b + 1
        return *function(a, b), *choices, *np.divmod(a, 2), (a.astype(np.int32) << 1) & 6, np.isnan(a)

    assert_agrees(device, ours, theirs, kp.vec3, whole_floats(3), kp.vec3, whole_floats(3, seed=1))


def test_construction_and_components(device):
    def ours(v, m):
        x, y, *rest = v
        at = int(abs(x)) % 2
        made = kp.vec4(v.zy, 1, x), kp.vec2(y), kp.vec3(), v._replace(y=7), kp.mat3.identity(), v[1:], UP
        picked = v[at], v[-1 - at], m[at], m[at, 2], m[1, at], m[:, at], m[:, 1:], m[1][0], v.w, *rest, len(v)
        return *made, *picked, kp.mat2(v.xy, v.zw), kp.diag(v.xy), kp.mat2(1, 2, 3, x)

    def theirs(v, m):
        at = int(abs(v[0])) % 2
        made = [v[2], v[1], 1, v[0]], [v[1]] * 2, [0] * 3, [v[0], 7, *v[2:]], np.eye(3), v[1:], [0, 1, 0]
        picked = v[at], v[-1 - at], m[at], m[at, 2], m[1, at], m[:, at], m[:, 1:], m[1, 0], v[3], v[2:], 4
        return *made, *picked, v, np.diag(v[:2]), [1, 2, 3, v[0]]

    assert_agrees(device, ours, theirs, kp.vec4, whole_floats(4), kp.mat2x3, whole_floats(2, 3))


@pytest.mark.parametrize(("vec", "mat"), [(kp.vec2, kp.mat2), (kp.vec3, kp.mat3), (kp.vec4, kp.mat4)])
def test_linear_algebra(device, vec, mat):
    def ours(v, m):
        products = kp.dot(v, m[0]), v @ v, m @ v, v @ m, m @ m.T, kp.outer(v, v.xy) @ m[1].xy, m * m
        return *products, kp.trace(m), kp.determinant(m), kp.inverse(m), kp.norm(v), kp.norm(m), kp.normalize(m[0])

    def theirs(v, m):
        norm, m = np.linalg.norm, m.astype(np.float64)
        products = v @ m[0], v @ v, m @ v, v @ m, m @ m.T, np.outer(v, v[:2]) @ m[1, :2], m * m
        return *products, np.trace(m), np.linalg.det(m), np.linalg.inv(m), norm(v), norm(m), m[0] / norm(m[0])

    (size,) = vec.shape
    matrices = whole_floats(size, size) + 17 * np.eye(size, dtype=np.float32)
    assert_agrees(device, ours, theirs, vec, whole_floats(size, seed=1), mat, matrices, tolerance=1e-6)


def test_cross_products(device):
    def ours(a, b):
        return kp.cross(a, b), kp.cross(a.xy, b.xy), kp.cross(UP, a)

    def theirs(a, b):
        return np.cross(a, b), np.cross(a, b)[2], np.cross([0, 1, 0], a)

    assert_agrees(device, ours, theirs, kp.vec3, whole_floats(3), kp.vec3, whole_floats(3, seed=1))


def test_vectors_are_carried_through_branches_loops_and_helpers(device):
    def folded(v):
        if v.x > v.y:
            return v.yx, True
        return v, False

    def ours(v, m):
        total, power = kp.vec2(0), kp.mat2.identity()  # literals, which take the type of what they meet
        for step in range(int(abs(v.x))):
            v, flipped = folded(v + kp.vec2(3, 0))
            if flipped and step == 2:
                break
            total += v if flipped else kp.vec2(1, 0)
            power @= m
        return total, power, v

    def theirs(v, m):
        total, power = np.zeros(2), np.eye(2)
        for step in range(int(abs(v[0]))):
            flipped, v = v[0] + 3 > v[1], np.sort([v[0] + 3, v[1]])
            if flipped and step == 2:
                break
            total, power = total + (v if flipped else [1, 0]), power @ m
        return total, power, v

    assert_agrees(device, ours, theirs, kp.vec2, whole_floats(2), kp.mat2, whole_floats(2, 2))


@kp.kernel
def move(velocity, turn, position, frames, total):
    i = kp.global_id()
    v = kp.mat3(turn) @ kp.vec3(velocity[i])
    position[i] += v
    frames[i] = kp.outer(v.xy, kp.vec3(position[i]))
    kp.atomic_add(total, i % 2, v - velocity[i])


@pytest.mark.parametrize("order", "CF")
def test_loads_stores_and_atomics_along_the_last_axes(device, order):
    velocity, turn = np.asarray(whole_floats(3), order=order), counting(3, 3, dtype=np.float32)
    position, frames = np.ones((COUNT, 3), np.float32, order), np.zeros((COUNT, 2, 3), np.float32, order)
    total, v = np.zeros((2, 3), np.float32), velocity @ turn.T
    move[COUNT](velocity, turn, position, frames, total, device=device)
    assert_same(position, 1 + v)
    assert_same(frames, v[:, :2, None] * position[:, None])
    assert_same(total, [(v - velocity)[k::2].sum(0) for k in range(2)])


@pytest.mark.parametrize("length", [2, 4])
@pytest.mark.parametrize("name", ["velocity", "position", "total"])
def test_a_last_axis_of_the_wrong_length_is_raised(device, name, length):
    shapes = {"velocity": (4, 3), "turn": (3, 3), "position": (4, 3), "frames": (4, 2, 3), "total": (4, 3)}
    arrays = {key: np.zeros(shape, np.float32) for key, shape in (shapes | {name: (4, length)}).items()}
    with pytest.raises(IndexError, match=rf"{name} has the shape \(4, {length}\), but for a vec3 it must end in 3"):
        move[4](**arrays, device=device)


def test_shared_memory_and_group_operations(device):
    @kp.kernel(workgroup=32)
    def kernel(x, out):
        i, rows = kp.local_id(), kp.shared((32, 4), kp.i32)
        rows[i] = kp.vec4(x[i])
        kp.barrier()
        v = kp.vec4(rows[31 - i])
        out[i] = kp.group_sum(v) + kp.subgroup_shuffle(v, 0) * v

    x, out = counting(32, 4), np.zeros((32, 4), np.int32)
    kernel[32](x, out, device=device)
    assert_same(out, x.sum(0, np.int32) + x[-1] * x[::-1])


def test_an_integer_vector_indexes_an_array_and_prints(device, capsys):
    @kp.kernel
    def kernel(x, at):
        v = kp.vec2(at)
        print(v, x[v], f"{kp.diag(v / 2):.1f}")
        assert v[x[0, 1]] == 2

    kernel[1](counting(2, 3), ints(1, 2), device=device)
    v = kp.vec2(ints(1, 2))
    expected = "vec2(1, 2) 5 mat2(vec2(0.5, 0.0), vec2(0.0, 1.0))\n"
    assert capsys.readouterr().out == expected == f"{v} 5 {kp.diag(v / 2):.1f}\n"
    with pytest.raises(IndexError, match="index 2 is out of range for a vec2"):
        kernel[1](2 * counting(2, 3), ints(1, 2), device=device)


def lengths_and_inverse(m):
    return kp.norm(m[0]), *kp.normalize(m[0]), *kp.inverse(m).flat


@pytest.mark.parametrize(("dtype", "size"), [(kp.f16, 200), (kp.f32, 1e30), (kp.f64, 1e200)], ids=str)
def test_squares_and_determinants_beyond_the_type_do_not_spoil_a_result_within_it(device, dtype, size):
    @kp.kernel
    def apply(matrices, out):
        i = kp.global_id()
        for k, value in enumerate(lengths_and_inverse(kp.mat3(matrices[i]))):
            out[i, k] = value

    require(device, dtype)
    m, sizes = np.array([[3, 4, 12], [1, 7, 2], [5, 1, 1]]), [size, 1, 1 / size]
    matrices, out = np.array([m * s for s in sizes], dtype.dtype), np.zeros((3, 13), dtype.dtype)
    expected = [[13 * s, *m[0] / 13, *np.linalg.inv(m).flat / np.float64(s)] for s in sizes]
    apply[3](matrices, out, device=device)
    tolerance = 8 * np.finfo(dtype.dtype).eps
    np.testing.assert_allclose(out, expected, tolerance)
    np.testing.assert_allclose([lengths_and_inverse(kp.mat3(each)) for each in matrices], expected, tolerance)
