"""Scalar types, and the types of array arguments."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelpy.ir import numerics
from kernelpy.signals import import_whole

_ML_GREATEST = {"bf16": float.fromhex("0x1.fep127"), "f8e4m3": 448.0, "f8e5m2": 57344.0}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type. Calling one casts, in a kernel and outside."""

    name: str
    kind: str  # NumPy's letters: b, i, u, f, c; and V for no value
    itemsize: int

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's dtype, under the name at which NumPy looks for it."""
        name = numerics.ML_FLOATS.get(self.name)
        # ml_dtypes is imported only now, because some releases take a second to load.
        spec = getattr(import_whole("ml_dtypes"), name) if name else f"{self.kind}{self.itemsize}"
        dtype: np.dtype[Any] = np.dtype(spec)
        return dtype

    @cached_property
    def bits(self) -> int:
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "f"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @cached_property
    def is_inexact(self) -> bool:
        """Whether it is a float or complex."""
        return self.kind in "fc"

    @cached_property
    def real(self) -> DType:
        """The float of each part of a complex type. Any other type is its own."""
        return _PARTS.get(self.name, self)

    @cached_property
    def complex(self) -> DType:
        """The complex type to which it promotes."""
        return python_complex if self.real is python_float else c128 if self.real is f64 else c64

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.bits == 16

    @cached_property
    def is_narrow_float(self) -> bool:
        """Whether it has under 32 bits. Then it is held as its bits, and each operation rounds a result in f32."""
        return self.is_float and self.bits < 32

    @cached_property
    def has_infinity(self) -> bool:
        return self.is_float and self is not f8e4m3

    @cached_property
    def min(self) -> Any:
        """The lowest finite value, or that of a part."""
        return -self.max if self.is_inexact else -self.max - 1 if self.kind == "i" else 0

    @cached_property
    def max(self) -> Any:
        """The highest finite value, or that of a part."""
        if self.is_inexact:
            return _ML_GREATEST.get(self.name) or float(np.finfo(self.dtype).max)
        return 1 if self.kind == "b" else 2 ** (self.bits - (self.kind == "i")) - 1

    @cached_property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return integer("u", self.bits)

    @cached_property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return integer("i", self.bits)

    def __call__(self, value: Any = 0, imag: Any = None) -> Any:
        if imag is not None:
            if not self.is_complex:
                raise TypeError(f"{self} is real, so it takes no imaginary part")
            parts = np.broadcast_arrays(self.real(value), self.real(imag))
            return np.stack(parts, axis=-1).view(self.dtype)[..., 0][()]
        if type(value) is int and self.is_integer:
            return self.dtype.type(value)
        return numerics.cast(np.asarray(value), self.dtype)[()]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        return isinstance(other, np.dtype | type) and self.dtype == other

    def __or__(self, other: object) -> Any:
        """For an annotation such as `kp.f32 | None`."""
        return self if other is None else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name) if self.name in numerics.ML_FLOATS or self.kind == "V" else hash(self.dtype)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


@dataclass(frozen=True, eq=False, repr=False)
class PackType(DType):
    """A short vector, like CUDA's `float4`: the neighbouring elements that one wide load or store moves."""

    element: DType
    count: int


@dataclass(frozen=True, eq=False, repr=False)
class PythonType(DType):
    """Python's int, float or complex, whose width is the compiler's to choose. It promotes as `usual` does.

    Only the front end writes these. `passes.pipeline.fix_widths` leaves none.
    """

    usual: DType


bool_ = DType("bool", "b", 1)
i8 = DType("i8", "i", 1)
u8 = DType("u8", "u", 1)
i16 = DType("i16", "i", 2)
u16 = DType("u16", "u", 2)
i32 = DType("i32", "i", 4)
u32 = DType("u32", "u", 4)
i64 = DType("i64", "i", 8)
u64 = DType("u64", "u", 8)
f8e4m3 = DType("f8e4m3", "f", 1)
f8e5m2 = DType("f8e5m2", "f", 1)
f16 = DType("f16", "f", 2)
bf16 = DType("bf16", "f", 2)
f32 = DType("f32", "f", 4)
f64 = DType("f64", "f", 8)
c64 = DType("c64", "c", 8)
c128 = DType("c128", "c", 16)
void = DType("void", "V", 0)

DTYPES = (bool_, i8, u8, i16, u16, i32, u32, i64, u64, f8e4m3, f8e5m2, f16, bf16, f32, f64)  # those of the IR
ALL_DTYPES = (*DTYPES, c64, c128)
python_float = PythonType("float", "f", 8, f32)
python_complex = PythonType("complex", "c", 16, c64)
_PARTS = {"c64": f32, "c128": f64, "complex": python_float}
_PYTHON_INTS = {usual: PythonType(f"int_{usual}", "i", 8, usual) for usual in (i32, u32, i64, u64)}
_BY_NAME = {dtype.name: dtype for dtype in ALL_DTYPES}
_BY_NUMPY = {dtype.dtype: dtype for dtype in ALL_DTYPES if dtype.name not in numerics.ML_FLOATS}
_BY_ML_NAME = {theirs: _BY_NAME[ours] for ours, theirs in numerics.ML_FLOATS.items()}


def integer(kind: str, bits: int) -> DType:
    return _BY_NAME[f"{kind}{bits}"]


def python_int(usual: DType) -> DType:
    return _PYTHON_INTS[usual]


def is_python_int(dtype: DType) -> bool:
    return isinstance(dtype, PythonType) and dtype.is_integer


def fixed(dtype: DType) -> DType:
    """The fixed-width type that users see for `dtype`, and that replaces it where a Python number is not allowed."""
    return dtype.usual if isinstance(dtype, PythonType) else dtype


@cache
def pack(element: DType, count: int) -> PackType:
    return PackType(f"{element}x{count}", "V", element.itemsize * count, element, count)


def as_dtype(spec: object) -> DType:
    """The DType for one of ours, its name, or anything that NumPy reads as a dtype."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    if spec is None:
        raise TypeError("None is not a dtype")
    if isinstance(spec, str) and spec in _BY_ML_NAME:
        return _BY_ML_NAME[spec]
    numpy_dtype = np.dtype(spec)  # type: ignore[call-overload]
    if numerics.is_ml_float(numpy_dtype):
        return _BY_ML_NAME[numpy_dtype.type.__name__]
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
