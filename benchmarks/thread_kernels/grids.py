"""One step of a simulation on a regular grid, in f64."""

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

# The nine velocities of D2Q9, and their weights.
EX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
EY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


@kp.kernel
def diffuse(u, rate, out):
    z, y, x = kp.global_id(0) + 1, kp.global_id(1) + 1, kp.global_id(2) + 1
    faces = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
    out[z, y, x] = u[z, y, x] + rate * (faces - 6 * u[z, y, x])


def heat3d(*shape: int) -> Case:
    """The heat equation, by a stencil of seven points."""
    interior = tuple(length - 2 for length in shape)
    return Case(diffuse, interior, (uniform(*shape), 0.1), poisoned(*shape, dtype=np.float64), "grids.diffuse", 1e-12)


@kp.kernel
def stream_and_collide(f, omega, out):
    y, x = kp.global_id(0), kp.global_id(1)
    height, width, _ = f.shape
    pulled = kp.local(9, f.dtype)
    density = vx = vy = 0.0
    for q in range(9):
        pulled[q] = f[(y - EY[q]) % height, (x - EX[q]) % width, q]
        density += pulled[q]
        vx += EX[q] * pulled[q]
        vy += EY[q] * pulled[q]
    vx /= density
    vy /= density
    for q in range(9):
        along = 3 * (EX[q] * vx + EY[q] * vy)
        equilibrium = WEIGHTS[q] * density * (1 + along + 0.5 * along * along - 1.5 * (vx * vx + vy * vy))
        out[y, x, q] = pulled[q] + omega * (equilibrium - pulled[q])


def lbm_d2q9(height: int, width: int) -> Case:
    """Lattice Boltzmann with periodic edges. A cell's nine populations lie together."""
    f = np.array(WEIGHTS) * (1 + 0.1 * uniform(height, width, 9))
    out = poisoned(*f.shape, dtype=np.float64)
    return Case(stream_and_collide, (height, width), (f, 1.2), out, "grids.stream_and_collide", 1e-12)
