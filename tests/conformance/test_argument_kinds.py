"""Dataclasses, tuples, None and structured arrays as arguments, and constant tables."""

import dataclasses

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing import check_parity
from tests.support.devices import require
from tests.support.gradients import assert_gradients, blank, values
from tests.support.numpy_threads import assert_as_in_numpy
from tests.support.values import assert_same, counting


@dataclasses.dataclass(frozen=True, slots=True)
class Spring:
    stiffness: float
    rest: float = 1.0

    def force(self, length):
        return self.stiffness * (self.rest - length)

    @property
    def stiffer(self):
        return dataclasses.replace(self, stiffness=2 * self.stiffness)

    def __add__(self, other):
        return Spring(self.stiffness + other.stiffness)


@dataclasses.dataclass
class Model:
    spring: Spring
    lengths: kp.Array[kp.f32, 1]
    weights: kp.Array[kp.f32, 1] | None = None
    kind: str = "linear"


@kp.kernel
def forces(model: Model, pair, out, bias: float | None = None):
    i = kp.global_id()
    spring = model.spring
    for _ in range(i % 3):
        spring = spring.stiffer + Spring(stiffness=1.0)
    assert isinstance(spring, Spring)
    scale, (offsets,) = pair
    force = spring.force(model.lengths[i]) * scale + offsets[i]
    if model.weights is not None:
        force *= model.weights[i]
    out[i] = (force if model.kind == "linear" else -force) + (0 if bias is None else bias)


def expected_forces(model, pair, bias=0):
    stiffness = np.resize([model.spring.stiffness * 2**k + 2**k - 1 for k in range(3)], len(model.lengths))
    force = (stiffness * (1 - model.lengths) * pair[0] + pair[1][0]) * (1 if model.weights is None else model.weights)
    return (force if model.kind == "linear" else -force) + bias


def test_dataclasses_tuples_and_none(device):
    x, out = counting(7, dtype=np.float32), np.zeros(7, np.float32)
    model = Model(Spring(3.0), x)
    for change, bias in [
        ({}, ()),
        ({"spring": Spring(5.0)}, ()),
        ({"weights": x + 1, "kind": "other"}, (0.5,)),
        ({}, ()),
    ]:
        vars(model).update(change)
        forces[7](model, (2.0, (x * x,)), out, *bias, device=device)
        assert out.tolist() == expected_forces(model, (2.0, (x * x,)), *bias).tolist()


def test_their_gradients_are_named_by_field_and_by_position(device):
    x, ones, d_x, d_offsets = counting(3, dtype=np.float32), np.ones(3, np.float32), *np.zeros((2, 3), np.float32)
    d_scale = np.zeros((), np.float32)
    grads = {"out": ones, "model.lengths": d_x, "pair[0]": d_scale, "pair[1][0]": d_offsets}
    kp.vjp(forces)[3](Model(Spring(3.0), x), (2.0, (x + 1,)), 0 * x, grads=grads, device=device)
    assert (d_x.tolist(), d_scale, d_offsets.tolist()) == ([-6, -14, -30], 3 - 15, [1, 1, 1])


def test_the_tools_and_tensors_take_them():
    import tensor as T

    x = counting(3, dtype=np.float32)
    arguments = Model(Spring(3.0), x), (2.0, (x + 1,)), np.zeros(3, np.float32)
    check_parity(forces, 3, arguments, devices=["cpu"], reference=lambda model, pair: expected_forces(model, pair))
    lengths, out = T.asarray(x, device="cpu"), T.zeros(3, device="cpu")
    lengths.requires_grad = True
    forces[3](Model(Spring(3.0), lengths), (2.0, (T.ones(3, device="cpu"),)), out)
    out.sum().backward()
    assert lengths.grad.numpy().tolist() == [-6, -14, -30]


FIELDS = [
    ("alive", "?"),
    ("mass", "f4"),
    ("name", "U3"),
    ("at", "f4", 3),
    ("size", "i2"),
    ("cell", [("row", "u1"), ("column", "i4")]),
    ("stress", "f4", (2, 2)),
]


def particles(count, align, seed=0):
    p = np.zeros(count, np.dtype(FIELDS, align=align)).view(np.recarray)
    for field in (p.alive, p.mass, p.at, p["size"], p.cell.row, p.cell.column, p.stress):
        field[...] = np.random.default_rng(seed := seed + 1).integers(0, 5, field.shape)
    p.name = "abc"
    return p


