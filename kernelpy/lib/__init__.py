"""Ready-made kernels, written in the public language."""

from kernelpy.lib.copying import transpose
from kernelpy.lib.flash import attention
from kernelpy.lib.mapping import map
from kernelpy.lib.normalising import layer_norm, softmax
from kernelpy.lib.products import matmul
from kernelpy.lib.reductions import argmax, argmin, max, min, sum
from kernelpy.lib.scans import cumsum
from kernelpy.lib.sorting import argsort, sort

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "cumsum",
    "layer_norm",
    "map",
    "matmul",
    "max",
    "min",
    "softmax",
    "sort",
    "sum",
    "transpose",
]
