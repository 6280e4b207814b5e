"""Ready-made kernels, written in the public language."""

from kernelpy.lib.copying import transpose
from kernelpy.lib.flash import attention
from kernelpy.lib.flash_gradients import attention_gradients
from kernelpy.lib.mapped import Mapped
from kernelpy.lib.mapping import map
from kernelpy.lib.normalising import layer_norm, log_softmax, softmax
from kernelpy.lib.products import matmul
from kernelpy.lib.quantized import Quantized, dequantize, quantize
from kernelpy.lib.reductions import argmax, argmin, max, min, prod, sum
from kernelpy.lib.scans import cumprod, cumsum
from kernelpy.lib.sorting import argsort, sort

__all__ = [
    "Mapped",
    "Quantized",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "attention_gradients",
    "cumprod",
    "cumsum",
    "dequantize",
    "layer_norm",
    "log_softmax",
    "map",
    "matmul",
    "max",
    "min",
    "prod",
    "quantize",
    "softmax",
    "sort",
    "sum",
    "transpose",
]
