"""Complex numbers in kernels: their arithmetic, their types, and where they can be kept."""

import cmath
import itertools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelpy as kp
from tests.support.devices import only_on, require
from tests.support.running import tabulate
from tests.support.values import COMPLEX, assert_same, for_dtypes, small_complex, small_numbers

ROTATION = np.complex64(0.5 - 2j)


def exact(z, w, r):
    total, product, chosen = 0, 1, r
    for _ in range(3):
        total += z
        product = product * w
    if z.real > 0:
        chosen = w
    return (
        *(z + w, z - w, z * w, -z, +z, z + r, r - z, r * z, z / 4, z / 2j, 1j * z, r * 1j + 1, z * ROTATION),
        *(z**0, z**2, z**5, complex(r, z.imag), complex(z, w), complex(r), (1 + 2j) * (3 - 1j)),
        *(z.real, z.imag, z.conjugate(), r.real, r.imag, r.conjugate(), np.conj(z), np.square(z), np.real(z)),
        *(z == w, z != w, z == r, z in (1, 1j, w), bool(z), not z, z or w, z if r > 0 else r, (z, w, 2)[int(r) % 3]),
        *(total, product, chosen, sum((z, w, r)), cmath.isclose(z, w), cmath.isfinite(z), cmath.isnan(z)),
    )


@pytest.mark.filterwarnings("ignore:complex.. argument:DeprecationWarning")
@for_dtypes(kp.c64, pytest.param(kp.c128, marks=pytest.mark.slow))
def test_exact_arithmetic_is_pythons(device, dtype):
    require(device, dtype)
    z, w = small_complex(150, dtype), small_complex(150, dtype, seed=1)
    z[:3], w[:10] = (0, 1, 1j), z[:10]
    r = small_complex(150, dtype, seed=2).real.copy()
    expected = np.array([exact(*row) for row in zip(z.tolist(), w.tolist(), r.tolist(), strict=True)], dtype).T
    for row, pair in enumerate(zip(tabulate(device, exact, len(expected), dtype, z, w, r), expected, strict=True)):
        assert_array_equal(*pair, f"item {row}")


def test_a_real_term_leaves_a_root_on_numpys_side_of_the_cut(device):
    z = kp.c64([2, -3, 0.5])
    actual = tabulate(device, lambda z: (kp.sqrt(1 - z * z), cmath.sqrt(-z.real)), 2, kp.c64, z)
    assert_allclose(actual, [np.sqrt(1 - z * z), np.sqrt(kp.c64(-z.real))], rtol=1e-6)


def mixed(z, r):
    with_reals = z * r, r * z, z / r, z * -1, 2 * z, z / -2, z + r, r - z, -(r**2) * z
    return (
        *with_reals,
        z * 1j,
        -2j * z,
        z / 2j,
        z / -1j,
        r * 1j * z,
        -1j * r * r,
        2j * r / r,
        z / (1j * r),
        z / (1 - 1j),
    )


@only_on("reference", "cpu", "cuda")
def test_zeros_have_numpys_signs_which_pick_the_side_of_a_cut(device):
    parts = 0.0, -0.0, 2.0, -4.0
    x, y, r = (kp.f32(column) for column in zip(*itertools.product(parts, parts, parts[2:]), strict=True))
    expected = mixed(z := kp.c64(x, y), r)
    for row, pair in enumerate(zip(tabulate(device, mixed, len(expected), kp.c64, z, r), expected, strict=True)):
        assert_same(*pair, f"item {row}", (z, r))


@kp.kernel
def dtype_is(function: kp.Const, expected: kp.Const, a, b, c):
    if function(a[0], b[0], c).dtype != expected:
        raise ValueError("another dtype")


def accumulated(z, x, _):
    total = 0j
    for _ in range(3):
        total += x
    return total


@pytest.mark.parametrize(
    ("function", "other", "expected"),
    [
        (lambda z, x, c: z * x, kp.f64, kp.c128),
        (lambda z, x, c: z * x * c, kp.f16, kp.c64),
        (lambda z, x, c: z + x, kp.i32, kp.c64),
        (lambda z, x, c: x * 1j, kp.u8, kp.c64),
        (lambda z, x, c: x * 1j, kp.i64, kp.c128),
        (lambda z, x, c: x * 1j, kp.bf16, kp.c64),
        (lambda z, x, c: c, kp.f32, kp.c64),
        (lambda z, x, c: c, kp.c128, kp.c128),
        (lambda z, x, c: z * c, kp.c128, kp.c128),
        (lambda z, x, c: abs(x), kp.c128, kp.f64),
        (lambda z, x, c: complex(x, 1), kp.f64, kp.c128),
        (lambda z, x, c: kp.c64(x, x), kp.f64, kp.c64),
        (lambda z, x, c: kp.where(x, z, x), kp.f64, kp.c128),
        (accumulated, kp.f64, kp.c128),
        (accumulated, kp.f32, kp.c64),
    ],
)
def test_promotion(function, other, expected):
    dtype_is[1](function, expected, np.ones(1, kp.c64), np.ones(1, other), 2j, device="reference")


