"""A bilateral filter and contrast-limited histogram equalisation, as kernels.

A picture is a u16 array of shape (3, height, width). With each colour in a plane of its own,
neighbouring threads read neighbouring elements.
"""

import math

import kernelpy as kp
from kernelpy import kernel

WHITE = 65535
RADIUS = 3
SPACE_SIGMA = 2.0  # in pixels
COLOUR_SIGMA = 0.18 * WHITE  # colours much further apart than this are an edge, and are not mixed
BINS = 256
BIN_WIDTH = (WHITE + 1) // BINS
CLIP_LIMIT = 2.0  # the tallest bin, as a multiple of the mean; without it a clear sky turns into bands


def colour_at(picture, y, x):
    return kp.f32(picture[0, y, x]), kp.f32(picture[1, y, x]), kp.f32(picture[2, y, x])


def brightness_at(picture, y, x):
    """Luma by BT.601, in integers so that every device puts a pixel in the same bin."""
    return (77 * kp.i32(picture[0, y, x]) + 150 * kp.i32(picture[1, y, x]) + 29 * kp.i32(picture[2, y, x])) >> 8


@kernel
def bilateral(picture, out):
    """Averages each pixel with those that are near it in both position and colour."""
    y, x = kp.global_id(0), kp.global_id(1)
    _, height, width = picture.shape
    red, green, blue = colour_at(picture, y, x)
    total = red_sum = green_sum = blue_sum = 0.0
    for dy in range(-RADIUS, RADIUS + 1):
        for dx in range(-RADIUS, RADIUS + 1):
            if 0 <= y + dy < height and 0 <= x + dx < width:
                r, g, b = colour_at(picture, y + dy, x + dx)
                distance = (dy * dy + dx * dx) * (0.5 / SPACE_SIGMA**2)
                contrast = ((r - red) ** 2 + (g - green) ** 2 + (b - blue) ** 2) * (0.5 / COLOUR_SIGMA**2)
                weight = math.exp(-distance - contrast)
                total += weight
                red_sum += weight * r
                green_sum += weight * g
                blue_sum += weight * b
    out[0, y, x] = round(red_sum / total)
    out[1, y, x] = round(green_sum / total)
    out[2, y, x] = round(blue_sum / total)


@kernel(workgroup=BINS)
def histogram(picture, counts):
    """A workgroup counts one row in shared memory, so that few atomics have to reach global memory."""
    row_counts = kp.shared(BINS, kp.i32)
    y, t = kp.group_id(), kp.local_id()
    row_counts[t] = 0
    kp.barrier()
    for x in range(t, picture.shape[2], BINS):
        kp.atomic_add(row_counts, brightness_at(picture, y, x) // BIN_WIDTH, 1)
    kp.barrier()
    kp.atomic_add(counts, t, row_counts[t])


@kernel(workgroup=BINS)
def tone_curve(counts, curve):
    """The cumulative histogram: `curve[t]` is the new brightness at the lower edge of bin `t`."""
    t = kp.local_id()
    share = min(counts[t] / kp.group_sum(counts[t]), CLIP_LIMIT / BINS)
    clipped_off = 1 - kp.group_sum(share)
    curve[t + 1] = kp.group_scan(share + clipped_off / BINS) * (WHITE + 1)
    if t == 0:
        curve[0] = 0


@kernel
def apply_curve(picture, curve):
    """Moves the three colours by the same amount, which changes the brightness and keeps the hue."""
    y, x = kp.global_id(0), kp.global_id(1)
    brightness = brightness_at(picture, y, x)
    t, within = divmod(brightness, BIN_WIDTH)
    change = curve[t] + (curve[t + 1] - curve[t]) * (within / BIN_WIDTH) - brightness
    for plane in range(3):
        picture[plane, y, x] = round(kp.clip(picture[plane, y, x] + change, 0, WHITE))


def enhance(picture: kp.Array) -> kp.Array:
    """The picture denoised and equalised, on the device where it lives."""
    _, height, width = picture.shape
    out = kp.empty(picture.shape, kp.u16, picture.device)
    counts = kp.zeros(BINS, kp.i32, picture.device)
    curve = kp.empty(BINS + 1, kp.f32, picture.device)
    bilateral[height, width](picture, out)
    histogram[height * BINS](out, counts)
    tone_curve[BINS](counts, curve)
    apply_curve[height, width](out, curve)
    return out
