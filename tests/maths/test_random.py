"""`kp.random` is Threefry-2x32-20, the same on every device and for every integer type."""

import math
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import random
from tests.maths.functions import run
from tests.support.devices import only_on, require

# Random123's known answers: the key, the counter and the output, each with its first word in the low half.
KNOWN_ANSWERS = [
    (0, 0, 0x99BA4EFE_6B200159),
    (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
    (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
]
COUNT = 200_000


def draw(function, device, seed=7, count=COUNT):
    dtype = np.uint32 if function is random.bits else np.float64 if "f64" in function.__name__ else np.float32
    return run(function, device, np.full(count, seed, np.int32), np.arange(count, dtype=np.int32), dtype=dtype)


@pytest.mark.parametrize(("seed", "counter", "answer"), KNOWN_ANSWERS)
def test_known_answers(device, seed, counter, answer):
    @kp.kernel
    def from_literals(out):
        out[0], out[1] = random._threefry(seed, counter)
        out[2] = random.bits(seed, counter)

    out = np.zeros(3, np.uint32)
    from_literals[1](out, device=device)
    assert out.tolist() == [answer % 2**32, answer >> 32, answer % 2**32]

    require(device, kp.u64)
    assert run(random.bits, device, np.uint64([seed]), np.uint64([counter]), dtype=np.uint32) == answer % 2**32


@pytest.mark.parametrize("dtype", [kp.i8, kp.u8, kp.i16, kp.u16, kp.i32, kp.u32, kp.i64, kp.u64], ids=str)
def test_only_the_value_of_an_integer_matters(device, dtype):
    require(device, dtype)
    values = (dtype.min, dtype.min // 3, 5, dtype.max)

    @kp.kernel
    def from_literals(out):
        for i, value in enumerate(values):
            out[i] = random.bits(value, value)

    expected = np.zeros(len(values), np.uint32)
    from_literals[1](expected, device="reference")
    typed = np.array(values, dtype)
    np.testing.assert_array_equal(run(random.bits, device, typed, typed, dtype=np.uint32), expected)


def test_every_bit_of_the_seed_and_the_counter_counts(device):
    require(device, kp.u64)
    one_bit, zeros = np.uint64(1) << np.arange(64, dtype=np.uint64), np.zeros(64, np.uint64)
    results = run(random.bits, device, np.hstack([one_bit, zeros]), np.hstack([zeros, one_bit]), dtype=np.uint32)
    assert len(set(results)) == 128


@pytest.mark.parametrize("function", [random.bits, random.uniform, random.normal], ids=lambda f: f.__name__)
def test_every_device_draws_the_same(device, function):
    results, expected = (draw(function, where, count=5000) for where in (device, "reference"))
    if device.family == "webgpu" and function is random.normal:
        np.testing.assert_array_max_ulp(results, expected, 8)
    else:
        assert results.tobytes() == expected.tobytes()


def assert_follows(samples, cdf, moments):
    """The first moments are within five standard errors, and Kolmogorov's statistic is as unremarkable."""
    samples = np.sort(samples).astype(np.float64)
    for order, moment in enumerate(moments, 1):
        assert abs(np.mean(samples**order) - moment) < 5 * np.std(samples**order) / math.sqrt(COUNT)
    assert abs(cdf(samples) - np.arange(COUNT) / COUNT).max() < 2.7 / math.sqrt(COUNT)


def test_uniform(device):
    samples = draw(random.uniform, device)
    np.testing.assert_array_equal(samples, (draw(random.bits, device) >> 8) / 2**24)
    assert_follows(samples, lambda x: x, [1 / 2, 1 / 3, 1 / 4])


def test_normal(device):
    samples = draw(random.normal, device)
    assert_follows(samples, np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2), [0, 1, 0, 3])
    for other in (np.roll(samples, 1), draw(random.normal, device, seed=8)):
        assert abs(np.corrcoef(samples, other)[0, 1]) < 5 / math.sqrt(COUNT)


def uniform_f64(seed, counter):
    return random.uniform(seed, counter, kp.f64)


def normal_f64(seed, counter):
    return random.normal(seed, counter, dtype=np.float64)


@only_on("cpu", "cuda", "webgpu")  # the interpreter's `fma` of f64 is too slow for so many
def test_f64(device):
    require(device, kp.f64)
    uniform, normal = draw(uniform_f64, device), draw(normal_f64, device)
    assert_follows(uniform, lambda x: x, [1 / 2, 1 / 3, 1 / 4])
    whole = (uniform * 2**53).astype(np.uint64)
    assert (whole == uniform * 2**53).all() and (whole >> 21 == draw(random.bits, device)).all()
    assert all(abs((whole >> bit & 1).mean() - 0.5) < 0.01 for bit in range(53))
    cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
    np.testing.assert_allclose(cdf(normal), uniform + 2.0**-54, 1e-13)
    if device.family != "webgpu":
        assert normal[:100].tobytes() == draw(normal_f64, "reference", count=100).tobytes()


@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_the_most_extreme_bits_stay_in_range(device, word, monkeypatch):
    monkeypatch.setattr(random, "_threefry", lambda seed, counter: (seed, counter))
    words = np.uint32([word])
    assert 0 <= run(random.uniform, device, words, words, dtype=np.float32) < 1
    assert abs(run(random.normal, device, words, words, dtype=np.float32)) < 6.7
    require(device, kp.f64)
    assert 0 <= run(uniform_f64, device, words, words, dtype=np.float64) < 1
    assert 8.2 < abs(run(normal_f64, device, words, words, dtype=np.float64)) < 8.3


def test_narrow_integers_need_no_64_bit_type():
    @kp.kernel
    def noise(seed, out):
        i = kp.global_id()
        out[i] = random.normal(seed, i) + random.uniform(2**63 + 1, kp.u32(i))

    assert not re.search(r"[iuf]64", noise.source("ir", -1, np.zeros(4, np.float32)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: random.uniform(x, 0), "the seed must be an integer, but it is a value of type f32"),
        (lambda x: random.normal(0, 1.0), "the counter must be an integer, but it is a float"),
        (lambda x: random.bits(2**64, 0), "the seed does not fit in 64 bits"),
    ],
)
def test_what_is_not_a_64_bit_integer_is_refused(function, reason):
    with pytest.raises(kp.CompileError, match=reason):
        run(function, "reference", np.zeros(1, np.float32))
