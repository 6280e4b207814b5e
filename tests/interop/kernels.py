"""The kernels that the tests make ops of."""

import kernelpy as kp
from kernelpy import kernel


@kernel
def blend(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] * x[i] + x[i] * y[i]


BLEND = dict(outputs=lambda a, x, y: {"out": (x.shape, x.dtype)}, grid=lambda a, x, y: x.shape)


def twice(x):
    return 2 * x


@kernel
def scatter(totals, x, counts, bins, size, function: kp.Const, is_negated: kp.Const = False):
    i = kp.global_id()
    kp.atomic_add(totals, bins[i] % size, -function(x[i]) if is_negated else function(x[i]))
    kp.atomic_add(counts, bins[i] % size, 1)


SCATTER = dict(
    outputs=lambda x, bins, size, *_: {"totals": (size, x.dtype), "counts": ((size,), kp.i32)},
    grid=lambda x, *_: x.shape[0],
)


@kernel
def square(x, out):
    i = kp.global_id()
    out[i] = x[i] * x[i]


@kernel
def spoil(x, out):
    x[kp.global_id()] = 0


UNARY = dict(outputs=lambda x: {"out": (x.shape, x.dtype)}, grid=lambda x: x.shape)
