"""Augmented assignments to elements that many threads share, and the read and store that would lose updates."""

from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.atomics import atomics_of, in_both_memories, mostly_slow, on_cells
from tests.support.devices import require
from tests.support.launchers import warm_up
from tests.support.values import (
    DTYPES,
    assert_floats,
    assert_same,
    counting,
    edge_values,
    floats,
    for_dtypes,
    ints,
    random_bits,
    small_numbers,
)

# The dtypes of an array and of the right side.
QUICK = [(kp.f32, kp.f32), (kp.f16, kp.f32), (kp.u8, kp.i32)]
SLOW = [(dtype, dtype) for dtype in DTYPES if dtype is not kp.f32]
SLOW += [(kp.f32, kp.f64), (kp.bf16, kp.i32), (kp.i32, kp.i8), (kp.i32, kp.i64), (kp.bool, kp.i32)]


def test_a_total_and_a_histogram(device):
    @kp.kernel
    def tally(x, total, counts):
        value = x[kp.global_id()]
        total[0] += value
        counts[value] += 1

    x, total, counts = small_numbers(20_003, below=7), floats(0), np.zeros(7, np.int32)
    tally[len(x)](x, total, counts, device=device)
    assert (total.item(), counts.tolist()) == (x.sum(), np.bincount(x).tolist())


@kp.kernel
def every_operator(cells, values, at, is_gathered: kp.Const):
    i = kp.global_id()
    j, v = at[i] if is_gathered else i, values[i]
    cells[0, j] += v
    cells[1, j] -= v
    cells[2, j] *= v
    divisor = v | True if values.dtype == kp.bool else v  # two bools divide as Python's do
    cells[3, j] //= divisor
    cells[4, j] %= divisor
    cells[5, j] **= v
    cells[6, j] **= 2
    if cells.dtype in (kp.f16, kp.bf16, kp.f32, kp.f64):
        cells[7, j] /= v
    else:
        cells[7, j] &= v
        cells[8, j] |= v
        cells[9, j] ^= v
        cells[10, j] <<= v
        cells[11, j] >>= v


@pytest.mark.parametrize(
    ("dtype", "other"), [*QUICK, *(pytest.param(*pair, marks=pytest.mark.slow) for pair in SLOW)], ids=str
)
def test_an_atomic_update_promotes_and_rounds_as_a_private_one(device, dtype, other):
    require(device, other)
    old, values = (edge_values(each, subnormals=device.family != "webgpu") for each in (dtype, other))
    old, values = np.repeat(old, len(values)), np.tile(values, len(old))
    private, atomic = np.tile(old, (2, 12, 1))
    with atomics_of(device, dtype):
        for cells, is_gathered in ((atomic, True), (private, False)):
            every_operator[len(old)](cells, values, counting(len(old)), is_gathered, device=device)
        assert_floats(device, atomic, private) if dtype.is_float else assert_same(atomic, private)


def test_an_atomic_division_by_false_raises(device):
    @kp.kernel
    def divide(x, at, by):
        x[at[kp.global_id()]] //= by[kp.global_id()]

    with pytest.raises(ZeroDivisionError, match="in kernel divide"):
        divide[2](np.ones(2, bool), ints(1, 1), np.array([True, False]), device=device)


@in_both_memories
@for_dtypes(*mostly_slow(DTYPES, quick=(kp.bool, kp.i16, kp.bf16, kp.u32)))
def test_no_update_is_lost(device, dtype, is_shared):
    """Neighbouring elements are updated too, since narrow ones share a word."""

    def work(t, cells, values, old):
        j, v = t % 5, values[t]
        cells[0, j] += v
        cells[1, j] *= old[t]
        if dtype is not kp.bool:
            cells[2, j] -= v
        if dtype.is_float:
            cells[3, j] /= old[t]
        else:
            cells[3, j] ^= v
            cells[4, j] |= v & (t % 32 == 7)
            cells[5, j] &= old[t]
            cells[6, j] <<= t < 10
            cells[7, j] >>= t < 10

    if dtype.is_float:
        values, factors = small_numbers(200, dtype, 3), np.resize([2, -1, 1, 0.5, 1, 1, 1], 200).astype(dtype)
    elif dtype is kp.bool:
        values, factors = np.arange(200) % 31 == 7, np.arange(200) != 111
    else:
        values, factors = random_bits(200, dtype), ~(small_numbers(200, dtype, 3) * dtype(2))
    cells = np.resize([0, 1, 1] if dtype is kp.bool else [3, 5, 100], (8, 5)).astype(dtype)
    expected = cells.astype(np.int32 if dtype is kp.bool else dtype)
    for t in np.arange(200):
        with np.errstate(over="ignore"):
            work(int(t), expected, values, factors)
        expected[:] = expected.astype(dtype)
    with atomics_of(device, dtype):
        on_cells[200](work, cells.shape if is_shared else None, cells, values, factors, device=device)
        assert_same(cells, expected.astype(dtype))


