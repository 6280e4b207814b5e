"""Faults that the fuzzer has found, each cut down to a small case."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.testing.programs import Data, Fill, Grade, Program, check
from tests.support.devices import only_on, require

FLOATS_OF_16_BITS = pytest.mark.parametrize("half", [kp.f16, kp.bf16], ids=str)


@FLOATS_OF_16_BITS
@pytest.mark.parametrize("start", [0, 0.0], ids=repr)
def test_a_sum_of_16_bit_floats_is_f32_whatever_the_default_float(device, half, start):
    @kernel
    def total(x, out):
        acc = start
        for element in x:
            acc += element
        out[0] = acc

    require(device, kp.f64)
    out = np.zeros(1)
    total[1](np.array([2**15, 2**-14], half.dtype), out, device=device)
    assert out[0] == 2**15


@FLOATS_OF_16_BITS
def test_a_counter_that_starts_as_a_literal_does_not_widen_a_half(device, half):
    @kernel
    def add_counts(x, out):
        y, count = x[0], 0
        while count < len(x):
            count += 1
            y += count
        out[0] = y

    out = np.zeros(1, np.float32)
    add_counts[1](np.full(2, 2**15, half.dtype), out, device=device)
    assert out[0] == 2**15


def test_a_check_after_a_branch_that_holds_a_barrier(device):
    @kernel(workgroup=4)
    def sum_squares(x, out, n):
        i = kp.global_id()
        square = i * i
        if n > 0:
            kp.barrier()
            kp.atomic_add(out, 0, square + 1)
        first = x[0]
        kp.barrier()
        kp.atomic_add(out, 1, square * first)

    out = np.zeros(2, np.int32)
    sum_squares[4](np.array([3], np.int32), out, 1, device=device)
    assert out.tolist() == [18, 42]


def test_the_absolute_value_of_the_lowest_integer_is_negative_however_it_is_written(device):
    @kernel
    def remainders(x, out):
        v, w = x[0], x[1]
        sign = v >> 31
        forms = abs(v), max(v, 0 - v), v * -1 if v < 0 else v, (v ^ sign) - sign, w - v if v - w < 0 else v - w
        for k, absolute in enumerate(forms):
            out[k] = absolute % 5

    out = np.zeros(5, np.int32)
    remainders[1](np.array([-(2**31), 0], np.int32), out, device=device)
    assert out.tolist() == [-(2**31) % 5] * 5


@pytest.mark.parametrize("dtype", [kp.u8, kp.u16], ids=str)
def test_a_narrowing_store_by_one_lane_writes_one_element(device, dtype):
    @kernel(workgroup=33)
    def reverse(out, wide):
        t, part = kp.local_id(), kp.shared(33, dtype)
        wide[t] += 1  # f64 makes the vectors 16 lanes, so the last has one thread
        kp.barrier()
        part[32 - t] = kp.bitcast(kp.f32(kp.global_id() + 1), kp.u32) >> 16
        kp.barrier()
        out[t] = part[32 - t % len(out)]

    require(device, kp.f64)
    out = np.zeros(33, dtype)
    reverse[33](out, np.zeros(33), device=device)
    assert out.tolist() == (np.arange(1, 34, dtype=np.float32).view(np.uint32) >> 16).astype(dtype).tolist()


@only_on("cpu")
def test_a_remainder_that_chooses_the_dividend_of_another_compiles(device):
    """LLVM 22 never finished with this on AVX-512, though it did with most shorter forms."""
    source = """
def generated(n, scale, x, y, half, traces, out):
    i, t, group = kp.global_id(), kp.local_id(), kp.group_id()
    trace = kp.u32(i)
    chosen = (y[i], x[group % len(x) - len(x)], kp.i32(-1))[x[i] % 6 - 3]
    v = kp.i8(y[i]) - x[min(max(i, 0), len(x) - 1)]
    u = x[group % len(x) - len(x)] % 4
    flags = kp.local((1,), kp.bool)
    if ((out[i] == kp.i8(v) or u <= t) and not (i == 17 and not kp.f32(half[i]) < scale > scale or out[i])
            or scale == scale):
        pass
    else:
        v = v * 5 - (x[kp.u8((kp.u16(y[i]) ^ chosen) % len(x))] if ((x[i] & 2 == 0) - kp.u64(i)) % 3 == 1 else 1)
    for flag in flags:
        trace = trace * 31 + kp.u32(flag)
    traces[i] = trace
