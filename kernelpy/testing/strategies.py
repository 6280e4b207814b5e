"""Hypothesis strategies for the sizes, layouts and values that break kernels.

Drawing each element would be slow, and would fill most of an array with one value, which hides a wrong
index. So an array is a background made from a seed, with a few drawn elements on top. It shrinks to zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from hypothesis import strategies as st

from kernelpy.ir.numerics import Array, cast
from kernelpy.ir.types import DType, bool_
from kernelpy.testing.bounds.accuracy import precision

Draw = Callable[[st.SearchStrategy[Any]], Any]
Backgrounds = Sequence[Callable[[np.random.Generator, int, DType], Array]]

KEY_SIZES = (0, 1, 255, 256, 257, 1025)
_BOUNDARIES = (*KEY_SIZES, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 513)
_MAX_CAP = 1 << 14
_MAX_PATCHES = 4
_MAX_PALETTE = 12
_SEEDS = 256


def boundaries(workgroup: Iterable[int], most: int) -> list[int]:
    """Sizes around the widths of vectors and workgroups."""
    around = (size * groups + step for size in workgroup for groups in (1, 2) for step in (-1, 0, 1))
    return sorted(size for size in {*_BOUNDARIES, *around} if size <= most)


def sizes(choices: Sequence[int]) -> st.SearchStrategy[int]:
    """The cap seldom binds, until shrinking lowers it to the least size that fails."""
    return st.builds(min, st.sampled_from(choices), st.integers(0, _MAX_CAP))


@cache
def edge_cases(dtype: DType) -> Array:
    """The values at which operations are most often wrong, simplest first."""
    if dtype is bool_:
        return np.array([False, True])
    if dtype.is_integer:
        near = [0, 1, 2, 3, dtype.bits - 1, dtype.bits, 2 ** (dtype.bits // 2), dtype.max // 2 + 1, dtype.max]
        signed = [number for size in near for number in (size, -size)] + [dtype.min]
        return np.array([n for n in dict.fromkeys(signed) if dtype.min <= n <= dtype.max], dtype.dtype)
    epsilon, least, _, _ = precision(dtype)
    near = [0, 1, 2, 0.5, 0.1, 2.5, 1 + epsilon, 100, 1000, 1 / epsilon, epsilon, least / epsilon, least]
    near += [dtype.max**0.5, dtype.max, math.inf]
    near = [size for size in near if dtype.has_infinity or size <= dtype.max]
    return cast(np.array([number for size in near for number in (size, -float(size))] + [math.nan]), dtype.dtype)


def numbers(dtype: DType) -> st.SearchStrategy[Any]:
    if dtype is bool_:
        return st.booleans()
    ordinary = st.floats(-4, 4) if dtype.is_float else st.integers(max(dtype.min, -9), 9)
    return ordinary | st.sampled_from(edge_cases(dtype).tolist())


def converted(number: Any, dtype: DType) -> Any:
    if dtype.is_integer and not (number == int(number) and dtype.min <= number <= dtype.max):
        raise ValueError(f"elements= gave {number!r}, which {dtype} cannot hold")
    return dtype(int(number) if dtype.is_integer else number)


def draw_array(draw: Draw, dtype: DType, shape: tuple[int, ...], elements: Any, kinds: Backgrounds, salt: int) -> Array:
    """Arrays with different salts differ even in the simplest example."""
    if dtype.is_complex and elements is None:
        parts = (draw_array(draw, dtype.real, shape, None, kinds, salt + part * _SEEDS) for part in range(2))
        return np.asarray(dtype(*parts))
    count, rng = math.prod(shape), np.random.default_rng(_SEEDS * salt + draw(st.integers(0, _SEEDS - 1)))
    if elements is not None:
        palette = draw(st.lists(elements, min_size=1, max_size=_MAX_PALETTE))
        values = rng.choice(np.array([converted(number, dtype) for number in palette], dtype.dtype), count)
    else:
        values = cast(draw(st.sampled_from(kinds))(rng, count, dtype), dtype.dtype)
    patches = st.tuples(st.integers(0, _MAX_CAP), numbers(dtype) if elements is None else elements)
    most_patches = _MAX_PATCHES if kinds is EXTREME or elements is not None else 0
    for position, number in draw(st.lists(patches, max_size=most_patches)):
        if count:
            values[position % count] = converted(number, dtype)
    return values.reshape(shape)


def _zeros(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return np.zeros(count)


def _counting(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return np.arange(1, count + 1) % (2 if dtype is bool_ else 101)


def _ordinary(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return (
        rng.standard_normal(count) if dtype.is_float else rng.integers(max(dtype.min, -9), min(dtype.max, 9) + 1, count)
    )


def _positive(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return rng.random(count) if dtype.is_float else rng.integers(0, min(dtype.max, 255) + 1, count)


def _nearly_equal(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return _ordinary(rng, count, dtype) + (100 * rng.choice([-1, 1, 10]) if dtype is not bool_ else 0)


def _any_bits(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return rng.integers(0, 2 if dtype is bool_ else 256, count * dtype.itemsize, np.uint8).view(dtype.dtype)


def _edge_cases(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    return rng.choice(rng.choice(edge_cases(dtype), rng.integers(1, _MAX_PALETTE)), count)


def _sprinkled(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    ordinary = cast(_ordinary(rng, count, dtype), dtype.dtype)
    return np.where(rng.random(count) < 0.25, rng.choice(edge_cases(dtype), count), ordinary)


def _every_edge_case(rng: np.random.Generator, count: int, dtype: DType) -> Array:
    """A lone number is ordinary, since it would swamp the arrays."""
    if count == 1:
        return _ordinary(rng, count, dtype)
    return rng.permutation(np.resize(rng.permutation(edge_cases(dtype)), count))


# A well-behaved array has no value that would turn a whole result into NaN, and so hide the rest.
WELL_BEHAVED = (_zeros, _counting, _ordinary, _positive, _nearly_equal)
EXTREME = (_zeros, _ordinary, _edge_cases, _sprinkled, _any_bits)
EVERY_EDGE_CASE = (_every_edge_case,)
