"""What the compiler does to a product's tiles and loops for Hopper, as its emitted code shows."""

import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.cuda.architectures import HOPPER
from kernelpy.backends.cuda.emitter import emit, options
from kernelpy.lib.products.gemm import Gemm
from kernelpy.lib.products.matmul_kernels import matmul_kernel
from kernelpy.lib.products.quantized import Packing
from kernelpy.lib.products.quantized_matmul import OnTensorCores
from tests.conformance.test_tensor_cores import across_the_depth, dequantised, loaded, loads, windowed
from tests.support.compiling import translation
from tests.support.devices import only_on
from tests.support.nvrtc import run_nvrtc, source_for
from tests.support.values import assert_same, signed

SHAPE = 128, 128, 64


def emitted(form, grid, *more, types=(np.float16, np.float16), result=(64, 64)):
    given = *(np.zeros((64, 64), dtype) for dtype in types), np.broadcast_to(np.float16(0), result).copy(), *more
    return emit(translation(kp.kernel(form), *given, grid=grid, for_gpu=True), HOPPER)


def test_a_large_grid_has_its_tiles_joined_and_shares_a_factor_in_clusters():
    source = emitted(loaded, (32, 32), SHAPE)
    assert source.pipeline.schedule[:2] == ((1, 2), 0)
    assert source.pipeline.schedule.workgroups((32, 32), resident=133) == 132
    assert "m64n256k16" in source.printed.text
    assert source.printed.text.count("multicast::cluster") == 1


@pytest.mark.parametrize(
    ("grid", "result"),
    [((8, 8), (64, 64)), ((3, 1), (64, 64)), ((32, 32), (4097, 4097))],
    ids=["few threads", "a short grid", "a result that the grid does not cover"],
)
def test_threads_stay_apart(grid, result):
    assert emitted(loaded, grid, SHAPE, result=result).pipeline.schedule[:2] == ((1, 1), None)


def counted(a, b, out, counts):
    i, j = kp.global_id(0) * 128, kp.global_id(1) * 128
    left, right = loads(a, b, (i, j, 0), SHAPE)
    tile.store(out, (i, j), left @ right.T)
    counts[0] += 1


def normalised(a, b, out, _):
    i, j = kp.global_id(0) * 128, kp.global_id(1) * 128
    left, right = loads(a, b, (i, j, 0), SHAPE)
    tile.store(out, (i, j), left @ right.T - tile.max(left @ right.T, 1))


