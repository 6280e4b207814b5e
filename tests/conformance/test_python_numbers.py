"""Numbers whose width the compiler chose give Python's value, or an error."""

import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel, tile
from tests.support.adapters import without_64_bits
from tests.support.devices import only_on, require
from tests.support.running import tabulate
from tests.support.values import assert_same, floats, ints

MAX, MIN = 2**31 - 1, -(2**31)


@kernel
def _words(function: kp.Const, a, b, out):
    i = kp.global_id()
    for row, value in enumerate(function(i, a, b)):
        out[row, i, 0], out[row, i, 1] = kp.u32(value), kp.u32(value >> 32)


def results(device, function, a, b, threads):
    """Each result of `function(i, a, b)` in each thread, as Python's integers."""
    out = np.zeros((len(function(0, a, b)), threads, 2), np.uint32)
    _words[threads](function, a, b, out, device=device)
    return [tuple(row) for row in out.view(np.int64)[..., 0].T.tolist()]


def adapters(device):
    return [device, without_64_bits(device)] if device.family == "webgpu" else [device]


def arithmetic(i, a, b):
    big = (i - 20) * a
    return (
        *(big, big + b, b - big, -big, abs(big), ~big, big * 3, big // b, big % b, -big // 7, b // (big | 1)),
        *(
            big & b,
            big | b,
            big ^ (b << 20),
            a << i % 30,
            big >> i,
            min(big, b),
            max(big, b),
            int(big < b),
            (i - 9) ** 7,
        ),
        *(i * 2654435761 % 2**32, big if i % 2 else b, (a, b, big)[i % 3], sum(divmod(big, 1000))),
    )


@pytest.mark.parametrize(("a", "b"), [(3, 5), (MAX, 1), (MIN, -1), (-123_456_789, MIN), (1_000_000_007, 65_537)])
def test_arithmetic_gives_pythons_value(device, a, b):
    for each in adapters(device):
        assert results(each, arithmetic, a, b, 70) == [arithmetic(i, a, b) for i in range(70)]


def loops(i, a, b):
    total, count, state = 0, 0, 1
    for k in range(i * a, i * a + 40, 3):
        total += k
    for k in range(b * 5000 + i, b * 5000, -7):
        count += k % 11
    for _ in range(i):
        state = state * 48271 % 2147483647
    return total, count, state


@pytest.mark.parametrize(("a", "b"), [(3, 5), (MAX, MAX), (MIN, -(10**9))])
def test_counters_and_variables_of_loops_give_pythons_value(device, a, b):
    for each in adapters(device):
        assert results(each, loops, a, b, 40) == [loops(i, a, b) for i in range(40)]


@pytest.mark.parametrize("checked", [True, False])
def test_resampling_is_right_at_every_size_in_any_order(device, checked):
    @kernel(checked=checked)
    def resample(x, out):
        i = kp.global_id()
        out[i] = x[i * len(x) // len(out)]

    for each in adapters(device):
        for size, count in [(100, 50), (100, 50), (100_000, 50_000), (46_341, 46_342), (46_341, 46_341), (7, 3)] * 2:
            x, out = kp.asarray(np.arange(size, dtype="f4"), device=each), kp.zeros(count, kp.f32, each)
            resample[count](x, out)
            assert_same(out.numpy(), (np.arange(count) * size // count).astype("f4"))


def test_a_large_integer_becomes_the_float_that_python_gives(device):
    @kernel
    def inverse_squares(n, m, out):
        i = kp.global_id()
        out[i] = n * m if i == 0 else 1 / (i * i)

    for each in adapters(device):
        out = np.zeros(100_000, "f4")
        inverse_squares[len(out)](100_000, -100_000, out, device=each)
        assert out[0] == -1e10
        np.testing.assert_allclose(out[1:], 1 / np.arange(1, len(out)) ** 2, rtol=1e-6)


def test_sums_of_narrow_elements_and_over_workgroups_do_not_wrap(device):
    @kernel(workgroup=64)
    def totals(x, scale, out):
        total = 0
        for k in range(len(x)):
            total += x[k] * scale
        everyone = kp.group_sum(kp.local_id() * scale * 1000)
        if kp.local_id() == 0:
            out[0], out[1] = total % 1_000_003, everyone % 1_000_003

    for each in adapters(device):
        out = np.zeros(2, "i4")
        totals[64](np.full(5000, 255, "u1"), 2000, out, device=each)
        assert out.tolist() == [5000 * 255 * 2000 % 1_000_003, 2016 * 2_000_000 % 1_000_003]


def test_tiles_of_positions_do_not_wrap(device):
    @kernel
    def spread(scale, out):
        products = tile.rows(8) * scale * tile.columns(16)
        tile.store(out, (0, 0), (products + tile.sum(products, axis=1)) % 1009)

    out, products = np.zeros((8, 16), "i4"), np.outer(np.arange(8), np.arange(16)) * 10**9
    spread[1](10**9, out, device=device)
    assert out.tolist() == ((products + products.sum(1, keepdims=True)) % 1009).tolist()


def test_elements_made_python_integers_do_not_wrap(device):
    a, b = ints(MAX, MIN, MIN, 5), ints(MAX, MIN, -1, -7)

    def function(a, b):
        return (int(a) + int(b)) // 2, int(a) * int(b) % 1001, int(a) // int(b) // 2, int(int(a) * 4 > b)

    for each in adapters(device):
        assert tabulate(each, function, 4, kp.i32, a, b).T.tolist() == [
            list(function(x, y)) for x, y in zip(a.tolist(), b.tolist(), strict=True)
        ]


def test_counters_of_an_unsigned_range_can_go_below_zero(device):
    def function(n):
        lowest = 5
        for k in range(n):
            lowest = min(lowest, int(k - 2))
        return (lowest,)

    assert tabulate(device, function, 1, kp.i32, np.uint32([0, 3])).tolist() == [[5, -2]]


def hash_that_counts_on_wrapping(a):
    h = 17
    for k in range(20):
        h = h * 31 + k
    return (h & 255,)


def count_past_the_top(a):
    k = int(a)
    while k > 0:
        k += 1
    return (k,)


OVERFLOWS = {
    "a variable without a bound": hash_that_counts_on_wrapping,
    "a count": count_past_the_top,
    "a product": lambda a: (int(a) * int(a) * int(a) % 7,),
    "a sum": lambda a: ((int(a) * int(a) * 2 + int(a) * int(a)) % 7,),
    "a difference": lambda a: ((int(a) * int(a) * -2 - int(a) * int(a)) % 7,),
    "a shift": lambda a: ((int(a) << 33) % 7,),
    "a power": lambda a: (3 ** (int(a) % 7 + 40) % 7,),
    "a negation": lambda a: (-((int(a) // int(a) * -1) << 63) % 7,),
    "a store": lambda a: (int(a) * 2,),
    "an operand of an i32": lambda a: (a + int(a) * 2,),
    "a join with an i32": lambda a: (int(a) * 2 if a > 0 else a,),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_does_not_fit_is_an_overflow_error_that_says_how_to_wrap(device, name):
    for each in adapters(device):
        with pytest.raises(OverflowError, match=r"(?s)as a hash does, cast.*\.py\", line"):
            tabulate(each, OVERFLOWS[name], 1, kp.i32, ints(MAX - 2))


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda i, n: 7 // n, 0, ZeroDivisionError),
        (lambda i, n: 7 % (i - n), 2, ZeroDivisionError),
        (lambda i, n: int(7 / n), 0, ZeroDivisionError),
        (lambda i, n: 1 << n - i, 2, ValueError),
        (lambda i, n: 99 >> n, -1, ValueError),
        (lambda i, n: 10 ** (n - i), 2, ValueError),
        (lambda i, n: n * n * n % 7, MAX, OverflowError),
    ],
)
def test_what_has_no_integer_value_raises(device, function, bad, error, checked):
    @kernel(checked=checked)
    def compute(n, out):
        out[kp.global_id()] = function(kp.global_id(), n)

    out = np.zeros(4, "i4")
    compute[4](5, out, device=device)
    assert out.tolist() == [function(i, 5) for i in range(4)]
    with pytest.raises(error, match="in kernel compute"):
        compute[4](bad, out, device=device)


def quotients(i, a, b):
    n = a + i
    return *(int(f(n / b)) for f in (math.floor, math.ceil, math.trunc)), int(n * i / 70_001), round(n / b), int(-n / 2)


@pytest.mark.parametrize(("a", "b"), [(-20, 4), (-20, -6), (50_000_001, 2), (MAX - 40, -3), (MIN, 70_001)])
def test_a_rounded_quotient_of_integers_is_exact(device, a, b):
    for each in adapters(device):
        assert results(each, quotients, a, b, 40) == [quotients(i, a, b) for i in range(40)]
        found = tabulate(each, lambda x, y: (int(x / y),), 1, kp.i32, ints(a, a + 7), ints(b, b))
        assert found.tolist() == [[int(a / b), int((a + 7) / b)]]


def test_results_at_the_very_ends_of_64_bits_fit(device):
    def function(i, a, b):
        return a * a * b, (a * a - 1) * 2 + 1, b**63, b << 62, 3 ** (39 - i), (a + 1) * 3 * 1431655765

    for each in adapters(device):
        assert results(each, function, MIN, -2, 2) == [function(i, MIN, -2) for i in range(2)]


def test_a_type_that_the_user_chose_wraps(device):
    @kernel
    def hashes(wide, annotated: kp.i32, scalar, out, narrow):
        i = kp.global_id() + 3
        out[0], out[1], out[2] = kp.i32(i) * wide, annotated * i, scalar * i
        out[3] = kp.i32(kp.u32(i * wide * 1000) >> 8)
        narrow[0] = i * 100
        narrow[1] += i * 100

    out, narrow = np.zeros(4, "i4"), np.ones(2, "u1")
    hashes[1](MAX, MAX, np.int32(MAX), out, narrow, device=device)
    assert out.tolist() == [MAX - 2] * 3 + [3 * MAX * 1000 % 2**32 >> 8]
    assert narrow.tolist() == [44, 45]


def test_many_threads_add_python_integers_to_narrow_elements(device):
    @kernel
    def add(x, out):
        out[0] += int(x[kp.global_id()])

    out = np.zeros(1, "i2")
    add[3](ints(MAX, MAX, 7), out, device=device)
    assert out[0] == 5


def test_int_and_round_give_the_value_or_pythons_error(device):
    def function(x):
        return int(x), round(x)

    assert_same(tabulate(device, function, 2, kp.i32, floats(-2.7, 2.5, 2e9)), [[-2, 2, 2e9], [-3, 2, 2e9]])
    for x, error in [(3e9, OverflowError), (-math.inf, OverflowError), (math.nan, ValueError)]:
        with pytest.raises(error, match=r"kp\.i32\(\.\.\.\) saturates"):
            tabulate(device, function, 2, kp.i32, floats(x))


def test_int_of_a_double_has_64_bits(device):
    require(device, kp.f64)
    x = np.float64([5e9, -5e9 - 0.6])
    assert tabulate(device, lambda x: (int(x), round(x)), 2, kp.i64, x).tolist() == [[5e9, -5e9], [5e9, -5e9 - 1]]
    for dtype, number in [(kp.i32, 5e9), (kp.i64, 1e19)]:
        with pytest.raises(OverflowError):
            tabulate(device, lambda x: (int(x),), 1, dtype, np.float64([number]))


def test_a_python_float_keeps_its_digits_beside_an_i64(device):
    @kernel
    def compare(times, start, step, x, later, scaled):
        i, limit, moved = kp.global_id(), start + 0.25, 0.0
        for _ in range(2):
            limit += step
            moved += 850_000_000.25
        later[0, i], later[1, i], later[2, i] = times[i] > start, times[i] > limit, times[i] > 1_700_000_000.5
        later[3, i], later[4, i], later[5, i] = times[i] / 2 > 850_000_000, float(times[i]) > start, times[i] > moved
        scaled[i] = x[i] * step

    require(device, kp.f64)
    times, x = 1_700_000_000 + np.arange(3), floats(3, 7, 9)
    for _ in range(2):  # the second launch takes the fast path
        later, scaled = np.zeros((6, 3), bool), np.zeros(3, "f4")
        compare[3](times, 1_700_000_000.5, 0.3, x, later, scaled, device=device)
        assert later.sum(1).tolist() == [2, 1, 2, 2, 2, 2]
        assert_same(scaled, x * np.float32(0.3))


@pytest.mark.parametrize("scale", [1e-60, -1e-46, 1e39])
def test_a_float_argument_that_f32_cannot_hold_is_refused(device, scale):
    @kernel
    def scaled(scale, out):
        out[0] = scale

    out = kp.zeros(1, kp.f32, device)
    for fitting in (1.0, 0.0, -0.0, 1e-45, math.inf):
        scaled[1](fitting, out)
    with pytest.raises(OverflowError, match=r"pass np\.float64"):
        scaled[1](scale, out)


def test_a_gradient_follows_a_wide_index_and_a_float_that_is_passed_in_f64(device):
    @kernel
    def resample(x, times, scale, out):
        i = kp.global_id()
        out[i] = x[i * len(x) // len(out)] * (scale * times[0])

    require(device, kp.f64)
    x, out, d_x, d_scale = np.ones(100_000, "f4"), np.ones(50_000, "f4"), np.zeros(100_000, "f4"), np.zeros((), "f4")
    grads = {"out": out.copy(), "x": d_x, "scale": d_scale}
    kp.vjp(resample)[len(out)](x, np.int64([4]), 0.5, out, grads=grads, device=device)
    assert_same(d_x, np.tile(floats(2, 0), 50_000))
    assert d_scale == 200_000


def test_random_numbers_take_all_the_bits_of_a_counter(device):
    @kernel
    def draw(stride, out):
        out[0], out[1] = kp.random.bits(7, (kp.global_id() + 3) * stride), kp.random.bits(7, 3 * MAX)

    for each in adapters(device):
        out = np.zeros(2, "u4")
        draw[1](MAX, out, device=each)
        assert out[0] == out[1]


@only_on("webgpu")
def test_an_adapter_without_i64_divides_converts_and_prints_exactly(device, capsys):
    @kernel
    def operations(words, out, rounded):
        i = kp.global_id()
        a, b = (kp.u64(words[row, i, 0]) | kp.u64(words[row, i, 1]) << 32 for row in (0, 1))
        signed = kp.i64(a) // kp.i64(b), kp.i64(a) >> kp.i64(b % 64), kp.i64(kp.f32(kp.i64(a) >> 1))
        for row, value in enumerate((a // b, a % b, a * b, a << b % 64, *signed)):
            out[row, i, 0], out[row, i, 1] = kp.u32(value), kp.u32(value >> 32)
        rounded[i] = kp.f32(a)
        if i == 0:
            print(-kp.i64(a >> 2))

    random = np.random.default_rng(0)
    a, b = numbers = random.integers(2**64, size=(2, 4000), dtype="u8") >> random.integers(
        64, size=(2, 4000), dtype="u8"
    )
    a[:4], b[:] = [2**64 - 1, 2**63, 2**64 - 1, 2**64 - 2], np.maximum(b, 1)
    b[:4] = [1, 3, 2**64 - 1, 2**63 - 1]
    out, rounded = np.zeros((7, 4000, 2), "u4"), np.zeros(4000, "f4")
    operations[4000](numbers.view("u4").reshape(2, -1, 2), out, rounded, device=without_64_bits(device))
    x, y = numbers.view("i8")
    signed = [x // y, x >> (b % 64).view("i8"), (x >> 1).astype("f4").astype("i8")]
    assert_same(out.view("u8")[..., 0], [a // b, a % b, a * b, a << b % 64, *(each.view("u8") for each in signed)])
    assert_same(rounded, a.astype("f4"))
    assert capsys.readouterr().out == f"{-((2**64 - 1) >> 2)}\n"
