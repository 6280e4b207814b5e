"""The type of each expression, read from its `.dtype`."""

import itertools
import math
import operator

import numpy as np
import pytest

import kernelpy as kp
from tests.support.values import DTYPES, FLOATS, INTEGERS, floats, for_dtypes, ints


def types_of(function, *arguments):
    """The dtype of each item of `function(*arguments)` in a kernel."""
    found = []

    class Recorder:
        def __getitem__(self, dtype):
            found.append(dtype)

    record = Recorder()

    @kp.kernel
    def inspect_types(a=0, b=0):
        for value in function(a, b):
            record[value.dtype]

    inspect_types.source("ir", *arguments)
    return found


def promoted(a, b):
    """NumPy's answer, except that nothing becomes wider than 32 bits unless an operand is. None is an error."""
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if {a, b} == {kp.f16, kp.bf16}:
        return kp.f32
    result = np.result_type(a.dtype, b.dtype)
    is_unasked = result.itemsize == 8 and max(a.itemsize, b.itemsize) < 8
    if is_unasked or (result.kind == "f" and a not in FLOATS):
        return None
    return result


@pytest.mark.parametrize(("left", "right"), list(itertools.combinations_with_replacement(DTYPES[1:], 2)), ids=str)
def test_every_pair_of_number_types(left, right):
    def results(a, b):
        return a + b, b * a, a // b, min(b, a), a if kp.global_id() else b, a / b, a < b

    expected, default_float = promoted(left, right), kp.f64 if kp.f64 in (left, right) else kp.f32
    if expected is None:
        with pytest.raises(kp.CompileError, match="Cast"):
            types_of(results, left(1), right(1))
    else:
        quotient = expected if expected in FLOATS else kp.f64 if expected.itemsize == 8 else default_float
        assert types_of(results, left(1), right(1)) == [*[expected] * 5, quotient, kp.bool]


@for_dtypes(*INTEGERS, *FLOATS)
def test_literals_and_bools_take_the_other_type(dtype):
    def results(a, flag):
        return a + 1, 1 - a, a * True, a + flag, max(a, 1), a**2, -a, abs(a), a + 0.5, math.sqrt(a), math.floor(a)

    as_float = dtype if dtype in FLOATS else kp.f64 if dtype.itemsize == 8 else kp.f32
    assert types_of(results, dtype(1), True) == [*[dtype] * 8, as_float, as_float, dtype]


def test_bools_become_integers_only_in_arithmetic():
    results = types_of(lambda a, b: (a + b, -a, a * 2, a / b, a & b, a ^ True, max(a, b), not a), True, False)
    assert results == [kp.i32, kp.i32, kp.i32, kp.f32, *[kp.bool] * 4]


@pytest.mark.parametrize(
    ("other", "expected"),
    [(floats(1), kp.f32), (np.int64([1]), kp.f32), (2.0, kp.f32), (np.zeros(1), kp.f64), (np.float64(1), kp.f64)],
    ids=["f32 array", "i64 array", "Python float", "f64 array", "f64 scalar"],
)
def test_the_default_float_is_f64_only_when_an_argument_is(other, expected):
    def results(a, _):
        i = kp.global_id()
        return a, i / i, i * 0.5, float(i), math.exp(i), 0.5 if i else 1, kp.f32(i) * 0.5

    assert types_of(results, 1.5, other) == [*[expected] * 6, kp.f32]


def test_positions_shapes_and_ints_widen_together_for_a_huge_array():
    def results(n, x):
        return n, kp.global_id(), kp.grid_size(), len(x), x.shape[0], x.size, int(kp.f32(n))

    assert types_of(results, 1, ints(1)) == [kp.i32] * 7
    assert types_of(results, 1, np.broadcast_to(np.uint8(0), 2**31 - 1)) == [kp.i32] * 7
    assert types_of(results, 1, np.broadcast_to(np.uint8(0), (2**16, 2**15))) == [kp.i64] * 7
    assert types_of(results, 2**31, ints(1)) == [kp.i64, *[kp.i32] * 6]
    assert types_of(results, -(2**31), ints(1)) == [kp.i32] * 7


def test_positions_widen_for_a_huge_grid():
    @kp.kernel
    def k(out):
        out[0] = kp.global_id(0)

    assert "i64" not in k.source("ir", ints(0), grid=(2**16, 2**15 - 1))
    assert "i64" in k.source("ir", ints(0), grid=(2**16, 2**15))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(kp.bool, kp.i32), (kp.u8, kp.i32), (kp.i16, kp.i32), (kp.u32, kp.u32), (kp.u64, kp.u64), (kp.bf16, kp.f32)],
    ids=str,
)
def test_a_literal_in_a_join_makes_it_at_least_32_bits(dtype, expected):
    def results(a, n):
        total, typed, last = 0, a, 0
        for _ in range(n):
            total = operator.add(total, a)
            typed = max(typed, a)
            last = a
        return total, last, a if n else 0, typed

    assert types_of(results, dtype(1), 3) == [expected, expected, expected, dtype]


def test_numpy_dtypes_stand_for_ours():
    def results(a, _):
        return np.float16(a), a.astype(np.uint8), a.astype("int16"), kp.local(1, np.dtype("u4"))[0], a + np.int64(1)

    assert types_of(results, 1) == [kp.f16, kp.u8, kp.i16, kp.u32, kp.i64]
    assert np.zeros(1, kp.u16).dtype == np.uint16 == kp.u16