@for_dtypes(kp.bool, kp.u8, kp.i16, kp.f16, kp.f32)
def test_many_workgroups_update_a_strided_view(device, dtype):
    @kp.kernel
    def flip(x, at):
        j = at[kp.global_id()]
        if x.dtype == kp.bool:
            x[j] ^= True
        else:
            x[j] *= -1 if x.dtype != kp.u8 else 255

    at, whole = small_numbers(3001, below=5), kp.asarray(np.ones(11, dtype), device=device)
    flip[len(at)](whole[9::-2], kp.asarray(at, device=device))
    expected = np.ones(11, dtype)
    expected[9::-2] = np.where(np.bincount(at) % 2, 0 if dtype is kp.bool else -1, 1).astype(dtype)
    assert_same(whole.numpy(), expected)


def test_a_bool_may_be_any_byte(device):
    @kp.kernel
    def flip(x):
        x[kp.global_id() % 4] ^= True

    x = np.uint8([0, 1, 2, 255])
    flip[12](x.view(bool), device=device)
    assert (x != 0).tolist() == [True, False, False, False]


def test_the_atomic_functions_point_a_bool_to_the_operators():
    with pytest.raises(kp.CompileError, match=r"(?s)does not take bool.*x\[i\] \|= v"):
        kp.kernel_from_source("def mark(x): kp.atomic_or(x, 0, True)")[1](np.zeros(1, bool))


def test_a_row_takes_a_vector(device):
    @kp.kernel
    def push(forces, scales, at):
        j = at[kp.global_id()]
        forces[j] += kp.vec3(1, j, -2)
        scales[j] *= kp.vec2(1, -1)

    at, forces, scales = small_numbers(1001, below=4), np.zeros((4, 3), np.float32), np.ones((4, 2), np.float32)
    push[len(at)](forces, scales, at, device=device)
    assert forces.tolist() == [[n, n * j, -2 * n] for j, n in enumerate(np.bincount(at))]
    assert scales.tolist() == [[1, (-1) ** n] for n in np.bincount(at)]


def test_a_tile_of_indices_may_repeat(device):
    @kp.kernel
    def tally(x, counts, signs, total):
        values = tile.load(x, kp.global_id() * 16, 16)
        counts[values] += 1
        signs[values] *= -1
        total[0] += tile.sum(values, 1)
        total[1] -= 1

    x, counts, signs = small_numbers(160, below=5), np.zeros(5, np.int32), np.ones(5, np.int32)
    tally[10](x, counts, signs, total := ints(0, 0), device=device)
    assert total.tolist() == [x.sum(), -10]
    assert (counts.tolist(), signs.tolist()) == (np.bincount(x).tolist(), ((-1) ** np.bincount(x)).tolist())


def test_the_element_is_read_before_the_right_side_as_in_python(device):
    def bump(x, j):
        x[j] += 1
        x[j] *= 2
        return 100

    def body(i, x, at):
        x[at[i]] += bump(x, at[i] + i % 2)

    at, x, expected = counting(20) * 2, counting(40), counting(40)
    kp.kernel(lambda x, at: body(kp.global_id(), x, at))[20](x, at, device=device)
    for i in range(20):
        body(i, expected, at)
    assert_same(x, expected)


class Percent(NamedTuple):
    amount: float

    def __radd__(self, other):
        return other + other * self.amount / 100

    def __rsub__(self, other):
        return other - self.amount if other > 0 else other


def test_the_operator_of_a_struct_is_atomic_or_refused(device):
    @kp.kernel
    def grow(x, shrinks: kp.Const):
        if shrinks:
            x[0] -= Percent(1.0)
        x[0] += Percent(100.0)

    x = floats(1)
    grow[10](x, False, device=device)
    assert x.item() == pytest.approx(1024)
    with pytest.raises(kp.CompileError, match="cannot be atomic: its operator is more than arithmetic"):
        grow[10](x, True, device=device)


