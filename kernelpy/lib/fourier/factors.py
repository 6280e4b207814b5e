"""Splits a length into the radices of passes and stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import kernelpy as kp

_CPU_LARGEST_PRIME = 127
_GPU_LARGEST_PRIME = 31  # whose butterfly still fits the registers


def largest_prime(capabilities: kp.Capabilities) -> int:
    """Bluestein's algorithm is faster for a length with a larger prime factor."""
    return _GPU_LARGEST_PRIME if capabilities.hides_latency else _CPU_LARGEST_PRIME


def small_primes(n: int, largest: int = _CPU_LARGEST_PRIME) -> tuple[int, ...]:
    """The prime factors up to `largest`, in ascending order."""
    found = []
    for prime in range(2, largest + 1):
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return tuple(found)


def is_smooth(n: int, largest: int) -> bool:
    return math.prod(small_primes(n, largest)) == n


def fast_length(least: int) -> int:
    """A length that is at most a quarter more. There are few of them, so transforms share their kernels."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7))


def balanced(n: int, largest: int) -> tuple[int, ...]:
    """The fewest factors of a smooth `n`, descending, and as equal as can be. Only a prime exceeds `largest`."""
    primes = small_primes(n)
    divisors = {1}
    for prime in primes:
        divisors |= {prime * divisor for divisor in divisors if prime * divisor <= largest}
    allowed = sorted({*divisors, *primes})
    return next(found for count in itertools.count(1) for found in _products(n, count, allowed))


def with_spans(radices: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each radix, and the product of those before it."""
    return [(radix, math.prod(radices[:number])) for number, radix in enumerate(radices)]


def _products(n: int, count: int, allowed: list[int]) -> Iterator[tuple[int, ...]]:
    if count == 0:
        yield ()
        return
    for number, factor in enumerate(allowed):
        if n % factor == 0 and factor**count >= n:
            yield from ((factor, *rest) for rest in _products(n // factor, count - 1, allowed[: number + 1]))
