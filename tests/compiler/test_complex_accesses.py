"""A complex number costs no more than a pair of floats: in accesses, and in arithmetic."""

import cmath
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelpy as kp
from kernelpy.ir import ops
from kernelpy.ir.traversal import instructions
from tests.support.compiling import count, lowered, translation
from tests.support.values import COMPLEX, for_dtypes, small_complex


@kp.kernel
def multiply(x, y, out):
    i = kp.global_id()
    out[i] = x[i] * y[i]


@kp.kernel
def row_sums(x, out):
    i, total = kp.global_id(), 0
    for k in range(x.shape[1]):
        total += x[i, k]
    out[i] = total


@kp.kernel(workgroup=64)
def permute(x, places, out):
    i, staged = kp.global_id(), kp.shared(64, x.dtype)
    staged[kp.local_id()] = x[kp.u32(places[i])]
    kp.barrier()
    out[places[i]] = staged[63 - kp.local_id()]


def bytes_moved(program):
    """The sizes of the accesses to floats."""
    sizes = {}
    for instr in instructions(program.body):
        if instr.op in (ops.LOAD, ops.STORE, ops.LOAD_PACK, ops.STORE_PACK) and instr.buffer.dtype.is_float:
            stored = (len(instr.args) - 1) * instr.buffer.dtype.itemsize
            sizes.setdefault(instr.buffer.name, set()).add(instr.dtype.itemsize or stored)
    return sizes


@for_dtypes(*COMPLEX)
def test_a_gpu_moves_both_parts_at_once(dtype):
    x, out, places = np.zeros(128, dtype), np.zeros(128, dtype), np.zeros(128, np.int32)
    whole = {dtype.itemsize}
    assert bytes_moved(lowered(permute, x, places, out, grid=128)) == {"x": whole, "staged": whole, "out": whole}
    assert permute.source("wgsl", x, places, out).count(f"array<vec2<{dtype.real}>") == 3
    strided = kp.zeros(256, dtype)[::2]
    assert bytes_moved(lowered(multiply, strided, strided, out, grid=128))["x"] == whole


def test_a_gpu_moves_two_neighbouring_c64_at_once():
    x, y, out = (np.zeros(128, kp.c64) for _ in range(3))
    assert bytes_moved(lowered(multiply, x, y, out, grid=128)) == {"x": {8, 16}, "y": {8, 16}, "out": {8, 16}}
    assert multiply.source("wgsl", x, y, out, grid=128).count("array<vec4<f32>>") == 3
    assert bytes_moved(lowered(row_sums, np.zeros((128, 64), kp.c64), out, grid=128))["x"] == {8, 16}


@pytest.mark.parametrize("length", [100, 1 << 17])
def test_the_cpu_loads_whole_vectors_of_pairs(length):
    explained = multiply.explain(*(np.zeros(length, kp.c64) for _ in range(3)), grid=length)
    assert explained.count("stride 2, by shuffles") == 3
    assert not re.search("gather|scatter", explained)


def test_the_cpu_keeps_the_parts_apart_in_shared_memory():
    explained = permute.explain(np.zeros(64, kp.c64), np.zeros(64, np.int32), np.zeros(64, kp.c64), grid=64)
    assert set(re.findall(r"staged: (\w+)", explained)) == {"contiguous"}


def test_wide_accesses_end_at_the_edges(device):
    x, y, out = small_complex(1027), small_complex(1027, seed=1), np.zeros(1028, kp.c64)
    multiply[1027](x, y, out, device=device)
    assert_array_equal(out, [*x * y, 0])
    with pytest.raises(IndexError, match=r"index 1027 is out of range for axis 0 of x, whose shape is \(1027,\)"):
        multiply[1028](x, y, out, device=device)
    rows, sums = kp.asarray(small_complex((70, 12)), device=device)[:, :11], np.zeros(70, kp.c64)
    row_sums[70](rows, sums)
    assert_array_equal(sums, rows.numpy().sum(1))
    places = np.random.default_rng(0).permutation(128).astype(np.int32)
    permute[128](x, places, out, device=device)
    assert_array_equal(out[places], x[places].reshape(2, 64)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda z, r: z * z, {ops.MUL: 4, ops.ADD: 1, ops.SUB: 1}),
        (lambda z, r: r * z, {ops.MUL: 2}),
        (lambda z, r: z / r, {ops.DIV: 2}),
        (lambda z, r: 1j * z, {}),
        (lambda z, r: cmath.exp(-2j * r * r / 3), {ops.MUL: 2, ops.DIV: 1, ops.SIN: 1, ops.COS: 1}),
    ],
)
def test_a_missing_part_takes_no_arithmetic_under_fast_maths(function, expected):
    @kp.kernel(fast_math=True)
    def apply(z, r, out):
        out[()] = function(z[()], r[()])

    program = translation(apply, np.zeros((), kp.c64), np.zeros((), kp.f32), np.zeros((), kp.c64)).optimised
    counted = ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.EXP, ops.SIN, ops.COS, ops.SELECT, ops.COPYSIGN
    assert {op: n for op in counted if (n := count(program, op))} == expected


def test_an_imaginary_exponent_takes_no_exponential():
    @kp.kernel
    def turn(k, n, out):
        out[()] = cmath.exp(-2j * kp.pi * k * k * k / n)

    assert count(translation(turn, 3, 7, np.zeros((), kp.c64)).optimised, ops.EXP) == 0
