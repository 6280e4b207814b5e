"""A thread's accesses to neighbouring elements become one, where that cannot be told apart."""

import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda import emitter as cuda
from kernelpy.backends.webgpu.shader import lowering as webgpu
from kernelpy.ir import ops
from kernelpy.passes.pipeline import lower
from tests.support.compiling import count, translation
from tests.support.devices import require
from tests.support.machines import explained
from tests.support.values import assert_same, for_dtypes, small_numbers


@kp.kernel(workgroup=8)
def reverse(x, out, run: kp.Const):
    staged, t = kp.shared(8 * run, x.dtype), kp.local_id()
    for row in range(len(x)):
        for k in kp.unroll(range(run)):
            staged[run * t + k] = x[row, run * t + k]
        kp.barrier()
        for k in kp.unroll(range(run)):
            out[row, run * t + k] = staged[run * (7 - t) + (run - 1 - k)]
        kp.barrier()


@kp.kernel
def running_sums(x):
    first = 4 * kp.global_id()
    x[first] = 1
    for k in kp.unroll(range(1, 4)):
        x[first + k] += x[first + k - 1]


@kp.kernel
def copy_fours(x, out, step: kp.Const, shift: kp.Const, clears: kp.Const):
    i = kp.global_id()
    for k in kp.unroll(range(4)):
        out[4 * i + k] = x[step * i + shift + k]
    if clears:
        out[4 * i] = 0


def packs(kernel, *arguments, target=cuda.TARGET):
    translated = translation(kernel, *arguments, for_gpu=True)
    program = lower(translated.optimised, target, translated.library)
    return count(program, ops.LOAD_PACK), count(program, ops.STORE_PACK)


@for_dtypes(kp.u8, kp.f16, kp.f32, kp.i64)
def test_global_and_shared_memory_move_16_bytes(device, dtype):
    require(device, dtype)
    run = 16 // dtype.itemsize
    x, out = small_numbers((3, 8 * run), dtype), np.zeros((3, 8 * run), dtype)
    reverse[8](x, out, run, device=device)
    assert_same(out, x[:, ::-1])
    assert packs(reverse, x, out, run) == packs(reverse, x, out, run, target=webgpu.TARGET) == (2, 2)


def test_a_load_sees_the_store_before_it(device):
    x = np.full(8, 2, np.int32)
    running_sums[2](x, device=device)
    assert_same(x, [1, 3, 5, 7] * 2)


def test_an_index_out_of_range_within_a_pack_is_reported(device):
    with pytest.raises(IndexError, match="index 7 is out of range for axis 0 of x"):
        copy_fours[2](np.zeros(7, np.int32), np.zeros(8, np.int32), 4, 0, False, device=device)


def test_only_aligned_packs_merge():
    x, out = kp.zeros(9), kp.zeros(8)
    assert packs(copy_fours, x, out, 4, 0, False) == (1, 1)
    assert packs(copy_fours, x[1:], out, 4, 0, False) == packs(copy_fours, x, out, 2, 0, False) == (0, 1)
    assert packs(copy_fours, x, out, 4, 1, False) == (0, 1)


def test_wgsl_never_writes_part_of_a_vector():
    assert packs(copy_fours, kp.zeros(8), kp.zeros(8), 4, 0, True, target=webgpu.TARGET) == (1, 0)


@kp.kernel(workgroup=16, checked=False)
def smooth_rows(x, out, width):
    """Each thread copies pairs from its own row, and works on them in shared memory."""
    staged, t = kp.shared((8, 16), x.dtype), kp.local_id()
    for pair in range(0, width // 2, 2):
        for k in kp.unroll(range(4)):
            staged[2 * pair + k, t] = x[2 * (kp.u32(t * (width // 2)) + kp.u32(pair + k // 2)) + k % 2]
    for _ in range(width):
        for k in kp.unroll(range(1, 8)):
            staged[k, t] += staged[k - 1, t]
    out[t] = staged[7, t]


def test_the_cpu_merges_the_accesses_of_a_workgroup_and_keeps_its_lanes():
    x, out = small_numbers(16 * 8, kp.i32), np.zeros(16, np.int32)
    smooth_rows[16](x, out, 8)
    expected = x.reshape(16, 8)
    for _ in range(8):
        expected = expected.cumsum(1, dtype=np.int32)
    assert_same(out, expected[:, 7])
    text = explained(smooth_rows, 16, x, out, 8)
    assert "16 lanes" in text and "x: load of 4 elements for each lane" in text


def test_accesses_do_not_merge_across_a_barrier(device):
    @kp.kernel(workgroup=32, checked=False)
    def pass_on(x, out):
        t = kp.u32(kp.local_id())
        x[2 * t] = t
        kp.barrier()
        out[t] = x[2 * ((t + 1) % 32)]
        kp.barrier()
        x[2 * t + 1] = 0

    out = np.zeros(32, np.uint32)
    pass_on[32](np.zeros(64, np.uint32), out, device=device)
    assert_same(out, np.roll(np.arange(32, dtype=np.uint32), -1))


def test_the_cpu_loads_a_record_once_if_the_lanes_turn_out_to_share_it():
    @kp.kernel(workgroup=16, checked=False)
    def repeat(x, out, times: kp.u32):
        row = kp.u32(kp.global_id()) // times
        out[kp.global_id()] = x[2 * row] - x[2 * row + 1]

    x, out = small_numbers(6, kp.i32), np.zeros(64, np.int32)
    repeat[64](x, out, 24)
    assert_same(out, np.repeat(x[::2] - x[1::2], 24)[:64])
    assert len(re.findall(r"ptr %x, .*\n.* = load i32,", repeat.source("llvm", x, out, 24))) == 2
