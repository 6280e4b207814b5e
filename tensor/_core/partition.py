"""Splits an expression among kernels, when one cannot or should not compute it all.

In `relu(a @ b) + c @ d`, only one product can have the rest as its epilogue, so `a @ b` is materialised first.
In `gelu(h)` with `h = a @ b + c`, the gradient needs `h` too, so the product's kernel stores both.
"""

from __future__ import annotations

import kernelpy as kp
from tensor._core.expressions import Expression
from tensor._core.modes import modes
from tensor._core.orders import order_of
from tensor._core.values import Norm, Value, unchanged

MAX_FUSED_OPS = 40  # with at most three operands each, their leaves fit a kernel's parameters
_MAX_EPILOGUE_OPS = 16  # each is compiled for every element that a thread holds
_EXTRA_ARRAYS = 4  # the most that a kernel takes beside the leaves


def next_to_materialise(expression: Expression, root: Value, takes_product: bool) -> Value | None:
    """A pending value that must be computed before the rest, if there is one."""
    if (recording := modes.recording) is not None:
        for value in (*reversed(expression.pending), *expression.products):
            if value.array is None and value.memory.recording is not recording.token:
                return value
    if products := expression.products:
        if norm := next((each for each in products if type(each.function) is Norm), None):
            # Even if it is wanted elsewhere too: under autocast, it seldom is in the end.
            return None if takes_product and _is_cast_of(root, norm) else norm
        if not takes_product:
            return root
        if len(products) > 1 or products[0].shape != root.shape or len(expression.pending) > _MAX_EPILOGUE_OPS:
            return products[0]
        if order_of(root.descriptor):  # a product's kernel writes in C order
            return products[0]
        if shared := _shared(expression, products[0]):
            if len(shared) > 1 or order_of(shared[0].descriptor):
                return shared[0]
            expression.kept = shared[0]
    if (arrays := len(expression.indices) - len(expression.pending) + (expression.kept is not None)) <= 3:
        return None  # one op may have as many
    max_arrays = ((kp.export_target() or root.device).capabilities.max_arrays or 3 * MAX_FUSED_OPS) - _EXTRA_ARRAYS
    return (expression.kept or _largest_part(expression, max_arrays)) if arrays > max_arrays else None


def _is_cast_of(root: Value, norm: Value) -> bool:
    is_alike = root.shape == norm.shape and root.dtype.is_narrow_float and not order_of(root.descriptor)
    return is_alike and root.function is unchanged and root.operands == (norm,)


def _shared(expression: Expression, product: Value) -> list[Value]:
    """The first on each way from a product that is wanted elsewhere too, and would repeat the product there."""
    downstream, shared = set[Value](), []
    for value in (product, *expression.pending[:-1]):
        if value is product or not downstream.isdisjoint(value.operands):
            if value.memory.is_owned or any(each not in expression.indices for each in value.memory.pending_readers()):
                shared.append(value)
            else:
                downstream.add(value)
    return shared


def _largest_part(expression: Expression, max_arrays: int) -> Value | None:
    """The value that reads the most arrays, within the limit."""
    reads: dict[Value, set[Value]] = {}
    for value in expression.pending[:-1]:
        reads[value] = set().union(*(reads.get(each, {each}) for each in value.operands if isinstance(each, Value)))
    fitting = [value for value in reversed(reads) if len(reads[value]) <= max_arrays]
    return max(fitting, key=lambda value: len(reads[value]), default=None)
