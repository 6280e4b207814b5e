"""Products of narrow types over their whole range. A CPU multiplies several of their elements in each lane."""

import math
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.cpu import dot_instructions, jit, machine
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.scheduling.schedule import Schedule
from kernelpy.passes.tiles import panel_lowering
from tests.support.amx import WrittenOutAmx
from tests.support.compiling import translation
from tests.support.devices import only_on
from tests.support.values import assert_same, random_bits, signed

AMX = "+sse2,+avx512bw,+avx512vnni,+amx-tile,+amx-bf16,+amx-int8"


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


def assert_product(device, dtypes, shape, is_turned, origin=0, kernel=product):
    """The result is larger than the product, to show the zeros beyond the edges."""
    a, b = numbers((37, 53), dtypes[0]), numbers((53, 67), dtypes[1])
    out = np.ones((50, 100), np.float32 if dtypes[0].is_float else np.int32)
    given = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((a, b), is_turned, strict=True)]
    grid = [math.ceil((length - origin) / side) for length, side in zip(out.shape, shape, strict=False)]
    kernel[*grid](*given, out, shape, is_turned, origin, device=device)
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


def assert_keeps_subnormals(kernel, device, side=16):
    """As factors, as products and as totals: the second step of K adds only zeros."""
    for powers in [(-130, 100), (100, -130), (-70, -70), (-56, -56), (0, 0)]:
        a, b = (numbers((side, 2 * side), kp.f64) * 2.0**power for power in powers)
        a[:, side:], out = 0, np.zeros((side, side), np.float32)
        kernel[1, 1](*(x.astype(kp.bf16.dtype) for x in (a, b)), out, (side,) * 3, (False, True), device=device)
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
        ("sapphirerapids", AMX, kp.bf16, r"tdpbf16ps\s+%tmm"),
        ("sapphirerapids", AMX, kp.i8, r"tdpbssd\s+%tmm"),
        ("sapphirerapids", AMX, kp.i16, r"vp(maddwd|dpwssd).*zmm"),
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
    target = Machine("x86_64-unknown-linux-gnu", model, features)
    text = emit(Schedule(translated.optimised), translated.library, target).text
    assert re.search(instruction, jit.assembly(text, target))


@pytest.mark.parametrize("is_granted", [False, True])
def test_amx_needs_the_system_s_permission(monkeypatch, is_granted):
    """The features are part of the key of compiled code."""
    monkeypatch.setattr(machine.llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: AMX))
    monkeypatch.setattr(machine, "_request_amx", lambda: is_granted)
    host = machine._host.__wrapped__("")
    assert ("+amx" in host.features) == is_granted
    assert dot_instructions.vector_unit(host).dot_instructions[0].name == ("tdpbf16ps" if is_granted else "vpdpbusd")


@pytest.fixture
def written_out_amx(monkeypatch):
    unit = WrittenOutAmx(monkeypatch)
    yield unit
    assert not unit.errors


@pytest.fixture
def with_amx(device, request):
    """Makes kernels that use the processor's AMX, or else one that is written out."""
    unit = None if device.capabilities.matrix_dtypes else request.getfixturevalue("written_out_amx")
    yield lambda function=product.python_function: kp.kernel(function)
    assert unit is None or unit.executed


@only_on("cpu")
@pytest.mark.parametrize(
    ("dtypes", "shape", "is_turned"),
    [
        ((kp.bf16, kp.bf16), (33, 70, 40), (False, False)),
        ((kp.f8e4m3, kp.bf16), (64, 48, 32), (True, True)),
        ((kp.i8, kp.i8), (20, 130, 64), (False, True)),
        ((kp.i8, kp.u8), (40, 64, 44), (True, False)),
        ((kp.u8, kp.i8), (32, 128, 16), (False, False)),
        ((kp.u8, kp.u8), (32, 32, 128), (False, False)),
    ],
    ids=str,
)
def test_amx_with_ragged_blocks_and_edges(device, with_amx, dtypes, shape, is_turned):
    kernel = with_amx()
    for origin in (0, -35):
        assert_product(device, dtypes, shape, is_turned, origin, kernel)


@only_on("cpu")
def test_bf16_keeps_subnormals_beside_amx(device, with_amx):
    assert_keeps_subnormals(with_amx(), device, 32)


@only_on("cpu")
def test_amx_reads_factors_before_the_result_replaces_them(device, with_amx):
    @with_amx
    def square(x, out, count):
        total = tile.load(x, (0, 0), (64, 64))
        for _ in range(count):
            total = total.astype(kp.i8) @ total.astype(kp.u8) + tile.columns(64)
        tile.store(out, (0, 0), total)

    x, out = numbers((64, 64), kp.i32), np.zeros((64, 64), np.int32)
    square[1](x, out, 2, device=device)
    for _ in range(2):
        x = x.astype(np.int8).astype(np.int32) @ x.astype(np.uint8) + np.arange(64, dtype=np.int32)
    assert_same(out, x)


@only_on("cpu")
def test_amx_restores_another_library_s_configuration(device, written_out_amx):
    registers = written_out_amx.registers[threading.get_ident()]
    registers.configuration = theirs = b"\1".ljust(64, b"\0")
    x, out = np.ones((32, 64), np.int8), np.zeros((32, 32), np.int32)
    kp.kernel(product.python_function)[1, 1](x, x, out, (32, 32, 64), (False, True), device=device)
    assert "tdpbssd" in written_out_amx.executed and (out == 64).all()
    assert registers.configuration == theirs
