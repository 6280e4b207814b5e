"""Tiles, on every device. Whole numbers keep every product exact, so that results can be compared bit for bit."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import attention
import kernelpy as kp
import matmul
from kernelpy import tile
from kernelpy.backends.reference.races import RaceChecker
from kernelpy.passes.tiles.products import to_registers
from kernelpy.testing import ParityError, array, fuzz, output
from kernelpy.testing.launch_case import LaunchCase
from kernelpy.testing.parity import bind
from tests.support.compiling import lowered, pack_bytes, translation
from tests.support.devices import only_on, require
from tests.support.values import assert_same, counting, for_dtypes, padded, signed, small_numbers


@kp.kernel
def move(x, out, source_row, source_column, row, column, shape: kp.Const):
    tile.store(out, (row, column), tile.load(x, (source_row, source_column), shape, fill=7))


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (5, 19), (32, 64)], ids=str)
def test_loads_fill_and_stores_clip_at_every_edge(device, shape):
    x = counting(40, 80)
    for source, place in [
        ((0, 0), (0, 0)),
        ((-2, -3), (1, 2)),
        ((37, 70), (-1, -1)),
        ((3, 5), (36, 69)),
        ((99, 0), (0, 0)),
    ]:
        out, expected = np.zeros((40, 80), np.int32), np.zeros((240, 280), np.int32)
        move[1](x, out, *source, *place, shape, device=device)
        expected[place[0] + 100 :, place[1] + 100 :][: shape[0], : shape[1]] = padded(x, source, shape, 7)
        assert_same(out, expected[100:140, 100:180], f"from {source} to {place}")


def test_views_of_any_layout_and_origins_far_outside(device):
    x, out = counting(24, 20).T[::-2], np.zeros((24, 20), np.int32)
    move[1](kp.asarray(counting(24, 20), device=device).T[::-2], out.T[::2], 0, 0, 0, 0, (10, 24))
    assert_same(out.T[::2], x)
    move[1](x, out, 2**31 - 3, -(2**31), 0, 0, (10, 24), device=device)
    assert (out[:10] == 7).all()


@for_dtypes(kp.i64, kp.u32)
def test_an_origin_of_a_wide_type_does_not_wrap(device, dtype):
    require(device, dtype)
    x, out = counting(4, 4), np.zeros((4, 4), np.int32)
    for row in (2, dtype.max, dtype.max - 2**31 + 2, dtype.min // 2 + 1 if dtype.min else 4):
        move[1](x, out, dtype(row), 0, 0, 0, (4, 4), device=device)
        assert_same(out, padded(x, (2 if row == 2 else 4, 0), (4, 4), 7))


@kp.kernel
def product(a, b, out, shape: kp.Const, turns: kp.Const, tf32: kp.Const = False):
    rows, columns, depth = shape
    i, j, total = kp.global_id(0) * rows, kp.global_id(1) * columns, 0
    for k in range(0, a.shape[not turns[0]], depth):
        left = tile.load(a, (k, i), (depth, rows)).T if turns[0] else tile.load(a, (i, k), (rows, depth))
        right = tile.load(b, (j, k), (columns, depth)).T if turns[1] else tile.load(b, (k, j), (depth, columns))
        total += tile.dot(left, right, tf32)
    tile.store(out, (i, j), total)


def assert_product(device, dtype, shape, turns=(False, False), sizes=(70, 50, 90)):
    m, n, k = sizes
    a, b, out = signed((m, k), dtype), signed((k, n), dtype, seed=1), np.zeros((m, n), np.float32)
    given = [np.ascontiguousarray(x.T) if is_turned else x for x, is_turned in zip((a, b), turns, strict=True)]
    product[math.ceil(m / shape[0]), math.ceil(n / shape[1])](*given, out, shape, turns, device=device)
    assert_same(out, a.astype(np.float32) @ b.astype(np.float32))


@for_dtypes(kp.i8, kp.i32, kp.f16, kp.bf16, kp.f32, kp.f64)
def test_products_of_each_type(device, dtype):
    require(device, dtype)
    assert_product(device, dtype.dtype, (32, 16, 16))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 24, 7), (9, 1, 20), (13, 21, 1), (40, 72, 24)], ids=str)
def test_products_of_odd_tiles(device, shape):
    assert_product(device, np.float32, shape, sizes=(19, 30, 25))


@pytest.mark.parametrize("turns", [(False, True), (True, False), (True, True)], ids=str)
def test_products_of_transposes(device, turns):
    assert_product(device, np.float32, (16, 32, 8), turns)


@only_on("reference", "cuda")
@pytest.mark.parametrize(
    ("shape", "turns"),
    [
        ((128, 256, 64), (False, False)),
        ((64, 64, 128), (False, True)),
        ((192, 96, 32), (True, False)),
        ((256, 128, 16), (True, True)),
        ((8, 16, 48), (False, False)),
        ((72, 80, 80), (True, True)),
    ],
    ids=str,
)
def test_products_for_tensor_cores(device, shape, turns):
    """Rows of whole 16 bytes go through TMA. The last size gives each workgroup several tiles."""
    sizes = [(72, 88, 136), (67, 45, 131), *[(2600, 2104, 520)] * (device == "cuda")]
    for each in sizes:
        assert_product(device, kp.bf16.dtype if turns[0] else np.float16, shape, turns, each)


def to_tf32(x):
    """f16 has as many digits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(fraction.astype(np.float16).astype(np.float32), exponent)