def overlapping(a, b, out, _):
    i, j = kp.global_id(0) * 128, kp.global_id(1) * 128
    left, right = loads(a, b, (i, j // 2, 0), SHAPE)
    tile.store(out, (i, j), left @ right.T)


@pytest.mark.parametrize("form", [counted, normalised, overlapping])
def test_threads_are_not_joined_where_that_would_change_the_result(form):
    given = *np.zeros((3, 64, 64), np.float16), np.zeros(1, np.int32)
    assert translation(kp.kernel(form), *given, grid=(32, 32), for_gpu=True).optimised.joinable.get(1) is None


def test_a_computed_right_factor_changes_places_and_stays_in_registers():
    text = emitted(dequantised, (1, 1), SHAPE, types=(np.float16, np.int8)).printed.text
    consumers = text[: text.index("setmaxnreg.dec")]
    assert "st.shared" not in consumers and "bar.sync" not in consumers
    assert "stmatrix.sync.aligned.m8n8.x4.trans" in consumers


def test_tf32_is_rounded_by_tma_and_read_across_its_rows_if_need_be():
    def plain(a, b, out):
        tile.store(out, (0, 0), tile.dot(tile.load(a, (0, 0), (128, 32)), tile.load(b, (0, 0), (32, 128)), tf32=True))

    source = emitted(plain, 1, types=(np.float32, np.float32))
    assert [each.element.name for each in source.pipeline.maps if each.array.name != "out"] == ["TF32"] * 2
    assert "k8.f32.tf32.tf32" in source.printed.text
    assert "st.shared" not in source.printed.text.partition("setmaxnreg.dec")[0]
    assert "tf32.tf32" in emitted(across_the_depth, (1, 1), SHAPE, types=(np.float32, np.float32)).printed.text


def with_bias(a, b, out, bias):
    left, right = loads(a, b, (0, 0, 0), (128, 256, 64))
    tile.store(out, (0, 0), max(left @ right.T * tile.load(bias, 0, 256), 0))


def test_a_large_epilogue_is_computed_as_it_is_stored():
    text = emitted(with_bias, 1, np.zeros(256, np.float32)).printed.text
    assert text.index("stmatrix") < text.rindex("= bias[")


def gated(product, bias, residual):
    summed = (product + bias).astype(product.dtype)
    return max(summed, 0) * residual, summed


def test_the_operands_of_an_epilogue_pass_through_the_ring_of_a_factor():
    kernel = matmul_kernel(Gemm(128, 256, 64, 1024, False, True, False), False, gated, 1)
    a, b, out, second, residual = (np.empty((4096, 4096), np.float16) for _ in range(5))
    given = a, b, out, 4096, second, np.empty(4096, np.float16), residual
    source = emit(translation(kernel, *given, grid=(1, 32, 16), for_gpu=True), HOPPER)
    stages = re.findall(r"([\w\[\]]+)\[(\d)\]", source.pipeline.summary[1])
    assert dict(stages) == {"a": "4", "b": "4", "results": "2", "operands[1]": "1", "operands[2]": "4"}
    assert source.printed.text.count("global.shared::cta.bulk_group") == 2 * 4


@only_on("cuda")
@pytest.mark.parametrize(("m", "k", "n"), [(4096, 512, 2048), (4001, 64, 3000), (3000, 200, 3001), (300, 64, 264)])
def test_epilogues_with_a_row_a_matrix_and_two_results(device, m, k, n):
    a, b, bias, residual = (signed(shape, np.float16) for shape in ((m, k), (n, k), (n + 1,), (m, n)))
    summed = (a.astype(np.float32) @ b.T.astype(np.float32)).astype(np.float16) + bias[1:]
    a_there, b_there, bias, residual_there = (kp.asarray(x, device=device) for x in (a, b, bias, residual))
    found = kp.lib.matmul(a_there, b_there.T, epilogue=gated, operands=(bias[1:], residual_there), dtype=(kp.f16,) * 2)
    assert_same(found[0].numpy(), np.maximum(summed, 0) * residual)
    assert_same(found[1].numpy(), summed)


def test_the_first_product_of_attention_runs_beside_the_work_on_the_one_before():
    given = np.zeros((2, 64, 64), np.float16), np.zeros((64, 64), np.float32), 5, 1, 128
    source = emit(translation(kp.kernel(windowed), *given, for_gpu=True), HOPPER)
    loop = source.printed.text.partition("bool has_run")[2]
    assert loop.index("wgmma.commit_group") < loop.index(" : 0.0f") < loop.index("has_run = true")
    assert source.pipeline.schedule[2:] == (True, False, [0])


def with_scaled_queries(x, out):
    query, total = (tile.load(x, (kp.global_id() * 192, 0), (192, 64)) * 2).astype(x.dtype), 0
    for start in range(0, len(x), 64):
        keys = tile.load(x, (start, 0), (64, 64))
        total = -total + kp.clip(query @ keys.T, -2, 2).astype(x.dtype) @ keys
    tile.store(out, (kp.global_id() * 192, 0), total)


def test_a_factor_that_a_loop_does_not_change_lies_in_shared_memory():
    """In registers, ptxas 13.0 gives its place to the next product's."""
    text = kp.kernel(with_scaled_queries).source("cuda", np.zeros((64, 64), np.float16), np.zeros((64, 64)), grid=1)
    first = next(line for line in text.splitlines() if "wgmma.mma_async" in line)
    assert first.count('"l"(') == 2


@only_on("cuda", "cpu")
def test_such_a_factor_lasts_through_the_loop(device):
    x, out = signed((384, 64), np.float16), np.zeros((384, 64), np.float32)
    kp.kernel(with_scaled_queries)[2](x, out, device=device)
    x, signs = x.astype(np.float32), np.repeat([-1, 1] * 3, 64)
    np.testing.assert_array_equal(out, np.clip(2 * x @ x.T, -2, 2) * signs @ x)


def test_quantised_codes_are_unpacked_in_pairs_straight_from_their_stage():
    kernel = matmul_kernel(OnTensorCores(Packing(4), 16, 1, 8), False, None)
    x, words = np.zeros((16, 256), np.float16), np.zeros((40, 64), np.int32)
    consumers = kernel.source("cuda", x, words, x.copy(), 256, grid=(1, 1, 1)).partition("cp.async.wait_all")[0]
    pairs = 64 * 256 // 128 // 2
    assert consumers.count("sub.rn.f16x2") == consumers.count(", 4097)") == pairs
    assert "mma.sync" in consumers and "bar.sync" not in consumers


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"])
def test_the_librarys_largest_tile_does_not_spill(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel = matmul_kernel(
        Gemm(128, 256 if architecture == "sm_90a" else 128, 64, 1024, False, False, False), False, None
    )
    translated = translation(kernel, *np.zeros((3, 64, 64), np.float16), 64, grid=(1, 32, 32), for_gpu=True)
    source = source_for(translated, architecture)
    _, log = run_nvrtc(source, (f"-arch={architecture}", "--ptxas-options=-v", "--no-cache", *options(False)))
    assert "mma" in source and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@only_on("cuda", "cpu")
def test_joined_threads_stop_at_the_end_of_an_odd_grid(device):
    """The first result is larger than the grid, and the second is not."""
    a, b = signed((33 * 128, 64), np.float16), signed((33 * 128, 64), np.float16, seed=1)
    product, kernel = a.astype(np.float32) @ b.T.astype(np.float32), kp.kernel(loaded)
    for covered in (31, 33):
        out, expected = np.zeros_like(product), np.zeros_like(product)
        kernel[covered, covered](a, b, out, SHAPE, device=device)
        expected[: covered * 128, : covered * 128] = product[: covered * 128, : covered * 128]
        assert_same(out, expected)


@only_on("cuda")
def test_a_failed_check_ends_both_workgroups_of_a_cluster(device):
    @kp.kernel
    def picked(a, b, choices, out):
        i, j, total = kp.global_id(0) * 128, kp.global_id(1) * 256, 0
        for k in range(len(choices)):
            total += tile.load(a, (i, 0), (128, 64)) @ tile.load(b[choices[k]], (j, 0), (256, 64)).T
        tile.store(out, (i, j), total)

    a, out = signed((4096, 64), np.float16), np.zeros((4096, 4096), np.float32)
    with pytest.raises(IndexError, match="index 7 is out of range"):
        picked[32, 16](a, a[None], np.int32([0] * 9 + [7]), out, device=device)
    picked[32, 16](a, a[None], np.int32([0] * 9), out, device=device)
    assert_same(out, 9 * (a.astype(np.float32) @ a.T.astype(np.float32)) + 0)


@only_on("cuda")
def test_fast_tanh_keeps_six_digits(device):
    @kp.kernel(fast_math=True)
    def squash(x):
        x[kp.global_id()] = kp.tanh(x[kp.global_id()])

    sizes = np.geomspace(1e-30, 200, 100_000)
    x = np.float32([*sizes, *-sizes, 0, np.inf, -np.inf, np.nan])
    expected = np.tanh(x.astype(float))
    squash[len(x)](x, device=device)
    np.testing.assert_allclose(x, expected, rtol=2**-19)


def two_passes(x, y, weights, out):
    """The second loop multiplies by one tile both ways round, and scales its columns."""
    first, total = kp.global_id() * 128, tile.zeros((128, 64))
    own = tile.load(x, (first, 0), (128, 64))
    for start in range(0, len(y), 32):
        total += own[:, :32] @ tile.load(y, (start, 0), (32, 64))
    for start in range(0, len(y), 64):
        scores = own @ tile.load(y, (start, 0), (64, 64)).T * tile.load(weights, start - 3, 64)
        total += scores.astype(y.dtype) @ tile.load(y, (start, 0), (64, 64))
    tile.store(out, (first, 0), tile.load(out, (first, 0), (128, 64)) + (total * 2))


def test_loops_share_a_ring_a_factor_is_copied_once_and_a_row_ahead_of_time():
    given = *np.zeros((2, 64, 64), np.float16), np.zeros(64, np.float32), np.zeros((64, 64), np.float32)
    exact, fast = (
        emit(translation(kp.kernel(two_passes, fast_math=is_fast), *given, for_gpu=True), HOPPER)
        for is_fast in (False, True)
    )
    assert re.findall(r"(\w+)\[\d\]", exact.pipeline.summary[1]) == ["x", "y", "weights", "y"]
    assert exact.printed.text.count("mbarrier.init") == 2 * (2 + 6 + 6)
    assert "cp.async.ca" in exact.printed.text and "has_run" in exact.printed.text.rpartition("for (")[0]
    assert "cp.reduce.async.bulk" in fast.printed.text and "red.global.add" not in exact.printed.text


@pytest.mark.slow
@only_on("cuda")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [64, 61])
def test_such_loops_give_exact_sums(device, dtype, width):
    rng = np.random.default_rng(0)
    x, y, out = (
        rng.integers(-1, 2, (rows, width)) * (rng.random((rows, width)) < 0.2) for rows in (40_003, 150, 40_003)
    )
    weights = rng.integers(-1, 2, 140)
    first_pass = sum(x[:, : len(part)] @ part for part in np.split(y, range(32, 150, 32)))
    expected = out + 2 * (first_pass + x @ y.T * np.pad(weights, (3, 7)) @ y)
    given = x.astype(np.float16), y.astype(np.float16), weights.astype(np.float32), out.astype(dtype)
    kp.kernel(two_passes, fast_math=True)[313](*given, device=device)
    assert_same(given[3], expected.astype(dtype))
