"""The casts that every compiled backend leaves to the hardware."""

from __future__ import annotations

from kernelpy.ir.types import DType


def is_plain_cast(source: DType, dtype: DType) -> bool:
    """Whether every processor does this cast in one instruction, with the meaning that we give it."""
    if source.is_narrow_float or dtype.is_narrow_float:
        return False
    return not source.is_float if dtype.is_integer else dtype.is_float and source.kind != "b"
