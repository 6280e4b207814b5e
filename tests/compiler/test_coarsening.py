"""A GPU thread takes several elements where it can move them 16 bytes at a time."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda.architectures import HOPPER
from kernelpy.backends.cuda.emitter import emit
from kernelpy.ir import ops
from kernelpy.ir.traversal import computed_from, with_controls
from kernelpy.testing.programs.schedules import on_a_tiny_gpu
from tests.support.compiling import count, lowered, pack_bytes, translation
from tests.support.devices import only_on


@kp.kernel
def double(x, out):
    i = kp.global_id()
    if i < len(out):
        out[i] = x[i] + x[i]


@kp.kernel
def double_rows(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] + x[i, j]


@pytest.mark.parametrize("dtype", [kp.u8, kp.f16, kp.f32, kp.i64], ids=str)
def test_a_plain_kernel_moves_16_bytes(dtype):
    program = lowered(double, np.zeros(5, dtype), np.zeros(5, dtype))
    assert program.coarsening * dtype.itemsize == 16
    assert count(program, ops.LOAD_PACK) == count(program, ops.STORE_PACK) == 1


@pytest.mark.parametrize(("width", "factor"), [(8, 4), (7, 1)])
def test_rows_are_coarsened_only_if_each_is_aligned(width, factor):
    x, out = np.zeros((2, 3, width), np.float32)
    assert lowered(double_rows, x, out, grid=x.shape).coarsening == factor


def test_a_misaligned_view_is_not_read_in_packs():
    program = lowered(double, kp.zeros(9)[1:], kp.zeros(8))
    assert (count(program, ops.LOAD_PACK), count(program, ops.STORE_PACK)) == (0, 1)


LARGE = 2**22  # threads


def zeros(*shape, dtype=kp.f32):
    return np.zeros(shape, dtype)


def whole_numbers(*shape, dtype=kp.f32):
    """Any device adds and multiplies them exactly."""
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def padded(array, device):
    """On the device, with rows that start on multiples of 16 bytes."""
    width = array.shape[-1]
    block = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -width % 16)])
    return kp.asarray(block, device=device)[..., :width]


def centre(x, out):
    row, n, total = kp.global_id(0), x.shape[1], 0.0
    for j in range(kp.local_id(1), n, 256):
        total += x[row, j]
    total = kp.group_sum(total)
    for j in range(kp.local_id(1), n, 256):
        out[row, j] = x[row, j] - total


def in_groups(function):
    return kp.kernel(workgroup=(1, 256))(function)


@pytest.mark.parametrize("dtype", [kp.bf16, kp.f32], ids=str)
def test_a_workgroup_moves_16_bytes_in_its_loops(dtype):
    x, out = zeros(2, 2, 1024, dtype=dtype)
    program = lowered(in_groups(centre), x, out, grid=(LARGE // 256, 256))
    assert pack_bytes(program) == {"load x": 16, "store out": 16}
    assert program.hardware_threads * program.coarsening == 256


@pytest.mark.parametrize(("rows", "width", "factor"), [(8, 1024, 1), (2048, 1024, 4), (16384, 4096, 2)])
def test_threads_are_kept_for_a_small_launch_and_for_a_long_row_that_is_read_twice(rows, width, factor):
    x, out = zeros(2, 2, width, dtype=kp.bf16)
    assert lowered(in_groups(centre), x, out, grid=(rows, 256)).coarsening == factor


@pytest.mark.parametrize(("width", "is_paced"), [(1024, False), (4096, True), (32768, False)])
def test_few_workgroups_at_a_time_read_rows_twice_if_those_then_fit_the_cache(width, is_paced):
    source = emit(
        translation(in_groups(centre), *zeros(2, 2, width, dtype=kp.bf16), grid=(16384, 256), for_gpu=True), HOPPER
    )
    assert (source.dynamic_shared_bytes > 25_000, "u32 round" in source.printed.text) == (is_paced, is_paced)


@only_on("cuda", "webgpu", "vulkan")
@pytest.mark.parametrize("dtype", [kp.f16, kp.f32], ids=str)
@pytest.mark.parametrize("width", [3, 512, 777, 4099])
def test_a_coarsened_sum_has_the_same_bits(device, dtype, width):
    x = np.random.default_rng(width).normal(size=(3, width)).astype(dtype)

    def run():
        kernel, out = in_groups(centre), padded(np.zeros_like(x), device)
        kernel[3, 256](padded(x, device), out)
        return out.numpy(), kernel.explain(padded(x, device), out, grid=(3, 256))

    plain, _ = run()
    with on_a_tiny_gpu():
        coarsened, explanation = run()
    assert f"x: loaded {16 if width < 1024 else 2 * dtype.itemsize} bytes at a time" in explanation
    np.testing.assert_array_equal(coarsened, plain)


@pytest.mark.parametrize("width", [3, 512, 777])
def test_the_gradient_of_a_strided_loop(device, width):
    x, d_out = whole_numbers(2, 3, width)
    d_x = padded(np.ones_like(x), device)
    grads = {"out": padded(d_out, device), "x": d_x}
    with on_a_tiny_gpu():
        kp.vjp(in_groups(centre))[3, 256](padded(x, device), padded(x, device), grads=grads)
    np.testing.assert_array_equal(d_x.numpy(), 1 + d_out - d_out.sum(1, keepdims=True))


def test_that_gradient_moves_packs_and_needs_no_atomics():
    x, out, d_x, d_out = zeros(4, 2, 1024)
    text = kp.vjp(in_groups(centre)).source("cuda", x, out, grads={"out": d_out, "x": d_x}, grid=(LARGE // 256, 256))
    assert "*(kp_Pack<f32, 4>*)&d_x[" in text
    assert "atomicAdd" not in text
    assert "claims" not in text


@only_on("cuda", "webgpu", "vulkan")
def test_a_coarsened_loop_reports_an_index_past_the_end(device):
    x, out = padded(zeros(2, 600), device), padded(zeros(2, 599), device)
    with on_a_tiny_gpu(), pytest.raises(IndexError, match="index 599 is out of range for axis 1 of out"):
        in_groups(centre)[2, 256](x, out) or out.numpy()


@kp.kernel
def butterflies(x, out):
    p = kp.global_id()
    out[2 * p], out[2 * p + 1] = x[2 * p] + x[2 * p + 1], x[2 * p] - x[2 * p + 1]


@pytest.mark.parametrize("dtype", [kp.u8, kp.bf16, kp.f32, kp.f64], ids=str)
def test_pairs_move_16_bytes(dtype):
    assert pack_bytes(lowered(butterflies, *zeros(2, 64, dtype=dtype), grid=32)) == {"load x": 16, "store out": 16}


@kp.kernel
def swap_halves(table, which, half, x):
    row, j = kp.global_id(0), kp.global_id(1)
    low, high = x[row, j], x[row, j + half]
    x[row, j], x[row, j + half] = high * table[which[row], j], low


def test_rows_that_are_looked_up_or_shifted_move_16_bytes():
    program = lowered(swap_halves, zeros(2, 8), zeros(2, dtype=kp.i64), 8, zeros(2, 16), grid=(2, 8))
    assert pack_bytes(program) == {"load table": 16, "load x": 16, "store x": 16}


@pytest.mark.parametrize("dtype", [kp.f16, kp.f32], ids=str)
@pytest.mark.parametrize("half", [0, 37, 40, -40])
def test_a_shift_may_be_misaligned_or_negative_or_none(device, dtype, half):
    table, which, x = whole_numbers(3, 37, dtype=dtype), np.int32([2, -3]), whole_numbers(2, 80, dtype=dtype)
    expected, columns = x.copy(), np.arange(37)
    expected[:, columns], expected[:, columns + half] = x[:, columns + half] * table[which], x[:, columns]
    swap_halves[2, 37](padded(table, device), which, half, resident := padded(x, device))
    np.testing.assert_array_equal(resident.numpy(), expected)


@kp.kernel
def running_sums(x, first, out):
    i, total = kp.global_id(), 0.0
    for k in range(first, x.shape[1]):
        total += x[i, k]
        out[i, k] = total


def test_a_thread_moves_16_bytes_along_its_own_row():
    program = lowered(running_sums, zeros(2, 8), 0, zeros(2, 8), grid=2)
    assert pack_bytes(program) == {"load x": 16, "store out": 16}


@pytest.mark.parametrize("first", [0, 1, 4, 30])
def test_its_row_may_start_and_end_anywhere(device, first):
    x, out = whole_numbers(5, 23), padded(zeros(5, 23), device)
    running_sums[5](padded(x, device), first, out)
    np.testing.assert_array_equal(out.numpy(), np.where(np.arange(23) >= first, x, 0).cumsum(1))


def test_an_array_that_every_thread_may_skip_does_not_decide_whether_others_move_in_packs():
    @kp.kernel
    def add_if(x, bias, has_bias, out):
        i = kp.global_id()
        out[i] = x[i] + bias[i] if has_bias else x[i]

    program = lowered(add_if, zeros(8), zeros(1), False, zeros(8), grid=8)
    [(_, controls)] = [pair for pair in with_controls(program.body) if pair[0].op is ops.STORE_PACK]
    tested = computed_from([control.condition for control in controls], program.body)
    assert program.arrays[1].shape[0] not in tested


@kp.kernel
def rotate_half(x, out):
    row, j, half = kp.global_id(0), kp.global_id(1), x.shape[1] // 2
    out[row, j] = -x[row, j + half] if j < half else x[row, j - half]


def test_rows_on_the_two_sides_of_a_branch_need_not_both_be_in_range():
    program = lowered(rotate_half, *zeros(2, 2, 16), grid=(2, 16))
    [(_, controls)] = [pair for pair in with_controls(program.body) if pair[0].op is ops.STORE_PACK]
    assert pack_bytes(program) == {"load x": 16, "store out": 16}
    assert program.arrays[0].shape[1] not in computed_from([each.condition for each in controls], program.body)


@pytest.mark.parametrize("width", [6, 16, 38])
def test_each_lane_takes_its_own_side(device, width):
    x, out = whole_numbers(3, width), padded(zeros(3, width), device)
    rotate_half[x.shape](padded(x, device), out)
    np.testing.assert_array_equal(out.numpy(), np.hstack([-x[:, width // 2 :], x[:, : width // 2]]))


@pytest.mark.parametrize("dtype", [kp.u8, kp.f16], ids=str)
@pytest.mark.parametrize("n", [17, 18, 1001])
def test_stores_that_count_from_the_end_may_share_a_word(device, dtype, n):
    @kp.kernel
    def roll(x, out):
        out[kp.global_id() - 16] = x[kp.global_id()]

    x, out = (1 + np.arange(n) % 200).astype(dtype), np.zeros(n, dtype)
    roll[n](x, out, device=device)
    np.testing.assert_array_equal(out, np.roll(x, -16))
    assert "out: array<atomic<u32>>" in roll.source("wgsl", x, out)


def test_an_index_from_before_a_group_operation_serves_a_store_after_it(device):
    @kp.kernel(workgroup=128)
    def subtract_sum(x, n):
        i = kp.group_id() * n + kp.local_id()
        value = x[i]
        x[i] = value - kp.group_sum(value)

    x = whole_numbers(3, 128)
    resident = kp.asarray(x.flatten(), device=device)
    with on_a_tiny_gpu():
        subtract_sum[x.size](resident, 128)
    np.testing.assert_array_equal(resident.numpy().reshape(3, 128), x - x.sum(1, keepdims=True))
