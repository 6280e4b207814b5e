"""A shader converts f16 in hardware where that is exact, and narrow tiles move in words and packs."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.backends.webgpu import emitter
from kernelpy.backends.webgpu.shader.lowering import to_shader
from kernelpy.backends.webgpu.shader.shader_ir import Dialect
from kernelpy.ir import ops
from kernelpy.ir.nodes import Space
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles.products import to_registers
from tests.support.compiling import interpreted, pack_bytes, translation
from tests.support.devices import only_on
from tests.support.values import assert_same, for_dtypes, small_numbers

CONVERTING = Dialect(converts_f16=True, shared_bytes=48 << 10)
EVERY_F16 = np.arange(2**16, dtype=np.uint16).view(np.float16)


def assert_same_bits(actual, expected):
    """All NaNs count as equal."""
    bits = [np.where(np.isnan(x), x.dtype.type("nan"), x).view(f"u{x.itemsize}") for x in (actual, expected)]
    np.testing.assert_array_equal(*bits)


@kp.kernel
def copy(x, out):
    out[kp.global_id()] = x[kp.global_id()]


@only_on("webgpu")
def test_every_f16_is_widened_exactly(device):
    out = np.zeros(2**16, np.float32)
    copy[len(out)](EVERY_F16, out, device=device)
    assert_same_bits(out, EVERY_F16.astype(np.float32))


@only_on("webgpu")
def test_narrowing_rounds_to_even_around_every_f16(device):
    with np.errstate(all="ignore"):
        bits = EVERY_F16.astype(np.float32).view(np.uint32)
        near_ties = (bits + np.uint32([[0], [0xFFF], [0x1000], [0x1001]])).view(np.float32).ravel()
        x = np.concatenate([near_ties, np.arange(-4096, 4096, dtype=np.float32) * 2**-26, np.float32([1e9, -1e9])])
        expected = x.astype(np.float16)
    out = np.zeros_like(expected)
    copy[len(out)](x, out, device=device)
    assert_same_bits(out, expected)


@only_on("webgpu")
def test_each_op_on_f16_is_rounded(device):
    """NVIDIA's driver would fuse these, even across a conversion to f16 and back."""

    @kp.kernel
    def multiply_add(x, y, out):
        i = kp.global_id()
        out[i] = x[i] * y[i] + x[i]

    x, y = np.random.default_rng(0).normal(size=(2, 4096)).astype(np.float16)
    out = np.zeros_like(x)
    multiply_add[len(x)](x, y, out, device=device)
    assert_same_bits(out, x * y + x)


@kp.kernel
def arithmetic(x, y, out):
    i = kp.global_id()
    out[0, i], out[1, i], out[2, i], out[3, i] = x[i] + y[i], x[i] - y[i], x[i] * y[i], x[i] * 1.5


@only_on("webgpu")
def test_arithmetic_on_every_f16_is_exact(device):
    x, y = np.tile(EVERY_F16, 3), np.concatenate([np.roll(EVERY_F16, shift) for shift in (1, 15000, 32771)])
    out = np.zeros((4, len(x)), np.float16)
    arithmetic[len(x)](x, y, out, device=device)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, [x + y, x - y, x * y, x * 1.5])


def test_it_is_done_in_f16_where_the_adapter_can():
    translated = translation(arithmetic, EVERY_F16, EVERY_F16, np.zeros((4, 8), np.float16), for_gpu=True)
    code = emitter.emit(to_shader(translated, Dialect(converts_f16=True, computes_f16=True))).code
    assert code.startswith("enable f16;") and code.count("f32(f16(") >= 4
    assert "f16(" not in emitter.emit(to_shader(translated, CONVERTING)).code


@kp.kernel
def product(a, b, out, row, k, column, shape: kp.Const, transposes: kp.Const = False):
    m, n, depth = shape
    left = tile.load(a, (k, row), (depth, m)).T if transposes else tile.load(a, (row, k), (m, depth))
    right = tile.load(b, (column, k), (n, depth)).T if transposes else tile.load(b, (k, column), (depth, n))
    tile.store(out, (0, 0), left @ right)


