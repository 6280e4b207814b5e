"""Throws an elastic ring so that it bounces off the floor and reaches a target, by gradient descent on its velocity.

The ring is simulated by the material point method: at each step its particles spread their momentum over a grid, the
grid takes gravity and the walls, and the particles take their new velocities from it. The kernels update their
arguments in place, and their gradients are derived. Lengths are in metres, and the box is 1 by 1.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from tqdm import trange

import kernelpy as kp
import tensor as T
from options import at_least, parser_with_device

CELLS, WALL = 48, 3  # across the box, and in each wall
DT = 1e-3
GRAVITY = 9.8
MU, LAMBDA = 25.0, 25.0  # Lamé's parameters, over the density
START, RADII = (0.25, 0.6), (0.05, 0.1)
TARGET = 0.76, 0.25
FIRST_THROW = 0.0, -1.0
PIXELS = 480


class Particles(NamedTuple):
    position: kp.Array
    velocity: kp.Array
    velocity_gradient: kp.Array
    deformation: kp.Array


def neighbours(position):
    """The nine nodes around a particle, each with its weight in a quadratic spline and its offset."""
    corner = kp.floor(position * CELLS - 0.5)
    within = position * CELLS - corner
    weights = 0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2
    return [
        ((int(corner.x) + i, int(corner.y) + j), weights[i].x * weights[j].y, (kp.vec2(i, j) - within) / CELLS)
        for i in range(3)
        for j in range(3)
    ]


def stress(deformation):
    """Kirchhoff's, in the fixed corotated model."""
    u, stretches, vh = kp.svd(deformation)
    volume = stretches.x * stretches.y
    return 2 * MU * (deformation - u @ vh) @ deformation.T + LAMBDA * volume * (volume - 1) * np.eye(2)


@kp.kernel
def particles_to_grid(particles, momentum, mass):
    p = kp.global_id()
    velocity, gradient = kp.vec2(particles.velocity[p]), kp.mat2(particles.velocity_gradient[p])
    particles.deformation[p] += DT * gradient @ kp.mat2(particles.deformation[p])
    affine = gradient - DT * 4 * CELLS**2 * stress(kp.mat2(particles.deformation[p]))
    for node, weight, offset in neighbours(kp.vec2(particles.position[p])):
        momentum[node] += weight * (velocity + affine @ offset)
        mass[node] += weight


@kp.kernel
def move_grid(motion, mass):
    """Turns each node's momentum into its next velocity. It may slide along a wall, or leave it."""
    node = kp.global_id(0), kp.global_id(1)
    if mass[node] > 0:
        velocity = kp.vec2(motion[node]) / mass[node]
        velocity.y -= DT * GRAVITY
        for axis in kp.unroll(range(2)):
            if node[axis] <= WALL:
                velocity[axis] = max(velocity[axis], 0)
            if node[axis] >= CELLS - WALL:
                velocity[axis] = min(velocity[axis], 0)
        motion[node] = velocity


@kp.kernel
def grid_to_particles(particles, velocities):
    p = kp.global_id()
    velocity, gradient = kp.vec2(0), kp.mat2(0)
    for node, weight, offset in neighbours(kp.vec2(particles.position[p])):
        velocity += weight * kp.vec2(velocities[node])
        gradient += 4 * CELLS**2 * weight * kp.outer(kp.vec2(velocities[node]), offset)
    particles.velocity[p], particles.velocity_gradient[p] = velocity, gradient
    particles.position[p] += DT * velocity


def advance(particles, steps):
    count = len(particles.position)
    for _ in range(steps):
        motion, mass = T.zeros((CELLS + 1, CELLS + 1, 2)), T.zeros((CELLS + 1, CELLS + 1))
        particles_to_grid[count](particles, motion, mass)
        move_grid[mass.shape](motion, mass)
        grid_to_particles[count](particles, motion)


