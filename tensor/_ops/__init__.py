"""The functions of the main namespace. The layers above import this package as `ops`.

Each checks its arguments, makes a pending value or launches a kernel, and records its gradient, which is written
beside it in terms of other ops.
"""

from tensor._ops.complex_numbers import complex, imag, real
from tensor._ops.contractions import einsum, tensordot, vecdot
from tensor._ops.conversion import asarray, astype, evaluate, from_dlpack
from tensor._ops.creation import empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from tensor._ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    angle,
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
    polar,
    positive,
    pow,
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
from tensor._ops.joining import concat, roll, stack
from tensor._ops.logarithms import logsumexp
from tensor._ops.mapping import conj
from tensor._ops.products import matmul
from tensor._ops.quantized import QuantizedTensor, quantize
from tensor._ops.ranges import arange, eye, linspace, meshgrid, tril, triu
from tensor._ops.reductions import all, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var
from tensor._ops.repeating import repeat, tile
from tensor._ops.scans import cumulative_prod, cumulative_sum, diff
from tensor._ops.scattering import scatter_add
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
    swapaxes,
)
from tensor._ops.sorting import argsort, sort, topk, unique_all, unique_counts, unique_inverse, unique_values
from tensor._ops.special import erfinv, gamma, i0, i1, j0, j1, lgamma
from tensor._ops.splitting import chunk, split, unstack
from tensor._ops.views import view_as_complex, view_as_real

__all__ = [
    "QuantizedTensor", "__array_namespace_info__", "abs", "acos", "acosh", "add", "all", "angle", "any", "arange",
    "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast_arrays",
    "broadcast_to", "can_cast", "ceil", "chunk", "clip", "complex", "concat", "conj", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "divide", "einsum", "empty", "empty_like", "equal",
    "erf", "erfinv", "evaluate", "exp", "expand_dims", "expm1", "eye", "finfo", "flip", "floor", "floor_divide",
    "from_dlpack", "full", "full_like", "gamma", "greater", "greater_equal", "hypot", "i0", "i1", "iinfo", "imag",
    "isdtype", "isfinite", "isinf", "isnan", "j0", "j1", "less", "less_equal", "lgamma", "linspace", "log", "log1p",
    "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply", "negative",
    "nextafter", "nonzero", "not_equal", "ones", "ones_like", "permute_dims", "polar", "positive", "pow", "prod",
    "quantize", "real", "reciprocal", "remainder", "repeat", "reshape", "result_type", "roll", "round", "rsqrt",
    "scatter_add", "searchsorted", "sign", "signbit", "sin", "sinh", "sort", "split", "sqrt", "square", "squeeze",
    "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "topk", "tril", "triu", "trunc", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var",
    "vecdot", "view_as_complex", "view_as_real", "where", "zeros", "zeros_like",
]  # fmt: skip
