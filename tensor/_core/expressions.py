"""Turns pending values into one function of elements, which a kernel inlines."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import kernelpy as kp
from tensor._core.values import Function, Operand, Value, product

# An argument is the position of a leaf, or the complement of that of an earlier step.
Step = tuple[Function, kp.DType, tuple[int, ...]]


class Expression:
    """The elementwise values pending under `root`, each once and after its operands, and the leaves that they read."""

    __slots__ = ("_places", "_steps", "leaves", "pending")

    def __init__(self, root: Value, first_leaf: Value | None = None) -> None:
        self.pending: list[Value] = []
        self.leaves: list[Operand] = []  # numbers, stored values and products
        self._steps: list[Step] = []
        self._places: dict[Value, int] = {}
        if first_leaf is not None:
            self._place(first_leaf)
        self._place(root)

    def __contains__(self, value: Value) -> bool:
        return value in self._places

    @property
    def function(self) -> Function:
        """It takes an element of each leaf. Expressions of one form share it, and so share their kernels."""
        return _function(tuple(self._steps))

    def _place(self, operand: Operand) -> int:
        if not isinstance(operand, Value):
            return self._add_leaf(operand)
        place = self._places.get(operand)
        if place is None:
            operands = operand.operands  # before the test, since another thread may settle the value
            if operand.array is not None or operand.function is product:
                place = self._add_leaf(operand)
            else:
                self._steps.append((operand.function, operand.dtype, tuple(map(self._place, operands))))
                place = ~len(self.pending)
                self.pending.append(operand)
            self._places[operand] = place
        return place

    def _add_leaf(self, leaf: Operand) -> int:
        self.leaves.append(leaf)
        return len(self.leaves) - 1


@lru_cache(4096)
def _function(steps: tuple[Step, ...]) -> Function:
    def fused(*leaves: Any) -> Any:
        results: tuple[Any, ...] = ()
        for function, dtype, places in steps:
            arguments = [_widened(leaves[place] if place >= 0 else results[~place]) for place in places]
            results += (dtype(function(*arguments)),)  # rounded as a store would, so that fusing changes no bit
        return results[-1] if steps else leaves[0]

    return fused


def _widened(element: Any) -> Any:
    return kp.f32(element) if element.dtype.is_half else element
