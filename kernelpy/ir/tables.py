"""The op that reads a constant table. A table holds 32-bit words, from which the front end builds other types."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op, Rule


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lookup(Op):
    """`words[min(index, len(words) - 1)]`, of a u32. It is defined for every index, so it may be speculated."""

    words: Array

    @property
    def last(self) -> int:
        return len(self.words) - 1


@lru_cache(maxsize=64)
def lookup(data: bytes) -> Lookup:
    """Its name differs wherever the contents do."""
    words, name = np.frombuffer(data, np.uint32), f"table_{hashlib.sha256(data).hexdigest()[:16]}"
    return Lookup(name, Rule.SAME, "u", 1, partial(_word, words), cost=4, words=words)


def _word(words: Array, index: Array) -> Array:
    return np.asarray(words[np.minimum(index, len(words) - 1)])
