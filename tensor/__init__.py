"""Tensors with gradients on kernelpy's kernels: the array API standard, on every device.

Ops are lazy. When a result is needed, the pending ops under it are fused into calls of `kp.lib`. Imports go one way,
from `_transforms`, `optim`, `nn` and `_methods`, through `_ops`, down to `_core`.
"""

from contextlib import suppress as _suppress
from math import e, inf, nan, pi

from kernelpy import bf16 as bfloat16
from kernelpy import bool
from kernelpy import c64 as complex64
from kernelpy import c128 as complex128
from kernelpy import f8e4m3 as float8_e4m3fn
from kernelpy import f8e5m2 as float8_e5m2
from kernelpy import f16 as float16
from kernelpy import f32 as float32
from kernelpy import f64 as float64
from kernelpy import i8 as int8
from kernelpy import i16 as int16
from kernelpy import i32 as int32
from kernelpy import i64 as int64
from kernelpy import u8 as uint8
from kernelpy import u16 as uint16
from kernelpy import u32 as uint32
from kernelpy import u64 as uint64
from tensor import _methods, _ops, fft, linalg, nn, optim, random
from tensor._core.modes import default_device, enable_grad, fusion, is_grad_enabled, no_grad
from tensor._core.tensor import Tensor
from tensor._ops import *  # noqa: F403
from tensor._ops.autocasting import autocast, get_autocast_dtype
from tensor._saving import load, save
from tensor._transforms.checkpoint import checkpoint
from tensor._transforms.custom import custom_op
from tensor._transforms.export import export
from tensor._transforms.gradcheck import gradcheck
from tensor._transforms.gradients import grad, value_and_grad
from tensor._transforms.jit import jit
from tensor.random import permutation as randperm
from tensor.random import rand, randint, randn
from tensor.random import seed as manual_seed

__array_api_version__ = "2024.12"
newaxis = None
_methods.attach()
with _suppress(ImportError):  # einops is optional, and takes only milliseconds to import
    from tensor import _einops  # noqa: F401

__all__ = [
    "Tensor", "__array_api_version__", "autocast", "bfloat16", "bool", "checkpoint", "complex64", "complex128",
    "custom_op", "default_device", "e", "enable_grad", "export", "fft", "float8_e4m3fn", "float8_e5m2", "float16",
    "float32", "float64", "fusion", "get_autocast_dtype", "grad", "gradcheck", "inf", "int8", "int16", "int32", "int64",
    "is_grad_enabled", "jit", "linalg", "load", "manual_seed", "nan", "newaxis", "nn", "no_grad", "optim", "pi", "rand",
    "randint", "randn", "random", "randperm", "save", "uint8", "uint16", "uint32", "uint64", "value_and_grad",
]  # fmt: skip
__all__ += _ops.__all__
