"""Adam, with weight decay in the gradient or apart from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import kernelpy as kp
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.values import Function
from tensor._states import TensorSpec
from tensor.optim._groups import require_non_negative
from tensor.optim._optimizer import Optimizer, Params
from tensor.optim._updates import SKIP, Update, batches, update

_MAX_COUNTED = 32  # in one launch
_LOG_OF_ZERO = -1e3  # finite, since WebGPU leaves arithmetic on infinities to the driver


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": bool(decoupled_weight_decay)}
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, **decay)

    def _check(self, settings: SimpleNamespace) -> None:
        require_non_negative(eps=settings.eps, weight_decay=settings.weight_decay)
        if len(settings.betas) != 2 or not all(0 <= beta < 1 for beta in settings.betas):
            raise ValueError(f"betas are two numbers, at least 0 and below 1, but got {settings.betas}")

    @staticmethod
    def _moments(param: TensorSpec) -> dict[str, TensorSpec]:
        moment = param._replace(dtype=working_dtype(param.dtype))
        return {"step": TensorSpec((), kp.i32, param.device), "exp_avg": moment, "exp_avg_sq": moment}

    def _update(self, settings: SimpleNamespace, dtype: kp.DType) -> tuple[Update, Sequence[Any]]:
        rule = _rule(bool(settings.weight_decay), bool(settings.decoupled_weight_decay))
        return Update(_step, rule, 3), _numbers(*settings.betas, settings.eps, settings.weight_decay, dtype)


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True)


@lru_cache(64)
def _numbers(first: float, second: float, eps: float, decay: float, dtype: kp.DType) -> list[Any]:
    """The logarithms of the betas, and then the rule's numbers."""
    logs = [math.log(beta) if beta else _LOG_OF_ZERO for beta in (first, second)]
    return [scalar(number, dtype) for number in (*logs, first, 1 - first, second, 1 - second, eps, decay)]


def _step(rule: Function, rate: kp.Array, numbers: Sequence[Any], rows: list[list[kp.Array]]) -> None:
    log_first, log_second, *of_rule = numbers
    factors, steps = kp.empty((len(rows), 3), rate.dtype, rate.device), [row.pop(2) for row in rows]
    for batch in batches(len(rows), _MAX_COUNTED, 1, 2, rate.device):
        _count_step[len(steps[batch])](rate, log_first, log_second, factors[batch], *steps[batch])
    update(rule, rows, factors, *of_rule)


@kp.kernel(workgroup=1)  # threads that shared a warp would take their branches one after another
def _count_step(lr: Any, log_first: Any, log_second: Any, factors: Any, *steps: Any) -> None:
    """Gives each parameter the rate, the same corrected for the first moment's bias, and the second's correction."""
    row, count = kp.global_id(), kp.i32(0)
    for number, step in enumerate(steps):
        if row == number:
            step[()] = count = min(step[()], kp.i32.max - 1) + kp.i32(lr[()] != SKIP)
    factors[row, 0] = lr[()]
    factors[row, 1] = lr[()] / -kp.expm1(count * log_first)
    factors[row, 2] = kp.rsqrt(-kp.expm1(count * log_second))


@cache
def _rule(decays: bool, is_decoupled: bool) -> Function:
    def adapt(factors: Any, numbers: Any, grad: Any, value: Any, mean: Any, mean_square: Any) -> Any:
        first, first_rest, second, second_rest, eps, decay = numbers
        if decays and is_decoupled:
            value -= factors[0] * decay * value
        elif decays:
            grad += decay * value
        mean = first * mean + first_rest * grad
        mean_square = second * mean_square + second_rest * grad * grad
        return value - factors[1] * mean / (kp.sqrt(mean_square) * factors[2] + eps), mean, mean_square

    return adapt
