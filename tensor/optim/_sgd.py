"""Stochastic gradient descent."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any

from tensor._core.dtypes import scalar, working_dtype
from tensor._core.tensor import Tensor
from tensor._core.values import Function
from tensor._states import TensorSpec
from tensor.optim._groups import require_non_negative
from tensor.optim._optimizer import Optimizer, Params
from tensor.optim._updates import update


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

    def _state_specs(self, param: Tensor) -> dict[str, TensorSpec]:
        return {"momentum_buffer": TensorSpec(param.shape, working_dtype(param.dtype), param.device)}

    def _update(self, params: list[Tensor], rate: Tensor, settings: SimpleNamespace) -> None:
        rows = [(param, *self._state_of(param, has_moments=bool(settings.momentum)).values()) for param in params]
        numbers = (scalar(number, rate.dtype) for number in (settings.momentum, settings.weight_decay))
        rule = _rule(bool(settings.weight_decay), bool(settings.nesterov))
        update(rule, rows, rate._array().as_strided((len(params),), (0,)), *numbers)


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
