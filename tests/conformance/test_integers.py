"""Every operator on every integer type, against Python's unbounded integers."""

import numpy as np

import kernelpy as kp
from tests.support.devices import require
from tests.support.running import assert_as_in_python, tabulate
from tests.support.values import INTEGERS, all_pairs, assert_same, edge_values, for_dtypes, ints, random_bits, wrapped

MIN, MAX = -(2**31), 2**31 - 1


def power(a, b, bits):
    return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0


def trailing_zeros(a, bits):
    return (a & -a).bit_length() - 1 if a else bits


def operators(a, b):
    arithmetic = (a + b, a - b, a * b, a // b, a % b, *divmod(a, b), -a, +a, abs(a), a**b, a**2, a**3)
    bitwise = (a & b, a | b, a ^ b, ~a, a << b, a >> b, kp.popcount(a), kp.clz(a), kp.ctz(a))
    choices = (min(a, b), max(a, b), kp.sign(a), a and b, a or b)
    return (*arithmetic, *bitwise, *choices, a < b, a <= b, a > b, a >= b, a == b, a != b, not a)


def exact_operators(a, b, bits):
    quotient, remainder = divmod(a, b) if b else (0, 0)
    count, unsigned = b if 0 <= b < bits else bits, a % 2**bits
    arithmetic = (a + b, a - b, a * b, *(quotient, remainder) * 2, -a, a, abs(a), power(a, b, bits), a**2, a**3)
    counts = (unsigned.bit_count(), bits - unsigned.bit_length(), trailing_zeros(a, bits))
    bitwise = (a & b, a | b, a ^ b, ~a, a << count, a >> count, *counts)
    choices = (min(a, b), max(a, b), (a > 0) - (a < 0), a and b, a or b)
    return (*arithmetic, *bitwise, *choices, a < b, a <= b, a > b, a >= b, a == b, a != b, not a)


def assert_rows(actual, expected, operands):
    for row, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"item {row}", operands)


