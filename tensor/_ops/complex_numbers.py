"""Takes complex numbers apart and puts them together. These are elementwise ops, so they fuse, and give no views."""

from __future__ import annotations

import builtins

import kernelpy as kp
from tensor._core.values import unchanged
from tensor._ops.mapping import COMPLEX_TYPE, FLOATS, NUMBERS, REAL_TYPE, Binary, Unary, binary, unary

real = unary("real", kp.real, NUMBERS, unchanged, gives=REAL_TYPE)
complex: Binary = binary("complex", builtins.complex, FLOATS, lambda g: real(g), lambda g: imag(g), gives=COMPLEX_TYPE)
imag: Unary = unary("imag", kp.imag, NUMBERS, lambda g: complex(0, g), gives=REAL_TYPE)
