"""Products reach NVIDIA's tensor cores whatever made their factors. Small whole numbers keep them exact.

Each kernel multiplies `a` by `b.T` in its own way. The emitted code is read without a GPU. With one, the code for every
architecture that it can run is also launched.
"""

import functools
import itertools
import re
from contextlib import nullcontext

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.cuda.architectures import HOPPER, Architecture
from kernelpy.backends.cuda.emitter import emit
from kernelpy.backends.cuda.tensor_cores.lowering import lower_for_tensor_cores
from kernelpy.testing import check_parity
from kernelpy.testing.programs.schedules import on_a_tiny_gpu
from tests.support.compiling import translation
from tests.support.devices import only_on
from tests.support.values import assert_same, for_dtypes, signed

AMPERE, ADA, TURING = Architecture("sm_80", 163 << 10), Architecture("sm_89", 99 << 10), Architecture("sm_75", 64 << 10)
SHAPE = 128, 64, 64


def with_factors(factors):
    def kernel(a, b, out, shape: kp.Const):
        (m, n, depth), total = shape, 0
        i, j = kp.global_id(0) * m, kp.global_id(1) * n
        for k in range(0, a.shape[1], depth):
            left, right = factors(a, b, (i, j, k), shape)
            total += tile.dot(left, right, tf32=left.dtype == kp.f32)
        tile.store(out, (i, j), total)

    kernel.__name__ = factors.__name__
    return kernel


def loads(a, b, at, shape):
    (i, j, k), (m, n, depth) = at, shape
    return tile.load(a, (i, k), (m, depth)), tile.load(b, (j, k), (n, depth))


@with_factors
def loaded(a, b, at, shape):
    left, right = loads(a, b, at, shape)
    return left, right.T


@with_factors
def across_the_depth(a, b, at, shape):
    """`out` is then `a.T @ b`, of square arrays."""
    (i, j, k), (m, n, depth) = at, shape
    return tile.load(a, (k, i), (depth, m)).T, tile.load(b, (k, j), (depth, n))


@with_factors
def computed(a, b, at, shape):
    left, right = loads(a, b, at, shape)
    return (kp.f32(left) * -1).astype(a.dtype), (kp.f32(right) * -1).astype(b.dtype).T


@with_factors
def dequantised(a, b, at, shape):
    left, codes = loads(a, b, at, shape)
    return left, (kp.i32(codes) * 0.5 * 2).astype(a.dtype).T


@with_factors
def masked(a, b, at, shape):
    (i, j, k), (m, n, depth) = at, shape
    is_real = k + tile.columns(depth) < a.shape[1]
    return tile.load(a, (i, k), (m, depth), fill=1), tile.load(b, (j, k), (n, depth), mask=is_real).T


@with_factors
def masked_at_both_edges(a, b, at, shape):
    (i, j, k), (m, n, depth) = at, shape
    is_real = k + tile.columns(depth) < a.shape[1]
    left = tile.load(a, (i, k), (m, depth), mask=(i + tile.rows(m) < len(a)) & is_real)
    return left, tile.load(b, (j, k), (n, depth), mask=(j + tile.rows(n) < len(b)) & is_real).T


@with_factors
def looked_up(a, b, at, shape):
    """The table gives ones, and its codes also give the factor's elements."""
    left, codes = loads(a, b, at, shape)
    return left, (kp.where(a[0][kp.i32(codes) & 7] > 9, 0, 1) * kp.f32(codes)).astype(a.dtype).T


@with_factors
def sliced(a, b, at, shape):
    left, right = loads(a[::-1][::-1], b[: len(b), : b.shape[1]], at, shape)
    return left, right.T


@with_factors
def gathered(a, b, at, shape):
    (i, _, k), (m, _, depth) = at, shape
    columns = min(k + tile.columns(depth), a.shape[1] - 1)
    return a[(i + tile.rows(m)) % len(a), columns], loads(a, b, at, shape)[1].T