def assert_tf32_product(device, shape, turns):
    for m, n, k in [(40, 24, 36), (35, 21, 37), *[(2600, 2104, 132)] * (device == "cuda")]:
        # Whole numbers of up to 14 bits, of which the last 3 are lost, times those that lose none.
        long, short = small_numbers((m, k), below=2**14).astype(np.float32), signed((k, n), np.float32)
        for a, b in ((long, short), (short.T, long.T)):
            given = [np.ascontiguousarray(x.T if turn else x) for x, turn in zip((a, b), turns, strict=True)]
            out = np.zeros((len(a), b.shape[1]), np.float32)
            grid = math.ceil(len(a) / shape[0]), math.ceil(b.shape[1] / shape[1])
            product[grid](*given, out, shape, turns, True, device=device)
            assert_same(out, to_tf32(a) @ to_tf32(b))
            assert (out != a @ b).any()


def test_tf32_rounds_both_factors_to_nearest_even(device):
    assert_tf32_product(device, (16, 24, 7), (False, True))


@only_on("reference", "cuda")
@pytest.mark.parametrize(
    ("shape", "turns"),
    [((256, 128, 32), (False, False)), ((72, 48, 48), (False, True)), ((192, 64, 16), (True, False))],
    ids=str,
)
def test_tf32_for_tensor_cores(device, shape, turns):
    assert_tf32_product(device, shape, turns)


def test_tf32_rounds_a_computed_factor_and_keeps_nan(device):
    @kp.kernel
    def rounded(x, identity, out):
        factor = tile.load(x, (0, 0), (16, 16))
        factor = kp.where(tile.rows(16) > 0, -factor, factor)
        tile.store(out[0], (0, 0), tile.dot(factor, tile.load(identity, (0, 0), (16, 16)), tf32=True))
        tile.store(out[1], (0, 0), factor)

    x, out = np.random.default_rng(0).standard_normal((16, 16), np.float32), np.zeros((2, 16, 16), np.float32)
    x.view(np.uint32)[0, 0], x.view(np.uint32)[1, 5] = 0x7F800001, 0xFFFFFFFF
    rounded[1](x, np.eye(16, dtype=np.float32), out, device=device)
    assert_same(out[:, 2:], [to_tf32(-x[2:]), -x[2:]])
    assert device.family == "webgpu" or np.isnan(out[0, :2]).all()