@for_dtypes(*INTEGERS)
def test_every_operator_on_edge_values_and_random_bits(device, dtype):
    require(device, dtype)
    a, b = all_pairs(edge_values(dtype))
    a, b = np.concatenate([a, random_bits(400, dtype)]), np.concatenate([b, random_bits(401, dtype)[1:]])
    exact = [exact_operators(x, y, dtype.bits) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    expected = wrapped(exact, dtype).T
    assert_rows(tabulate(device, operators, len(expected), dtype, a, b), expected, (a, b))


def with_literals(a):
    divisions = [a // n for n in (1, 2, 3, 7, 64, 100)] + [a % n for n in (1, 2, 3, 7, 64, 100)]
    shifts = [a << n for n in (0, 1, 7, 8, 31, 32, 64)] + [a >> n for n in (0, 1, 7, 8, 31, 32, 64)]
    return (*divisions, *shifts, a * 0, a * 1, a * 8, a + 0, 0 - a, a & 0, a | 0, a ^ a, a - a, a >= 0, a < 0, a**0)


def with_negative_literals(a):
    return [a // n for n in (-1, -2, -7, -128)] + [a % n for n in (-1, -2, -7, -128)] + [a * -1, a & -1]


@for_dtypes(*INTEGERS)
def test_a_literal_operand_gives_what_a_run_time_one_would(device, dtype):
    require(device, dtype)
    is_signed = dtype.dtype.kind == "i"

    def both(a):
        return (*with_literals(a), *(with_negative_literals(a) if is_signed else ()))

    a = np.concatenate([edge_values(dtype), random_bits(200, dtype)])
    expected = wrapped([both(x) for x in a.tolist()], dtype).T
    assert_rows(tabulate(device, both, len(expected), dtype, a), expected, (a,))


def after_overflow(a, b):
    total, product = a + b, a * b
    return (
        total // 3,
        total >> 1,
        total > a,
        a + 1 > a,
        (a - b) % 7,
        max(product, b),
        -a < 0,
        abs(a) >= 0,
        (a << 1) >> 1,
    )


@for_dtypes(*INTEGERS)
def test_an_overflow_wraps_before_the_next_operation_sees_it(device, dtype):
    require(device, dtype)
    a, b = all_pairs(edge_values(dtype))
    with np.errstate(over="ignore"):
        expected = np.array([after_overflow(x, y) for x, y in zip(a, b, strict=True)], dtype).T
    assert_rows(tabulate(device, after_overflow, len(expected), dtype, a, b), expected, (a, b))


def test_division_floors_and_never_traps(device):
    a, b = ints(-9, 9, -4, 6, MIN), ints(4, -4, 7, 0, -1)
    out = tabulate(device, lambda a, b: (a // b, a % b, a // 0, a % 0), 4, kp.i32, a, b)
    assert_same(out, [[-3, -3, -1, 0, MIN], [3, -3, 3, 0, 0], [0] * 5, [0] * 5])


def test_division_that_a_thread_skips_does_not_trap(device):
    def careful(a, b):
        return (a // b if b > 0 else 1), (a % b if b > 0 else 2)

    assert_as_in_python(device, careful, ints(6, MIN, 7).repeat(11), ints(0, -1, 2).repeat(11))


def test_shifts_past_the_width(device):
    def shifts(a, b):
        return a << b, a >> b, a << 32, a >> 32, a << -1, a >> -1

    out = tabulate(device, shifts, 6, kp.i32, ints(5, 5, -5, -5), ints(32, -1, 32, -1))
    assert_same(out, [[0, 0, 0, 0], [0, 0, -1, -1]] * 3)


def test_operations_on_typed_constants_follow_the_same_rules(device):
    def constants(_):
        low, high = kp.i32(MIN), kp.i32(MAX)
        return high + 1, low - 1, low // -1, low % -1, high // 0, -low, abs(low), kp.i32(1) << 31, kp.i32(2) ** -1

    assert_same(tabulate(device, constants, 9, kp.i32, ints(0))[:, 0], [MIN, MAX, MIN, 0, 0, MIN, MIN, MIN, 0])


def test_bools_count_as_zero_and_one(device):
    def operators(a, b):
        arithmetic = (a + b, a - b, a * b, -a, +a, abs(a), a + a + b, a // (b + 1), a % (b + 1), a << b, a >> b, a**b)
        logic = (a & b, a | b, a ^ b, not a, a and b, a or b, min(a, b), max(a, b), int(a), a / 1 > b)
        return (*arithmetic, *logic, a < b, a <= b, a > b, a >= b, a == b, a != b)

    assert_as_in_python(device, operators, *all_pairs(edge_values(kp.bool)))


def test_inverting_a_bool_negates_it_as_in_numpy(device):
    assert_same(tabulate(device, lambda a: (~a,), 1, kp.i32, np.array([False, True])), [[1, 0]])


def test_augmented_assignment_of_names_and_elements(device):
    @kp.kernel
    def update(x):
        i = kp.global_id()
        v = x[i]
        v += 7
        v *= 5
        v -= 3
        v <<= 4
        v >>= 1
        v **= 2
        x[i] ^= v
        x[i] |= 16
        x[i] &= 0xFFFF7
        x[i] //= 3
        x[i] %= 1000

    x = np.arange(-20, 20, dtype=np.int32)
    expected = (((x ^ (((x + 7) * 5 - 3) << 4 >> 1) ** 2) | 16) & 0xFFFF7) // 3 % 1000
    update[len(x)](x, device=device)
    assert_same(x, expected)


def test_a_widened_integer_compares_with_constants(device):
    @kp.kernel
    def compare(x, out):
        i = kp.global_id()
        wide = kp.i64(x[i])
        for row, result in enumerate((wide < 0, wide <= 2, wide > 2, wide >= MIN + 1, wide // -(2**63))):
            out[row, i] = result

    require(device, kp.i64)
    x, out = ints(MIN, -5, 0, 5, MAX), np.zeros((5, 5), np.int32)
    compare[5](x, out, device=device)
    assert_same(out, [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1], [0, 1, 1, 1, 1], [0, 0, 0, -1, -1]])
