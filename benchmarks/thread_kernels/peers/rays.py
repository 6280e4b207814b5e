"""Numba's side of the ray tracing."""

import math

import numpy as np
from numba import float32 as f32
from numba import prange

from benchmarks.numba_kernels import inlined, parallel
from benchmarks.thread_kernels.rays import FAR, STACK

_CHUNK = 256  # rays that share one allocation of the stack


@inlined
def _clip(near, far, low, high, origin, reciprocal):
    to_low, to_high = (low - origin) * reciprocal, (high - origin) * reciprocal
    return max(near, min(to_low, to_high)), min(far, max(to_low, to_high))


@parallel
def trace(origins, directions, lows, highs, spheres, depths):
    for chunk in prange((len(depths) + _CHUNK - 1) // _CHUNK):
        stack = np.empty(STACK, np.int32)
        for ray in range(chunk * _CHUNK, min(chunk * _CHUNK + _CHUNK, len(depths))):
            x, y, z = origins[ray, 0], origins[ray, 1], origins[ray, 2]
            dx, dy, dz = directions[ray, 0], directions[ray, 1], directions[ray, 2]
            rx, ry, rz = f32(1) / dx, f32(1) / dy, f32(1) / dz
            stack[0], pending, depth = 1, 1, f32(FAR)
            while pending > 0:
                pending -= 1
                node = stack[pending]
                near, far = _clip(f32(0), depth, lows[node, 0], highs[node, 0], x, rx)
                near, far = _clip(near, far, lows[node, 1], highs[node, 1], y, ry)
                near, far = _clip(near, far, lows[node, 2], highs[node, 2], z, rz)
                if near > far:
                    continue
                if node < len(spheres):
                    stack[pending], stack[pending + 1] = 2 * node + 1, 2 * node
                    pending += 2
                else:
                    leaf = node - len(spheres)
                    cx, cy, cz = spheres[leaf, 0] - x, spheres[leaf, 1] - y, spheres[leaf, 2] - z
                    closest = cx * dx + cy * dy + cz * dz
                    mx, my, mz = cx - closest * dx, cy - closest * dy, cz - closest * dz
                    discriminant = spheres[leaf, 3] * spheres[leaf, 3] - (mx * mx + my * my + mz * mz)
                    if discriminant > 0 and 0 < closest - math.sqrt(discriminant) < depth:
                        depth = closest - math.sqrt(discriminant)
            depths[ray] = depth
