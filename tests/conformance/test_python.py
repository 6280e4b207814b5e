"""`k.python`, which runs a kernel's function in CPython and must give what the compiled kernel gives."""

import cmath
import dataclasses
import io
import math
import pdb
import sys
import threading
import traceback

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy import kernel
from tests.support.values import assert_same

X = np.random.default_rng(0).uniform(0.5, 2, (4, 3)).astype(np.float32)
TABLE = np.float32([3, 1, 2])
TABLE.setflags(write=False)


def assert_like_compiled(k, grid, *args, device="cpu"):
    ours, theirs = ([x.copy() if isinstance(x, np.ndarray) else x for x in args] for _ in range(2))
    k.python[grid](*ours)
    k[grid](*theirs, device=device)
    arrays = [triple for triple in zip(ours, theirs, args, strict=True) if isinstance(triple[0], np.ndarray)]
    assert [found.tobytes() for found, _, _ in arrays] == [expected.tobytes() for _, expected, _ in arrays]
    assert any(found.tobytes() != old.tobytes() for found, _, old in arrays)


def test_maths_and_random_numbers_have_the_cpus_bits():
    @kernel
    def compute(x, scale, out):
        i = kp.global_id()
        out[i, 0] = math.sin(x[i, 0] * 1000) * np.exp(x[i, 1]) + x[i, 2] ** scale
        out[i, 1] = kp.random.normal(7, i) + kp.random.uniform(7, i)
        out[i, 2] = 0.1 * i + scale / 3

    assert_like_compiled(compute, 4, X, 0.7, np.zeros_like(X))


def first_or_tenth(x):
    if x > 100:
        return x
    return 0.1


def test_a_variable_has_its_compiled_type_on_every_path():
    @kernel
    def compute(pixels, wide, single, out):
        i = kp.global_id()
        total, time, never, twice = 0, 0.0, 0.1, wide[0, 0]
        for pixel in pixels:
            total += pixel
            time += 0.1
            if i > 9:
                never = single[0, 0]
            if i < 9:
                twice = 0.1
                if i > 9:
                    twice = single[0, 0]
            else:
                twice = wide[0, 0]
        tenths = [first_or_tenth(x[0, 0]) for x in (single, wide, single)]
        out[i] = kp.vec(9)(twice, total, time, never, *tenths, pixels[0] + pixels[1], 0.1 if i else single[0, 0])

    assert_like_compiled(compute, 2, np.uint8([200, 100, 250]), np.float64(X), X, np.zeros((2, 9)), device="reference")


@kernel(workgroup=34)
def cooperate(x, counts, out):
    i, t, row = kp.global_id(), kp.local_id(), kp.shared(34, kp.i32)
    row[t] = x[i]
    kp.barrier()
    counts[0] += kp.group_sum(row[33 - t])
    slot = kp.atomic_add(counts, 1, 1)
    out[i] = kp.group_scan(t) + kp.subgroup_max(x[i]) + kp.subgroup_shuffle(row[t], t + 1) + (slot >= 0)


def test_a_workgroup_cooperates():
    before = threading.active_count()
    arguments = np.arange(68, dtype=np.int32), np.zeros(2, np.int32), np.zeros(68, np.int32)
    assert_like_compiled(cooperate, 68, *arguments, device="reference")
    assert threading.active_count() == before


@dataclasses.dataclass
class Spring:
    stiffness: float
    rest: kp.vec3

    def force(self, at):
        return (self.rest - at) * self.stiffness


def test_vectors_rows_records_and_complex_numbers():
    @kernel
    def compute(spring, bodies, x, z, nothing):
        i = kp.global_id()
        force = spring.force(kp.vec3(x[i]))
        force.y += 1
        for k in range(2):
            force[k] *= TABLE[i % 3]
        old = x[i] * 2
        x[i, 1:] = x[i, :-1]
        a, b, _ = old
        bodies[i].mass += force.x + a * b + np.dot(x[i], old) + sum(old[k] for k in range(i)) + (nothing is None)
        bodies[i].at = kp.solve(kp.mat3(2, 1, 0, 1, 3, 1, 0, 1, 4), force)
        z[i] = cmath.sqrt(z[i] * 1j + i) / z[i].conjugate()

    bodies = np.zeros(4, [("mass", np.float32), ("at", np.float32, 3)])
    assert_like_compiled(compute, 4, Spring(0.3, kp.vec3(1, 2, 3)), bodies, X, np.complex64(X[:, 0] + 2j), None)


def test_tiles():
    @kernel
    def compute(x, out, bins):
        total = kp.tile.zeros((4, 4), kp.i32)
        for start in range(0, len(x), 4):
            block = kp.tile.load(x, (start, kp.global_id()), (4, 4), fill=-1)
            total += block.T @ block
        bins[total % 3] += kp.tile.rows(4)
        kp.tile.atomic_add(out, (0, 0), kp.tile.cumsum(total, 1) - kp.tile.max(total, 0))

    x = np.arange(30, dtype=np.int32).reshape(6, 5)
    assert_like_compiled(compute, 2, x, np.zeros((3, 4), np.int32), np.zeros(3, np.int32), device="reference")


def square(value):
    result = value * value
    return result


@kernel
def sum_squares(x, out):
    i, total = kp.global_id(), 0
    for j in range(x.shape[1]):
        total += square(x[i, j])
    out[i] = total


