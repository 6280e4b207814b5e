"""The interval of a pure instruction, from those of its operands.

An op is evaluated in f64 at every combination of its operands' ends and zeros, and each result is
widened by the error that the op may have there. Where an op jumps or turns in between, it is anything.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Const, Instr, Value
from kernelpy.ir.numerics import Array, cast
from kernelpy.ir.types import bool_, f32, f64
from kernelpy.testing.bounds.accuracy import REAL, ROUNDED, Accuracy, precision
from kernelpy.testing.bounds.intervals import (
    ANYTHING,
    EXACT_INTEGERS,
    Interval,
    between,
    exactly,
    flushed,
    hull,
    is_anything,
    is_inexact,
    magnitude,
    samples,
)

_OWN_ERROR = 2 * precision(f64).epsilon  # of evaluating in f64
_PYTHONS_GAMMA_ERROR = 16 * precision(f64).epsilon  # of the interpreter's `gamma` and `lgamma`
_SHORT_SUM_ERROR = 2.0**-6  # each of 128 terms may lose 2**-13 of their sum
_SEE_NAN_BITS = (ops.BITCAST, ops.COPYSIGN)  # devices make NaNs with different signs and payloads
_SAFE_WHEN_RELAXED = (ops.MIN, ops.MAX, ops.NEG, ops.ABS, *_SEE_NAN_BITS)
_MONOTONIC_ON_INTEGERS = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.MIN, ops.MAX, ops.CAST, ops.LT, ops.LE)
_PRODUCTS = (ops.MUL, ops.DIV)


def is_exact(instr: Instr, accuracy: Accuracy) -> bool:
    """Whether exact operands always give the interpreter's result."""
    takes_floats = instr.args[0].dtype.is_float
    if takes_floats and (accuracy.is_relaxed or instr.op in _SEE_NAN_BITS):
        return False
    return not _rounds(instr, accuracy)


def _rounds(instr: Instr, accuracy: Accuracy) -> bool:
    return instr.dtype.is_float and (not instr.op.exact or (instr.op in ROUNDED and not accuracy.is_ieee))


def propagate(instr: Instr, interval_of: Callable[[Value], Interval], value: Array, accuracy: Accuracy) -> Interval:
    """`value` is the result that the interpreter got."""
    op, dtype, operand_type = instr.op, instr.dtype, instr.args[-1].dtype
    operands = [interval_of(arg) for arg in instr.args]
    if op is ops.SELECT:
        condition, a, b = operands
        return np.where(is_inexact(condition), hull(a, b, dtype), np.where(condition[0] > 0, a, b))

    is_lost: Any = False
    if accuracy.is_relaxed and operand_type.is_float:
        is_lost = _is_outside_relaxed_range(instr, operands, interval_of)
        operands = [flushed(operand, operand_type) for operand in operands]
    has_inexact = _any(is_inexact(operand) for operand in operands if len(operand) > 1)
    if has_inexact.any():
        is_lost = is_lost | has_inexact & _is_non_monotonic(instr, operands)
    if op in _SEE_NAN_BITS:
        is_lost = is_lost | np.isnan(operands[-1][0])

    exact = exactly(value)
    results, error = _evaluate(instr, operands, accuracy) if _can_evaluate(instr) else (exact, 0.0)
    interval = between((results - error).min(0), (results + error).max(0), dtype)
    if accuracy.is_relaxed and dtype.is_float and op not in _SAFE_WHEN_RELAXED:
        is_lost = is_lost | ~(np.abs(results).max(0) <= precision(dtype).huge)

    is_certain = ~has_inexact
    if _rounds(instr, accuracy):
        is_certain = is_certain & (results == exact).all(0) & _cannot_round(instr, operands, exact[0], accuracy)
    return np.where(is_lost, ANYTHING, np.where(is_certain | np.isnan(results).all(0), exact, interval))


