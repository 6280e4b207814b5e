"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import kernelpy as kp
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.values import Function
from tensor._states import TensorSpec
from tensor.optim._groups import require_non_negative
from tensor.optim._optimizer import Optimizer, Params
from tensor.optim._updates import Update, update


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay if they are asked for."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=bool(nesterov))

    def _check(self, settings: SimpleNamespace) -> None:
        require_non_negative(momentum=settings.momentum, weight_decay=settings.weight_decay)
        if settings.nesterov and not settings.momentum:
            raise ValueError("nesterov needs a momentum above 0")

    @staticmethod
    def _moments(param: TensorSpec) -> dict[str, TensorSpec]:
        return {"momentum_buffer": param._replace(dtype=working_dtype(param.dtype))}

    def _has_moments(self, settings: SimpleNamespace) -> bool:
        return bool(settings.momentum)

    def _update(self, settings: SimpleNamespace, dtype: kp.DType) -> tuple[Update, Sequence[Any]]:
        rule = _rule(bool(settings.weight_decay), bool(settings.nesterov))
        numbers = [scalar(number, dtype) for number in (settings.momentum, settings.weight_decay)]
        return Update(_step, rule, int(self._has_moments(settings))), numbers


def _step(rule: Function, rate: kp.Array, numbers: Sequence[Any], rows: list[list[kp.Array]]) -> None:
    update(rule, rows, rate.as_strided((len(rows),), (0,)), *numbers)


@cache
def _rule(decays: bool, is_nesterov: bool) -> Function:
    def descend(lr: Any, numbers: Any, grad: Any, value: Any, *state: Any) -> Any:
        momentum, decay = numbers
        if decays:
            grad += decay * value
        if not state:
            return (value - lr * grad,)
        velocity = momentum * state[0] + grad
        return value - lr * (grad + momentum * velocity if is_nesterov else velocity), velocity

    return descend