"""
    arguments = dict(
        n=20,
        scale=7.3,
        x=Data(kp.i32, (33,), (1,), False, 0, Fill.VARIED, 789, None),
        y=Data(kp.i32, (33,), (1,), False, 0, Fill.VARIED, 735, None),
        half=Data(kp.f16, (33,), (1,), False, 0, Fill.EDGE_CASES, 354, None),
        traces=Data(kp.u32, (33,), (-3,), True, 3, Fill.VARIED, 979, Grade.PORTABLE),
        out=Data(kp.i32, (33,), (2,), False, 0, Fill.VARIED, 560, Grade.PORTABLE),
    )
    check(Program(source, grid=(33,), workgroup=(33,), checked=True, arguments=arguments), device.name)


@only_on("reference", "cuda")
def test_products_that_ptxas_cannot_place_while_warpgroups_trade_registers(device):
    @kernel
    def products(x, out):
        i = kp.global_id()
        tall = tile.load(x[i], (0, 0), (144, 16)) @ tile.load(x[i], (0, 8), (16, 16))
        wide = tile.load(x[i], (0, 0), (16, 16)).T @ tile.load(x[i], (0, 8), (144, 16), -3).T
        square = tile.load(x[i], (i, i), (16, 16), 1) @ tile.load(x[i], (0, 8), (16, 16))
        wide += square.astype(kp.f16) @ tile.load(x[i], (i, 0), (16, 144), -3)
        tile.store(out[0], (0, 0), tall)
        tile.store(out[1], (0, 0), wide)

    out, expected = np.zeros((2, 2, 152, 152), np.float32)
    products[1](np.ones((2, 152, 152), np.float16), out, device=device)
    expected[0, :144, :16], expected[1, :16, :144] = 16, 16 + 16 * 16
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [kp.f32, kp.bf16], ids=str)
def test_a_select_of_constants_keeps_the_sign_of_zero(device, dtype):
    @kernel
    def choose(x, out):
        i = kp.global_id()
        is_set = x[i] > 0
        out[0, i] = -dtype(is_set)
        out[1, i] = -1.0 if is_set else -0.0
        out[2, i] = 1.0 if is_set else -0.0
        out[3, i] = (2.0 if is_set else 0.0) * -0.5
        out[4, i] = -kp.f32((3 if is_set else 2) - 2)
        out[5, i] = kp.bitcast(kp.u32(0xBF800000) if is_set else kp.u32(0x80000000), kp.f32)

    out = np.zeros((6, 2), dtype.dtype)
    choose[2](np.array([0, 1], np.float32), out, device=device)
    assert out.astype(float).tolist() == [[0, -1], [0, -1], [0, 1], [0, -1], [0, -1], [0, -1]]
    assert np.signbit(out[:, 0].astype(float)).all() or device.family == "webgpu"  # WGSL may drop the sign


@pytest.mark.parametrize("dtype", [kp.i8, kp.u8], ids=str)
def test_the_sign_of_a_sum_of_bytes_that_were_loaded_together(device, dtype):
    @kernel
    def thirds(a, b, out):
        i = kp.global_id()
        out[0, i], out[1, i] = kp.i8(a[i] + b[i]) // 3, kp.i8(a[i] - b[i]) // 3

    a, b = np.random.default_rng(0).integers(0, 256, (2, 1024)).astype(dtype)
    thirds[1024](a, b, out := np.zeros((2, 1024), np.int8), device=device)
    np.testing.assert_array_equal(out, np.stack([a + b, a - b]).astype(np.int8) // 3)


def test_a_negation_of_16_bits_that_the_source_does_not_show_wraps(device):
    @kernel
    def hidden(x, y, out):
        i = kp.global_id()
        a, b = x[i], y[i]
        out[0, i] = max((b - a) - b, b)
        out[1, i] = a * 3 + a * -4
        out[2, i] = kp.i16((kp.i32(b) - a) - b) >> 3

    hidden[2](np.int16([-32768, 8]), np.int16([17, -9]), out := np.zeros((3, 2), np.int32), device=device)
    assert out.tolist() == [[17, -8], [-32768, -8], [-4096, -1]]


@only_on("reference", "cpu", "cuda")
def test_a_variable_that_no_branch_adds_to_keeps_the_sign_of_zero(device):
    @kernel
    def count(x, y, out):
        i, total = kp.global_id(), kp.f32(-0.0)
        if x[i] > 0 and y[i] > 0:
            total += 1
        if x[i] > 5 and y[i + 1] > 0:
            total += 1
        out[i] = total

    count[2](np.float32([0, 1]), np.ones(3, np.float32), out := np.zeros(2, np.float32), device=device)
    assert out.tobytes() == np.float32([-0.0, 1]).tobytes()


@pytest.mark.parametrize(
    "product",
    [
        "kp.i32(word % 2) * 3",
        "kp.i32(word % 2 * 3)",
        "kp.i32(kp.i16(word)) % 2 * n",
        "kp.i32(kp.f32(word & 1) * 3)",
        "kp.i32((word << 63 >> 63) * 3)",
        "kp.i32((word - word // 2 * 2) * 3)",
        "kp.i32((word - (word >> 1 << 1)) * 3)",
        "kp.i32((kp.u32(word) ^ kp.u32(x[69 - i])) & 1) * 3",
        "kp.i32((kp.u32(word) - kp.u32(x[69 - i])) & 1) * 3",
    ],
)
def test_a_product_with_the_low_bit_of_a_64_bit_integer(device, product):
    """NVIDIA's Vulkan driver took the bit to be set, but only with code like the division after it."""
    source = f"""
def generated(n, x, out):
    i = kp.global_id(0)
    word = x[i]
    out[i, 0] = {product}
    out[i, 1] = kp.i32(x[kp.i64(i) % n])
"""
    require(device, kp.u64)
    arguments = dict(
        n=np.int32(14),
        x=Data(kp.u64, (70,), (1,), False, 0, Fill.VARIED, 954, None),
        out=Data(kp.i32, (70, 2), (1, 1), False, 0, Fill.VARIED, 186, Grade.PORTABLE),
    )
    check(Program(source, grid=(70,), workgroup=None, checked=True, arguments=arguments), device.name)


