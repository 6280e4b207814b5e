"""What softmax and the norms compute, apart from their schedule. Each takes three steps along a row:

             centre      deviation d       sums of       result
softmax      max(x)      exp(x - centre)   d             d / sum(d)
layer norm   mean(x)     x - centre        d and d**2    d / sqrt(variance + eps)
RMS norm     none        x                 d**2          d / sqrt(mean(d**2) + eps)
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.reducers import Function, Reducer, summing, unchanged


@dataclass(frozen=True, eq=False)
class Formula:
    reducer: Function | None  # given a dtype, the reduction that finds the centre, if there is one
    centre: Function  # of that reducer's result, and the row's length
    deviation: Function  # of an element and the centre
    terms: tuple[Function, ...]  # one or two, each of a deviation
    scaling: Function  # of the sums of the terms, the centre, the length and eps: gives a function of a deviation
    fast_math: bool
    padding: float = 0  # a deviation whose terms are 0


@cache
def _maximum(working: kp.DType) -> Reducer:
    return Reducer(working, working(-kp.inf), kp.max, kp.group_max, lambda value, _: working(value))


@cache
def _maximum_ignoring_nan(working: kp.DType) -> Reducer:
    return replace(_maximum(working), combine=lambda a, b: kp.where(a > b, a, b))


@cache
def several_sums(working: kp.DType, count: int) -> Reducer:
    def combine(these: Any, those: Any) -> Any:
        return tuple(a + b for a, b in zip(these, those, strict=True))

    def over_group(sums: Any) -> Any:
        return tuple(kp.group_sum(each) for each in sums)

    return Reducer(working, (working(0),) * count, combine, over_group, unchanged)


@cache
def with_cheap_max(formula: Formula) -> Formula:
    """For a device whose `exp` passes NaN on. There the maximum may miss a NaN, and takes one instruction."""
    return replace(formula, reducer=_maximum_ignoring_nan) if formula.reducer is _maximum else formula


def _to_probabilities(sums: Any, maximum: Any, length: Any, eps: Any) -> Function:
    scale = kp.where(kp.isfinite(maximum), 1 / sums[0], kp.nan)  # a GPU's `exp` need not pass NaN on
    return lambda deviation: deviation * scale


def _to_log_probabilities(sums: Any, maximum: Any, length: Any, eps: Any) -> Function:
    shift = kp.where(kp.isfinite(maximum), kp.log(sums[0]), kp.nan)
    return lambda deviation: deviation - shift


def error_and_scale(sums: Any, length: Any, eps: Any) -> tuple[Any, Any]:
    """Of layer norm. The deviations' own mean is the centre's rounding error, which a small variance would magnify."""
    error, mean_square = (total / length for total in sums)
    scale = kp.rsqrt(kp.max(mean_square - error * error, 0) + eps)
    return error, kp.where(kp.isfinite(mean_square), scale, kp.nan)  # or squares that overflowed would give zeros


def _to_unit_variance(sums: Any, mean: Any, length: Any, eps: Any) -> Function:
    error, scale = error_and_scale(sums, length, eps)
    return lambda deviation: (deviation - error) * scale


def _to_unit_mean_square(sums: Any, centre: Any, length: Any, eps: Any) -> Function:
    scale = kp.rsqrt(sums[0] / length + eps)
    return lambda deviation: deviation * scale


SOFTMAX = Formula(
    _maximum,
    centre=unchanged,
    deviation=lambda value, maximum: kp.exp(value - maximum),
    terms=(unchanged,),
    scaling=_to_probabilities,
    fast_math=True,  # a GPU's `exp` errs by about as much as the subtraction before it
)
LOG_SOFTMAX = Formula(
    _maximum,
    centre=unchanged,
    deviation=lambda value, maximum: value - maximum,
    terms=(kp.exp,),
    scaling=_to_log_probabilities,
    fast_math=False,  # the two subtractions must keep their order
    padding=-kp.inf,
)
LAYER_NORM = Formula(
    summing,
    centre=lambda total, length: total / length,
    deviation=lambda value, mean: value - mean,
    terms=(unchanged, lambda deviation: deviation * deviation),
    scaling=_to_unit_variance,
    fast_math=False,
)
RMS_NORM = Formula(
    None,
    centre=unchanged,
    deviation=unchanged,
    terms=(lambda deviation: deviation * deviation,),
    scaling=_to_unit_mean_square,
    fast_math=False,
)