@only_on("cpu", "cuda", "webgpu")
def test_the_fuzzer_allows_tf32_its_rounding_and_no_more(device):
    def fuzz_against(reference):
        a, b = (array(kp.f32, shape, st.floats(1, 2, width=32), layout="contiguous") for shape in ("16, k", "k, 16"))
        args = a, b, output(kp.f32, (16, 16), layout="contiguous"), (16, 16, 16), (False, False), True
        fuzz(product, grid=(1, 1), args=args, reference=reference, sizes=dict(k=20), devices=[device], max_examples=3)

    fuzz_against(lambda a, b: a @ b)
    with pytest.raises(ParityError, match="differ at out"):
        fuzz_against(lambda a, b: a @ b * 1.01)


@for_dtypes(kp.f16, kp.f32)
def test_a_computed_tile_is_either_factor_of_the_next_product(device, dtype):
    @kp.kernel
    def chain(x, out, shift):
        def loaded(row):
            return tile.load(x, (row, shift), (16, 16))

        first = (loaded(0) @ loaded(1)).astype(x.dtype)
        second = first @ loaded(2) + loaded(3) @ first + (first % 3).T @ (first % 2)
        tile.store(out, (0, shift), second)

    x = signed((24, 24), dtype.dtype)
    for shift in (0, 3):
        out, (p, q, r, s) = (
            np.zeros((16, 24), np.float32),
            (padded(x, (row, shift), (16, 16)).astype(float) for row in range(4)),
        )
        chain[1](x, out, shift, device=device)
        assert (out[:, shift : shift + 16] == p @ q @ r + s @ p @ q + (p @ q % 3).T @ (p @ q % 2)).all()


@kp.kernel
def statistics(x, across, down, shape: kp.Const):
    values = tile.load(x, (0, 0), shape)
    for k, reduce in enumerate((tile.sum, tile.min, tile.max)):
        tile.store(across[k], 0, reduce(values, axis=1))
        tile.store(down[k], 0, reduce(values - tile.max(values, axis=-1), axis=0))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 300), kp.f32), ((33, 1), kp.i8), ((20, 37), kp.f32), ((64, 16), kp.i32)], ids=str
)
def test_reductions_and_broadcasts(device, shape, dtype):
    x = (small_numbers(shape) - 110).astype(dtype.dtype)
    if shape == (20, 37):
        x[3, 36] = math.nan
    across, down = (np.zeros((3, length), np.float32) for length in shape)
    statistics[1](x, across, down, shape, device=device)
    centred = x - x.max(axis=1, keepdims=True)
    assert_same(across, [reduce(x, axis=1) for reduce in (np.sum, np.min, np.max)])
    assert_same(down, [reduce(centred, axis=0) for reduce in (np.sum, np.min, np.max)])


@only_on("cuda", "webgpu")
def test_a_reduction_takes_turns_if_it_would_overfill_shared_memory(device):
    @kp.kernel
    def column_sums(out):
        tile.store(out, 0, tile.sum(kp.f64(tile.rows(8) * tile.columns(544)), axis=0))

    require(device, kp.f64)
    out = np.zeros(544)
    column_sums[1](out, device=device)
    assert_same(out, 28.0 * np.arange(544))


def test_masks_transposes_and_gathers(device):
    @kp.kernel
    def mixture(x, table, out, counts):
        rows, columns = tile.rows(12), tile.columns(20)
        values = tile.load(x[kp.global_id()], (0, 0), (20, 12)).T
        tile.store(out[kp.global_id()], (0, 0), kp.where(columns <= rows, table[values], -1) + rows.T @ rows)
        kp.atomic_add(counts, values, 1)
        kp.atomic_add(counts, rows, 100)
        kp.atomic_add(counts, 0, 10_000)

    x, table = small_numbers((2, 20, 12), below=30), counting(30) * 3
    out, counts = np.zeros((2, 12, 20), np.int32), np.zeros(30, np.int32)
    mixture[2](x, table, out, counts, device=device)
    assert_same(out, np.where(np.tri(12, 20), table[x.swapaxes(1, 2)], -1) + np.int32(506))
    assert (counts == np.bincount(x.ravel()) + 200 * (np.arange(30) < 12) + 20_000 * (np.arange(30) == 0)).all()
    with pytest.raises(IndexError, match="index 29 is out of range for axis 0 of table"):
        mixture[2](x, table[:29], out, counts, device=device)