def test_a_64_bit_quotient_whose_dividend_has_a_bool_in_it(device):
    """NVIDIA's Vulkan driver gave 0 for `(False | 7) // 7`, but not with the division alone in the kernel."""
    source = """
def not_nan(x):
    return kp.where(kp.isnan(x), 3, x)

def fold(x):
    return kp.u32(x) + kp.u32(x >> 32) * 7

def generated(n, large, scale, x1, traces2, out4, own6):
    i = kp.i32(kp.global_id(0))
    j = kp.i32(kp.global_id(1))
    k = kp.i32(kp.global_id(2))
    me = kp.i32(((kp.global_id(0) * kp.grid_size(1) + kp.global_id(1)) * kp.grid_size(2) + kp.global_id(2)))
    trace = kp.u32(me)
    v3 = kp.f32(x1[i, j][min(max(n, 0), x1.shape[2] - 1)])
    u5 = n
    own6[i, j, k] = (kp.where(not (kp.isnan(v3)), scale, 10.0))
    own6[i, j, k] += scale
    own6[i, j, k] += (scale * kp.f64(x1[i, j, k]))
    trace = trace * 31 + fold(kp.bitcast(not_nan(own6[i, j, k]), kp.u64))
    trace = trace * 31 + kp.bitcast(not_nan(v3), kp.u32)
    v3 = (kp.f32((((me & 2 == 0) | kp.i64(k)) // 7) % 61) * 0.25 - 5)
    trace = trace * 31 + kp.u32(u5)
    trace = trace * 31 + kp.bitcast(not_nan(out4[i, j, k]), kp.u32)
    out4[i, j, k] = v3
    traces2[i, j, k] = trace
"""
    require(device, kp.u64)
    require(device, kp.f64)
    shape = (2, 3, 11), (1, 1, 1), False, 0
    arguments = dict(
        n=np.int32(18),
        large=-63557,
        scale=np.float64(-2.5),
        x1=Data(kp.f16, *shape, Fill.SUBNORMAL, 345, None),
        traces2=Data(kp.u32, *shape, Fill.VARIED, 860, Grade.IEEE),
        out4=Data(kp.f32, *shape, Fill.VARIED, 625, Grade.IEEE),
        own6=Data(kp.f64, *shape, Fill.SMALL, 217, Grade.IEEE),
    )
    check(Program(source, grid=(2, 3, 11), workgroup=None, checked=True, arguments=arguments), device.name)