def moved(i, p, q, one, out):
    p[i].mass += q[i]["mass"] + q["size"][i] + one["mass"] * len(p)
    record = p[i]
    record.at += q[-1 - i].at * record.mass + one["at"]
    record["size"] = record.cell.row + q.cell.column[i]
    p.stress[i, 0] = q[i].stress[:, 1]
    out[i, 0] = q[i] if record.alive else q[0]
    saved = out[i, 0].copy()
    out[i, 0] = p[i]
    out[i, 1:] = saved
    out[i, 2].cell = (i, sum(each["size"] for each in q[:i] if each.alive))


@pytest.mark.parametrize("align", [False, True])
def test_structured_arrays(device, align):
    p, q, out = particles(20, align), particles(20, align, seed=9), particles(60, align).reshape(20, 3)
    assert_as_in_numpy(device, moved, 20, p, q, q[3], out)


@kp.kernel
def drift(p, dt):
    i = kp.global_id()
    p[i].at = kp.vec3(p[i].at) + dt * p[i].mass


def test_a_launch_on_records_is_planned_and_copies_nothing(monkeypatch):
    p = particles(8, align=True).view(np.ndarray)
    expected = p["at"] + 1.5 * p["mass"][:, None]
    drift[8](p, 0.5)
    monkeypatch.setattr(kp.Kernel, "_flattened", None)
    drift[8](p, 0.5)
    drift[8](p[::1], 0.5)
    assert_same(p["at"], expected)


def test_a_field_has_a_gradient(device):
    @kp.kernel
    def energy(p, out):
        i = kp.global_id()
        out[i] = p[i].mass * (p[i].at ** 2).sum()

    p, d_at, ones = particles(4, align=False), np.zeros((4, 3), np.float32), np.ones(4, np.float32)
    kp.vjp(energy)[4](p, 0 * ones, grads={"out": ones, "p.at": d_at}, device=device)
    assert_same(d_at, 2 * p.mass[:, None] * p.at)


def frozen(array):
    array.setflags(write=False)
    return array


@pytest.mark.parametrize("dtypes", [(kp.bool, kp.i8, kp.u16, kp.f16, kp.u32, kp.f32, kp.c64), (kp.i64, kp.f64)])
def test_a_read_only_array_is_a_constant_table(device, dtypes):
    require(device, *dtypes)
    rng = np.random.default_rng(0)
    tables = tuple(frozen((rng.normal(size=(10, 3)) * 99).astype(np.int32).astype(each.dtype).T) for each in dtypes)

    @kp.kernel
    def look_up(outs):
        i = kp.global_id()
        for table, out in zip(tables, outs, strict=True):
            out[i] = table[:, i * 7 % 10 - 4]

    outs = tuple(np.zeros((64, 3), each.dtype) for each in dtypes)
    look_up[64](outs, device=device)
    for table, out in zip(tables, outs, strict=True):
        np.testing.assert_array_equal(out, table.T[np.arange(64) * 7 % 10 - 4])


def test_a_table_is_never_stale_and_its_indices_are_checked(device):
    memory = np.float32([1, 2, 3])
    table = frozen(memory[:])

    @kp.kernel
    def weighted(x, out):
        i = kp.global_id()
        out[i] = x[i] * table[i] + table.sum()

    x, out = kp.asarray(np.float32([1, 1, 1, 1]), device=device), kp.zeros(4, device=device)
    for _ in range(3):
        weighted[3](x, out)
        assert out.numpy()[:3].tolist() == (memory + memory.sum()).tolist()
        memory[1] += 1
    assert_gradients(weighted, 3, device, x=values(3), out=blank(3))
    with pytest.raises(IndexError, match="index 3 is out of range for axis 0 of table"):
        weighted[4](x.numpy(), out.numpy(), device=device)


def test_a_table_is_gathered_by_a_tile_and_checked_by_the_tools():
    squares = frozen(np.arange(8, dtype=np.float32) ** 2)

    @kp.kernel
    def gather(out):
        kp.tile.store(out, 0, squares[7 - kp.tile.columns(8)])

    check_parity(gather, 1, (np.zeros(8, np.float32),), devices=["cpu"], reference=lambda: squares[::-1])


def test_an_attribute_that_is_no_field_is_refused():
    @dataclasses.dataclass
    class Grid:
        cells: int
        width = 1.0

        def __post_init__(self):
            self.width = 1 / self.cells

    with pytest.raises(kp.CompileError, match="width of Grid is no field"):
        kp.kernel_from_source("def k(grid, out): out[0] = grid.width")[1](Grid(4), np.zeros(1))
