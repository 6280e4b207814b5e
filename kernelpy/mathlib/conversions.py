"""The casts that hardware lacks or leaves undefined at the edges, and the rounding of 16-bit floats."""

from __future__ import annotations

import math

from kernelpy.ir.types import DType, bf16, bool_, f16, f32, f64, i32, u16, u32
from kernelpy.lang.intrinsics import maths
from kernelpy.lang.intrinsics.maths import bitcast, clz, where
from kernelpy.mathlib.primitives import Num, fence, to_integer

_F16_REBIAS = (127 - 15) << 23
_F16_SMALLEST_NORMAL = 2.0**-14


def cast(x: Num, dtype: DType) -> Num:
    if dtype is bool_:
        return x != 0
    if x.dtype is bool_:
        return where(x, dtype(1), dtype(0))
    if x.dtype.is_half and dtype is not f32:
        return dtype(f32(x))
    if x.dtype.is_half:
        return _f16_to_f32(x) if x.dtype is f16 else bitcast(u32(bitcast(x, u16)) << 16, f32)
    if dtype.is_integer:
        return _saturate(x, dtype)
    if x.dtype is not f32:
        return dtype(_to_odd_f32(x))
    return _f32_to_f16(x) if dtype is f16 else _f32_to_bf16(x)


def fma(a: Num, b: Num, c: Num) -> Num:
    """For 16-bit floats. It computes in f32 and rounds to odd, so that the second rounding is right."""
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
    """Truncates, and sets the last bit if that lost anything, so that rounding again to 16 bits is right."""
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


def _f32_to_f16(x: Num) -> Num:
    size, bits = abs(x), bitcast(abs(x), u32)
    normal = (bits - _F16_REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = bitcast(size + 0.5, u32) - bitcast(f32(0.5), u32)  # the last place of 0.5 is 2**-24
    magnitude = where(size < _F16_SMALLEST_NORMAL, subnormal, min(normal, 0x7C00))
    magnitude = where(math.isnan(x), 0x7E00, magnitude)
    return bitcast(u16(magnitude | ((bitcast(x, u32) >> 16) & 0x8000)), f16)


def _f16_to_f32(x: Num) -> Num:
    bits = u32(bitcast(x, u16))
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, u32(2 * _F16_REBIAS), _F16_REBIAS)
    subnormal = bitcast(f32(i32(magnitude)) * 2.0**-24, u32)
    return bitcast(where(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), f32)