def test_it_takes_arrays_of_any_device_and_layout(device):
    out = kp.zeros(8, device=device)
    sum_squares.python(kp.asarray(X.T, device=device).T, out=out[::-2], grid=4)
    assert_same(out.numpy()[::-2], X[:, 0] ** 2 + X[:, 1] ** 2 + X[:, 2] ** 2)
    assert not out.numpy()[::2].any()


def test_a_launch_on_tensors_is_taped():
    x, out = T.asarray(X, requires_grad=True), T.zeros(4)
    before = out + 1
    sum_squares.python[4](x, out)
    out.sum().backward()
    assert (x.grad.tolist(), before.tolist()) == ((2 * X).tolist(), [1] * 4)


def test_each_line_runs_once_in_a_frame_of_its_function():
    seen = []

    def trace(frame, event, _):
        if frame.f_code.co_filename != __file__:
            return None
        if event == "line":
            seen.append(
                (frame.f_back.f_code.co_name, frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno)
            )
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        sum_squares.python[1](X[:, :2], np.zeros(1, np.float32))
    finally:
        sys.settrace(outer)
    assert [line for _, name, line in seen if name == "sum_squares"] == [2, 3, 4, 3, 4, 3, 5]
    assert [step for step in seen if step[1] == "square"] == [("sum_squares", "square", line) for line in (1, 2)] * 2


def debugger(*commands):
    return pdb.Pdb(stdin=io.StringIO("\n".join([*commands, ""])), stdout=io.StringIO(), nosigint=True, readrc=False)


def test_pdb_stops_at_a_breakpoint_and_evaluates(monkeypatch):
    @kernel(workgroup=3)
    def stops(x, out):
        i, v = kp.global_id(), kp.vec2(1, 2)
        kp.barrier()
        if i == 2:
            breakpoint()
        out[i] = x[i] * v.y

    prompt = debugger("p i, x[i] / 3, v, x[1:], sorted(locals())", "p 'yes' if i == 2 else 'no'", "!x[i] = 50", "c")
    monkeypatch.setattr(sys, "breakpointhook", lambda: prompt.set_trace(sys._getframe(1)))
    stops.python[3](np.float32([1, 2, 4]), out := np.zeros(3, np.float32))
    shown = prompt.stdout.getvalue()
    assert "(2, 1.3333334, vec2(1, 2), array([2., 4.], dtype=float32), ['i', 'out', 'v', 'x'])" in shown
    assert "'yes'" in shown
    assert out.tolist() == [2, 4, 100]
    with pytest.raises(kp.CompileError, match=r"launch it as kernel\.python"):
        stops[3](out, out)


def test_other_python_gets_plain_numbers(capsys):
    seen, by_thread = [], {}

    @kernel
    def spies(x):
        i = kp.global_id()
        seen.append((i, x[i, 0], float(x[i, 1])))
        by_thread[i] = np.median(x[i])
        try:
            x[i, 5] = 0
        except IndexError:
            print(i, x[i, 0], f"{x[i, 0]:.2f}", x[i, :1])

    spies.python[2](np.float32([[0.1, 2, 3], [4, 5, 6]]))
    assert seen == [(0, np.float32(0.1), 2), (1, 4, 5)]
    assert (type(seen[0][0]), type(seen[0][1]), by_thread) == (int, np.float32, {0: 2, 1: 5})
    assert capsys.readouterr().out == "0 0.1 0.10 [0.1]\n1 4.0 4.00 [4.]\n"


def next_of(x, at):
    return x[at + 1]


@pytest.mark.parametrize("workgroup", [None, 4])
def test_an_error_has_the_kernels_frames_and_their_variables(workgroup):
    @kernel
    def overruns(x, waits: kp.Const):
        if waits:
            kp.barrier()
        x[kp.global_id()] = next_of(x, kp.global_id())

    before = threading.active_count()
    with pytest.raises(IndexError, match="index 3 is out of range for axis 0 of x") as caught:
        overruns.python[4](np.int32([5, 6, 7]), bool(workgroup), workgroup=workgroup)
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
    assert [frame.f_code.co_name for frame in frames[-2:]] == ["overruns", "next_of"]
    assert repr(frames[-1].f_locals) == "{'x': array([6, 7, 7], dtype=int32), 'at': 2}"
    assert caught.value.__notes__ == ["in thread 2 of kernel overruns"]
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("if i: kp.barrier()", kp.CompileError, "skip this kp.barrier"),
        ("if i < 2: kp.barrier()", kp.CompileError, "skip this kp.barrier"),
        ("kp.barrier() if i else kp.group_sum(i)", kp.CompileError, "skip this"),
        ("out[i] = 0.5 * i", kp.CompileError, "needs a cast"),
        ("out[i] = 1 // i", ZeroDivisionError, "in kernel wrong"),
        ("out[i] = (i + 2) ** 40", OverflowError, "out of range for out"),
        ("assert i < 2", AssertionError, "assert i < 2"),
        ("fixed[i] = 1", ValueError, "writes fixed"),
    ],
)
def test_mistakes_are_errors(line, error, message):
    wrong = kp.kernel_from_source(f"def wrong(out, fixed):\n    i = kp.global_id()\n    {line}", workgroup=3)
    with pytest.raises(error, match=message):
        wrong.python[3](np.zeros(3, np.int32), TABLE)
