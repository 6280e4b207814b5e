"""Computes an expression with `kp.lib`. Each function takes a constant and then its leaves, so it can be traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import Descriptor
from tensor._core import orders
from tensor._core.expressions import Instructions, function_of
from tensor._core.values import Product, unchanged


def compute(constant: tuple[Instructions, Descriptor], *leaves: Any) -> kp.Array:
    instructions, result = constant
    order = orders.order_of(result)
    if _only_reorders(instructions, result, leaves[0] if leaves else None):
        return orders.copied(leaves[0], order)
    out = orders.empty(result.shape, result.dtype, result.device, order)
    lib.map(function_of(instructions), *leaves, out=out)
    return out


def _only_reorders(instructions: Instructions, result: Descriptor, leaf: Any) -> bool:
    """Whether it copies an array into another memory order, which `lib.transpose` does faster than `lib.map`."""
    if type(leaf) is not kp.Array or (leaf.shape, leaf.dtype) != (result.shape, result.dtype):
        return False
    is_copy = all(function is unchanged and own.dtype is result.dtype for function, own, _ in instructions)
    return is_copy and all(leaf.strides) and orders.order_of(leaf._descriptor) != orders.order_of(result)


def store(instructions: Instructions, out: kp.Array, *leaves: Any) -> None:
    lib.map(function_of(instructions), *leaves, out=out)


def reduce(constant: tuple[Callable[..., Any], Instructions, Descriptor, tuple[Any, ...]], *leaves: Any) -> Any:
    reduction, instructions, elements, options = constant
    if not instructions:
        return reduction(*leaves, **dict(options))
    order = orders.order_of(elements) or None
    mapped = lib.Mapped(function_of(instructions), leaves, elements.shape, elements.dtype, order=order)
    return reduction(mapped, device=elements.device, **dict(options))


def multiply(constant: tuple[Product, Instructions, int, int | None], a: kp.Array, b: Any, *others: Any) -> Any:
    """The product is the leaf at the given position, and the instructions are its epilogue. See `function_of`."""
    product, instructions, position, kept = constant
    b = lib.Quantized(b, *product.quantized) if product.quantized else b.T if product.transposes else b
    if not instructions:
        return lib.matmul(a, b)
    dtype: Any = instructions[-1][1].dtype
    if kept is not None:
        dtype = dtype, None if kept >= 0 else instructions[~kept][1].dtype
    return lib.matmul(a, b, epilogue=function_of(instructions, position, kept), operands=others, dtype=dtype)
