"""The same work for Numba. Every constant is cast, since a bare literal would make its arithmetic f64."""

import math

from numba import float32 as f32
from numba import njit, prange

from benchmarks.kernels import ESCAPE_LIMIT, SOFTENING

# NumPy's error model leaves out the test for a zero divisor.
parallel = njit(parallel=True, error_model="numpy")
fast_parallel = njit(parallel=True, error_model="numpy", fastmath=True)
inlined = njit(inline="always", error_model="numpy")


@parallel
def mandelbrot(step, out):
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            real, imaginary = f32(j) * step - f32(2), f32(i) * step - f32(1.25)
            x = y = f32(0)
            count = 0
            while count < ESCAPE_LIMIT and x * x + y * y <= f32(4):
                x, y = x * x - y * y + real, f32(2) * x * y + imaginary
                count += 1
            out[i, j] = count


@fast_parallel
def maths(x, y, out):
    for i in prange(len(out)):
        out[i] = math.tanh(x[i]) * math.exp(y[i]) + math.log(y[i]) * math.sin(x[i])


@parallel
def potential(x, y, z, mass, out):
    for i in prange(len(out)):
        total = f32(0)
        for j in range(len(mass)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            total += mass[j] / math.sqrt(dx * dx + dy * dy + dz * dz + f32(SOFTENING))
        out[i] = total


fast_potential = fast_parallel(potential.py_func)


@parallel
def stencil(x, out):
    # Counting from the corner shows LLVM that no index is negative, which lets it vectorise.
    for i in prange(x.shape[0] - 2):
        for j in range(x.shape[1] - 2):
            around = x[i + 1, j + 1] + x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
            out[i + 1, j + 1] = f32(0.2) * around


@parallel
def saxpy(a, x, y, out):
    for i in prange(len(out)):
        out[i] = a * x[i] + y[i]


serial_saxpy = njit(error_model="numpy")(saxpy.py_func)


@parallel
def sparse_product(starts, columns, values, x, out):
    for row in prange(len(out)):
        total = f32(0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        out[row] = total


@fast_parallel
def total(x):
    result = f32(0)
    for i in prange(len(x)):
        result += x[i]
    return result
