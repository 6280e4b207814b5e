"""Right kernels whose results differ between devices, each with its arguments and what NumPy says."""

import math

import numpy as np
from hypothesis import strategies as st

import kernelpy as kp
from kernelpy.testing import array, output, scalar

VECTOR, MATRIX = array(kp.f32, "n"), array(kp.f32, "m, n")
RESULT = output(kp.f32, "n")
RIGHT = {}


def right(reference, grid="n", options=None, **args):
    def register(function):
        kernel = kp.kernel(function, **(options or {}))
        RIGHT[function.__name__] = dict(kernel=kernel, grid=grid, args=args, reference=reference)
        return kernel

    return register


def stable_softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


@right(lambda a, x, y: np.float64(a) * x + y, a=scalar(kp.f32), x=VECTOR, y=VECTOR, out=RESULT)
def saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


@right(lambda x, y: (x + y) - x, x=VECTOR, y=VECTOR, out=RESULT)
def cancellation(x, y, out):
    i = kp.global_id()
    out[i] = (x[i] + y[i]) - x[i]


@right(lambda x: x * 1e-30 * 1e-10 * 1e30, x=VECTOR, out=RESULT)
def through_subnormals(x, out):
    i = kp.global_id()
    out[i] = x[i] * 1e-30 * 1e-10 * 1e30


@right(lambda x: x.mean(axis=1, dtype=np.float64), grid="m", x=MATRIX, out=output(kp.f32, "m"))
def row_means(x, out):
    i, total = kp.global_id(), 0
    for j in range(x.shape[1]):
        total += x[i, j]
    out[i] = total / x.shape[1]


@right(lambda x: x.sum(dtype=np.float64), x=VECTOR, total=output(kp.f32, 1, fill=0))
def atomic_sum(x, total):
    kp.atomic_add(total, 0, x[kp.global_id()])


@right(lambda x: x.sum(dtype=np.float64), options=dict(workgroup=64), x=VECTOR, total=output(kp.f32, 1, fill=0))
def group_sums(x, total):
    i = kp.global_id()
    part = kp.group_sum(x[i] if i < len(x) else 0)
    if kp.local_id() == 0:
        kp.atomic_add(total, 0, part)


@right(lambda x: np.where(x * 0.1 * 10 > x, 1000, -1000), x=VECTOR, out=RESULT)
def branch_on_a_rounded_value(x, out):
    i = kp.global_id()
    if x[i] * 0.1 * 10 > x[i]:
        out[i] = 1000
    else:
        out[i] = -1000


@right(
    lambda x: np.bincount(np.minimum(np.exp(np.log(x)) * 10, 9).astype(int), minlength=10),
    x=array(kp.f32, "n", elements=st.integers(1, 20).map(lambda k: k / 20)),
    counts=output(kp.i32, 10, fill=0),
)
def index_from_a_rounded_value(x, counts):
    kp.atomic_add(counts, min(int(math.exp(math.log(x[kp.global_id()])) * 10), 9), 1)


@right(np.sqrt, x=array(kp.f32, "n", elements=st.floats(0.25, 1000, width=32)), out=RESULT)
def loop_on_a_rounded_value(x, out):
    i = kp.global_id()
    root = x[i] + 1
    while (better := (root + x[i] / root) / 2) < root:
        root = better
    out[i] = root


@right(lambda x: dict(count=(x > 0).sum()), x=VECTOR, kept=output(kp.f32, "n", fill=0), count=output(kp.i32, 1, fill=0))
def compaction(x, kept, count):
    i = kp.global_id()
    if x[i] > 0:
        kept[kp.atomic_add(count, 0, 1)] = x[i]


@right(
    lambda x: (
        (1 + np.tanh(x / 2)) / 2 * (x > -9) + np.exp(np.minimum(x, 0)) / (1 + np.exp(np.minimum(x, 0))) * (x <= -9)
    ),
    x=VECTOR,
    out=RESULT,
)
def sigmoid(x, out):
    i = kp.global_id()
    out[i] = 1 / (1 + math.exp(-x[i]))


@right(stable_softmax, grid="m", x=MATRIX, out=output(kp.f32, "m, n"))
def softmax(x, out):
    i = kp.global_id()
    top, total = -math.inf, 0
    for value in x[i]:
        top = max(top, value)
    for value in x[i]:
        total += math.exp(value - top)
    for j in range(x.shape[1]):
        out[i, j] = math.exp(x[i, j] - top) / total


@right(np.matmul, grid="m, n", a=array(kp.f32, "m, k"), b=array(kp.f32, "k, n"), c=output(kp.f32, "m, n"))
def matmul(a, b, c):
    i, j, total = kp.global_id(0), kp.global_id(1), 0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    c[i, j] = total


@right(lambda x: np.sin(x) * np.exp(x / 8) + np.log(abs(x) + 1), options=dict(fast_math=True), x=VECTOR, out=RESULT)
def fast_maths(x, out):
    i = kp.global_id()
    out[i] = math.sin(x[i]) * math.exp(x[i] / 8) + math.log(abs(x[i]) + 1)


@right(lambda x, y: x * 0.3 + np.tanh(y), x=array(kp.f16, "n"), y=array(kp.bf16, "n"), out=output(kp.bf16, "n"))
def halves(x, y, out):
    i = kp.global_id()
    out[i] = x[i] * 0.3 + math.tanh(y[i])


@right(lambda x: np.cumsum(x[::-1])[::-1], x=array(kp.f64, "n"), out=output(kp.f64, "n"))
def double_suffix_sums(x, out):
    i, total = kp.global_id(), 0
    for j in range(i, len(x)):
        total += x[j]
    out[i] = total


@right(lambda x, n: x.astype(int) * 3 + n, x=array(kp.u8, "n"), n="n")
def wrapping_in_place(x, n):
    i = kp.global_id()
    x[i] = x[i] * 3 + n


@right(
    lambda x, index: x[index],
    grid="m",
    x=array(kp.i16, "n"),
    index=array(kp.i32, "m", elements=lambda n: st.integers(-n, n - 1)),
    out=output(kp.i16, "m"),
)
def gather(x, index, out):
    i = kp.global_id()
    out[i] = x[index[i]]


@right(lambda x: x[2:] - x[:-2], grid="n - 2", x=array(kp.i32, ("n",)), out=output(kp.i32, "n - 2"))
def central_differences(x, out):
    i = kp.global_id()
    out[i] = x[i + 2] - x[i]