def test_tiles_cross_branches_and_loops_and_see_their_own_stores(device):
    @kp.kernel
    def fibonacci(x, steps):
        a, b = tile.load(x, (0, 0), (9, 9)), 1
        while steps > 0:
            steps -= 1
            if steps % 3 == 1:
                continue
            a, b = b + a.T, a
            if steps == 2:
                b = a @ b % 11
                break
        tile.store(x, (0, 0), a - b)
        x[8, 8] = x[0, 1]
        tile.store(x, (0, 0), tile.load(x, (1, 1), (8, 8)) + b.shape[0])

    def expected(x, steps):
        a, b = x, 1
        for step in (step for step in reversed(range(2, steps)) if step % 3 != 1):
            a, b = b + a.T, a
            b = a @ b % 11 if step == 2 else b
        x = a - b
        x[8, 8] = x[0, 1]
        x[:8, :8] = x[1:, 1:] + 9
        return x

    for steps in (0, 7):
        x = small_numbers((9, 9), below=9)
        wanted = expected(x.copy(), steps)
        fibonacci[1](x, steps, device=device)
        assert_same(x, wanted)


@for_dtypes(kp.f16, kp.f32)
def test_a_bad_batch_index_ends_the_launch(device, dtype):
    @kp.kernel
    def squares(x, out):
        total = 0
        for k in range(kp.global_id() + 1):
            total += tile.load(x[k], (0, 0), (16, 16)) @ tile.load(x[0], (0, 0), (16, 16))
        tile.store(out[kp.global_id()], (0, 0), total)

    x, out = np.ones((6, 16, 16), dtype.dtype), np.zeros((7, 16, 16), np.float32)
    with pytest.raises(IndexError, match="index 6 is out of range for axis 0 of x"):
        squares[7](x, out, device=device)
    squares[6](x, out, device=device)
    assert (out[:6, 3, 4] == 16 * np.arange(1, 7)).all()


def test_the_lowering_for_gpus_has_no_race():
    x, across, down = small_numbers((20, 37), np.float32), np.zeros((3, 20)), np.zeros((3, 37))
    q, deep = small_numbers((1, 40, 8), np.float32, below=2), small_numbers((20, 300), np.float32)
    for launch, name in [
        (bind(statistics, 1, (x, across, down, (20, 37)), None), "down"),
        (bind(attention.causal_attention, (1, 2), (q, q, q, q.copy(), 8, 24, 20), None), "out"),
        (
            bind(product, (1, 2), (deep, deep, np.zeros((20, 20), np.float32), (32, 16, 256), (False, True)), None),
            "out",
        ),
    ]:
        case = LaunchCase(launch)
        case.run_checker(math.inf)
        program = to_registers(case.specialisation.translation.optimised)
        _, results = case.interpret(lambda _, *launch, program=program: RaceChecker(program, *launch))
        np.testing.assert_allclose(results[name], case.results[name], rtol=1e-5)


