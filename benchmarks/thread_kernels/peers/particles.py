"""Numba's side of the particles, paths and trajectories."""

import math

import numpy as np
from numba import float32 as f32
from numba import get_num_threads, prange

from benchmarks.numba_kernels import inlined, parallel
from benchmarks.thread_kernels.particles import STIFFNESS


@parallel
def asian_option(spot, strike, drift, volatility, steps, paths, out):
    mean = 0.0
    for _path in prange(paths):
        price, total = spot, 0.0
        for _step in range(steps):
            price *= math.exp(drift + volatility * np.random.standard_normal())
            total += price
        mean += max(total / steps - strike, 0.0) / paths
    out[0] = mean


@parallel
def pair_forces(positions, starts, side, box, cutoff, forces):
    for i in prange(len(positions)):
        x, y, z = positions[i, 0], positions[i, 1], positions[i, 2]
        home_x, home_y, home_z = int(x * (side / box)), int(y * (side / box)), int(z * (side / box))
        fx = fy = fz = 0.0
        for a in range(-1, 2):
            for b in range(-1, 2):
                for c in range(-1, 2):
                    cell = (((home_x + a) % side) * side + (home_y + b) % side) * side + (home_z + c) % side
                    for j in range(starts[cell], starts[cell + 1]):
                        dx, dy, dz = x - positions[j, 0], y - positions[j, 1], z - positions[j, 2]
                        dx -= box * np.rint(dx * (1 / box))
                        dy -= box * np.rint(dy * (1 / box))
                        dz -= box * np.rint(dz * (1 / box))
                        squared = dx * dx + dy * dy + dz * dz
                        if j != i and squared < cutoff * cutoff:
                            inverse2 = 1 / squared
                            inverse6 = inverse2 * inverse2 * inverse2
                            strength = 24 * inverse2 * inverse6 * (2 * inverse6 - 1)
                            fx += strength * dx
                            fy += strength * dy
                            fz += strength * dz
        forces[i, 0], forces[i, 1], forces[i, 2] = fx, fy, fz


@inlined
def _spline(within):
    return 0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2


@parallel
def scatter(positions, velocities, affine, volumes, dt, grid):
    # Numba has no atomics on the CPU, so each thread has a grid of its own.
    n, side, threads = len(positions), grid.shape[0], get_num_threads()
    grids = np.zeros((threads, side, side, 3), np.float32)
    for thread in prange(threads):
        for p in range(thread * n // threads, (thread + 1) * n // threads):
            x, y = positions[p, 0] * side, positions[p, 1] * side
            corner_x, corner_y = int(x - 0.5), int(y - 0.5)
            within_x, within_y = x - corner_x, y - corner_y
            weights_x, weights_y = _spline(within_x), _spline(within_y)
            stress = -dt * STIFFNESS * (volumes[p] - 1) * side * side
            xx, xy, yx, yy = affine[p, 0, 0] + stress, affine[p, 0, 1], affine[p, 1, 0], affine[p, 1, 1] + stress
            for i in range(3):
                for j in range(3):
                    dx, dy, weight = (i - within_x) / side, (j - within_y) / side, weights_x[i] * weights_y[j]
                    grids[thread, corner_x + i, corner_y + j, 0] += weight * (velocities[p, 0] + xx * dx + xy * dy)
                    grids[thread, corner_x + i, corner_y + j, 1] += weight * (velocities[p, 1] + yx * dx + yy * dy)
                    grids[thread, corner_x + i, corner_y + j, 2] += weight
    for i in prange(side):
        for j in range(side):
            for k in range(3):
                total = f32(0)
                for thread in range(threads):
                    total += grids[thread, i, j, k]
                grid[i, j, k] = total


@inlined
def _lorenz(x, y, z, rho):
    return 10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z


@parallel
def integrate(initial, rhos, dt, steps, out):
    for i in prange(len(out)):
        x, y, z, rho = initial[i, 0], initial[i, 1], initial[i, 2], rhos[i]
        for _ in range(steps):
            x1, y1, z1 = _lorenz(x, y, z, rho)
            x2, y2, z2 = _lorenz(x + dt / 2 * x1, y + dt / 2 * y1, z + dt / 2 * z1, rho)
            x3, y3, z3 = _lorenz(x + dt / 2 * x2, y + dt / 2 * y2, z + dt / 2 * z2, rho)
            x4, y4, z4 = _lorenz(x + dt * x3, y + dt * y3, z + dt * z3, rho)
            x += dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4)
            y += dt / 6 * (y1 + 2 * y2 + 2 * y3 + y4)
            z += dt / 6 * (z1 + 2 * z2 + 2 * z3 + z4)
        out[i, 0], out[i, 1], out[i, 2] = x, y, z