def shader_of_a_product(dialect, transposes=False):
    a, b, out = np.zeros((3, 128, 128), np.float16)
    return to_shader(translation(product, a, b, out, 0, 0, 0, (128, 128, 64), transposes, for_gpu=True), dialect)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_product_of_f16_moves_whole_words(transposes):
    sizes = pack_bytes(shader_of_a_product(CONVERTING, transposes).program)
    assert sizes == {"load a": 4, "load b": 4, "store out": 4}


def test_each_element_of_a_factor_is_widened_once_and_straight_from_its_word():
    shader = shader_of_a_product(CONVERTING)
    widenings = [instr for instr in instructions(shader.main.body) if instr.op.name == "widen_halves"]
    assert len(widenings) == 2 * 16 * 128 // 256
    assert {instr.args[0].op for instr in widenings} == {ops.READ}
    staged = [x for x in instructions(shader.program.body) if x.op in (ops.LOAD, ops.STORE)]
    assert not [access for access in staged if access.buffer.space is Space.SHARED]


@only_on("cuda", "webgpu")
def test_one_array_moves_in_words_and_in_packs(device):
    @kp.kernel
    def mixed(x, out, other):
        tile.store(out, 0, tile.load(x, 0, 256))
        at = kp.global_id() * 2 + 10
        other[0] = x[at] - 2 * x[at + 1]

    x, out, other = small_numbers(256, np.float16), np.zeros(256, np.float16), np.zeros(1, np.float16)
    explanation = mixed.explain(*(kp.asarray(each, device=device) for each in (x, out, other)), grid=1)
    assert "x: loaded 16 bytes" in explanation
    assert "x: loaded 4 bytes" in explanation
    mixed[1](x, out, other, device=device)
    assert_same(out, x)
    assert other[0] == x[10] - 2 * x[11]


def test_a_shader_for_any_adapter_converts_in_software():
    assert "2x16float" in emitter.emit(shader_of_a_product(CONVERTING)).code
    assert "2x16float" not in emitter.emit(shader_of_a_product(Dialect())).code


ORIGINS = [(0, 0, 0), (8, 16, 8), (1, 3, 5), (2, 2, 2), (-8, -2, 40)]


@only_on("cuda", "webgpu")
@for_dtypes(kp.f16, kp.i8)
@pytest.mark.parametrize("transposes", [False, True])
def test_a_product_of_one_array_by_itself_is_right_at_any_origin(device, dtype, transposes):
    @kp.kernel
    def square(a, out, row, k, column):
        product.python_function(a, a, out, row, k, column, (32, 128, 48), transposes)

    a = small_numbers((144, 144), dtype)
    for origin in ORIGINS:
        out, expected = np.ones((2, 32, 128), np.int32 if dtype is kp.i8 else np.float16)
        square[1](a, out, *origin, device=device)
        square[1](a, expected, *origin, device="reference")
        assert_same(out, expected, str(origin))


@pytest.mark.parametrize("origin", ORIGINS[1:3], ids=str)
def test_staging_in_blocks_is_right_and_has_no_race(origin):
    a, out = small_numbers((80, 80), np.float16), np.zeros((24, 40), np.float32)
    results, expected = interpreted(to_registers, product, 1, a, a.copy(), out, *origin, (24, 40, 48), False)
    assert_same(results["out"], expected["out"])


@only_on("webgpu")
def test_stores_of_words_leave_their_neighbours_alone(device):
    @kp.kernel
    def number_the_tiles(out):
        tile.store(out, (0, kp.global_id() * 128), tile.full((4, 128), kp.global_id() + 1))

    whole, columns = kp.zeros((4, 400), kp.u8, device), np.arange(400)
    number_the_tiles[4](whole[:, :301])
    assert "out: stored 4 bytes at a time" in number_the_tiles.explain(whole[:, :301], grid=4)
    assert_same(whole.numpy(), np.tile(np.where(columns < 301, columns // 128 + 1, 0).astype(np.uint8), (4, 1)))