@only_on("cpu", "cuda", "webgpu")
@pytest.mark.slow
def test_the_examples_survive_the_fuzzer(device):
    options = dict(devices=[device], max_examples=6)
    a, b = array(kp.f16, "m, k", layout="contiguous"), array(kp.f16, "k, n", layout="offset")
    args = a, b, array(kp.f16, "n", layout="reversed"), output(kp.f32, "m, n", layout="contiguous"), 16, 32, 16
    sizes = dict(m=st.integers(0, 40), k=st.integers(0, 70), n=st.integers(0, 40))
    grid = "(m + 15) // 16, (n + 31) // 32"
    fuzz(matmul.linear_gelu, grid=grid, args=args, reference=matmul.expected, sizes=sizes, **options)

    x = array(kp.f16, "2, n, 16", elements=st.floats(-4, 4), layout="contiguous")
    args = x, x, x, output(kp.f32, "2, n, 16", layout="contiguous"), 16, 16, 16
    sizes = dict(n=st.integers(1, 50))
    fuzz(
        attention.causal_attention,
        grid="2, (n + 15) // 16",
        args=args,
        reference=attention.expected,
        sizes=sizes,
        **options,
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("t + tile.zeros((4, 3))", r"shapes \(4, 8\) and \(4, 3\) do not fit"),
        ("t @ t", r"cannot multiply a \(4, 8\) tile of f32 by a \(4, 8\) tile"),
        ("tile.dot(kp.f16(t), kp.f16(t.T), tf32=True)", "tf32 is for products of f32, but this is one of f16"),
        ("tile.dot(t, t.T, tf32=len(x) > 1)", "known at compile time"),
        ("t @ 2", "expected a tile, but this is"),
        ("x[0, 0] = 1 if t > 0 else 2", "neither true nor false"),
        ("for k in range(tile.rows(2)): pass", "bound of a loop"),
        ("print(t)", "cannot be printed"),
        ("tile.load(x, 0, 4)", "an index for each of the 2 axes"),
        ("tile.load(x, (0.5, 0), 4)", "single integers"),
        ("tile.load(x[0], 0, (2, 2))", "is a vector"),
        ("tile.zeros((len(x), 2))", "known at compile time"),
        ("tile.zeros((0, 2))", "cannot have the shape"),
        ("tile.zeros((1024, 1024))", "1,048,576 elements, but the limit is 262,144"),
        ("tile.sum(t, 2)", "no axis 2"),
        ("kp.local(2, kp.f32)", "local array"),
        ("x[0, 0] = kp.atomic_add(x, (0, 1), 1)", "old value of an atomic"),
    ],
)
def test_a_mistake_is_refused_with_its_line(statement, message):
    text = f"def wrong(x):\n    t = tile.load(x, (0, 0), (4, 8))\n    {statement}"
    with pytest.raises(kp.CompileError, match=f"(?s){message}.*line 3"):
        kp.kernel_from_source(text, dict(tile=tile))[1](np.zeros((4, 8), np.float32))


def test_tiles_leave_the_workgroup_to_the_compiler():
    with pytest.raises(kp.CompileError, match="cannot have a workgroup"):
        move[1](counting(2, 2), counting(2, 2), 0, 0, 0, 0, (2, 2), workgroup=4)


def test_a_small_product_does_not_crowd_a_larger_tile_into_few_threads():
    """Their code grew with their share of it, until a driver took minutes to compile a sort."""

    @kp.kernel
    def beside(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (144, 16)) @ tile.load(x, (0, 0), (16, 1)))
        tile.store(out, (0, 1), tile.cumsum(tile.load(x, (0, 0), (144, 16)), 0))

    x = np.zeros((144, 17), np.float32)
    assert to_registers(translation(beside, x, x.copy()).optimised).workgroup[-1] == 256


@kp.kernel
def centre(x, out):
    row = tile.load(x, (kp.global_id(), 0), (1, 2048)).astype(kp.f32)
    tile.store(out, (kp.global_id(), 0), row - tile.max(row, 1))


@for_dtypes(kp.bf16, kp.f32)
def test_a_gpu_moves_the_rows_of_a_tile_in_packs(device, dtype):
    for width in (2048, 2000):
        x, out = signed((3, width), dtype.dtype), np.zeros((3, width), dtype.dtype)
        centre[3](x, out, device=device)
        assert_same(out, x - x.max(1, keepdims=True))
    assert pack_bytes(lowered(centre, x, out)) == {"load x": 16, "store out": 16}
