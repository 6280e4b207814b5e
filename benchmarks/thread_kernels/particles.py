"""A thread for each particle, path or trajectory."""

import math

import numpy as np

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

STIFFNESS = 1600


@kp.kernel
def asian_option(spot, strike, drift, volatility, steps, seed, shares):
    path = kp.global_id()
    price, total = spot, 0.0
    for step in range(steps):
        price *= math.exp(drift + volatility * kp.random.normal(seed, path * steps + step))
        total += price
    shares[path] = max(total / steps - strike, 0) / len(shares)


def monte_carlo(paths: int, steps: int) -> Case:
    """The mean payoff of an Asian call over one year."""
    rate, volatility = 0.05, 0.2
    terms = 100.0, 80.0, (rate - volatility**2 / 2) / steps, volatility / math.sqrt(steps), steps
    return Case(
        asian_option,
        paths,
        (*terms, 7),
        poisoned(paths, dtype=np.float64),
        "particles.asian_option",
        tolerance=5 / math.sqrt(paths),  # the two generators differ, and this is about six standard errors
        peer_inputs=(*terms, paths),
        is_summed=True,
    )


@kp.kernel
def pair_forces(positions, starts, side, box, cutoff, forces):
    i = kp.global_id()
    position = kp.vec3(positions[i])
    home = (position * (side / box)).astype(kp.i32)
    force = kp.vec3(0.0)
    for a in range(-1, 2):
        for b in range(-1, 2):
            for c in range(-1, 2):
                cell = (((home.x + a) % side) * side + (home.y + b) % side) * side + (home.z + c) % side
                for j in range(starts[cell], starts[cell + 1]):
                    apart = position - positions[j]
                    apart -= box * kp.rint(apart * (1 / box))
                    squared = kp.dot(apart, apart)
                    if j != i and squared < cutoff * cutoff:
                        inverse2 = 1 / squared
                        inverse6 = inverse2 * inverse2 * inverse2
                        force += 24 * inverse2 * inverse6 * (2 * inverse6 - 1) * apart
    forces[i] = force


def lennard_jones(n: int) -> Case:
    """Forces in a periodic box, for a jittered cubic lattice of `n` atoms. Making the cell list is not timed."""
    atoms_a_side, spacing, cutoff = round(n ** (1 / 3)), 1.08, 2.5
    box = atoms_a_side * spacing
    side = int(box / cutoff)
    sites = np.indices([atoms_a_side] * 3).reshape(3, n).T
    positions = (sites + 0.4 + 0.2 * uniform(n, 3)) * spacing
    cells = np.ravel_multi_index((positions * (side / box)).astype(int).T, [side] * 3)
    starts = np.cumsum([0, *np.bincount(cells, minlength=side**3)], dtype=np.int32)
    inputs = np.ascontiguousarray(positions[cells.argsort(kind="stable")]), starts, side, box, cutoff
    return Case(pair_forces, n, inputs, poisoned(n, 3, dtype=np.float64), "particles.pair_forces", 1e-10)


@kp.kernel
def scatter(positions, velocities, affine, volumes, dt, grid):
    p = kp.global_id()
    side = grid.shape[0]
    position = kp.vec2(positions[p]) * side
    corner = (position - 0.5).astype(kp.i32)
    within = position - corner
    weights = [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]
    stress = -dt * STIFFNESS * (volumes[p] - 1) * side * side
    matrix = stress * kp.mat2.identity() + kp.mat2(affine[p])
    for i in kp.unroll(range(3)):
        for j in kp.unroll(range(3)):
            node = kp.vec2(i, j)
            momentum = kp.vec2(velocities[p]) + matrix @ ((node - within) / side)
            kp.atomic_add(grid, corner + node, weights[i].x * weights[j].y * kp.vec3(momentum, 1))


def mpm_p2g(n: int, side: int) -> Case:
    """The step of 2-D MLS-MPM that takes momentum and mass from the particles to the grid."""
    positions = 0.2 + 0.6 * uniform(n, 2, dtype=np.float32)
    velocities, affine = uniform(n, 2, dtype=np.float32, seed=1), uniform(n, 2, 2, dtype=np.float32, seed=2)
    volumes = 0.99 + 0.02 * uniform(n, dtype=np.float32, seed=3)
    inputs, grid = (positions, velocities, affine, volumes, 2e-5), np.zeros((side, side, 3), np.float32)
    return Case(scatter, n, inputs, grid, "particles.scatter", 1e-4, accumulates=True)


def lorenz(state, rho):
    return kp.vec3(10 * (state.y - state.x), state.x * (rho - state.z) - state.y, state.x * state.y - 8 / 3 * state.z)


@kp.kernel
def integrate(initial, rho, dt, steps, out):
    i = kp.global_id()
    state = kp.vec3(initial[i])
    for _ in range(steps):
        k1 = lorenz(state, rho[i])
        k2 = lorenz(state + dt / 2 * k1, rho[i])
        k3 = lorenz(state + dt / 2 * k2, rho[i])
        k4 = lorenz(state + dt * k3, rho[i])
        state += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    out[i] = state


def ode_rk4(n: int, steps: int) -> Case:
    """An ensemble of Lorenz systems, by the classical Runge-Kutta method."""
    inputs = uniform(n, 3), 20 + 10 * uniform(n, seed=1), 0.005, steps
    return Case(integrate, n, inputs, poisoned(n, 3, dtype=np.float64), "particles.integrate", 1e-10)
