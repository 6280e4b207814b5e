"""Tiles: small matrices that a kernel loads, multiplies, reduces and stores whole.

Each thread of the grid works on its own tiles, and the compiler spreads it over a workgroup or a
vector unit. Operators, casts and the maths functions work on each element, with broadcasting.
"""

from kernelpy.lang.intrinsics.tiles.arithmetic import argmax, argmin, dot, max, min, sum
from kernelpy.lang.intrinsics.tiles.memory import atomic_add, load, store
from kernelpy.lang.intrinsics.tiles.rearranging import concat
from kernelpy.lang.intrinsics.tiles.scans import cumprod, cumsum, reduce, scan
from kernelpy.lang.intrinsics.tiles.shapes import columns, full, rows, zeros
from kernelpy.lang.intrinsics.tiles.sorting import argsort, sort, topk

__all__ = [
    "argmax", "argmin", "argsort", "atomic_add", "columns", "concat", "cumprod", "cumsum", "dot", "full", "load", "max",
    "min", "reduce", "rows", "scan", "sort", "store", "sum", "topk", "zeros",
]  # fmt: skip
