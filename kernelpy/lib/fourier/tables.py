"""Roots of unity, computed in double precision and kept on the device. Each cache holds only the latest tables."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

import kernelpy as kp

Table = np.ndarray[Any, Any]

FINE_STEPS = 32
RECENT = 16  # of the tables that grow with the length
_RECENT_SHORT = 64


def roots_of_unity(powers: Any, n: int) -> Table:
    """`exp(-2j * pi * powers / n)`. Whole quarter turns are taken out in integers, so each root is right to an ULP."""
    quarters, rest = np.divmod(4 * (np.asarray(powers, np.int64) % n) + n // 2, n)
    angles = (rest - n // 2) * (np.pi / 2) / n
    return (np.cos(angles) - 1j * np.sin(angles)) * np.array([1, -1j, -1, 1j, 1])[quarters]  # type: ignore[no-any-return]


def upload(table: Table, dtype: kp.DType, device: kp.Device) -> kp.Array:
    return kp.asarray(table.astype(dtype.dtype), device=device)


@lru_cache(_RECENT_SHORT)
def placeholder(name: str, dtype: kp.DType, device: kp.Device) -> kp.Array:
    """For a table that a pass does not read. Each name has its own, since an alias would compile another kernel."""
    return upload(np.zeros(1), dtype, device)


@lru_cache(_RECENT_SHORT)
def all_roots(n: int, dtype: kp.DType, device: kp.Device) -> kp.Array:
    return upload(roots_of_unity(np.arange(n), n), dtype, device)


@lru_cache(_RECENT_SHORT)
def roots_by_stage(radices: tuple[int, ...], dtype: kp.DType, device: kp.Device) -> kp.Array:
    """The twiddle factor of input `t` of butterfly `k` is at `t * span + k`, so that threads read neighbours.

    The second half is for the same stages in reverse order.
    """
    parts = []
    for order in (radices, radices[::-1]):
        parts.append(np.ones(span := 1))
        for radix in order:
            parts.append(roots_of_unity(np.outer(np.arange(1, radix), np.arange(span)), span * radix).ravel())
            span *= radix
    return upload(np.concatenate(parts), dtype, device)


@lru_cache(RECENT)
def twiddles(radix: int, span: int, dtype: kp.DType, device: kp.Device) -> kp.Array:
    """The powers `t * k` of a pass's root, as `coarse * (1 + fine)`, where `k` is split by `FINE_STEPS`.

    The table is `fine[t, k % FINE_STEPS]` and then `coarse[k // FINE_STEPS, t]`. That is far less memory to read than
    the products, and since `fine` is small, its rounding adds little error.
    """
    t, n = np.arange(radix), radix * span
    half = roots_of_unity(np.outer(t, np.arange(FINE_STEPS)), 2 * n)
    fine = 2j * half.imag * half  # half**2 - 1, without cancellation
    coarse = roots_of_unity(np.outer(np.arange(0, span, FINE_STEPS), t), n)
    return upload(np.concatenate([fine.ravel(), coarse.ravel()]), dtype, device)


def chirp(n: int) -> Table:
    """`exp(-1j * pi * k**2 / n)` for each `k` below `n`."""
    return roots_of_unity(np.arange(n, dtype=np.int64) ** 2, 2 * n)
