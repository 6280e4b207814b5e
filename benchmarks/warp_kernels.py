"""The kernels of `gradients`, in NVIDIA Warp. On a CPU, Warp runs a kernel on one thread."""

import numpy as np
import warp as wp

wp.config.log_level = wp.LOG_ERROR
Floats = wp.array(dtype=float)


@wp.kernel
def product(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    out[i] = x[i] * y[i]


@wp.kernel
def maths(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    out[i] = wp.sin(x[i]) * wp.exp(-y[i]) + wp.sqrt(x[i] * y[i] + 1.0)


@wp.kernel
def stencil(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    if i > 0 and i < x.shape[0] - 1:
        out[i] = y[i] * (x[i - 1] - 2.0 * x[i] + x[i + 1])


@wp.kernel
def gather(x: Floats, y: Floats, out: Floats):
    i = wp.tid()
    out[i] = y[i] * x[i // 2]


def backward(name, x, y, d_out):
    """The launch of a backward kernel, and the gradients that it adds to."""
    kernel = {"product": product, "maths": maths, "stencil": stencil, "gather": gather}[name]
    gradients = np.zeros_like(x), np.zeros_like(y)
    arrays = [wp.array(array, device="cpu") for array in (x, y, np.zeros_like(x))]
    adjoints = [wp.array(array, device="cpu", copy=False) for array in (*gradients, d_out.copy())]
    launch = wp.launch(kernel, len(x), arrays, adj_inputs=adjoints, adjoint=True, device="cpu", record_cmd=True)
    return launch.launch, gradients
