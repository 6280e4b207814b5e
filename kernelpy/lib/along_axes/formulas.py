"""What softmax and layer norm compute. Each finds a line's centre, adds up terms of the deviations, and scales them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import folds
from kernelpy.lib.folds import Fold, Function


@dataclass(frozen=True, eq=False)
class Formula:
    fold: Function  # of a dtype: what finds the centre
    centre: Function  # of that fold's result, and the line's length
    deviation: Function  # of an element and the centre
    terms: tuple[Function, ...]  # one or two, each of a deviation
    scaling: Function  # of the sums of the terms, the centre, the length and eps: gives a function of a deviation
    fast_math: bool
    padding: float = 0  # a deviation whose terms are 0


@cache
def _greatest(working: kp.DType) -> Fold:
    return Fold(working, working(-kp.inf), kp.max, kp.group_max, lambda value, _: working(value))


@cache
def _greatest_or_any_beside_nan(working: kp.DType) -> Fold:
    return replace(_greatest(working), combine=lambda a, b: kp.where(a > b, a, b))


@cache
def several_sums(working: kp.DType, count: int) -> Fold:
    def combine(these: Any, those: Any) -> Any:
        return tuple(a + b for a, b in zip(these, those, strict=True))

    def over_group(sums: Any) -> Any:
        return tuple(kp.group_sum(each) for each in sums)

    return Fold(working, (working(0),) * count, combine, over_group, folds.unchanged)


@cache
def on_cpu(formula: Formula) -> Formula:
    """There `exp` passes NaN on, so one instruction can find the greatest."""
    return replace(formula, fold=_greatest_or_any_beside_nan) if formula.fold is _greatest else formula


def _to_shares(sums: Any, greatest: Any, length: Any, eps: Any) -> Function:
    scale = kp.where(kp.isfinite(greatest), 1 / sums[0], kp.nan)  # a GPU's `exp` need not pass NaN on
    return lambda deviation: deviation * scale


def _to_log_shares(sums: Any, greatest: Any, length: Any, eps: Any) -> Function:
    shift = kp.where(kp.isfinite(greatest), kp.log(sums[0]), kp.nan)
    return lambda deviation: deviation - shift


def _to_unit_variance(sums: Any, mean: Any, length: Any, eps: Any) -> Function:
    """The deviations' own mean is the rounding error of `mean`, which a small variance would magnify."""
    error, mean_square = (total / length for total in sums)
    scale = kp.rsqrt(kp.max(mean_square - error * error, 0) + eps)
    scale = kp.where(kp.isfinite(mean_square), scale, kp.nan)  # or squares that overflowed would give plausible zeros
    return lambda deviation: (deviation - error) * scale


SOFTMAX = Formula(
    _greatest,
    centre=folds.unchanged,
    deviation=lambda value, greatest: kp.exp(value - greatest),
    terms=(folds.unchanged,),
    scaling=_to_shares,
    fast_math=True,  # a GPU's `exp` errs by about as much as the subtraction before it
)
LOG_SOFTMAX = Formula(
    _greatest,
    centre=folds.unchanged,
    deviation=lambda value, greatest: value - greatest,
    terms=(kp.exp,),
    scaling=_to_log_shares,
    fast_math=False,  # the two subtractions must keep their order
    padding=-kp.inf,
)
LAYER_NORM = Formula(
    folds.summing,
    centre=lambda total, length: total / length,
    deviation=lambda value, mean: value - mean,
    terms=(folds.unchanged, lambda deviation: deviation * deviation),
    scaling=_to_unit_variance,
    fast_math=False,
)
