"""Discrete Fourier transforms of a few numbers in registers. Their roots of unity are constants."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from kernelpy.lib.fourier import factors, tables

Butterfly = Callable[[Any], Any]  # from a tuple of complex numbers to their transform


@cache
def butterfly(n: int) -> Butterfly:
    if n in (1, 2, 4):
        return tuple if n == 1 else _of_two if n == 2 else _of_four
    first = 4 if n % 4 == 0 else factors.small_primes(n)[0]
    return _of_odd_prime(n) if first == n else _of_product(first, n // first)


def times_minus_i(z: Any) -> Any:
    return complex(z.imag, -z.real)


def _of_two(x: Any) -> Any:
    return x[0] + x[1], x[0] - x[1]


def _of_four(x: Any) -> Any:
    even, odd = _of_two(x[::2]), _of_two(x[1::2])
    turned = times_minus_i(odd[1])
    return even[0] + odd[0], even[1] + turned, even[0] - odd[0], even[1] - turned


def _roots(n: int) -> tuple[complex, ...]:
    return tuple(tables.roots_of_unity(range(n), n).tolist())


def _total(terms: Any) -> Any:
    return sum(terms[1:], terms[0])


def _of_odd_prime(n: int) -> Butterfly:
    """The outputs `k` and `n - k` have conjugate roots, so they share their products."""
    roots, half = _roots(n), tuple(range(1, n // 2 + 1))

    def transform(x: Any) -> Any:
        sums, differences = [x[t] + x[-t] for t in half], [times_minus_i(x[-t] - x[t]) for t in half]
        even = [_total([x[0], *[sums[t - 1] * roots[t * k % n].real for t in half]]) for k in half]
        odd = [_total([differences[t - 1] * roots[t * k % n].imag for t in half]) for k in half]
        pairs = [(a + b, a - b) for a, b in zip(even, odd, strict=True)]
        return _total([x[0], *sums]), *[pair[0] for pair in pairs], *[pair[1] for pair in pairs[::-1]]

    return transform


def _of_product(a: int, b: int) -> Butterfly:
    """Cooley and Tukey's: `b` transforms of `a` numbers, and then `a` of `b`."""
    n, first, second = a * b, butterfly(a), butterfly(b)
    roots = _roots(n)

    def twiddled(z: Any, power: int) -> Any:
        return z if power == 0 else times_minus_i(z) if 4 * power == n else -z if 2 * power == n else z * roots[power]

    def transform(x: Any) -> Any:
        halfway = [first(x[t::b]) for t in range(b)]
        rows = [second([twiddled(halfway[t][k], t * k) for t in range(b)]) for k in range(a)]
        return [rows[k % a][k // a] for k in range(n)]

    return transform
