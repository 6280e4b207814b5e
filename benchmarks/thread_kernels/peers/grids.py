"""Numba's side of the simulations on a grid."""

import numpy as np
from numba import prange

from benchmarks.numba_kernels import parallel
from benchmarks.thread_kernels import grids

EX, EY, WEIGHTS = np.array(grids.EX), np.array(grids.EY), np.array(grids.WEIGHTS)


@parallel
def diffuse(u, rate, out):
    for z in prange(1, u.shape[0] - 1):
        for y in range(1, u.shape[1] - 1):
            for x in range(1, u.shape[2] - 1):
                faces = (
                    u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
                )
                out[z, y, x] = u[z, y, x] + rate * (faces - 6 * u[z, y, x])


@parallel
def stream_and_collide(f, omega, out):
    height, width, _ = f.shape
    for row in prange(height):
        y = np.int64(row)  # the index of a prange may be unsigned
        pulled = np.empty(9, f.dtype)
        for x in range(width):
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
