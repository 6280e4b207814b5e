"""The kernels that the tests make ops of."""

from typing import NamedTuple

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


class Pair(NamedTuple):
    first: object
    second: object


@kernel
def nested(pair, out):
    i = kp.global_id()
    a, x = pair.first
    out[i] = a * x[i] * pair.second[i]


NESTED = dict(outputs=lambda p: {"out": (p.second.shape, p.second.dtype)}, grid=lambda p: p.second.shape)


def nested_backward(grad, result, pair):
    (a, x), y = pair
    return Pair(Pair(None, a * y * grad), a * x * grad)