@for_dtypes(*COMPLEX)
def test_scalar_arguments_and_views_of_any_layout(device, dtype):
    require(device, dtype)

    @kp.kernel
    def combine(a, b: kp.c64, n, c: complex, d, x, y, single, out):
        i, j = kp.global_id(0), kp.global_id(1)
        out[i, j] += a * x[i, j] + b * y[j, i] + n * c + d * single[()] + x[i, 1:][-1]

    x, y, single, out = (
        small_complex(shape, dtype, seed) for seed, shape in enumerate([(5, 37), (74, 6), (), (5, 38)])
    )
    expected = out.copy()
    resident = [kp.asarray(array, device=device) for array in (x, y, single, out)]
    for a in (1 - 2j, 3j):  # the second takes the fast path
        expected[:, 1:] += a * x + 2 * y[::-2, 1:].T + 3 * 5 + 1j * single + x[:, -1:]
        for x_, y_, single_, out_ in ((x, y, np.asarray(single), out), resident):
            combine[5, 37](a, 2, 3, 5, dtype(1j), x_, y_[::-2, 1:], single_, out_[:, 1:], device=device)
    assert_array_equal(out, expected)
    assert_array_equal(resident[-1].numpy(), expected)


def test_shared_and_local_arrays_and_group_operations(device):
    @kp.kernel(workgroup=64)
    def cooperate(z, out):
        t = kp.local_id()
        shared, own = kp.shared(64, z.dtype), kp.local((2, 3), kp.c64)
        shared[t] = z[t]
        own[t % 2, 1] += z[t]
        kp.barrier()
        out[0, t], out[1, t] = shared[63 - t], own[0, 1] + own[1, 2]
        out[2, t], out[3, t] = kp.group_sum(z[t]), kp.group_scan(z[t])
        out[4, t], out[5, t] = kp.subgroup_sum(z[t]), kp.subgroup_scan(z[t])
        out[6, t] = kp.subgroup_shuffle(z[t], t + 1)

    z, out = small_complex(64), np.empty((7, 64), kp.c64)
    cooperate[64](z, out, device=device)
    rows = z.reshape(2, 32)
    in_subgroups = rows.sum(1).repeat(32), rows.cumsum(1).ravel(), np.roll(rows, -1, 1).ravel()
    assert_array_equal(out, [z[::-1], z * (np.arange(64) % 2 == 0), np.full(64, z.sum()), z.cumsum(), *in_subgroups])


@for_dtypes(*COMPLEX)
def test_updates_from_many_threads(device, dtype):
    require(device, dtype)

    @kp.kernel
    def deposit(z, places, bins, own):
        i = kp.global_id()
        bins[0, places[i]] += z[i]
        bins[1, places[i]] -= z[i].real
        kp.atomic_add(bins, (2, places[i]), 1j * z[i])
        own[i] *= z[i]

    z, places, own = small_complex(1000, dtype), small_numbers(1000, below=7), small_complex(1000, dtype, seed=1)
    bins, sums, product = np.zeros((3, 7), dtype), np.zeros(7, dtype), own * z
    deposit[1000](z, places, bins, own, device=device)
    np.add.at(sums, places, z)
    assert_array_equal(bins, [sums, -sums.real, 1j * sums])
    assert_array_equal(own, product)


class Wave(NamedTuple):
    amplitude: complex
    field: kp.vec2


def test_vectors_matrices_and_structs(device):
    @kp.kernel
    def polarise(wave, gates, fields, sizes):
        i = kp.global_id()
        for _ in range(2):
            wave = Wave(wave.amplitude * 1j, kp.mat2(gates[i]) @ wave.field)
        fields[i] = wave.field.conj() * wave.amplitude + kp.vec2(1j, 2)
        fields[i + 1] += kp.vec2(0, 0j)
        sizes[i] = wave.field.real

    @kp.kernel
    def deposit(fields, total):
        total[:] += kp.vec2(fields[kp.global_id()])

    gates, fields, sizes = small_complex((1, 2, 2)), np.zeros((2, 2), kp.c64), np.zeros((1, 2), kp.f32)
    polarise[1](Wave(2j, kp.vec2(1, 1j)), gates, fields, sizes, device=device)
    field = gates[0] @ gates[0] @ [1, 1j]
    assert_array_equal(fields[0], field.conj() * -2j + [1j, 2])
    assert_array_equal(sizes[0], field.real)
    many, total = small_complex((300, 2)), np.zeros(2, kp.c64)
    deposit[300](many, total, device=device)
    assert_array_equal(total, many.sum(0))


def of_rows(z, out):
    parts = z[0].real
    z[0] = z[0].imag[::-1] + 1j * z[1].conjugate()
    out[0], out[1], out[2] = parts[1], np.vdot(z[0], z[1]), z[0] @ z[1] + np.imag(z).sum()
    out[3], out[4] = z[1].mean() * len(z[1]), (abs(z[1].real) > 1).sum()
    out[5:] = (np.array([z[0, 0], 2j]).conj() * kp.vec2(z[1, 0], 1).imag).real


