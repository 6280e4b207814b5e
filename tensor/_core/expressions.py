"""Turns pending values into one function of elements, which a kernel inlines.

`exp(x * y) + x` has the leaves `x, y`, and the instructions `mul(0, 1)`, `exp(~0)` and `add(~1, 0)`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import kernelpy as kp
from kernelpy.interop.traces import Descriptor
from tensor._core.values import Function, Norm, Operand, Product, Value

# A function, its result, and its arguments. An argument is `n` for leaf `n`, or `~n` for the result of instruction `n`.
Instructions = tuple[tuple[Function, Descriptor, tuple[int, ...]], ...]

_LEAVES = Product, Norm


class Expression:
    """The elementwise values pending under some roots, each once and after its operands, and the leaves they read."""

    __slots__ = ("indices", "instructions", "kept", "leaves", "pending", "products")

    def __init__(self, root: Value | None = None) -> None:
        self.pending: list[Value] = []
        self.leaves: list[Operand] = []  # numbers, stored values and products
        self.products: list[Value] = []  # and norms
        self.instructions: list[Any] = []
        self.indices: dict[Value, int] = {}
        self.kept: Value | None = None  # one on the way from a product, which its kernel stores beside the root
        if root is not None:
            self.add(root)

    def add(self, value: Value) -> int:
        """The index by which an instruction names it."""
        if (index := self.indices.get(value)) is not None:
            return index
        leaves, operands = self.leaves, value.operands  # before the test, since another thread may materialise it
        if value.array is not None or type(value.function) in _LEAVES:
            if value.array is None:
                self.products.append(value)
            index = len(leaves)
            leaves.append(value)
        else:
            arguments = []
            for operand in operands:
                if type(operand) is Value:
                    arguments.append(self.add(operand))
                else:
                    arguments.append(len(leaves))
                    leaves.append(operand)
            index = ~len(self.pending)
            self.instructions.append((value.function, value.descriptor, tuple(arguments)))
            self.pending.append(value)
        self.indices[value] = index
        return index


def function_of(instructions: Instructions, first_leaf: int = 0, kept: int | None = None) -> Function:
    """It takes an element of each leaf, with this one moved to the front. It also gives the value at index `kept`.

    Expressions of one structure share it whatever their shapes, and so share their kernels.
    """

    def moved(index: int) -> int:
        return 0 if index == first_leaf else index + (0 <= index < first_leaf)

    structure = tuple((f, result.dtype, tuple(map(moved, indices))) for f, result, indices in instructions)
    return _function(structure, None if kept is None else moved(kept))


@lru_cache(4096)
def _function(instructions: tuple[tuple[Function, kp.DType, tuple[int, ...]], ...], kept: int | None) -> Function:
    def fused(*leaves: Any) -> Any:
        results: tuple[Any, ...] = ()
        for function, dtype, indices in instructions:
            arguments = [_widened(leaves[index] if index >= 0 else results[~index]) for index in indices]
            result = dtype(function(*arguments))  # rounded as a store would, so that fusing changes no bit
            results += (_opaque(result) if dtype.is_complex and not arguments[0].dtype.is_complex else result,)
        if kept is not None:
            return results[-1], leaves[kept] if kept >= 0 else results[~kept]
        return results[-1] if instructions else leaves[0]

    return fused


def _widened(element: Any) -> Any:
    return kp.f32(element) if element.dtype.is_narrow_float else element


def _opaque(z: Any) -> Any:
    """Complex arithmetic skips a part that it sees to be 0, as after a cast. It could not see that in a stored one."""
    return kp.where(kp.isnan(z), z, z)
