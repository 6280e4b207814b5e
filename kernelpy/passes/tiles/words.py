"""Cells for a thread's elements of a tile, in which narrow elements share words as they do in memory.

A loaded word then reaches its cell untouched, so the thread does not wait for the load until it needs an element.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Value
from kernelpy.ir.types import bool_, u32


class Words:
    def __init__(self, b: Builder, name: str, elements: Sequence[Value], *, is_joined: bool = True) -> None:
        self.b, self.dtype = b, elements[0].dtype
        fits = max(1, u32.bits // self.dtype.bits) if is_joined and self.dtype is not bool_ else 1
        self.per_word = 1 if len(elements) % fits else fits
        self.cells = [b.declare(name, word) for word in self._joined(elements)]

    def write(self, elements: Sequence[Value]) -> None:
        for cell, word in zip(self.cells, self._joined(elements), strict=True):
            self.b.write(cell, word)

    def read(self) -> list[Value]:
        words = [self.b.read(cell) for cell in self.cells]
        return words if self.per_word == 1 else [self._field(word, k) for word in words for k in range(self.per_word)]

    def _joined(self, elements: Sequence[Value]) -> Sequence[Value]:
        if self.per_word == 1:
            return elements
        b, count = self.b, self.per_word
        bits = [b.cast(b.emit(ops.BITCAST, element, dtype=self.dtype.unsigned), u32) for element in elements]
        fields = [b.emit(ops.SHL_WRAPPING, each, k % count * self.dtype.bits) for k, each in enumerate(bits)]
        return [reduce(partial(b.emit, ops.OR), fields[at : at + count]) for at in range(0, len(fields), count)]

    def _field(self, word: Value, position: int) -> Value:
        bits = self.b.cast(self.b.emit(ops.SHR_WRAPPING, word, position * self.dtype.bits), self.dtype.unsigned)
        return self.b.emit(ops.BITCAST, bits, dtype=self.dtype)
