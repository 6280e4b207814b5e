"""Programs as users of Numba write them, each against NumPy running the same function."""

import dataclasses
import enum
import itertools
import math

import numpy as np
import pytest

from tests.support.devices import only_on
from tests.support.numpy_threads import assert_as_in_numpy

PROGRAMS = {}
RANDOM = np.random.default_rng(0)


def program(*arguments):
    return lambda function: PROGRAMS.setdefault(function, arguments)


def uniform(*shape):
    return RANDOM.random(shape)


def integers(below, *shape):
    return RANDOM.integers(0, below, shape)


@program(uniform(6, 3), uniform(6), np.zeros((6, 3)))
def nbody(i, pos, mass, acc):
    a = np.zeros(3)
    for j in range(len(pos)):
        if i != j:
            r = pos[j] - pos[i]
            a += mass[j] * r / np.linalg.norm(r) ** 3
    acc[i] = a


@program(uniform(6, 3), uniform(6), np.zeros((6, 3)))
def nbody_by_broadcasting(i, pos, mass, acc):
    d = pos - pos[i]
    r2 = (d * d).sum(axis=1) + 0.01
    acc[i, :] = (d * (mass / r2**1.5)[:, np.newaxis]).sum(0)


@program(uniform(6, 20), np.zeros((6, 20)))
def softmax(i, x, out):
    e = np.exp(x[i] - np.max(x[i]))
    out[i] = e / np.sum(e)


