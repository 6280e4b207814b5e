"""Tensors with gradients on kernelpy's kernels: the array API standard, on every device."""

from math import e, inf, nan, pi

from kernelpy import bf16 as bfloat16
from kernelpy import bool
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
from tensor import nn, optim, random
from tensor._core.modes import default_device, enable_grad, fusion, is_grad_enabled, no_grad
from tensor._core.tensor import Tensor
from tensor._ops import indexing as _indexing  # noqa: F401  (a tensor finds it when indexed)
from tensor._ops.contractions import einsum, tensordot, vecdot
from tensor._ops.conversion import asarray, astype, evaluate, from_dlpack
from tensor._ops.creation import empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from tensor._ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from tensor._ops.gathering import take, take_along_axis
from tensor._ops.inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type
from tensor._ops.joining import concat, roll, stack, unstack
from tensor._ops.products import matmul
from tensor._ops.quantized import QuantizedTensor, quantize
from tensor._ops.ranges import arange, eye, linspace, meshgrid, tril, triu
from tensor._ops.reductions import all, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var
from tensor._ops.repeating import repeat, tile
from tensor._ops.scans import cumulative_prod, cumulative_sum, diff
from tensor._ops.searching import nonzero, searchsorted
from tensor._ops.shaping import (
    broadcast_arrays,
    broadcast_to,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
)
from tensor._ops.sorting import argsort, sort, unique_all, unique_counts, unique_inverse, unique_values
from tensor._saving import load, save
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

__all__ = [
    "QuantizedTensor", "Tensor", "__array_api_version__", "__array_namespace_info__", "abs", "acos", "acosh", "add",
    "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype", "atan", "atan2",
    "atanh", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "bool", "broadcast_arrays", "broadcast_to", "can_cast", "ceil", "clip", "concat", "conj", "copysign",
    "cos", "cosh", "count_nonzero", "cumulative_prod", "cumulative_sum", "custom_op", "default_device", "diff",
    "divide", "e", "einsum", "empty", "empty_like", "enable_grad", "equal", "erf", "evaluate", "exp", "expand_dims",
    "expm1", "export", "eye", "finfo", "flip", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack",
    "full", "full_like", "fusion", "grad", "gradcheck", "greater", "greater_equal", "hypot", "iinfo", "imag", "inf",
    "int8", "int16", "int32", "int64", "is_grad_enabled", "isdtype", "isfinite", "isinf", "isnan", "jit", "less",
    "less_equal", "linspace", "load", "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "manual_seed", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid",
    "min", "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "nn", "no_grad", "nonzero",
    "not_equal", "ones", "ones_like", "optim", "permute_dims", "pi", "positive", "pow", "prod", "quantize", "rand",
    "randint", "randn", "random", "randperm", "real", "reciprocal", "remainder", "repeat", "reshape", "result_type",
    "roll", "round", "rsqrt", "save", "searchsorted", "sign", "signbit", "sin", "sinh", "sort", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "tril",
    "triu", "trunc", "uint8", "uint16", "uint32", "uint64", "unique_all", "unique_counts", "unique_inverse",
    "unique_values", "unstack", "value_and_grad", "var", "vecdot", "where", "zeros", "zeros_like",
]  # fmt: skip