def _cannot_round(instr: Instr, operands: Sequence[Interval], result: Array, accuracy: Accuracy) -> Any:
    """Where a result that is the same in f64 is certainly the true one."""
    if instr.op is ops.CAST:
        return instr.args[0].dtype.is_float or np.abs(result) <= EXACT_INTEGERS
    is_infinite = np.isinf(result) & _any(np.isinf(operand[0]) | (operand[0] == 0) for operand in operands)
    # A step with a constant is no part of a long sum that NumPy might regroup, and f64 shows whether it is exact.
    if accuracy is REAL and instr.dtype is not f64 and any(isinstance(arg, Const) for arg in instr.args):
        a, b = operands[0][0], operands[-1][0] * (-1 if instr.op is ops.SUB else 1)
        if instr.op in (ops.ADD, ops.SUB, ops.MUL):
            return is_infinite | (instr.op is ops.MUL) | (result - a == b) & (result - b == a)
    return is_infinite


def _any(conditions: Iterable[Array]) -> Any:
    return reduce(operator.or_, conditions, np.False_)


def _can_evaluate(instr: Instr) -> bool:
    if instr.args[0].dtype.is_integer:
        return instr.op in (*_MONOTONIC_ON_INTEGERS, ops.EQ, ops.NE, ops.WRAP, ops.FLOORDIV)
    return instr.op is not ops.BITCAST


def _is_non_monotonic(instr: Instr, operands: Sequence[Interval]) -> Any:
    """Where the results at the samples say nothing of those in between."""
    op, operand_type, a, b = instr.op, instr.args[0].dtype, operands[0], operands[-1]
    if not _can_evaluate(instr):
        return True
    if operand_type.is_float:
        non_monotonic = _any(map(is_anything, operands))
    else:
        non_monotonic = _any(np.isfinite(size) & (size > EXACT_INTEGERS) for size in map(magnitude, operands))
    if op in (ops.EQ, ops.NE):
        return non_monotonic | (a[0] <= b[-1]) & (b[0] <= a[-1]) & ((a[0] < a[-1]) | (b[0] < b[-1]))
    if op is ops.WRAP:
        return non_monotonic | (a[0] < 0) & (a[-1] >= 0)
    if op is ops.FLOORDIV:
        return non_monotonic | (b[0] <= 0) & (b[-1] >= 0)
    if op in (ops.MOD, ops.FMOD):
        turns = np.floor(a[:, None] / b[None] * np.reshape([1 - _OWN_ERROR, 1 + _OWN_ERROR], (2, 1, 1, 1)))
        return non_monotonic | (np.ptp(turns, axis=(0, 1, 2)) != 0)
    if op is ops.TAN:
        return non_monotonic | ~((a[-1] - a[0] < 1) & (np.cos(a[0]) * np.cos(a[-1]) > 0))
    if op in (ops.LGAMMA, ops.GAMMA, ops.DIGAMMA):  # between two poles, they turn only where `digamma` is 0
        slopes = evaluate(ops.DIGAMMA, [a], f64)
        has_pole = np.ceil(a[0]) <= np.minimum(a[-1], 0)
        return non_monotonic | has_pole | ~(slopes[0] * slopes[-1] > 0) & (op is not ops.DIGAMMA)
    if op is ops.POW:
        return non_monotonic | (a[0] < 0) & (is_inexact(b) | np.isinf(a[0]))
    return non_monotonic


def _is_outside_relaxed_range(
    instr: Instr, operands: Sequence[Interval], interval_of: Callable[[Value], Interval]
) -> Any:
    """Where a relaxed device promises nothing, whatever the result."""
    op = instr.op
    if not instr.dtype.is_float or op in _SAFE_WHEN_RELAXED:
        return False
    _, _, tiny, huge = precision(instr.args[0].dtype)
    if op.exact and op not in (ops.MOD, ops.FMOD, ops.FLOORDIV):
        tiny = 0
    # Regrouping a chain of products can overflow or underflow where the written order does not.
    inner = [arg for arg in instr.args if isinstance(arg, Instr) and arg.op in _PRODUCTS and op in _PRODUCTS]
    if inner:
        operands = [*operands, *(interval_of(factor) for product in inner for factor in product.args)]
        tiny, huge = huge**-0.5, huge**0.5
    return _any(~(size <= huge) | (size > 0) & (size < tiny) for size in map(magnitude, operands))


