"""Ready-made kernels: maps, reductions, scans, sorts, norms, Fourier transforms, products, convolutions and attention.

Each function takes NumPy or device arrays, and returns the same kind. It chooses a schedule from their shapes and
strides and from `device.capabilities`, caches that plan, and launches kernels that are written in the public language.
"""

from kernelpy.lib import linalg
from kernelpy.lib.along_axes.mapped import Mapped
from kernelpy.lib.along_axes.norm_gradients import layer_norm_gradients, rms_norm_gradients
from kernelpy.lib.along_axes.normalising import layer_norm, log_softmax, rms_norm, softmax
from kernelpy.lib.along_axes.reductions import argmax, argmin, max, min, prod, sum
from kernelpy.lib.along_axes.scans import cumprod, cumsum
from kernelpy.lib.along_axes.sorting import argsort, sort, topk
from kernelpy.lib.attending.call import MAX_ATTENTION_DIM
from kernelpy.lib.attending.dropout import attention_dropout_mask
from kernelpy.lib.attending.functions import attention, attention_gradients
from kernelpy.lib.convolving.functions import conv, conv_input_gradient, conv_weight_gradient
from kernelpy.lib.elementwise.copying import transpose
from kernelpy.lib.elementwise.mapping import map
from kernelpy.lib.fourier.calls import fft, fftn, hfft, hfftn, ifft, ifftn, ihfft, ihfftn, irfft, irfftn, rfft, rfftn
from kernelpy.lib.products.matmul import matmul
from kernelpy.lib.products.quantized import Quantized, dequantize, quantize

__all__ = [
    "MAX_ATTENTION_DIM", "Mapped", "Quantized", "argmax", "argmin", "argsort", "attention", "attention_dropout_mask",
    "attention_gradients", "conv", "conv_input_gradient", "conv_weight_gradient", "cumprod", "cumsum", "dequantize",
    "fft", "fftn", "hfft", "hfftn", "ifft", "ifftn", "ihfft", "ihfftn", "irfft", "irfftn", "layer_norm",
    "layer_norm_gradients", "linalg", "log_softmax", "map", "matmul", "max", "min", "prod", "quantize", "rfft", "rfftn",
    "rms_norm", "rms_norm_gradients", "softmax", "sort", "sum", "topk", "transpose",
]  # fmt: skip
