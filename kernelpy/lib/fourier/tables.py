"""Roots of unity, computed in double precision and kept on the device. Each cache holds only the latest tables."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.fourier import factors

Table = np.ndarray[Any, Any]

FINE_STEPS = 32
RECENT = 16  # of the tables that grow with the length
_RECENT_SHORT = 64
_HOST_RADIX = 8


def roots_of_unity(powers: Any, n: int) -> Table:
    """`exp(-2j * pi * powers / n)`. Whole quarter turns are taken out in integers, so each root is right to an ULP."""
    quarters, rest = np.divmod(4 * (np.asarray(powers, np.int64) % n) + n // 2, n)
    angles = (rest - n // 2) * (np.pi / 2) / n
    return (np.cos(angles) - 1j * np.sin(angles)) * np.array([1, -1j, -1, 1j, 1])[quarters]  # type: ignore[no-any-return]


def _upload(table: Table, dtype: kp.DType, device: kp.Device) -> kp.Array:
    return kp.asarray(table.astype(dtype.dtype), device=device)


@lru_cache(_RECENT_SHORT)
def placeholder(name: str, dtype: kp.DType, device: kp.Device) -> kp.Array:
    """For a table that a pass does not read. Each name has its own, since an alias would compile another kernel."""
    return _upload(np.zeros(1), dtype, device)


@lru_cache(_RECENT_SHORT)
def all_roots(n: int, dtype: kp.DType, device: kp.Device) -> kp.Array:
    return _upload(roots_of_unity(np.arange(n), n), dtype, device)


@lru_cache(_RECENT_SHORT)
def roots_by_stage(radices: tuple[int, ...], dtype: kp.DType, device: kp.Device) -> kp.Array:
    """The twiddle factor of input `t` of butterfly `k` is at `t * span + k`, so that threads read neighbours.

    The second half is for the same stages in reverse order.
    """
    parts = []
    for order in (radices, radices[::-1]):
        parts.append(np.ones(1))
        for radix, span in factors.with_spans(order):
            parts.append(roots_of_unity(np.outer(np.arange(1, radix), np.arange(span)), span * radix).ravel())
    return _upload(np.concatenate(parts), dtype, device)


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
    return _upload(np.concatenate([fine.ravel(), coarse.ravel()]), dtype, device)


@lru_cache(RECENT)
def chirp_and_spectrum(n: int, inputs: int, outputs: int, dtype: kp.DType, device: kp.Device) -> tuple[kp.Array, ...]:
    """For Bluestein's algorithm. The spectrum is of the conjugate chirp at each distance from an input to an output."""
    length = factors.fast_length(inputs + outputs - 1 - (inputs == outputs))  # the two ends are then equal
    chirp, taps = roots_of_unity(np.arange(n, dtype=np.int64) ** 2, 2 * n), np.zeros(length, complex)
    taps[:outputs], taps[length - inputs + 1 :] = chirp[:outputs], chirp[inputs - 1 : 0 : -1]
    return _upload(chirp, dtype, device), _upload(_on_host(taps.conj()) / length, dtype, device)


def _on_host(x: Table) -> Table:
    """The passes of `passes.py` in NumPy. For one table that is quicker than compiling, and it has double precision."""
    for radix, span in factors.with_spans(factors.balanced(len(x), _HOST_RADIX)):
        t = np.arange(radix)[:, None]
        columns = x.reshape(radix, -1, span) * roots_of_unity(t * np.arange(span), span * radix)[:, None]
        x = np.tensordot(roots_of_unity(t * t.T, radix), columns, 1).transpose(1, 0, 2).ravel()
    return x