def lorenz(s, sigma=10.0):
    x, y, z = s
    return np.array([sigma * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@program(uniform(6, 3), 0.01, 5)
def rk4(i, state, h, n):
    y = state[i].copy()
    for _ in range(n):
        k1 = lorenz(y)
        k2 = lorenz(y + 0.5 * h * k1)
        k3 = lorenz(y + 0.5 * h * k2)
        k4 = lorenz(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    state[i] = y


@program(uniform(6, 4, 4), uniform(6, 4))
def gaussian_elimination(i, As, bs):
    A, b = As[i], bs[i]
    n = len(b)
    for k in range(n):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            t = A[k].copy()
            A[k] = A[p]
            A[p] = t
            b[k], b[p] = b[p], b[k]
        for r in range(k + 1, n):
            f = A[r, k] / A[k, k]
            A[r, k:] -= f * A[k, k:]
            b[r] -= f * b[k]
    for k in range(n - 1, -1, -1):
        b[k] = (b[k] - np.dot(A[k, k + 1 :], b[k + 1 :])) / A[k, k]


@program(integers(3, 6, 7), integers(3, 6, 9), np.zeros(6, np.int64))
def levenshtein(i, a, b, out):
    s, t = a[i], b[i]
    prev = np.arange(len(t) + 1)
    cur = np.empty_like(prev)
    for p, c in enumerate(s, 1):
        cur[0] = p
        for q, d in enumerate(t, 1):
            cur[q] = min(prev[q] + 1, cur[q - 1] + 1, prev[q - 1] + (c != d))
        prev, cur = cur, prev
    out[i] = prev[-1]


@program(uniform(9, 9), np.zeros((6, 7)))
def median_filter(i, img, out):
    for j in range(7):
        out[i, j] = np.median(img[i : i + 3, j : j + 3])


@program(uniform(9, 9), uniform(3, 3), np.zeros((6, 7)))
def windows(i, img, w, out):
    for j in range(7):
        out[i, j] = (
            np.sum(img[i : i + 3, j : j + 3] * w[::-1, ::-1])
            + np.sort(img[i : i + 3, j : j + 3].ravel())[4]
            + img[i : i + 2].flatten()[3]
        )


@program(uniform(6, 2), uniform(20, 2), integers(3, 20), np.zeros(6, np.int64))
def nearest_neighbours(i, q, x, y, out):
    d = np.sqrt(((x - q[i]) ** 2).sum(axis=1))
    near = np.argsort(d)[:5]
    votes = np.zeros(3, np.int64)
    for k in near:
        votes[y[k]] += 1
    out[i] = votes.argmax()


@program(uniform(6, 3), uniform(6, 3), np.zeros((6, 3)))
def normals(i, a, b, out):
    n = np.cross(a[i], b[i])
    n /= np.linalg.norm(n)
    out[i] = n


@program(uniform(6, 3, 3), uniform(6, 3), np.zeros((6, 3)))
def solve(i, A, b, out):
    out[i] = np.linalg.solve(A[i] + np.eye(3), b[i]) + np.linalg.inv(A[i]) @ b[i] + np.linalg.det(A[i]) + np.trace(A[i])


@program(uniform(6), np.linspace(0, 1, 11), uniform(11), np.zeros(6))
def interp(i, x, xp, fp, out):
    out[i] = np.interp(x[i], xp, fp)


@program(np.where(uniform(6, 8) < 0.2, np.nan, uniform(6, 8)), np.zeros(6))
def skipping_nan(i, x, out):
    row = x[i]
    out[i] = np.nanmean(row) + np.nansum(row) + np.nanmax(row) + np.isnan(row).sum()


@program(uniform(6, 8), np.zeros(6))
def masked(i, x, out):
    row = x[i]
    out[i] = row[row > 0.2].sum() + row[row > 0.1].mean()
    row[row < 0.5] = 0
    row[row > 0.7] *= 2


@program(uniform(6, 8), np.zeros(6))
def comprehensions(i, x, out):
    sq = np.array([v * v for v in x[i]])
    out[i] = sq.sum() + sum([x[i, k] for k in range(i)]) + np.sum(x[i, :i])


class Mode(enum.IntEnum):
    A = 0
    B = 1


@program(uniform(6, 8), Mode.B, np.zeros(6))
def enums(i, x, mode, out):
    out[i] = x[i].max() if mode == Mode.B else 0


@program(uniform(6, 9), np.zeros((6, 3)))
def reshape(i, x, out):
    m = x[i].reshape(3, 3)
    out[i] = m @ m[0] + x[i].reshape((3, -1)).sum(axis=0)


@program(uniform(6, 30), np.zeros((6, 30)))
def thomas(i, d, out):
    n = d.shape[1]
    c = np.empty(n)
    g = np.empty(n, dtype=d.dtype)
    c[0], g[0] = -0.25, d[i, 0] / 4
    for k in range(1, n):
        m = 4 + c[k - 1]
        c[k] = -1 / m
        g[k] = (d[i, k] + g[k - 1]) / m
    out[i, -1] = g[-1]
    for k in reversed(range(n - 1)):
        out[i, k] = g[k] - c[k] * out[i, k + 1]


@program(integers(50, 6), np.zeros(6, np.int64))
def prime(i, n, out):
    out[i] = n[i] > 1 and all(n[i] % d for d in range(2, int(math.sqrt(n[i])) + 1))
    out[i] += math.gcd(n[i], 12)


@program(uniform(6, 5), uniform(6, 5), np.zeros(6))
def closeness(i, a, b, out):
    out[i] = (
        np.allclose(a[i], b[i])
        + np.array_equal(a[i], a[i])
        + math.isclose(a[i, 0], a[i, 0])
        + np.isclose(a[i], b[i]).sum()
    )


@program(uniform(6, 5), np.zeros((6, 5)))
def roll(i, a, out):
    out[i] = (
        np.roll(a[i], 1) + np.roll(a[i], -1) - 2 * np.flip(a[i]) + a[i].clip(0.2, 0.8) + np.float32(a[i]) + abs(a[i])
    )


@program(uniform(6, 20), uniform(20, 20), np.zeros((6, 20)))
def power_iteration(i, v0, A, out):
    v = v0[i]
    for _ in range(5):
        w = A @ v
        v = w / np.linalg.norm(w)
    out[i] = v


def fill(buf, s):
    for k in range(len(buf)):
        buf[k] = s * k


@program(np.zeros(6))
def scratch_for_a_helper(i, out):
    buf = np.zeros(8)
    fill(buf, i)
    buf[2:5] = buf[1:4] * 2
    out[i] = buf.sum() + buf[:i].sum() + buf.size


@program(uniform(6, 2), uniform(5), np.zeros(6))
def horner(i, x, c, out):
    px, py = x[i]
    s = 0.0
    for a in c[::-1]:
        s = s * px + a
    out[i] = s + py + np.shape(x)[1] + np.size(c)


@program(uniform(6, 20), np.zeros(6))
def pairs(i, x, out):
    for a, b in itertools.combinations(range(i), 2):
        out[i] += x[i, a] * x[i, b]


@dataclasses.dataclass
class Wave:
    values: np.ndarray


@program(uniform(6, 20) + 1j, uniform(6, 20))
def complex_steps(i, z, phases):
    y = z[i]
    for _ in range(3):
        y = y * np.exp(1j * phases[i]) + np.roll(y, 1)
    wave = Wave(z[i])
    wave.values += y


@program(uniform(6, 3), np.zeros((6, 3)))
def sum_of_rows(i, x, out):
    out[i] = sum(x[j] - x[i] for j in range(len(x)) if j != i)


@only_on("reference", "cuda")  # they test the front end, which every device shares
@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_means_what_it_does_in_numpy(device, function):
    assert_as_in_numpy(device, function, 6, *PROGRAMS[function], rtol=1e-9)