def _evaluate(instr: Instr, operands: Sequence[Interval], accuracy: Accuracy) -> tuple[Array, Any]:
    """The true result and the error allowed to it, with a row for each combination of samples."""
    op, dtype = instr.op, instr.dtype
    # An operand that stands twice, as in `x * x`, has one value at a time.
    distinct = {arg: samples(operand) for arg, operand in zip(instr.args, operands, strict=True)}
    choices = np.indices([len(rows) for rows in distinct.values()]).reshape(len(distinct), -1)
    chosen = {arg: rows[choice] for (arg, rows), choice in zip(distinct.items(), choices, strict=True)}
    points = [chosen[arg] > 0 if arg.dtype is bool_ else chosen[arg] for arg in instr.args]

    if op in (ops.CAST, ops.TO_INTEGER):
        converts = dtype is bool_ or (dtype.is_integer and instr.args[0].dtype.is_float)
        results = cast(points[0], dtype.dtype) if converts else points[0]
    else:
        assert op.evaluate is not None
        results = points[0] * points[1] + points[2] if op is ops.FMA else op.evaluate(*points)
    results = np.asarray(results, np.float64)
    if not dtype.is_float:
        return results, 0.0
    error = _error(instr, points, results, accuracy)
    if op in (ops.SIN, ops.COS, ops.J0, ops.J1):  # how far they can bulge between two points
        error = error + np.minimum((operands[0][-1] - operands[0][0]) ** 2 / 8, 2)
    return results, np.where(np.isinf(results), 0, error)


def _error(instr: Instr, points: Sequence[Array], results: Array, accuracy: Accuracy) -> Any:
    op, ulps, size = instr.op, accuracy.ulps(instr), np.abs(results)
    if not ulps:
        return 0.0
    epsilon, least, tiny, _ = precision(instr.dtype)
    relative = ulps * epsilon + _OWN_ERROR
    error = relative * size
    # A sum may be regrouped, so its error goes with its terms, however much they cancel.
    if op in (ops.ADD, ops.SUB):
        error = relative * np.abs(points[0]) + relative * np.abs(points[1])
    elif op is ops.FMA:
        error = relative * np.abs(points[0] * points[1]) + relative * np.abs(points[2])
        error = (
            error + _SHORT_SUM_ERROR * np.abs(points[0] * points[1]) if instr.where in accuracy.short_sums else error
        )
    elif op in (ops.J0, ops.J1):  # near a zero, the error goes with the height of the waves
        error = relative * np.where(np.abs(points[0]) < 2, size, np.abs(points[0]) ** -0.5)
    elif op is ops.GAMMA:
        error = error + _PYTHONS_GAMMA_ERROR * size
    elif op is ops.LGAMMA:
        error = relative * np.maximum(size, points[0] < 0) + _PYTHONS_GAMMA_ERROR * np.maximum(size, 4)
    elif op is ops.DIGAMMA:
        error = relative * (size + 2 * np.log(np.abs(points[0]) + 5))
    elif op is ops.FLOORDIV:
        return np.where(size * epsilon < 1 / 8, 0, 1 + 2 * error)
    elif accuracy.approximates and instr.dtype is not f64:
        error = error + _hardware_error(op, np.abs(points[0]), size)
    return error + max(ulps * least, tiny * accuracy.is_relaxed)


def _hardware_error(op: ops.Op, operand: Array, result: Array) -> Any:
    """What the WGSL specification allows, which is more than CUDA's intrinsics take."""
    reduction = 2 * precision(f32).epsilon * operand
    if op in (ops.EXP, ops.EXP2):
        return reduction * result
    if op is ops.TANH:  # CUDA's alone
        return 2.0**-19 * result
    if op in (ops.SIN, ops.COS):
        return 2.0**-11 + reduction
    return 2.0**-21 if op in (ops.LOG, ops.LOG2, ops.LOG10) else 0.0
