"""The kernels of `grid_sample`. A thread has one point of the grid, and some or all of the channels.

A sample weighs the pixels around the point by a polynomial along each axis. So its derivatives by the point, of any
order, are samples too, with the polynomials' derivatives.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core.dtypes import working_dtype
from tensor._core.values import Shape
from tensor._ops.gather_kernels import unravelled, unsigned

# For each tap, its distance from the pixel at or before the point, and its weight as a polynomial in the fraction.
POLYNOMIALS = {
    "nearest": ((0, (1.0,)),),
    "bilinear": ((0, (-1.0, 1.0)), (1, (1.0, 0.0))),
    "bicubic": (
        (-1, (-0.75, 1.5, -0.75, 0.0)),
        (0, (1.25, -2.25, 0.0, 1.0)),
        (1, (-1.25, 1.5, 0.75, 0.0)),
        (2, (0.75, -0.75, 0.0, 0.0)),
    ),
}
_FAR = 2.0**30  # beyond any image, and within i32


class Sampling(NamedTuple):
    mode: str
    padding_mode: str
    align_corners: bool
    orders: Shape  # of the derivative along each axis of the image

    def differentiated(self, axis: int) -> Sampling:
        return self._replace(orders=tuple(order + (at == axis) for at, order in enumerate(self.orders)))


def _differentiated(coefficients: Any, times: int) -> Any:
    for _ in kp.unroll(range(times)):
        coefficients = [(len(coefficients) - 1 - at) * each for at, each in enumerate(coefficients[:-1])] or [0.0]
    return coefficients


def _folded(place: Any, length: Any, padding_mode: str, align_corners: bool) -> Any:
    """Where in the image the padding at this place comes from, and the slope of that."""
    slope, last = place.dtype(1), place.dtype(length - 1)
    if padding_mode == "zeros":
        return place, slope
    if padding_mode == "reflection":
        margin = 0.0 if align_corners else 0.5
        span, distance = max(last + 2 * margin, 1), abs(place + margin)
        within = distance - 2 * span * kp.floor(distance / (2 * span))
        slope = kp.where((place + margin < 0) == (within >= span), slope, -slope)
        place = min(within, 2 * span - within) - margin
    return kp.clip(place, 0, last), kp.where((place > 0) & (place < last), slope, 0)


def _taps_along(coordinate: Any, length: Any, order: int, mode: str, padding_mode: str, align_corners: bool) -> Any:
    """The index and the weight of each."""
    scale = coordinate.dtype(length - 1 if align_corners else length) / 2
    coordinate = kp.clip(kp.where(kp.isnan(coordinate), -1, coordinate), -_FAR, _FAR)
    place = kp.clip((coordinate + 1) * scale - (0 if align_corners else 0.5), -_FAR, _FAR)
    if mode != "bicubic":  # which pads each tap instead
        place, slope = _folded(place, length, padding_mode, align_corners)
        scale *= slope
    whole = kp.rint(place) if mode == "nearest" else kp.floor(place)
    taps: Any = ()
    for tap, polynomial in POLYNOMIALS[mode]:
        coefficients = _differentiated(polynomial, order)
        pixel, weight = whole + tap, place.dtype(coefficients[0])
        for coefficient in coefficients[1:]:
            weight = weight * (place - whole) + coefficient
        for _ in kp.unroll(range(order)):
            weight *= scale
        if mode == "bicubic":
            pixel = _folded(pixel, length, padding_mode, align_corners)[0]
        taps += ((unsigned(kp.i32(pixel)), weight),)
    return taps


def _taps(image: Any, grid: Any, point: Any, sampling: Any, orders: Shape) -> Any:
    """For each pixel around a point: its position, whether it is in the image, and its weight."""
    lengths, dtype = image.shape[2:], working_dtype(grid.dtype)
    taps: Any = (((), True, 1),)
    for axis, length in enumerate(lengths):
        coordinate = dtype(grid[*point, len(lengths) - 1 - axis])
        along = _taps_along(coordinate, length, orders[axis], *sampling[:3])
        taps = tuple(
            ((*position, index), is_inside & (index < unsigned(length)), weight * factor)
            for position, is_inside, weight in taps
            for index, factor in along
        )
    return taps


def _own_point(grid: Any) -> Any:
    return kp.global_id(0), *unravelled(kp.global_id(2), grid.shape[1:-1])


def _own_channels(image: Any) -> Any:
    return kp.global_id(1), image.shape[1], kp.grid_size(1)


@kp.kernel
def sample(image: Any, grid: Any, out: Any, sampling: kp.Const) -> None:
    point, dtype = _own_point(grid), working_dtype(image.dtype)
    taps = _taps(image, grid, point, sampling, sampling[3])
    for channel in range(*_own_channels(image)):
        total = dtype(0)
        for position, is_inside, weight in taps:
            total += weight * (dtype(image[point[0], channel, *position]) if is_inside else 0)
        out[point[0], channel, *point[1:]] = total


@kp.kernel
def spread(samples: Any, grid: Any, image: Any, sampling: kp.Const) -> None:
    """The transpose of `sample`."""
    point = _own_point(grid)
    taps = _taps(image, grid, point, sampling, sampling[3])
    for channel in range(*_own_channels(image)):
        value = image.dtype(samples[point[0], channel, *point[1:]])
        for position, is_inside, weight in taps:
            if is_inside:
                image[point[0], channel, *position] += weight * value


@kp.kernel
def differentiate(image: Any, grid: Any, grad: Any, out: Any, sampling: kp.Const, slopes: kp.Const) -> None:
    """The gradient of the grid, from each thread's channels. `slopes` has the orders for each coordinate."""
    point, dtype = _own_point(grid), out.dtype
    taps = [_taps(image, grid, point, sampling, orders) for orders in slopes]
    sums = [dtype(0) for _ in taps[0]]
    for channel in range(*_own_channels(image)):
        factor = dtype(grad[point[0], channel, *point[1:]])
        pixels = [dtype(image[point[0], channel, *at]) if is_inside else dtype(0) for at, is_inside, _ in taps[0]]
        sums = [total + kp.where(factor == 0, 0, factor * pixels[at]) for at, total in enumerate(sums)]
    for coordinate, each in enumerate(taps):
        out[kp.global_id(1), *point, coordinate] = sum(each[at][2] * total for at, total in enumerate(sums))
