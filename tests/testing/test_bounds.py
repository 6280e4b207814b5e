"""The intervals hold every value that they should, and few others."""

import functools
import itertools
import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Instr, Value
from kernelpy.testing.bounds.accuracy import IEEE, REAL, WEBGPU
from kernelpy.testing.bounds.intervals import contains, exactly, is_anything, is_inexact
from kernelpy.testing.bounds.propagation import propagate
from kernelpy.testing.launch_case import LaunchCase
from kernelpy.testing.parity import bind
from tests.support.values import edge_values, floats, ints

COUNT = 3000
PURE = [op for op in ops.TABLE.values() if op.evaluate is not None and op is not ops.SELECT and not op.partial]
INTERNAL = ops.FENCE, ops.FMA_EXACT, ops.DIV_MODERATE, ops.TO_INTEGER  # no kernel can write these
PURE = [op for op in PURE if op not in INTERNAL]


def results_of(op, dtype):
    if op is ops.CAST:
        return [other for other in (kp.bool, kp.u8, kp.i32, kp.i64, kp.f16, kp.f32, kp.f64) if other is not dtype]
    if op is ops.BITCAST:
        return [dtype.unsigned] if dtype.kind != "u" else []
    return [kp.bool if op.rule is ops.Rule.TEST else dtype]


def sorted_triples(rng, dtype):
    """A low end, a value and a high end: far apart, near each other, or the same."""
    edges = edge_values(dtype)
    centre = np.where(rng.random(COUNT) < 0.5, rng.choice(edges, COUNT), dtype(rng.normal(0, 4, COUNT)))
    near = dtype(centre + rng.normal(0, 1, (3, COUNT)) * 10.0 ** rng.integers(-6, 2, COUNT))
    kind = rng.integers(0, 4, COUNT)
    triples = np.sort(np.select([kind == 0, kind == 1], [centre, rng.choice(edges, (3, COUNT))], near), axis=0)
    return np.where(np.isnan(triples).any(axis=0) | (triples[0] == triples[2]), triples[1], triples)


@pytest.mark.parametrize("accuracy", [IEEE, WEBGPU, REAL], ids=["ieee", "webgpu", "real"])
@pytest.mark.parametrize("dtype", [kp.bool, kp.i8, kp.u32, kp.f16, kp.f32, kp.f64], ids=str)
def test_an_op_on_values_within_intervals_is_within_the_interval_of_the_op(dtype, accuracy):
    rng = np.random.default_rng(0)
    for op in (op for op in PURE if dtype.kind in op.kinds):
        for result in results_of(op, dtype):
            with np.errstate(all="ignore"):
                triples = {Value(dtype): sorted_triples(rng, dtype) for _ in range(op.arity)}
                intervals = {value: triple[::2].astype(np.float64) for value, triple in triples.items()}
                nominal, actual = (evaluate(op, [t[row] for t in triples.values()], result) for row in (0, 1))
                bounds = propagate(Instr(result, op, tuple(triples)), intervals.get, nominal, accuracy)
                is_right = contains(bounds, exactly(actual)[0]) & contains(bounds, exactly(nominal)[0])
            for at in np.flatnonzero(~is_right)[:1]:
                operands = [triple[:, at] for triple in triples.values()]
                pytest.fail(f"{op} of {operands} gives {actual[at]!r}, outside {bounds[:, at]}")
            assert not is_anything(bounds).all()


def bounds_of(body, x, accuracy=WEBGPU, dtype=np.float32, size=1, workgroup=None):
    """Of `out`, when `third` is within a few ULP of `x[i] / 3`."""
    lines = ["def example(x, out):", "i = kp.global_id()", "third = x[i] / 3", *body.split("; ")]
    kernel = kp.kernel_from_source("\n    ".join(lines), workgroup=workgroup)
    with np.errstate(all="ignore"):
        case = LaunchCase(bind(kernel, len(x), (x, np.zeros(size, dtype)), None))
        return case.bounds("out", accuracy)


def test_ieee_arithmetic_has_no_slack_at_all():
    assert not is_inexact(bounds_of("out[0] = math.sqrt(third * 0.1 + 1)", floats(5), IEEE)).any()


