"""How an op binds its inputs and outputs to a kernel's parameters."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.interop.op import KernelOp

X = np.arange(4, dtype=np.float32)


@kp.kernel
def product(*factors, out, scale=2.0):
    i = kp.global_id()
    out[i] = scale * factors[0][i] * factors[1][i]


@kp.autotune(PAD=[0, 1])
@kp.kernel
def tuned_product(x, PAD: kp.Const, out, y, *, scale=2.0):
    i = kp.global_id() - PAD
    if i >= 0:
        out[i] = scale * x[i] * y[i]


@pytest.mark.parametrize(
    ("kernel", "grid", "inputs"),
    [(product, 4, (X, X + 1)), (tuned_product, lambda choice: 4 + choice.PAD, (X, X + 1, 2.0))],
)
def test_variadic_keyword_only_and_tuned_parameters_are_bound_both_ways(kernel, grid, inputs):
    op, (out, gradient) = KernelOp(kernel, lambda *_: {"out": (4, kp.f32)}, len), np.zeros((2, 4), np.float32)
    op.launch(grid, inputs, {"out": out})
    op.launch_vjp(grid, inputs, {"out": out}, {"out": X + 2}, {1: gradient})
    assert np.array_equal([out, gradient], [2 * X * (X + 1), 2 * X * (X + 2)])


def test_what_cannot_be_an_op_is_named():
    @kp.raw_kernel(wgsl="", writes="out")
    def raw(x, out): ...

    with pytest.raises(RuntimeError, match="give it a backward="):
        KernelOp(raw, dict, len).launch_vjp(4, [X], {"out": X}, {"out": X}, {0: X})
    with pytest.raises(TypeError, match="takes a @kernel"):
        KernelOp(product.python_function, dict, len)
    with pytest.raises(TypeError, match="grid= is a function"):
        KernelOp(product, dict, 4)
    with pytest.raises(TypeError, match="outputs= of product must give"):
        KernelOp(product, lambda x: (x.shape, x.dtype), len).outputs([X])
    with pytest.raises(TypeError, match="takes x, y, scale, but got 4 inputs"):
        KernelOp(tuned_product, dict, len).launch(4, [X] * 4, {"out": X})