def ring():
    """Four particles to a cell."""
    points = (np.indices((2 * CELLS, 2 * CELLS)).reshape(2, -1).T + 0.5) / (2 * CELLS)
    distances = np.linalg.norm(points - START, axis=1)
    return T.asarray(points[(RADII[0] < distances) & (distances < RADII[1])], dtype=T.float32)


def simulate(shape, throw, steps):
    """The positions after each of about √steps parts, of which the backward pass holds only one at a time."""
    count, length = len(shape), math.isqrt(steps)
    zeros = T.zeros((count, 2, 2))
    particles = Particles(shape.clone(), T.zeros((count, 2)) + throw, zeros.clone(), zeros + T.eye(2))
    history = []
    for start in range(0, steps, length):
        T.checkpoint(advance, particles, min(length, steps - start))
        history.append(particles.position.clone())
    return history


def fit(shape, steps, throws):
    """The velocity that brings the ring's centre to the target."""
    throw, target = T.asarray(FIRST_THROW, requires_grad=True), T.asarray(TARGET)
    optimiser = T.optim.Adam([throw], lr=0.25, betas=(0.5, 0.9))
    schedule = T.optim.lr_scheduler.CosineAnnealingLR(optimiser, max(throws, 1))

    @T.jit(frozen=True)
    def improve():
        optimiser.zero_grad()
        loss = ((simulate(shape, throw, steps)[-1].mean(axis=0) - target) ** 2).sum()
        loss.backward()
        optimiser.step()
        return loss

    for _ in (progress := trange(throws, desc="fitting", unit="throw")):
        progress.set_postfix(miss=f"{math.sqrt(improve().item()):.3f} m", refresh=False)
        schedule.step()
    return throw


def draw(history):
    """The ring at several times, from pale to dark, with the path of its centre and the target."""
    image = Image.new("RGB", (PIXELS, PIXELS), "grey")
    pen, inside = ImageDraw.Draw(image), PIXELS * (WALL - 0.5) / CELLS
    pen.rectangle([inside, inside, PIXELS - inside, PIXELS - inside], "white")

    def pixel(point):
        return point[0] * PIXELS, (1 - point[1]) * PIXELS

    for time in np.linspace(0, 1, 7):
        colour = tuple(
            int(pale + time * (dark - pale)) for pale, dark in zip((190, 215, 240), (10, 60, 150), strict=True)
        )
        for x, y in map(pixel, history[round(time * (len(history) - 1))]):
            pen.ellipse([x - 2, y - 2, x + 2, y + 2], colour)
    pen.line([pixel(positions.mean(axis=0)) for positions in history], "black")
    x, y = pixel(TARGET)
    pen.ellipse([x - 6, y - 6, x + 6, y + 6], outline="red", width=3)
    return image


def main(arguments=None):
    parser = parser_with_device(__doc__)
    parser.add_argument("--steps", type=at_least(1), default=576, help="of the simulation, each of a millisecond")
    parser.add_argument("--throws", type=at_least(0), default=30, help="steps of gradient descent")
    parser.add_argument("--output", default="elastic.png")
    options = parser.parse_args(arguments)
    with T.default_device(options.device):
        shape = ring()
        throw = fit(shape, options.steps, options.throws)
        with T.no_grad():
            first, last = (
                [positions.numpy() for positions in (shape, *simulate(shape, velocity, options.steps))]
                for velocity in (T.asarray(FIRST_THROW), throw)
            )
    try:
        Image.fromarray(np.hstack([draw(first), draw(last)])).save(options.output, "PNG")
    except OSError as error:
        parser.error(str(error))
    before, after = (math.dist(history[-1].mean(axis=0), TARGET) for history in (first, last))
    print(
        "Thrown at ({:.2f}, {:.2f}) m/s,".format(*throw.tolist()),
        f"the ring misses by {after:.3f} m, and not {before:.3f}.",
    )
    print(f"Wrote {options.output}.")
    return before, after


if __name__ == "__main__":
    main()
