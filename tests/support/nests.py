"""Plain kernels, each of which needs one of the CPU's schedules."""

import math

import kernelpy as kp


@kp.kernel
def smooth(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    w = x.shape[1]
    out[i, j] = x[max(i - 1, 0), j] + x[i, (j + 1) % w] + x[i, j - 1] + (x[i, j + 2] if j + 2 < w else 0)


@kp.kernel
def transpose(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[j, i]


@kp.kernel
def inner_laplacian(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1] - 4 * x[i, j]


@kp.kernel
def scale(x, out):
    i, j, c = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    out[i, j, c] = 2 * x[i, j, c]


@kp.kernel
def mirror(x, out):
    i, (_, w, channels) = kp.global_id(), x.shape
    row, column, c = i // (w * channels), i // channels % w, i % channels
    out[row, column, c] = x[row, w - 1 - column, c] + x[row, column, c]


@kp.kernel
def soften(image, out):
    y, x = kp.global_id(0), kp.global_id(1)
    for c in range(image.shape[2]):
        left, right = image[y, max(x - 1, 0), c], image[y, min(x + 1, image.shape[1] - 1), c]
        out[y, x, c] = (kp.i32(left) + 2 * kp.i32(image[y, x, c]) + kp.i32(right)) >> 2


@kp.kernel
def positive_points(x, out):
    i = kp.global_id()
    if x[i, 0] > 0:
        out[i] = 2 * kp.vec3(x[i])


@kp.kernel
def running_sums(x, out):
    i, total = kp.global_id(), 0.0
    for t in range(x.shape[1]):
        total += x[i, t]
        out[i, t] = total


@kp.kernel
def second_order(x, lag, out):
    i = kp.global_id()
    if i % 4:
        for t in range(2, 7):
            out[i, t] = out[i, t - 2] + x[i ^ 1, t - lag]


@kp.kernel
def sums_of_sines(x, out):
    i, total = kp.global_id(), 0.0
    for t in range(x.shape[1]):
        total += math.sin(x[i, t])
    out[i] = total


@kp.kernel
def distances(a, b, out):
    i, j, total = kp.global_id(0), kp.global_id(1), 0.0
    for k in range(a.shape[1]):
        total += abs(a[i, k] - b[j, k])
    out[i, j] = total


@kp.kernel
def list_sums(starts, where, x, out, term: kp.Const):
    i, total = kp.global_id(), 0
    for k in range(starts[i], starts[i + 1]):
        total += term(x[where[k]])
    out[i] = total


@kp.kernel
def count(x, counts):
    kp.atomic_add(counts, x[kp.global_id()], 1)


@kp.kernel
def number(x, counts, out):
    i = kp.global_id()
    out[i] = kp.atomic_add(counts, x[i], 1)


@kp.kernel
def third_smallest(x, out):
    i, held = kp.global_id(), kp.local(5, x.dtype)
    for n in range(5):
        value, k = x[i, n], n
        while k > 0 and held[k - 1] > value:
            held[k] = held[k - 1]
            k -= 1
        held[k] = value
    out[i] = held[2]
