"""Scalar types, and the types of array arguments."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kernelpy.ir import numerics


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type. Calling one casts, in a kernel and outside."""

    name: str
    kind: str  # NumPy's letters: b, i, u, f; and V for no value
    dtype: np.dtype[Any]  # under this name, so that NumPy takes a DType wherever it takes its own

    @cached_property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def bits(self) -> int:
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.bits == 16

    @cached_property
    def min(self) -> Any:
        """The lowest finite value."""
        return -self.max if self.is_float else -self.max - 1 if self.kind == "i" else 0

    @cached_property
    def max(self) -> Any:
        """The highest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.dtype).max)
        return 1 if self.kind == "b" else 2 ** (self.bits - (self.kind == "i")) - 1

    @cached_property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return integer("u", self.bits)

    @cached_property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return integer("i", self.bits)

    def __call__(self, value: Any = 0) -> Any:
        if type(value) is int and self.is_integer:
            return self.dtype.type(value)
        return numerics.cast(np.asarray(value), self.dtype)[()]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        return isinstance(other, np.dtype | type) and self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


@dataclass(frozen=True, eq=False, repr=False)
class PackType(DType):
    """Neighbouring elements that one wide memory access moves."""

    element: DType
    count: int


bool_ = DType("bool", "b", np.dtype(np.bool_))
i8 = DType("i8", "i", np.dtype(np.int8))
u8 = DType("u8", "u", np.dtype(np.uint8))
i16 = DType("i16", "i", np.dtype(np.int16))
u16 = DType("u16", "u", np.dtype(np.uint16))
i32 = DType("i32", "i", np.dtype(np.int32))
u32 = DType("u32", "u", np.dtype(np.uint32))
i64 = DType("i64", "i", np.dtype(np.int64))
u64 = DType("u64", "u", np.dtype(np.uint64))
f16 = DType("f16", "f", np.dtype(np.float16))
bf16 = DType("bf16", "f", np.dtype(ml_dtypes.bfloat16))
f32 = DType("f32", "f", np.dtype(np.float32))
f64 = DType("f64", "f", np.dtype(np.float64))
void = DType("void", "V", np.dtype("V0"))

DTYPES = (bool_, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64)
_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
_BY_NUMPY = {dtype.dtype: dtype for dtype in DTYPES}


def integer(kind: str, bits: int) -> DType:
    return _BY_NAME[f"{kind}{bits}"]


@cache
def pack(element: DType, count: int) -> PackType:
    return PackType(f"{element}x{count}", "V", np.dtype((element.dtype, count)), element, count)


def as_dtype(spec: object) -> DType:
    """The DType for one of ours, its name, or anything that NumPy reads as a dtype."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    if spec is None:
        raise TypeError("None is not a dtype")
    numpy_dtype = np.dtype(spec)  # type: ignore[call-overload]
    found = _BY_NUMPY.get(numpy_dtype if numpy_dtype.isnative else numpy_dtype.newbyteorder())
    if found is None:
        raise TypeError(f"kernels have no dtype {numpy_dtype}; the dtypes are {', '.join(_BY_NAME)}")
    return found


PACK_BYTES = 16


class Layout(enum.IntEnum):
    """What compiled code may assume about an array's strides. Each level includes those below."""

    STRIDED = 0
    ROWS = 1  # the last axis has unit stride
    ALIGNED = 2  # every row starts on a multiple of PACK_BYTES


class ArrayType(NamedTuple):
    """All that a specialisation knows of an array argument."""

    dtype: DType
    ndim: int
    layout: Layout
    far: bool = False  # its element offsets need 64 bits
    shares_storage: bool = False  # another argument is a different view of the same device allocation