def test_the_bound_grows_with_cancellation_and_not_without_it():
    (low,), (high,) = bounds_of("out[0] = third + 1", floats(3))
    assert 0 < high - low < 2e-6
    (low,), (high,) = bounds_of("out[0] = (third + 1e6) - 1e6", floats(3))
    assert 0.1 < high - low < 1


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("out[0] = 5 if third > 1 else 7", 4, [(5, 5)]),
        ("v = 7; if third > 1: v = 5; out[0] = v", 3, [(5, 7)]),
        ("if third > 1: out[0] = 5; out[1] = 6", 3, [(0, 5), (6, 6)]),
        ("if third > 1: return; out[0] = 5", 3, [(0, 5)]),
        ("out[int(third)] = 5", 3, [(0, 5), (0, 5), (0, 0)]),
        ("out[0], out[1] = 3, 5; out[2] = out[int(third)]", 3, [(3, 3), (5, 5), (3, 5)]),
        ("kp.atomic_add(out, int(third), 2)", 3, [(0, 2), (0, 2), (0, 0)]),
        ("k = 0; while k < third: k += 1; out[0] = k; out[1] = 9", 9, [(-math.inf, math.inf), (9, 9)]),
        ("for k in range(int(third)): out[0] += 1; out[1] = 9", 9, [(-math.inf, math.inf), (9, 9)]),
        ("v = third; while v != 1: v *= 1; out[0] = 4", 3, [(4, 4)]),
    ],
)
def test_doubt_spreads_only_to_what_depends_on_it(body, x, expected):
    bounds = bounds_of(body, floats(x), dtype=np.int32, size=len(expected))
    assert list(zip(bounds[0], bounds[-1], strict=True)) == expected


@pytest.mark.parametrize(
    ("body", "is_known"),
    [
        ("kp.atomic_add(out, 0, i)", True),
        ("kp.atomic_max(out, 0, i)", True),
        ("kp.atomic_exchange(out, i, 1)", True),
        ("kp.atomic_exchange(out, 0, i)", False),
        ("kp.atomic_add(out, 0, 1); kp.atomic_max(out, 0, i)", False),
        ("out[0] += i; out[0] -= 2", True),
        ("out[0] *= i + 2", True),
        ("out[0] <<= i", True),
        ("out[0] //= i + 1", True),
        ("out[0] //= i - 7", False),
        ("out[0] %= i + 2", False),
        ("out[x[i] - 1] %= i + 2", True),
        ("out[0] += 1; out[0] *= 2", False),
        ("out[i] = kp.group_scan(i)", True),
    ],
)
def test_only_results_that_depend_on_order_are_unknown(body, is_known):
    bounds = bounds_of(body, ints(1, 2, 3), IEEE, np.int32, size=3, workgroup=3)
    assert is_anything(bounds)[0] != is_known
    assert is_inexact(bounds)[0] != is_known


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("sign", ["+", "-", "*", "/"])
def test_the_bounds_of_float_updates_hold_every_order_and_little_else(dtype, sign):
    x, apply = floats(1.1, -0.7, 3.3, 0.9, 1.7), {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}[sign]
    body = f"if i == 0: out[0] = 1.5; kp.barrier(); out[0] {sign}= x[i]"
    (low,), (high,) = bounds_of(body, x, IEEE, dtype, size=1, workgroup=5)
    results = {
        float(functools.reduce(lambda old, v: dtype(apply(np.float32(old), v)), order, 1.5))
        for order in itertools.permutations(x)
    }
    assert len(results) > 1
    assert low <= min(results) and max(results) <= high < low + 200 * np.finfo(dtype).eps


def test_a_product_that_overflows_in_some_order_is_unknown():
    body = "if i == 0: out[0] = 1; kp.barrier(); out[0] *= x[i]"
    assert is_anything(bounds_of(body, floats(1e30, 1e-30, 1e30), IEEE, np.float32, size=1, workgroup=3))[0]


def test_an_unknown_element_stays_unknown_under_more_updates():
    updates = "; kp.barrier(); ".join(f"out[0] {sign}= x[i]" for sign in "+//")
    bounds = bounds_of(updates, floats(1.1, -0.7, 3.3), IEEE, np.float32, size=1, workgroup=3)
    assert is_anything(bounds)[0]
