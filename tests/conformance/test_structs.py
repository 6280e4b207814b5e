"""`NamedTuple` structs, as values and as arguments."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import kernelpy as kp
from kernelpy.testing import ParityError, array, check_parity, fuzz
from tests.support.running import assert_as_in_python, combinations
from tests.support.values import assert_same, counting


class Complex(NamedTuple):
    re: int
    im: int = 0

    def __add__(self, other):
        return Complex(self.re + other.re, self.im + other.im)

    def __mul__(self, other):
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __rmul__(self, factor):
        return Complex(factor * self.re, factor * self.im)

    def __neg__(self):
        return -1 * self

    @property
    def size(self):
        return abs(self.re) + abs(self.im)

    def conjugate(self):
        return self._replace(im=-self.im)

    @classmethod
    def diagonal(cls, x):
        return cls(x, x)


class Orbit(NamedTuple):
    point: Complex
    steps: int
    reach: kp.vec2


def escape(c):
    orbit = Orbit(Complex(0), steps=0, reach=kp.vec2(0))
    while orbit.steps < 4:
        z = orbit.point * orbit.point + c
        if z.size > 20:
            return orbit._replace(point=-z.conjugate())
        orbit = Orbit(z, orbit.steps + 1, kp.max(orbit.reach, kp.vec2(*z)))
    return orbit


def test_structs_are_made_carried_and_returned_as_in_python(device):
    def function(a, b):
        (re, im), steps, reach = orbit = escape(Complex(a, b))
        other = (Complex.diagonal(a), Complex._make((b, 1)))[a % 2]
        other += 3 * other
        return re, im, steps, reach.x, orbit[2].y, other.im, orbit.point == other, isinstance(other, Complex)

    assert_as_in_python(device, function, *combinations(range(-2, 3), range(-2, 3)))


class World(NamedTuple):
    gravity: kp.vec3
    turn: kp.mat3
    dt: kp.f32
    substeps: kp.Const = 1


class Bodies(NamedTuple):
    position: "kp.Array[kp.f32, 2]"
    velocity: kp.Array
    world: World

    def advance(self, i):
        for _ in (None,) * self.world.substeps:
            self.position[i] += self.world.dt * (self.world.turn @ kp.vec3(self.velocity[i]) + self.world.gravity)


@kp.kernel
def step(bodies: Bodies, push: kp.vec3 = kp.vec3(0.0)):  # noqa: B008
    bodies.advance(kp.global_id())
    bodies.position[kp.global_id()] += push


def some_bodies(dt=0.5, substeps=1):
    world = World(kp.vec3(0, -8, 0), kp.mat3(counting(3, 3, dtype=np.float32)), dt, substeps)
    return Bodies(np.ones((5, 3), np.float32), counting(5, 3, dtype=np.float32), world)


def stepped(bodies):
    world, gravity = bodies.world, np.array(bodies.world.gravity, np.float32)
    return bodies.position + world.substeps * world.dt * (bodies.velocity @ np.array(world.turn).T + gravity)


def test_a_struct_argument_holds_arrays_numbers_vectors_constants_and_structs(device):
    for dt, substeps in [(0.5, 1), (2, 1), (0.25, 1), (0.25, 2)]:
        bodies = some_bodies(dt, substeps)
        resident = Bodies(*(kp.asarray(x, device=device) for x in bodies[:2]), bodies.world)
        expected = stepped(bodies)
        step[5](resident)
        step[5](bodies, kp.vec3(1.0, 2.0, dt), device=device)
        assert_same(resident.position, expected)
        assert_same(bodies.position, expected + np.array([1, 2, dt], np.float32))


def test_the_same_method_runs_in_plain_python():
    bodies = some_bodies()
    expected = stepped(bodies)
    for i in range(5):
        bodies.advance(i)
    assert_same(bodies.position, expected)


def test_a_repeated_launch_takes_the_shortcut(monkeypatch):
    step[5](some_bodies())
    monkeypatch.setattr(kp.Kernel, "_flattened", None)
    bodies = some_bodies(0.25)
    expected = stepped(bodies)
    step[5](bodies)
    assert_same(bodies.position, expected)


def test_one_kernel_takes_fields_of_changing_structure():
    class Box(NamedTuple):
        item: object

    @kp.kernel
    def total(out, *boxes):
        out[0] = sum(sum(box.item) if isinstance(box.item, kp.Vector) else box.item for box in boxes)

    out = np.zeros(1, np.int32)
    for boxes, expected in [((1,), 1), ((kp.vec2(1, 2),), 3), ((kp.vec3(2), 4), 10), ((5, kp.vec2(1)), 7)] * 2:
        total[1](out, *map(Box, boxes))
        assert out[0] == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda b: b._replace(position=b.position[0]), TypeError, "bodies.position of kernel step: expected a 2-D"),
        (lambda b: b._replace(world=b.world._replace(dt="1")), TypeError, r"argument bodies\.world\.dt of"),
        (lambda b: b._replace(world=b.world._replace(gravity=kp.vec2())), TypeError, "gravity .* vec3, but got vec2"),
        (lambda b: b._replace(world=1.0), TypeError, "bodies.world of kernel step: expected World"),
        (lambda b: b.world, TypeError, "expected Bodies, but got World"),
        (lambda b: b._replace(velocity=b.position[::-1]), ValueError, "writes bodies.position, which overlaps bodies."),
        (lambda b: b._replace(velocity=b.velocity[:4]), IndexError, "axis 0 of bodies.velocity"),
    ],
)
def test_errors_name_the_field(change, error, message):
    step[5](some_bodies())
    with pytest.raises(error, match=message):
        step[5](change(some_bodies()))


def test_a_struct_prints_as_in_python(device, capsys):
    @kp.kernel
    def kernel(orbit):
        print(orbit)

    orbit = Orbit(Complex(1, 2), 3, kp.vec2(4, 5))
    kernel[1](orbit, device=device)
    device.synchronize()
    assert capsys.readouterr().out == f"{orbit}\n"


def test_the_parity_tools_take_structs(device):
    assert check_parity(step, 5, (some_bodies(),), devices=device, reference=stepped)["reference="] == 15
    rows = array(kp.f32, "n, 3", st.integers(-9, 9))
    described = some_bodies()._replace(position=rows, velocity=rows)
    assert fuzz(step, grid="n", args=(described,), devices=device, reference=stepped, sizes={"n": [3]}, max_examples=2)


def test_gradients_of_struct_arguments_are_checked():
    def kernel(bodies, out):
        out[kp.global_id()] = bodies.world.turn @ kp.cross(
            kp.vec3(bodies.velocity[kp.global_id()]), bodies.world.gravity
        )

    arguments = some_bodies(), np.zeros((5, 3), np.float32)
    assert all(check_parity(kp.kernel(kernel), 5, arguments, devices="cpu", gradients=True).values())


def test_a_parity_failure_names_the_field_and_can_be_repeated():
    with pytest.raises(ParityError, match=r"bodies\.position\[0, 0\]") as caught:
        check_parity(step, 5, (some_bodies(),), devices="cpu", reference=lambda bodies: bodies.position)
    with pytest.raises(ParityError, match=r"bodies\.position\[0, 0\]"):
        exec(str(caught.value).partition("To reproduce:")[2], {})


def test_a_tuned_kernel_takes_structs():
    def expected(bodies, push):
        bodies.position[...] = stepped(bodies)

    tuned, bodies = kp.autotune(workgroup=[1, 5], expected=expected)(step), some_bodies()
    result = stepped(bodies)
    tuned[5](bodies)
    assert_same(bodies.position, result)


class Springs(NamedTuple):
    ends: kp.Array
    shapes: kp.Array
    pull: kp.vec3


class State(NamedTuple):
    at: kp.vec3
    work: float


def work_of(springs, i):
    shape, state = kp.mat3(springs.shapes[i]), State(kp.vec3(springs.ends[i]), 0.0)
    for step in range(2 + i % 2):
        force = kp.inverse(shape) @ kp.cross(kp.normalize(state.at), springs.pull)
        if force[step] > 0:
            state = state._replace(work=state.work + kp.dot(force, state.at) * kp.trace(shape))
        state = state._replace(at=state.at + kp.tanh(force))
    return state.work * state.at + kp.determinant(kp.outer(state.at.xy, state.at.zx) + kp.mat2.identity())


@kp.kernel
def stretch(springs, out, total):
    i = kp.global_id()
    out[i] = v = work_of(springs, i)
    kp.atomic_add(total, (), v)


def test_gradients_flow_through_vectors_matrices_and_structs(device):
    random = np.random.default_rng(0).standard_normal
    inputs, d_out, d_total = [random((4, 3)), random((4, 3, 3)) + 4 * np.eye(3), random(3)], random((4, 3)), random(3)

    def loss():
        return sum(work_of(Springs(*inputs[:2], kp.vec3(inputs[2])), i) @ (d_out[i] + d_total) for i in range(4))

    def slope(x, index, step=1e-6):
        middle, sides = x[index], []
        for x[index] in (middle + step, middle - step, middle):
            sides.append(loss())
        return (sides[0] - sides[1]) / (2 * step)

    ends, shapes, pull, d_out, d_total = (x.astype(np.float32) for x in (*inputs, d_out, d_total))
    grads = {"springs.ends": 0 * ends, "springs.shapes": 0 * shapes, "springs.pull.y": np.zeros((), np.float32)}
    for _ in range(2):  # they add up
        arguments = Springs(ends, shapes, kp.vec3(pull)), 0 * d_out, 0 * d_total
        kp.vjp(stretch)[4](*arguments, grads=grads | {"out": d_out, "total": d_total}, device=device)
    expected = [np.reshape([slope(x, index) for index in np.ndindex(x.shape)], x.shape) for x in inputs]
    for actual, slopes in zip(grads.values(), [*expected[:2], expected[2][1]], strict=True):
        assert np.all(slopes)
        np.testing.assert_allclose(actual / 2, slopes, rtol=1e-3, atol=1e-4)
    with pytest.raises(TypeError, match="name each field"):
        kp.vjp(stretch)[4](*arguments, grads={"springs": arguments[0], "out": d_out}, device=device)