@with_factors
def gathered_on_the_right(a, b, at, shape):
    (_, j, k), (_, n, depth) = at, shape
    return loads(a, b, at, shape)[0], b[(j + tile.rows(n)) % len(b) - len(b), (k + tile.columns(depth)) % b.shape[1]].T


def gathered_under_a_mask(x, first, count, k, depth):
    """A user's way, with a mask that changes within a pack at the last column."""
    rows, columns = first + tile.rows(count), k + tile.columns(depth)
    is_outside = (rows >= len(x)) | (columns >= x.shape[1])
    return kp.where(is_outside, 0, x[rows % len(x), min(columns, x.shape[1] - 1)])


@with_factors
def gathered_with_zeros(a, b, at, shape):
    (i, j, k), (m, n, depth) = at, shape
    return gathered_under_a_mask(a, i, m, k, depth), gathered_under_a_mask(b, j, n, k, depth).T


def used_twice(a, b, out, shape: kp.Const):
    i, j, total = kp.global_id(0) * shape[0], kp.global_id(1) * shape[1], 0
    for k in range(0, a.shape[1], shape[2]):
        left, right = loads(a, b, (i, j, k), shape)
        total += left @ right.T + (-left) @ right.T + tile.sum(right, 1).T * 0
        total += left @ right.T
    tile.store(out, (i, j), total)


def in_two_totals(a, b, out, shape: kp.Const):
    """As in a gated layer, one computed tile is the left factor of both."""
    i, j, once, again = kp.global_id(0) * shape[0], kp.global_id(1) * shape[1], 0, 0
    for k in range(0, a.shape[1], shape[2]):
        left, right = loads(a, b, (i, j, k), shape)
        left = left.astype(b.dtype)
        once += left @ right.T
        again += left @ tile.load(b, (j, k), shape[1:]).T
    tile.store(out, (i, j), 2 * again - once)


def left_early(a, b, out, shape: kp.Const):
    i, j, total = kp.global_id(0) * shape[0], kp.global_id(1) * shape[1], 0
    for k in range(0, 1 << 20, shape[2]):
        left, right = loads(a, b, (i, j, k), shape)
        if k >= a.shape[1]:
            break
        total += left @ right.T
    tile.store(out, (i, j), total)


def beside_a_while_loop(a, b, out, shape: kp.Const):
    i, j, k, total = kp.global_id(0) * shape[0], kp.global_id(1) * shape[1], 0, 0
    while k < a.shape[1]:
        assert k < 9000
        left, right = loads(a, b, (i, j, k), shape)
        total, k = total + left @ right.T, k + shape[2]
    tile.store(out, (i, j), total)


FORMS = [loaded, across_the_depth, computed, masked, sliced, gathered, gathered_on_the_right, gathered_with_zeros]
FORMS += [used_twice, left_early]
TYPES = [kp.f16, kp.bf16, kp.f32, kp.f64, kp.i8, kp.f8e4m3, kp.f8e5m2]
CASES = [
    *((form, kp.bf16, kp.bf16, SHAPE) for form in FORMS[1:]),
    *((loaded, dtype, dtype, SHAPE) for dtype in TYPES),
    (loaded, kp.u8, kp.i8, SHAPE),
    (looked_up, kp.f16, kp.i8, SHAPE),
    (across_the_depth, kp.i8, kp.i8, SHAPE),
    (dequantised, kp.f16, kp.i8, SHAPE),
    (dequantised, kp.f16, kp.i8, (16, 128, 64)),
    (loaded, kp.f16, kp.f16, (21, 37, 19)),
    (loaded, kp.f16, kp.f16, (64, 64, 1024)),
]
MORE_CASES = [
    *((form, dtype, dtype, SHAPE) for form, dtype in itertools.product(FORMS[1:3], TYPES)),
    *((form, dtype, dtype, (72, 48, 96)) for form, dtype in itertools.product(FORMS[:3], (kp.f16, kp.i8, kp.f32))),
    *((form, kp.i8, kp.i8, SHAPE) for form in FORMS[3:]),
    (gathered, kp.f32, kp.f32, (40, 24, 24)),
    (loaded, kp.f8e4m3, kp.f8e4m3, (128, 256, 256)),
    (computed, kp.f64, kp.f64, (5, 3, 7)),
    (in_two_totals, kp.f32, kp.f16, SHAPE),
    (masked_at_both_edges, kp.f16, kp.f16, SHAPE),
    (loaded, kp.f16, kp.f16, (192, 192, 32)),
    (loaded, kp.f16, kp.f16, (192, 256, 32)),
    (loaded, kp.f16, kp.f16, (8, 512, 32)),
    (beside_a_while_loop, kp.f16, kp.f16, SHAPE),
]


