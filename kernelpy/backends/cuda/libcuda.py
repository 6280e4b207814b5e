"""The driver's own library, for what CuPy does not wrap and what machine code calls."""

from __future__ import annotations

import ctypes
import sys
from functools import cache


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def address_of(name: str) -> int:
    return ctypes.cast(library()[name], ctypes.c_void_p).value or 0
