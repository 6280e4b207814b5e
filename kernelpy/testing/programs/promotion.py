"""The language's type rules, restated from its manual so that a slip in `kernelpy.lang` shows."""

from __future__ import annotations

from functools import cache

import numpy as np

from kernelpy.ir.types import DTYPES, DType, as_dtype, bool_, f32, i32

INTEGERS = tuple(dtype for dtype in DTYPES if dtype.is_integer)
FLOATS = tuple(dtype for dtype in DTYPES if dtype.is_float)


@cache
def promoted(a: DType, b: DType) -> DType | None:
    """NumPy's promotion, or None where that would become 64-bit unasked."""
    if a.is_float != b.is_float:
        real, other = (a, b) if a.is_float else (b, a)
        return f32 if real.bits == 8 and other.is_integer else real
    if a.is_float:
        return a if a is b or a.bits > b.bits else b if b.bits > a.bits else f32
    common = as_dtype(np.promote_types(a.dtype, b.dtype))
    return None if common.is_float or common.bits == 64 > max(a.bits, b.bits) else common


@cache
def pairs_promoting_to(dtype: DType) -> tuple[tuple[DType, DType], ...]:
    return tuple((a, b) for a in DTYPES for b in DTYPES if promoted(a, b) is dtype)


def with_literal(dtype: DType, literal: float, default_float: DType) -> DType:
    if isinstance(literal, float) and not dtype.is_float:
        return default_float
    return i32 if dtype is bool_ and not isinstance(literal, bool) else dtype


def joined_with_integer_literal(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else i32