def racy(body, workgroup=None):
    header = "def racy(x, out, n):\n    i = kp.global_id(-1)\n"
    return kp.kernel_from_source(header + "".join(f"    {line}\n" for line in body.split("; ")), workgroup=workgroup)


@pytest.mark.parametrize(
    ("body", "grid", "workgroup", "message"),
    [
        ("out[0] = max(out[0], x[i])", 8, None, r"(?s)threads 0 and 1 .*out\[0\] = max.*kp.atomic_max\(out, "),
        ("out[0] = min(x[i], out[0])", 2, None, r"kp.atomic_min\(out, "),
        ("out[0] = out[0] + x[i]", 8, None, r"kp.atomic_add\(out, index, value\) or out\[index\] \+= value"),
        ("out[n] = out[n] * x[i]", 8, None, r"with out\[index\] \*= value"),
        ("old = out[0]; out[0] = old * old + x[i]", 8, None, "kp.atomic_cas"),
        ("if i < n: out[0] = out[0] + 1", 8, None, "threads 0 and 1"),
        ("if i >= len(x): return; out[0] = out[0] + 1", 8, None, "threads 0 and 1"),
        ("for k in range(n): out[k] = out[k] + x[i]", 8, None, "threads 0 and 1"),
        ("out[i % 4] = out[i % 4] + 1", 8, None, "threads 0 and 4"),
        ("out[i] = out[i] + 1", (2, 8), None, r"threads \(0, 0\) and \(1, 0\)"),
        ("if kp.local_id() == 0: out[0] = out[0] + 1", 8, 4, "threads 0 and 4"),
        ("s = kp.shared(1, kp.f32); s[0] = s[0] + 1; out[i] = s[0]", 4, 4, "element of s"),
    ],
)
def test_a_read_and_a_store_that_would_lose_updates_are_refused(device, body, grid, workgroup, message):
    out = np.zeros(8, np.float32)
    with pytest.raises(kp.CompileError, match=message):
        racy(body, workgroup)[grid](np.ones(8, np.float32), out, 2, device=device)
    assert not out.any()


@pytest.mark.parametrize(
    ("body", "grid", "workgroup", "n", "total"),
    [
        ("out[0] = out[0] + 1", 1, None, 2, 1),
        ("out[i] = out[i] + 1", (1, 8), None, 2, 8),
        ("if i < n: out[0] = out[0] + 1", 8, None, 1, 1),
        ("if i == n: out[0] = out[0] + 1", 8, None, 1, 1),
        ("if x[i] == 3: out[0] = out[0] + 1", 8, None, 1, 1),
        ("for k in range(n): out[k] = out[k] + 1", 8, None, 0, 0),
        ("for k in range(i, 8, 4): out[k] = out[k] + 1", 4, None, 0, 8),
        ("out[i % 4] = out[i % 4] + 1", 4, None, 2, 4),
        ("if kp.local_id() == 0: out[0] = out[0] + 1", 4, 4, 2, 1),
    ],
)
def test_a_launch_in_which_one_thread_has_the_element_runs(device, body, grid, workgroup, n, total):
    out = np.zeros(8, np.float32)
    racy(body, workgroup)[grid](counting(8), out, n, device=device)
    assert out.sum() == total


def test_the_fast_paths_refuse_it_too():
    kernel, x, out = racy("out[0] = out[0] + x[i]"), np.ones(8, np.float32), floats(0)
    warm_up(kernel, 1, x, out, 0)
    before = out.item()
    with pytest.raises(kp.CompileError, match="an update would be lost"):
        kernel[2](x, out, 0)
    assert out.item() == before


def test_a_race_that_depends_on_the_data_is_for_the_reference_device_to_find():
    with pytest.raises(kp.RaceError, match=r"race on out\[0\]"):
        racy("out[x[i]] = out[x[i]] + 1")[2](ints(0, 0), floats(0), 0, device="reference")
    with pytest.raises(kp.RaceError, match=r"read-write race on out\[0\]"):
        racy("out[0] += 1; x[i] = out[0]")[2](floats(0, 0), floats(0), 0, device="reference")
