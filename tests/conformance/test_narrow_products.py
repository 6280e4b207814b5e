"""Products of narrow types over their whole range. A CPU multiplies several of their elements in each lane."""

import math
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.cpu import dot_instructions, jit
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.scheduling.schedule import Schedule
from kernelpy.passes.tiles import panel_lowering
from tests.support.compiling import translation
from tests.support.devices import only_on
from tests.support.values import assert_same, random_bits, signed


@kp.kernel
def product(a, b, out, shape: kp.Const, is_turned: kp.Const = (False, False), origin=0):
    rows, columns, depth = shape
    i, j, total = (
        kp.global_id(0) * rows + origin,
        kp.global_id(1) * columns + origin,
        tile.zeros((rows, columns), out.dtype),
    )
    for k in range(origin, a.shape[not is_turned[0]], depth):
        left = tile.load(a, (k, i), (depth, rows)).T if is_turned[0] else tile.load(a, (i, k), (rows, depth))
        right = tile.load(b, (j, k), (columns, depth)).T if is_turned[1] else tile.load(b, (k, j), (depth, columns))
        total += left @ right
    tile.store(out, (i, j), total)


def numbers(shape, dtype):
    return (
        signed(shape, dtype.dtype, shape[0])
        if dtype.is_float
        else random_bits(math.prod(shape), dtype.dtype).reshape(shape)
    )


def assert_product(device, dtypes, shape, is_turned, origin=0):
    """The result is larger than the product, to show the zeros beyond the edges."""
    a, b = numbers((37, 53), dtypes[0]), numbers((53, 67), dtypes[1])
    out = np.ones((50, 100), np.float32 if dtypes[0].is_float else np.int32)
    given = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((a, b), is_turned, strict=True)]
    grid = [math.ceil((length - origin) / side) for length, side in zip(out.shape, shape, strict=False)]
    product[*grid](*given, out, shape, is_turned, origin, device=device)
    assert_same(out, np.pad(a.astype(out.dtype) @ b.astype(out.dtype), [(0, 13), (0, 33)]))


@pytest.mark.parametrize("dtypes", [(kp.i8, kp.i8), (kp.u8, kp.i8), (kp.u8, kp.u8), (kp.i16, kp.i8)], ids=str)
def test_integers_of_either_sign(device, dtypes):
    assert_product(device, dtypes, (16, 32, 16), (False, True))


@only_on("cpu")
@pytest.mark.parametrize(
    ("dtype", "shape", "is_turned"),
    [
        (kp.i8, (20, 70, 24), (False, False)),
        (kp.i8, (9, 130, 68), (True, True)),
        (kp.i16, (32, 24, 10), (True, False)),
        (kp.bf16, (13, 64, 34), (True, True)),
        (kp.bf16, (64, 8, 8), (False, False)),
    ],
    ids=str,
)
def test_ragged_words_and_edges(device, dtype, shape, is_turned):
    for origin in (0, -3):
        assert_product(device, (dtype, dtype), shape, is_turned, origin)


@pytest.mark.parametrize(("whole", "real"), [(kp.i8, kp.f8e5m2), (kp.u8, kp.bf16), (kp.i16, kp.bf16)], ids=str)
def test_integers_are_not_rounded_to_the_other_factor_s_float(device, whole, real):
    a, b, out = numbers((8, 8), whole), numbers((8, 8), real), np.zeros((8, 8), np.float32)
    product[1, 1](a, b, out, (8, 8, 8), device=device)
    assert_same(out, a.astype(np.float32) @ b.astype(np.float32))


def assert_keeps_subnormals(kernel, device):
    """As factors, as products and as totals: the second step of K adds only zeros."""
    for powers in [(-130, 100), (100, -130), (-70, -70), (-56, -56), (0, 0)]:
        a, b = (numbers((16, 32), kp.f64) * 2.0**power for power in powers)
        a[:, 16:], out = 0, np.zeros((16, 16), np.float32)
        kernel[1, 1](*(x.astype(kp.bf16.dtype) for x in (a, b)), out, (16, 16, 16), (False, True), device=device)
        assert_same(out, (a @ b.T).astype(np.float32))


@only_on("cpu", "cuda")
def test_bf16_keeps_subnormals(device):
    assert_keeps_subnormals(product, device)


@only_on("cpu")
def test_bf16_keeps_subnormals_beside_an_instruction_that_flushes_them(device, monkeypatch):
    """Few processors have it, so it is written out."""

    def dot(f, op, a, b, total):
        def flushed(x):
            size = f.intrinsic("fabs", x)
            is_tiny = f.emit(x.type.of("i1"), f"fcmp olt {size}, {x.type.constant('0x3810000000000000').text}")
            return f.select(is_tiny, x.type.constant(0.0), x)

        for name, operand in [("shl", 16), ("and", -1 << 16)]:
            halves = (f.binary(name, word, operand) for word in (a, b))
            x, y = (flushed(f.emit(total.type, f"bitcast {half} to {total.type}")) for half in halves)
            total = flushed(f.binary("fadd", flushed(total), f.binary("fmul", x, y)))
        return total

    monkeypatch.setattr(panel_lowering, "instruction_for", lambda *_: dot_instructions._BF16)
    monkeypatch.setattr(dot_instructions, "_in_one_register", dot)
    assert_keeps_subnormals(kp.kernel(product.python_function), device)


@pytest.mark.parametrize(
    ("model", "features", "dtype", "instruction"),
    [
        ("sapphirerapids", "+sse2,+avx512bw,+avx512vnni,+avx512bf16", kp.i8, r"vpdpbusd.*zmm"),
        ("sapphirerapids", "+sse2,+avx512bw,+avx512vnni,+avx512bf16", kp.bf16, r"vfmadd.*zmm"),
        ("znver4", "+sse2,+avx512bw,+avx512vnni,+avx512bf16", kp.bf16, r"vdpbf16ps.*zmm"),
        ("znver4", "+sse2,+avx512bw,+avx512vnni,+avx512bf16", kp.f8e4m3, r"vdpbf16ps.*zmm"),
        ("alderlake", "+sse2,+avx2,+avxvnni", kp.i8, r"vpdpbusd.*ymm"),
        ("haswell", "+sse2,+avx2", kp.i8, r"vpmaddwd.*ymm"),
        ("x86-64", "+sse2", kp.u8, r"pmaddwd.*xmm"),
    ],
    ids=str,
)
def test_each_processor_gets_its_own_instruction(model, features, dtype, instruction):
    x, out = np.zeros((64, 64), dtype.dtype), np.zeros((64, 64), np.float32 if dtype.is_float else np.int32)
    translated = translation(product, x, x, out, (64, 64, 64), (False, True), 0, grid=(1, 1))
    machine = Machine("x86_64-unknown-linux-gnu", model, features)
    text = emit(Schedule(translated.optimised), translated.library, machine).text
    assert re.search(instruction, jit.assembly(text, machine))
