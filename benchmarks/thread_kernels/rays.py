"""The distance along each ray to the nearest sphere, through a BVH with a stack.

The root is node 1, the children of node k are 2k and 2k + 1, and each leaf holds one sphere.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

FAR = 100.0
STACK = 32


@kp.kernel
def trace(origins, directions, lows, highs, spheres, depths):
    ray = kp.global_id()
    origin, direction = kp.vec3(origins[ray]), kp.vec3(directions[ray])
    reciprocal = 1 / direction
    stack = kp.local(STACK, kp.i32)
    stack[0], pending, depth = 1, 1, FAR
    while pending > 0:
        pending -= 1
        node = stack[pending]
        to_low, to_high = (lows[node] - origin) * reciprocal, (highs[node] - origin) * reciprocal
        if max(kp.max(kp.min(to_low, to_high)), 0) > min(kp.min(kp.max(to_low, to_high)), depth):
            continue
        if node < len(spheres):
            stack[pending], stack[pending + 1] = 2 * node + 1, 2 * node
            pending += 2
        else:
            sphere = kp.vec4(spheres[node - len(spheres)])
            to_centre = sphere.xyz - origin
            closest = kp.dot(to_centre, direction)
            miss = to_centre - closest * direction
            discriminant = sphere.w * sphere.w - kp.dot(miss, miss)
            if discriminant > 0 and 0 < closest - math.sqrt(discriminant) < depth:
                depth = closest - math.sqrt(discriminant)
    depths[ray] = depth


def camera_rays(n: int, spheres: int) -> Case:
    """From one point through a square of pixels, so that neighbours take much the same path."""
    side = math.isqrt(n)
    pixels = (np.indices((side, side)).reshape(2, n).T + 0.5) / side - 0.5
    return _case(np.tile([0.5, 0.5, -1.0], (n, 1)), np.column_stack([pixels, np.full(n, 1.3)]), spheres)


def bounced_rays(n: int, spheres: int) -> Case:
    """From anywhere in any direction, so that neighbours diverge."""
    return _case(uniform(n, 3, seed=1), uniform(n, 3, seed=2) - 0.5, spheres)


def _case(origins: NDArray[Any], directions: NDArray[Any], spheres: int) -> Case:
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    inputs = *(np.ascontiguousarray(x, np.float32) for x in (origins, directions)), *_tree(spheres)
    return Case(trace, len(origins), inputs, poisoned(len(origins)), "rays.trace", 1e-5)


def _tree(n: int) -> tuple[NDArray[np.float32], ...]:
    """The corners of each node's box, and `n` spheres, a power of two. Nodes split at the median of z, x, y in turn."""
    centres, radius = uniform(n, 3, dtype=np.float32), np.float32(0.2 / n ** (1 / 3))
    widths = [2**level for level in range(n.bit_length())]
    for level, width in enumerate(widths[:-1]):
        nodes = centres.reshape(width, -1, 3)
        order = nodes[..., (level + 2) % 3].argsort(axis=1)
        centres = np.take_along_axis(nodes, order[..., None], axis=1).reshape(n, 3)
    lows, highs = np.zeros((2, 2 * n, 3), np.float32)
    for width in widths:
        nodes = centres.reshape(width, -1, 3)
        lows[width : 2 * width], highs[width : 2 * width] = nodes.min(axis=1) - radius, nodes.max(axis=1) + radius
    return lows, highs, np.column_stack([centres, np.full(n, radius)])