def name_of(case):
    return "-".join(map(str, (case[0].__name__, *case[1:3], *case[3])))


def operands(a_type, b_type, m, n, k):
    a, b = signed((m, k), np.float32), signed((n, k), np.float32, seed=1)
    return (abs(a) if a_type is kp.u8 else a).astype(a_type.dtype), b.astype(b_type.dtype), np.zeros((m, n), np.float32)


def compiled(form, dtype):
    return kp.kernel(form, fast_math=dtype in (kp.f8e4m3, kp.f8e5m2))


@functools.cache
def emitted(form, a_type=kp.bf16, b_type=kp.bf16, shape=SHAPE, architecture=HOPPER):
    given = *operands(a_type, b_type, 64, 64, 64), shape
    source = emit(translation(compiled(form, a_type), *given, grid=(1, 1), for_gpu=True), architecture)
    assert not source.obstacles
    assert source.dynamic_shared_bytes <= architecture.shared_bytes
    return source.printed.text


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_is_on_hoppers_tensor_cores(case):
    assert ("mma.sync" if case[1] is kp.f64 or case[3][0] <= 16 else "wgmma.mma_async") in emitted(*case)


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        (TURING, kp.f16, "m16n8k8.row.col.f32.f16"),
        (TURING, kp.i8, "m8n8k16.row.col.s32.s8"),
        (AMPERE, kp.f64, "m8n8k4.row.col.f64"),
        (AMPERE, kp.f8e4m3, "m16n8k16.row.col.f32.f16"),
        (ADA, kp.f8e4m3, "m16n8k32.row.col.f32.e4m3"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_each_architecture_gets_its_own_instruction(architecture, dtype, instruction):
    text = emitted(loaded, dtype, dtype, (64, 32, 32), architecture)
    assert f"mma.sync.aligned.{instruction}" in text
    assert ("cp.async.cg" in text) == (architecture is not TURING)


def test_loads_are_fetched_ahead_even_if_they_are_sliced_gathered_or_only_inputs_of_a_factor():
    assert emitted(dequantised, kp.f16, kp.i8, SHAPE).count("mbarrier::complete_tx") == 2
    assert emitted(masked_at_both_edges, kp.f16, kp.f16, SHAPE).count("mbarrier::complete_tx") == 2
    assert all("cp.async.cg" in emitted(form, kp.bf16, kp.bf16, SHAPE) for form in (sliced, gathered))
    assert "st.shared.b32" in (text := emitted(gathered_with_zeros)) and text.count("cp.async.cg") == (128 + 64) // 16


def test_a_loop_runs_on_while_its_products_do_unless_it_needs_them():
    running = "wgmma.wait_group.sync.aligned 1"
    assert all(running in emitted(form, kp.bf16, kp.bf16, SHAPE) for form in (loaded, sliced))
    assert running not in emitted(used_twice, kp.bf16, kp.bf16, SHAPE)


def test_no_product_runs_on_while_its_left_factor_is_computed_again():
    text = emitted(in_two_totals, kp.f32, kp.f16, SHAPE)
    after = text[text.rindex("wgmma.commit_group") :]
    assert after.index("wgmma.wait_group.sync.aligned 0") < after.index("}\n")


@pytest.mark.parametrize("shape", [(192, 256, 32), (8, 4096, 32), (136, 168, 32)], ids=str)
def test_the_padding_of_a_result_counts_against_the_registers(shape):
    given = *operands(kp.f16, kp.f16, 64, 64, 64), shape
    translated = translation(kp.kernel(loaded), *given, grid=(1, 1), for_gpu=True)
    assert "its result would take" in str(lower_for_tensor_cores(translated.optimised, HOPPER).obstacles)


def test_bytes_are_multiplied_there_with_64_bit_indices_too():
    huge, (_, b, out) = np.broadcast_to(np.int8(1), (1 << 32, 64)), operands(kp.i8, kp.i8, 64, 64, 64)
    assert "s32.s8.s8" in kp.kernel(loaded).source("cuda", huge, b, out, SHAPE, grid=(1, 1))


def test_fp8_loses_no_digits_unless_fast_math_allows_it():
    text = kp.kernel(loaded).source("cuda", *operands(kp.f8e4m3, kp.f8e4m3, 64, 64, 64), SHAPE, grid=(1, 1))
    assert "k16.f32.f16.f16" in text and "cvt.rn.f16x2.e4m3x2" in text and "f32.e4m3" not in text


def test_a_loop_that_only_an_assertion_on_a_tile_may_end_keeps_threads_that_can_stop():
    @kp.kernel
    def settle(x, change):
        while change[0] != 0:
            square = tile.load(x, (0, 0), (16, 16)) @ tile.load(x, (0, 0), (16, 16))
            assert square == square
            tile.store(change, 0, tile.max(tile.max(square, 0), 1))

    translated = translation(settle, np.zeros((16, 16), np.float16), np.ones(1, np.float32), for_gpu=True)
    assert "ends a while loop" in str(lower_for_tensor_cores(translated.optimised, HOPPER).obstacles)


def test_fp8_is_added_up_in_f32_once_for_each_128_terms():
    first_product = emitted(loaded, kp.f8e4m3, kp.f8e4m3, SHAPE).partition("wgmma.commit_group")[0]
    assert first_product.count("wgmma.mma_async") == 128 // 32


def test_a_stage_that_threads_have_read_is_fenced_from_tma():
    """The race is too rare for a run to show."""
    text = emitted(loaded, kp.f64, kp.f64, SHAPE)
    after = text[text.rindex("ld.shared", 0, text.index("wait_group.read")) :]  # before the result's own panels
    assert after.index("fence.proxy.async") < after.index("mbarrier.arrive")


def test_the_producer_outlasts_its_copies():
    text = emitted(sliced, kp.bf16, kp.bf16, SHAPE)
    assert text.rindex("cp.async.wait_all") > text.rindex("cp.async.cg")


@pytest.fixture
def gpu(request, device, monkeypatch):
    """A GPU that is given the code of this architecture. It runs that of any older one."""
    own, wanted = device._architecture, request.param
    if wanted.capability > own.capability or (wanted.is_hopper and not own.is_hopper):
        pytest.skip(f"{own.name} cannot run the code of {wanted.name}")
    monkeypatch.setattr(
        device, "_architecture", wanted._replace(shared_bytes=min(own.shared_bytes, wanted.shared_bytes))
    )
    return device


@only_on("cuda")
@pytest.mark.filterwarnings("ignore::kernelpy.PerformanceWarning")
@pytest.mark.parametrize(
    ("gpu", "case"),
    [*itertools.product([HOPPER], CASES + MORE_CASES), *itertools.product([ADA, AMPERE, TURING], CASES)],
    ids=lambda value: value.name if isinstance(value, Architecture) else name_of(value),
    indirect=["gpu"],
)
def test_it_is_right(gpu, case):
    """The second size has rows that are not aligned, and the third gives a workgroup several joined tiles."""
    form, a_type, b_type, shape = case
    kernel = compiled(form, a_type)
    for m, n, k in [(208, 208, 208), *[(131, 131, 131)] * (gpu._architecture.is_hopper), (1840, 1840, 1840)]:
        a, b, out = operands(a_type, b_type, m, n, k)
        with on_a_tiny_gpu() if m > 1000 else nullcontext():
            kernel[-(-m // shape[0]), -(-n // shape[1])](a, b, out, shape, device=gpu)
        a, b = a.astype(np.float32), b.astype(np.float32)
        assert_same(out, a.T @ b if form is across_the_depth else a @ b.T, f"at a size of {m}")


@only_on("cuda", "cpu")
@for_dtypes(kp.i8, kp.f16)
def test_it_is_right_with_64_bit_indices(device, dtype):
    a, b, _ = operands(dtype, dtype, 1, 64, 128)
    huge = kp.asarray(a, device=device).as_strided((1 << 32, 128), (0, dtype.itemsize))
    out = kp.zeros((128, 64), kp.f32, device)
    kp.kernel(loaded)[1, 1](huge, kp.asarray(b, device=device), out, SHAPE)
    assert_same(out.numpy(), np.tile(a.astype(np.float32) @ b.T.astype(np.float32), (128, 1)))


def placed(a, b, out, row, column, shape: kp.Const):
    i, j = kp.global_id(0) * shape[0], kp.global_id(1) * shape[1]
    left, right = loads(a, b, (i, j, 0), shape)
    tile.store(out[1], (i + row, j + column), (left @ right.T).astype(out.dtype))


def test_tma_stores_a_result():
    given = *operands(kp.f16, kp.f16, 64, 64, 64)[:2], np.zeros((2, 64, 64), np.float16), 0, 0, SHAPE
    text = kp.kernel(placed).source("cuda", *given, grid=(1, 1))
    assert (
        text.index("stmatrix")
        < text.index("global.shared::cta.bulk_group")
        < text.index("wait_group.read 0;", text.index("commit_group;"))
    )


@only_on("cuda")
@pytest.mark.parametrize("shape", [(128, 256, 16), (80, 128, 16), (256, 128, 16)], ids=str)
@for_dtypes(kp.i8, kp.i16, kp.bf16, kp.f32, kp.f64)
def test_a_stored_result_stops_at_every_edge(device, dtype, shape):
    kernel, (a, b, _) = kp.kernel(placed), operands(kp.f16, kp.f16, 20 * shape[0], 10 * shape[1], 16)
    product = a.astype(np.float32) @ b.T.astype(np.float32)
    for row, column, width in [(0, 0, len(b)), (5, 16, 304), (0, 0, 301), (-3, -16, 304), (0, 3, 304)]:
        whole = np.full((2, len(a), len(b)), 99, dtype.dtype)
        on_device = kp.asarray(whole, device=device)
        kernel[20, 10](a, b, on_device[:, :-7, :width], row, column, shape)
        moved = np.roll(product, (row, column), (0, 1))
        whole[1, max(row, 0) : -7, max(column, 0) : width] = moved[max(row, 0) : -7, max(column, 0) : width]
        assert_same(on_device.numpy(), whole, f"at {row, column} in {width} columns")


@only_on("cuda", "cpu")
def test_a_long_product_of_fp8_keeps_its_digits(device):
    """The tensor cores alone would be about 2% short."""
    a, b = np.random.default_rng(0).uniform(0.5, 4, (2, 64, 4096)).astype(kp.f8e4m3.dtype)
    out = np.zeros((64, 64), np.float32)
    kernel = compiled(loaded, kp.f8e4m3)
    kernel[1, 1](a, b, out, (64, 64, 256), device=device)
    np.testing.assert_allclose(out, a.astype(float) @ b.T.astype(float), rtol=2e-3)
    check_parity(kernel, (1, 1), (a[:16, :64], b[:16, :64], out[:16, :16], (16, 16, 64)), devices=[device])


def windowed(x, out, window, batches, rows: kp.Const):
    """Attention without a softmax. Its mask is open for some tiles of keys and not for others."""
    first, total = kp.global_id() * rows, tile.zeros((rows, 64))
    query = tile.load(x[0], (first, 0), (rows, 64))
    for start in range(0, min(first + rows, x.shape[1]), 64):
        keys = x[1 + start // 64 % batches]
        distance = first + tile.rows(rows) - (start + tile.columns(64))
        scores = kp.where((distance >= 0) & (distance < window), query @ tile.load(keys, (start, 0), (64, 64)).T, 0)
        total = -total + scores.astype(x.dtype) @ tile.load(keys, (start + 1, 0), (64, 64))
    tile.store(out, (first, 0), total)


def test_warpgroups_take_turns_and_skip_a_mask_that_is_open():
    given = np.zeros((2, 64, 64), np.float16), np.zeros((64, 64), np.float32), 5, 1, 128
    text = kp.kernel(windowed).source("cuda", *given, grid=1)
    first = text.index("wgmma.commit_group", text.index("bool has_run"))
    second = text.index("wgmma.commit_group", first + 1)
    assert text.index("bar.arrive", first) < text.index("wgmma.wait_group", first) < text.index("bar.sync %0", first)
    assert text.index("}\n", second) < text.index("wgmma.wait_group", second)
    assert all(line.startswith(" " * 24) for line in text[first:second].splitlines() if " : 0.0f" in line)


@only_on("cuda", "cpu")
@pytest.mark.parametrize("rows", [64, 128, 192])
def test_a_loop_of_two_products_with_a_mask(device, rows):
    x, out, kernel = signed((2, 768, 64), np.float16), np.zeros((768, 64), np.float32), kp.kernel(windowed)
    with pytest.raises(IndexError, match="index 2 is out of range"):
        kernel[768 // rows](x, out, 300, 2, rows, device=device)
    (q, k), (i, j) = x.astype(np.float32), np.indices((768, 768))
    v = np.pad(k[1:], ((0, 1), (0, 0)))
    signs = 1 - 2 * ((((i // rows + 1) * rows - 1) // 64 - j // 64) % 2)
    for window in (1, 300, 2**31 - 1):
        kernel[768 // rows](x, out, window, 1, rows, device=device)
        assert_same(out, (q @ k.T * ((i >= j) & (i - j < window)) * signs).astype(np.float32) @ v)


@only_on("cuda", "cpu")
@pytest.mark.parametrize("bad", [64, -65, 1 << 30])
def test_a_bad_index_in_a_gathered_factor_raises(device, bad):
    @kp.kernel
    def picked(x, rows, out):
        factor = x[tile.load(rows, 0, 64).T, tile.columns(64)]
        out[tile.load(rows, 64, 64).T, tile.columns(64)] = factor @ factor.T

    x, out = signed((64, 64), np.float16), np.zeros((64, 64), np.float32)
    for place in (5, 70):
        rows = np.arange(128, dtype=np.int32) % 64
        rows[place] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            picked[1](x, rows, out, device=device)
    picked[1](x, np.arange(128, dtype=np.int32) % 64, out, device=device)
    assert_same(out, x.astype(np.float32) @ x.T.astype(np.float32))


@kp.kernel
def scattered(x, rows, out):
    factor, j = tile.load(x, (0, 0), (72, 64)), kp.global_id() * 64
    out[tile.load(rows, 0, 72).T, j + tile.columns(64)] = factor @ tile.load(x, (j, 0), (64, 64)).T


@for_dtypes(kp.f16, kp.f32)
def test_a_result_is_scattered_in_packs(dtype):
    given = np.zeros((128, 64), np.float16), np.zeros(72, np.int32), np.zeros((90, 128), dtype.dtype)
    stores = re.findall(r"^.*\bout\[.*\] = ", scattered.source("cuda", *given, grid=2), re.MULTILINE)
    assert stores and all("kp_Pack" in store for store in stores)


@only_on("cuda")
@for_dtypes(kp.f16, kp.f32)
def test_a_scattered_result_reaches_only_its_rows(device, dtype):
    x, rows = signed((128, 64), np.float16), np.random.default_rng(0).permutation(90)[:72].astype(np.int32) - 45
    out, expected = np.ones((2, 90, 128), dtype.dtype)
    expected[rows] = x[:72].astype(np.float32) @ x.T
    scattered[2](x, rows, out, device=device)
    assert_same(out, expected)
    with pytest.raises(IndexError, match="out of range for axis 1"):
        scattered[2](x, rows, out[:, :120], device=device)
