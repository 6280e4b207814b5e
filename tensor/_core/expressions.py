"""Turns pending values into one function of elements, which a kernel inlines.

`exp(x * y) + x` has the leaves `x, y`, and the instructions `mul(0, 1)`, `exp(~0)` and `add(~1, 0)`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import kernelpy as kp
from tensor._core.values import Function, Operand, Value, product

# An argument is `n` for leaf `n`, or `~n` for the result of instruction `n`.
_Instruction = tuple[Function, kp.DType, tuple[int, ...]]


class Expression:
    """The elementwise values pending under `root`, each once and after its operands, and the leaves that they read."""

    __slots__ = ("_indices", "_instructions", "leaves", "pending")

    def __init__(self, root: Value, first_leaf: Value | None = None) -> None:
        self.pending: list[Value] = []
        self.leaves: list[Operand] = []  # numbers, stored values and products
        self._instructions: list[_Instruction] = []
        self._indices: dict[Value, int] = {}
        if first_leaf is not None:
            self._index(first_leaf)
        self._index(root)

    def __contains__(self, value: Value) -> bool:
        return value in self._indices

    @property
    def function(self) -> Function:
        """It takes an element of each leaf. Expressions of one structure share it, and so share their kernels."""
        return _function(tuple(self._instructions))

    def _index(self, operand: Operand) -> int:
        if not isinstance(operand, Value):
            return self._add_leaf(operand)
        index = self._indices.get(operand)
        if index is None:
            operands = operand.operands  # before the test, since another thread may materialise the value
            if operand.array is not None or operand.function is product:
                index = self._add_leaf(operand)
            else:
                self._instructions.append((operand.function, operand.dtype, tuple(map(self._index, operands))))
                index = ~len(self.pending)
                self.pending.append(operand)
            self._indices[operand] = index
        return index

    def _add_leaf(self, leaf: Operand) -> int:
        self.leaves.append(leaf)
        return len(self.leaves) - 1


@lru_cache(4096)
def _function(instructions: tuple[_Instruction, ...]) -> Function:
    def fused(*leaves: Any) -> Any:
        results: tuple[Any, ...] = ()
        for function, dtype, indices in instructions:
            arguments = [_widened(leaves[index] if index >= 0 else results[~index]) for index in indices]
            results += (dtype(function(*arguments)),)  # rounded as a store would, so that fusing changes no bit
        return results[-1] if instructions else leaves[0]

    return fused


def _widened(element: Any) -> Any:
    return kp.f32(element) if element.dtype.is_half else element
