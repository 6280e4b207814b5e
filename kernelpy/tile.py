"""Tiles: small matrices that a kernel loads, multiplies, reduces and stores whole.

Each thread of the grid works on its own tiles, and the compiler spreads it over a workgroup or a
vector unit. Operators, casts and the maths functions work on each element, with broadcasting.
"""

from kernelpy.lang.intrinsics.tiles import columns, dot, full, load, max, min, rows, store, sum, zeros

__all__ = ["columns", "dot", "full", "load", "max", "min", "rows", "store", "sum", "zeros"]
