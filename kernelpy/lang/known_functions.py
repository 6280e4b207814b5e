"""What Python's builtins, `math`, `operator` and NumPy's functions mean inside a kernel."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import itertools
import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.types import DType, as_dtype
from kernelpy.lang import complex_functions, data_classes, folds, iterables, messages, numpy_matrices, scalars, streams
from kernelpy.lang.aliases import like_ndarray
from kernelpy.lang.costly_calls import check_call
from kernelpy.lang.intrinsics import linear_algebra, maths
from kernelpy.lang.iterables import items_of
from kernelpy.lang.missing_functions import SAME_NAME, hint_for, name_of
from kernelpy.lang.operators import NUMPY_OPERATORS, ORDERINGS, PYTHON_OPERATORS, UNARY, binary, compare, is_traced
from kernelpy.lang.rows import functions
from kernelpy.lang.structs import is_struct, makes_struct
from kernelpy.lang.tracer import current
from kernelpy.lang.vectors import Compound, Vector, componentwise, each, product

Function = Callable[..., Any]


def _cast(dtype: DType, x: Any = 0, imag: Any = None) -> Any:
    if imag is not None:
        if not dtype.is_complex:
            raise CompileError(f"{dtype} is real, so it takes no imaginary part", "Use kp.c64 or kp.c128.")
        return each(scalars.pair, _cast(dtype.real, x), _cast(dtype.real, imag))
    return each(partial(scalars.cast, dtype=dtype), x)


def _fold(op: ops.Op, items: Any, start: Any) -> Any:
    return reduce(partial(binary, op), items_of(items), start)


def _truths(items: Any) -> tuple[Any, ...]:
    return tuple(map(maths.to_bool, items_of(items)))


def _round(x: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return maths.round(x)
    if is_traced((x, ndigits)):
        raise CompileError("round() to a number of digits is not supported", "Scale by hand: kp.rint(x * 100) / 100.")
    limits.LITERAL_BITS.check(-ndigits)  # Python computes 10 ** -ndigits
    return round(x, ndigits)


def _skipping_nan(extremum: Function, a: Any, b: Any) -> Any:
    return maths.where(maths.isnan(a), b, maths.where(maths.isnan(b), a, extremum(a, b)))


def _logaddexp(a: Any, b: Any) -> Any:
    gap = maths.where(a == b, 0.0, -maths.abs(a - b))  # two equal infinities have no difference
    return maths.max(a, b) + maths.log1p(maths.exp(gap))


def _logical(op: ops.Op, a: Any, b: Any) -> Any:
    return binary(op, maths.to_bool(a), maths.to_bool(b))


_NUMPY_ORDERINGS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)

_IMPLEMENTATIONS: dict[Any, Function] = {
    **{
        getattr(module, name): getattr(maths, name)
        for module in (math, np)
        for name in SAME_NAME.split()
        if hasattr(module, name)
    },
    **{getattr(builtins, name): getattr(maths, name) for name in ("abs", "min", "max", "pow", "divmod")},
    **{function: partial(binary, op) for op, function in PYTHON_OPERATORS.items()},
    **{function: partial(binary, op) for op, function in NUMPY_OPERATORS.items()},
    **{function: partial(compare, kind) for kind, function in ORDERINGS.items()},
    **{function: partial(compare, kind) for kind, function in zip(ORDERINGS, _NUMPY_ORDERINGS, strict=True)},
    **complex_functions.IMPLEMENTATIONS,
    int: maths.to_int,
    float: maths.to_float,
    bool: maths.to_bool,
    round: _round,
    print: messages.print_,
    len: iterables.length,
    range: iterables.range_,
    reversed: iterables.reversed_,
    enumerate: iterables.enumerate_,
    zip: iterables.zip_,
    itertools.product: streams.product,
    itertools.combinations: streams.combinations,
    np.ndindex: streams.ndindex,
    dataclasses.replace: data_classes.replace,
    tuple: items_of,
    list: items_of,
    sum: lambda items, start=0: _fold(ops.ADD, items, start),
    all: lambda items: _fold(ops.AND, _truths(items), True),
    any: lambda items: _fold(ops.OR, _truths(items), False),
    math.prod: lambda items, start=1: _fold(ops.MUL, items, start),
    math.fabs: lambda x: maths.abs(maths.as_float(x)),
    math.pow: lambda base, exponent: maths.pow(maths.as_float(base), exponent),
    operator.abs: maths.abs,
    operator.neg: UNARY[ast.USub],
    operator.invert: UNARY[ast.Invert],
    operator.not_: scalars.negate,
    np.abs: maths.abs,
    np.fabs: lambda x: maths.abs(maths.as_float(x)),
    np.minimum: maths.min,
    np.maximum: maths.max,
    np.fmin: partial(_skipping_nan, maths.min),
    np.fmax: partial(_skipping_nan, maths.max),
    np.round: maths.rint,
    np.divmod: maths.divmod,
    np.negative: UNARY[ast.USub],
    np.positive: UNARY[ast.UAdd],
    np.invert: UNARY[ast.Invert],
    np.square: lambda x: binary(ops.MUL, x, x),
    np.reciprocal: lambda x: maths.pow(x, -1),
    np.deg2rad: maths.radians,
    np.rad2deg: maths.degrees,
    np.logaddexp: _logaddexp,
    np.bitwise_count: lambda x: maths.popcount(maths.abs(x)).astype(np.uint8),
    np.logical_and: partial(_logical, ops.AND),
    np.logical_or: partial(_logical, ops.OR),
    np.logical_xor: partial(_logical, ops.XOR),
    np.logical_not: scalars.negate,
}

# These take vectors or matrices whole. Each has the class of its two operands, and its implementation.
_PRODUCTS: dict[Any, tuple[type, Function]] = {
    np.dot: (Compound, product),
    np.matmul: (Compound, product),
    np.cross: (Vector, linear_algebra.cross),
    np.outer: (Vector, linear_algebra.outer),
}

_SPECIAL: dict[str, Function] = {
    **{name: getattr(maths, name) for name in ("erf", "erfc", "erfinv", "gamma", "j0", "j1", "i0", "i1")},
    "gammaln": maths.lgamma,
    "expit": componentwise(lambda x: maths.divide(1, 1 + maths.exp(-maths.as_float(x)))),
}

# These give the same answer for the same arguments, so on constants Python can answer for them.
_PURE = {isinstance, issubclass, callable, getattr, hasattr, type, str, np.dtype, np.finfo, np.iinfo}
_PURE |= {np.issubdtype, np.result_type}
_VIEWS = ("keys", "values", "items")


def implementation(function: Any, args: list[Any], keywords: dict[str, Any]) -> Function | None:
    """What calling `function` does in a kernel, if it is one that we know."""
    if isinstance(function, DType) or (isinstance(function, type) and issubclass(function, np.generic)):
        return partial(_cast, as_dtype(function))
    if (isinstance(function, type) and issubclass(function, Compound)) or makes_struct(function):
        return function  # type: ignore[no-any-return]
    if data_classes.is_dataclass(function):
        return partial(data_classes.construct, function)
    if type(function).__hash__ is None:
        return None
    if function in folds.FOLDS and folds.takes(function, args, keywords):
        return folds.FOLDS[function]
    of_vectors = partial(_product, function) if function in _PRODUCTS else numpy_matrices.IMPLEMENTATIONS.get(function)
    if found := functions.implementation(function, args, keywords, of_vectors):
        return found
    if function in _IMPLEMENTATIONS:
        return (
            componentwise(_IMPLEMENTATIONS[function]) if isinstance(function, np.ufunc) else _IMPLEMENTATIONS[function]
        )
    if special := _of_scipy(function):
        return special
    return partial(_at_compile_time, function) if _is_pure(function) else None


def _product(function: Any, *operands: Any, **options: Any) -> Any:
    kind, multiply = _PRODUCTS[function]
    if options or [isinstance(operand, kind) for operand in operands] != [True, True]:
        wanted = "vectors" if kind is Vector else "vectors or matrices"
        hint = "Load a short row with kp.vec3(x[i]), and loop over a long one. For tiles, write a @ b."
        raise CompileError(f"{name_of(function)}() takes only two {wanted} in a kernel", hint)
    return like_ndarray(multiply(*operands))


def _of_scipy(function: Any) -> Function | None:
    """Our version of a function of `scipy.special`, which is loaded if the kernel calls one."""
    special = vars(sys.modules["scipy.special"]) if "scipy.special" in sys.modules else {}
    return next((ours for theirs, ours in _SPECIAL.items() if special and special.get(theirs) is function), None)


def _is_pure(function: Any) -> bool:
    if function in _PURE or isinstance(function, np.ufunc):
        return True
    if isinstance(function, type):  # ml_dtypes has its own
        return issubclass(function, np.finfo)
    if not isinstance(function, BuiltinFunctionType):
        return False
    owner = function.__self__
    if isinstance(owner, dict):
        return function.__name__ in ("get", *_VIEWS)
    is_maths = getattr(math, function.__name__, None) is function  # from 3.15 on, `math.integer` owns some
    return is_maths or isinstance(owner, int | float | complex | str | tuple)


def _at_compile_time(function: Any, *args: Any) -> Any:
    owner = getattr(function, "__self__", None)
    if function in (isinstance, type) and args and _is_of_known_class(args):
        kind = data_classes.class_of(args[0])
        return kind if function is type else issubclass(kind, *args[1:])
    if is_traced((owner, args)):
        raise CompileError(f"{name_of(function)}() takes only compile-time constants in a kernel", hint_for(function))
    if isinstance(owner, dict):
        return current().guards.observe(_ask_dict, owner, function.__name__, *args)
    check_call(function, args)
    result = current().guards.observe(function, *args)
    stays_literal = isinstance(function, np.ufunc) and not any(isinstance(arg, np.generic) for arg in args)
    return _literal(result) if stays_literal else result


def _literal(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_literal, result))
    return result.item() if isinstance(result, np.generic) else result


def _is_of_known_class(args: tuple[Any, ...]) -> bool:
    """Whether `isinstance` or `type` can be answered now: the value or the class is a vector, matrix or struct."""

    def is_aggregate(kind: Any) -> bool:
        return isinstance(kind, type) and (
            issubclass(kind, Compound) or is_struct(kind) or data_classes.is_dataclass(kind)
        )

    thing, *wanted = args
    kinds = wanted[0] if wanted and isinstance(wanted[0], tuple) else wanted
    return is_aggregate(type(thing)) or (bool(kinds) and all(map(is_aggregate, kinds)))


def _ask_dict(owner: dict[Any, Any], method: str, *args: Any) -> Any:
    result = getattr(owner, method)(*args)
    return tuple(result) if method in _VIEWS else result
