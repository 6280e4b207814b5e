"""The casts that hardware lacks or leaves undefined at the edges, and the rounding of narrow floats."""

from __future__ import annotations

import math

from kernelpy.ir.types import DType, bf16, bool_, f8e4m3, f8e5m2, f16, f32, f64, i32, u8, u16, u32
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.intrinsics.maths import bitcast, clz, where
from kernelpy.mathlib.primitives import Num, fence, to_integer

_F16_REBIAS = (127 - 15) << 23
# The bits of the fraction, the bias of the exponent, and the bits of what overflows and of NaN.
_FORMATS = {f16: (10, 15, 0x7C00, 0x7E00), f8e5m2: (2, 15, 0x7C, 0x7E), f8e4m3: (3, 7, 0x7F, 0x7F)}


def cast(x: Num, dtype: DType) -> Num:
    if dtype is bool_:
        return x != 0
    if x.dtype is bool_:
        return where(x, dtype(1), dtype(0))
    if x.dtype.is_narrow_float and dtype is not f32:
        return dtype(f32(x))
    if x.dtype.is_narrow_float and x.dtype.bits == 8:
        return _f8_to_f32(x)
    if x.dtype.is_narrow_float:
        return _f16_to_f32(x) if x.dtype is f16 else bitcast(u32(bitcast(x, u16)) << 16, f32)
    if dtype.is_integer:
        return _saturate(x, dtype)
    if x.dtype is not f32:
        return dtype(_to_odd_f32(x))
    return _f32_to_bf16(x) if dtype is bf16 else _narrowed(x, dtype)


def fma(a: Num, b: Num, c: Num) -> Num:
    """For narrow floats. It computes in f32 and rounds to odd, so that the second rounding is right."""
    x, y, z = f32(a), f32(b), f32(c)
    total = fence(maths.fma(x, y, z))
    lost = where(abs(x * y) >= abs(z), fence(maths.fma(x, y, -total)) + z, maths.fma(x, y, fence(z - total)))
    truncated = bitcast(total, u32) - u32((lost < 0) != (total < 0))
    return a.dtype(where((abs(lost) > 0) & math.isfinite(total), bitcast(truncated | 1, f32), total))


def tf32(x: Num) -> Num:
    bits = bitcast(x if x.dtype is f32 else _to_odd_f32(x), u32)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000
    return where(math.isnan(x), x, x.dtype(bitcast(rounded, f32)))


def _saturate(x: Num, dtype: DType) -> Num:
    result = dtype(to_integer(x, dtype if dtype.bits >= 32 else i32))
    result = where(x <= float(dtype.min), dtype.min, result)
    result = where(x >= float(dtype.max + 1), dtype.max, result)
    return where(math.isnan(x), 0, result)


def _to_odd_f32(x: Num) -> Num:
    """Truncates, and sets the last bit if that lost anything, so that rounding again to fewer bits is right."""
    if x.dtype is f64:
        nearest = f32(x)
        wide = f64(fence(nearest))
        truncated = bitcast(nearest, u32) - u32(abs(wide) > abs(x))
        return where((wide == x) | math.isnan(x), nearest, bitcast(truncated | 1, f32))
    if x.dtype.bits < 32:
        return f32(x)
    magnitude = x.dtype.unsigned(abs(x))
    last_bit = 1 << (x.dtype.bits - 24 - min(clz(magnitude), x.dtype.bits - 24))
    lost = magnitude & (last_bit - 1)
    result = f32((magnitude - lost) | where(lost == 0, 0, last_bit))
    return where(x < 0, -result, result)


def _f32_to_bf16(x: Num) -> Num:
    bits = bitcast(x, u32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return bitcast(u16(where(math.isnan(x), (bits >> 16) | 0x40, rounded)), bf16)


def _narrowed(x: Num, dtype: DType) -> Num:
    fraction, bias, overflow, nan = _FORMATS[dtype]
    size, bits, lost = abs(x), bitcast(abs(x), u32), 23 - fraction
    normal = (bits - ((127 - bias) << 23) + (2 ** (lost - 1) - 1) + ((bits >> lost) & 1)) >> lost
    anchor = 2.0 ** (lost + 1 - bias)  # its last place is the least subnormal
    subnormal = bitcast(size + anchor, u32) - bitcast(f32(anchor), u32)
    magnitude = where(size < 2.0 ** (1 - bias), subnormal, min(normal, overflow))
    magnitude = where(math.isnan(x), nan, magnitude)
    sign = (bitcast(x, u32) >> (32 - dtype.bits)) & (1 << (dtype.bits - 1))
    return bitcast(dtype.unsigned(magnitude | sign), dtype)


def _f8_to_f32(x: Num) -> Num:
    """By way of f16, which most hardware widens in one instruction."""
    bits = u16(bitcast(x, u8))
    if x.dtype is f8e5m2:
        return f32(bitcast(bits << 8, f16))
    magnitude = bits & 0x7F
    scaled = where(magnitude == 0x7F, u16(0x7E00), magnitude << 7) | ((bits & 0x80) << 8)
    return f32(bitcast(scaled, f16)) * 256


def _f16_to_f32(x: Num) -> Num:
    bits = u32(bitcast(x, u16))
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, u32(2 * _F16_REBIAS), _F16_REBIAS)
    subnormal = bitcast(f32(i32(magnitude)) * 2.0**-24, u32)
    return bitcast(where(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), f32)
