"""Filters, a histogram and a warp. Colour images have the shape (height, width, 3)."""

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks.data import poisoned
from benchmarks.thread_kernels.case import Case, uniform

TAPS = (1, 4, 6, 4, 1)
BINS = 256


def _picture(height: int, width: int, *channels: int) -> NDArray[np.uint8]:
    """Waves with a little noise. Neighbours are alike, as in a photograph, which matters to branches and to bins."""
    y, x = np.arange(height, dtype=np.float32), np.arange(width, dtype=np.float32)
    waves = np.outer(np.sin(y / 90), np.cos(x / 70))
    noise = uniform(height, width, *channels, dtype=np.float32)
    return (110 + 100 * (waves[..., None] if channels else waves) + 24 * noise).astype(np.uint8)


@kp.kernel
def blur(image, out):
    y, x = kp.global_id(0), kp.global_id(1)
    height, width, _ = image.shape
    for channel in range(3):
        total = 0
        for i in range(5):
            for j in range(5):
                value = image[min(max(y + i - 2, 0), height - 1), min(max(x + j - 2, 0), width - 1), channel]
                total += TAPS[i] * TAPS[j] * kp.i32(value)
        out[y, x, channel] = (total + 128) >> 8


def rgb_blur5(height: int, width: int) -> Case:
    """A 5x5 binomial filter of bytes, with clamped edges."""
    image = _picture(height, width, 3)
    return Case(blur, (height, width), (image,), np.zeros_like(image), "images.blur")


@kp.kernel
def median(image, out):
    y, x = kp.global_id(0), kp.global_id(1)
    height, width, _ = image.shape
    ordered = kp.local(9, kp.u8)
    for channel in range(3):
        for n in range(9):
            value = image[min(max(y + n // 3 - 1, 0), height - 1), min(max(x + n % 3 - 1, 0), width - 1), channel]
            slot = n
            while slot > 0 and ordered[slot - 1] > value:
                ordered[slot] = ordered[slot - 1]
                slot -= 1
            ordered[slot] = value
        out[y, x, channel] = ordered[4]


def rgb_median3(height: int, width: int) -> Case:
    """A 3x3 median of bytes by insertion sort, with clamped edges."""
    image = _picture(height, width, 3)
    return Case(median, (height, width), (image,), np.zeros_like(image), "images.median")


@kp.kernel
def count(pixels, counts):
    kp.atomic_add(counts, pixels[kp.global_id()], 1)


def histogram(height: int, width: int) -> Case:
    pixels = _picture(height, width).ravel()
    return Case(count, len(pixels), (pixels,), np.zeros(BINS, np.int32), "images.count", accumulates=True)


@kp.kernel
def resample(image, matrix, out):
    y, x = kp.global_id(0), kp.global_id(1)
    u = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
    v = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]
    if 0 <= u < image.shape[1] - 1 and 0 <= v < image.shape[0] - 1:
        left, top = int(u), int(v)
        s, t = u - left, v - top
        upper = (1 - s) * kp.vec3(image[top, left]) + s * kp.vec3(image[top, left + 1])
        lower = (1 - s) * kp.vec3(image[top + 1, left]) + s * kp.vec3(image[top + 1, left + 1])
        out[y, x] = (1 - t) * upper + t * lower
    else:
        out[y, x] = kp.vec3(0)


def bilinear_warp(height: int, width: int) -> Case:
    """Turns and enlarges an f32 image."""
    image = uniform(height, width, 3, dtype=np.float32)
    matrix = np.array([[0.9013, -0.1507, 0.11 * width], [0.1507, 0.9013, -0.052 * height]], np.float32)
    return Case(resample, (height, width), (image, matrix), poisoned(*image.shape), "images.resample", 1e-5)
