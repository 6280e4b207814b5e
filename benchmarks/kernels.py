"""Our side of each row, written as a user would write it, with bounds checks on."""

import math

import kernelpy as kp
from kernelpy import kernel

ESCAPE_LIMIT = 256
SOFTENING = 1e-4
BLOCK = 256


@kernel
def mandelbrot(step, out):
    i, j = kp.global_id(0), kp.global_id(1)
    real, imaginary = j * step - 2.0, i * step - 1.25
    x = y = 0.0
    count = 0
    while count < ESCAPE_LIMIT and x * x + y * y <= 4.0:
        x, y = x * x - y * y + real, 2.0 * x * y + imaginary
        count += 1
    out[i, j] = count


@kernel
def maths(x, y, out):
    i = kp.global_id()
    out[i] = math.tanh(x[i]) * math.exp(y[i]) + math.log(y[i]) * math.sin(x[i])


@kernel
def potential(x, y, z, mass, out):
    i = kp.global_id()
    total = 0.0
    for j in range(len(mass)):
        dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
        total += mass[j] / math.sqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
    out[i] = total


fast_potential = kernel(potential.python_function, fast_math=True)


@kernel
def stencil(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    height, width = x.shape
    if 0 < i < height - 1 and 0 < j < width - 1:
        out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@kernel
def saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


@kernel
def add(x, y, out):
    i = kp.global_id()
    out[i] = x[i] + y[i]


@kernel(workgroup=BLOCK)
def block_sums(x, out):
    part = kp.shared(BLOCK, x.dtype)
    i, t = kp.global_id(), kp.local_id()
    part[t] = x[i] if i < len(x) else 0
    step = BLOCK // 2
    while step > 0:
        kp.barrier()
        if t < step:
            part[t] += part[t + step]
        step //= 2
    if t == 0:
        out[kp.group_id()] = part[0]


@kernel
def sparse_product(starts, columns, values, x, out):
    row = kp.global_id()
    total = 0
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[columns[k]]
    out[row] = total
