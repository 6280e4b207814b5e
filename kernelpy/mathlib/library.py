"""Finds and translates the definition of an op."""

from __future__ import annotations

import importlib
import inspect
from functools import cache

from kernelpy.ir.nodes import Param, Program
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, f32, i32
from kernelpy.lang.translate import translate

# Each module defines a function with the name of each op; `_` follows a name that is a builtin's.
_MODULES = {
    "arithmetic": "floordiv mod div_moderate shl shr abs min max rint trunc copysign isnan wrap in_range fence",
    "bits": "popcount clz ctz",
    "conversions": "cast fma tf32",
    "software_fma": "fma_exact",
    "remainder": "fmod",
    "exponential": "exp exp2 expm1",
    "logarithm": "log log2 log10 log1p",
    "power": "pow cbrt hypot",
    "trigonometric": "sin cos tan",
    "inverse_trigonometric": "asin acos atan atan2",
    "hyperbolic": "sinh cosh tanh asinh acosh atanh",
    "error_function": "erf erfc",
    "inverse_error_function": "erfinv",
    "gamma_function": "lgamma gamma digamma",
    "bessel": "j0 j1 i0 i1",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}


@cache
def definition(op: Op, operand_type: DType, result_type: DType) -> Program:
    """A routine that computes `op`. A parameter after the operands is given the result's type."""
    if op.name not in _MODULE_OF:
        raise LookupError(f"the backend has no instruction for {op.name}, and mathlib/library.py lists no definition")
    module = vars(importlib.import_module(f"kernelpy.mathlib.{_MODULE_OF[op.name]}"))
    function = module.get(f"{op.name}_") or module[op.name]
    arguments = {
        name: Param(operand_type, slot, name=name) if slot < (op.arity or 0) else result_type
        for slot, name in enumerate(inspect.signature(function).parameters)
    }
    routine = Program(op.name, [])
    translate(function, arguments, routine, i32, operand_type if operand_type.is_float else f32)
    return routine
