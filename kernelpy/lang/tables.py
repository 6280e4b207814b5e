"""A read-only NumPy array that a kernel captures. Its elements become part of the code.

Another view of its memory may still write it, so each launch compares its bytes with those that were compiled.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Value, const
from kernelpy.ir.ops import Op
from kernelpy.ir.tables import lookup
from kernelpy.ir.types import DType, as_dtype, bool_, u32, u64
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import Scalar, pair
from kernelpy.lang.tracer import current
from kernelpy.lang.virtual import VirtualBuffer

_ARRAY_METHODS = ("__array__", "__kernelpy_array__")


def captured(value: Any, subject: str) -> Any:
    """What a kernel sees of something from outside it."""
    if isinstance(value, (Scalar, ArrayView, int, np.generic)) or not any(
        hasattr(type(value), name) for name in _ARRAY_METHODS
    ):
        return value
    if type(value) is not np.ndarray or value.flags.writeable:
        hint = "Pass it as an argument. A small NumPy array may also be captured, after .setflags(write=False)."
        raise CompileError(f"{subject} is an array that the kernel captures", hint)
    b = current()
    if id(value) not in b.tables:
        b.tables[id(value)] = ArrayView(_Table(value, subject))
        b.guards.observe(_is_unchanged, value, value.dtype, value.shape, value.tobytes())
    return b.tables[id(value)]


def _is_unchanged(array: np.ndarray[Any, Any], dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> bool:
    return array.shape == shape and array.dtype == dtype and array.tobytes() == data


class _Table(VirtualBuffer):
    def __init__(self, array: np.ndarray[Any, Any], name: str) -> None:
        dtype = as_dtype(array.dtype)
        limits.TABLE_BYTES.check(array.size * max(dtype.itemsize, 4))
        super().__init__(dtype, name, [const(current().default_int, length) for length in array.shape])
        self.width = max(dtype.itemsize // 4, 1)  # in words
        bits = np.array(array, dtype.dtype, order="C").reshape(-1).view(f"u{min(dtype.itemsize, 4)}")
        self.lookup = lookup(bits.astype(np.uint32).tobytes() or bytes(4))

    def access(self, op: Op, element: tuple[Value, ...], values: tuple[Value, ...]) -> Value:
        if op is not ops.LOAD:
            raise CompileError(f"{self.name} is a constant table, and cannot be written", "Pass it as an argument.")
        b = current()
        place: Value = const(u32, 0)
        for index, length in zip(element, self.shape, strict=True):
            place = b.emit(ops.ADD, b.emit(ops.MUL, place, b.cast(length, u32)), b.cast(index, u32))
        first = b.emit(ops.MUL, place, self.width)
        return _from_words([b.emit(self.lookup, b.emit(ops.ADD, first, k)) for k in range(self.width)], self.dtype)


def _from_words(words: list[Value], dtype: DType) -> Value:
    b, half = current(), len(words) // 2
    if dtype.is_complex:
        return pair(*(Scalar(_from_words(part, dtype.real)) for part in (words[:half], words[half:]))).value
    if dtype is bool_:
        return b.emit(ops.NE, words[0], 0)
    bits = b.cast(words[0], dtype.unsigned)
    if half:
        bits = b.emit(ops.OR, bits, b.emit(ops.SHL, b.cast(words[1], u64), 32))
    return b.emit(ops.BITCAST, bits, dtype=dtype) if dtype.is_float else b.cast(bits, dtype)