def test_rows_are_numpys(device):
    @kp.kernel
    def apply(given, out):
        z = kp.local((2, 4), kp.c64)
        z[:] = given
        of_rows(z, out)

    z, out, expected = small_complex((2, 4)), np.empty(7, kp.c64), np.empty(7, kp.c64)
    apply[1](z, out, device=device)
    of_rows(z, expected)
    assert_allclose(out, expected, rtol=1e-6)


def linear_algebra(m, v):
    unit, small = kp.normalize(v), m[:2, :2]
    by_cofactors = kp.determinant(small), kp.inverse(small)[0, 1]
    pivoted = np.linalg.det(m), np.linalg.inv(m)[2, 1], kp.solve(m, v)[0]
    return kp.norm(v), unit[1], np.vdot(v, m[0]), np.dot(v, m[0]), *by_cofactors, *pivoted


def test_functions_of_vectors_and_matrices(device):
    @kp.kernel
    def apply(m, v, out):
        for at, value in enumerate(linear_algebra(kp.mat3(m), kp.vec3(v))):
            out[at] = value

    m, v, out = small_complex((3, 3)), small_complex(3, seed=1), np.empty(9, kp.c64)
    apply[1](m, v, out, device=device)
    length, small = np.linalg.norm(v), m[:2, :2]
    expected = [length, v[1] / length, np.vdot(v, m[0]), v @ m[0], np.linalg.det(small), np.linalg.inv(small)[0, 1]]
    expected += [np.linalg.det(m), np.linalg.inv(m)[2, 1], np.linalg.solve(m, v)[0]]
    assert_allclose(out, expected, rtol=1e-5)
    assert_allclose(linear_algebra(kp.mat3(m), kp.vec3(v)), expected, rtol=1e-5)


def test_tiles(device):
    @kp.kernel
    def multiply(a, b, real, out, sums):
        total = kp.tile.zeros((16, 8), a.dtype)
        for k in range(0, a.shape[1], 8):
            left = kp.tile.load(a, (0, k), (16, 8))
            total += left @ kp.tile.load(b, (0, k), (8, 8)).T.conjugate() - left @ kp.tile.load(real, (k, 0), (8, 8))
        total += complex(kp.tile.rows(16), kp.tile.columns(8)) + kp.tile.rows(16).imag
        kp.tile.store(out, (0, 0), 2j * total)
        kp.tile.atomic_add(sums, 0, kp.tile.sum(total[:4, :], 0))

    a, b, real = small_complex((13, 20)), small_complex((7, 20), seed=1), small_numbers((20, 7), kp.f32, below=5)
    out, sums = np.zeros((13, 7), kp.c64), np.ones(7, kp.c64)
    multiply[1](a, b, real, out, sums, device=device)
    total = a @ b.T.conj() - a @ real + np.arange(13)[:, None] + 1j * np.arange(7)
    assert_array_equal(out, 2j * total)
    assert_array_equal(sums, 1 + total[:4].sum(0))


def test_print(device, capsys):
    @kp.kernel
    def show(z):
        print(z[0], f"{z[1]:.2f}", 2j)

    show[1](kp.c64([1.5 - 2.5j, 0.25 + 1j]), device=device)
    device.synchronize()
    assert capsys.readouterr().out == "(1.5-2.5j) 0.25+1.00j 2j\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x[0] = z[0] < 1", "complex numbers have no order"),
        ("z[0] = max(z[0], 1)", "complex numbers have no order"),
        ("z[0] = z[0] // 2", "// does not take complex numbers"),
        ("z[0] = 1j % 2", "% does not take complex numbers"),
        ("z[0] = kp.floor(z[0])", r"floor\(\) does not take complex numbers"),
        ("z[0] = kp.erf(z[0])", r"erf\(\) does not take complex numbers"),
        ("z[0] = kp.group_max(z[0])", r"group_max\(\) does not take complex numbers"),
        ("x[0] = z[0]", "cannot store a complex number in x, which holds f32"),
        ("x[0] += 1j", "cannot store a complex number in x"),
        ("x[0] = float(z[0])", "cannot be cast to a real type"),
        ("x[0] = int(z[0])", "cannot be cast to a real type"),
        ("x[0] = kp.f32(1j)", "cannot be cast to a real type"),
        ("x[0] = kp.f32(1, 2)", "takes no imaginary part"),
        ("x[z[0]] = 0", "an index must be an integer"),
        ("x[0] = kp.bitcast(z[0], kp.f64)", "real numbers of one width"),
        ("kp.atomic_exchange(z, 0, 1)", "Only addition can be atomic"),
        ("z[0] = kp.cholesky(kp.mat2(z[0]))[0, 0]", "complex matrix cannot be decomposed"),
        ("z.real[0] = 1", "cannot write to z.real"),
        ("z[0] *= z[1]", "cannot be atomic"),
    ],
)
def test_what_complex_numbers_lack_is_an_error_at_its_line(line, message):
    kernel = kp.kernel_from_source(f"def refused(z, x):\n    {line}\n", workgroup=32)
    with pytest.raises(kp.CompileError, match=message) as caught:
        kernel[64](np.ones(2, kp.c64), np.ones(2, kp.f32), device="reference")
    assert line in str(caught.value)
