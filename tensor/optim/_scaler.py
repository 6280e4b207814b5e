"""Loss scaling, which keeps small gradients from underflowing in f16. Its state lives on the device."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor import _ops as ops
from tensor._core import fusion
from tensor._core.dtypes import working_dtype
from tensor._core.layouts import is_contiguous
from tensor._core.modes import DeviceLike, no_grad, refuse_if_frozen, unrecorded
from tensor._core.oplog import logged
from tensor._core.orders import order_of
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored, unchanged
from tensor._states import require_keys
from tensor.optim._optimizer import Optimizer
from tensor.optim._updates import batches

_MAX_UNSCALED = 8  # in one launch
_KEYS = "scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"


class GradScaler:
    """Multiplies a loss by a scale, which shrinks after a step whose gradients overflow, and grows after many others.

    Without a `device`, the scale goes to that of the first loss.
    """

    def __init__(
        self,
        device: DeviceLike | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._device, self._enabled = None if device is None else kp.device(device), bool(enabled)
        self._state: tuple[Tensor, Tensor] | None = None  # the scale, and how many steps in a row have not overflowed
        self._overflows: dict[Optimizer, dict[kp.Device, Tensor]] = {}  # of those unscaled since the last update
        self._stepped: set[Optimizer] = set()
        self._set(init_scale, growth_factor, backoff_factor, growth_interval, 0)

    def _set(self, scale: float, growth: float, backoff: float, interval: int, count: int) -> None:
        _check(scale, growth, backoff, interval)
        self._start, self._growth, self._backoff, self._interval = (scale, count), growth, backoff, interval
        for x, number in zip(self._state or (), self._start, strict=False):
            x[...] = number

    def _state_near(self, device: kp.Device) -> tuple[Tensor, Tensor]:
        if self._state is None:
            (scale, count), device = self._start, self._device or device
            with unrecorded():
                self._state = ops.asarray(scale, dtype=kp.f32, device=device), ops.asarray(count, device=device)
        return self._state

    def scale(self, outputs: Any) -> Any:
        """A loss times the scale; or each of a tuple or a list of them."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, tuple | list):
            return type(outputs)(map(self.scale, outputs))
        device = require_tensors("GradScaler.scale", outputs)
        return outputs * self._state_near(device)[0].to(device)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides its gradients by the scale, in place. `step` does so too, unless this has been called."""
        if not self._enabled:
            return
        if optimizer in self._overflows:
            raise RuntimeError("this optimiser's gradients have been unscaled already, since the last update()")
        if self._state is None:
            raise RuntimeError("no loss has been scaled; call scaler.scale(loss).backward() first")
        grads: dict[kp.Device, list[Tensor]] = {}
        for param in sorted(optimizer._params(), key=lambda param: -param.size):
            if (grad := param.grad) is not None:
                if grad.dtype is kp.f16:
                    raise ValueError(
                        "unscaled gradients would underflow in f16; keep parameters in f32, and use autocast"
                    )
                grads.setdefault(grad.device, []).append(grad)
        self._overflows[optimizer] = {at: _unscale(self._state[0].to(at), each) for at, each in grads.items()}

    def step(self, optimizer: Optimizer) -> None:
        """Updates the parameters, unless a gradient is infinite or NaN. The device decides that, so nothing waits."""
        if not self._enabled:
            return optimizer.step()
        if optimizer in self._stepped:
            raise RuntimeError("this optimiser has stepped already, since the last update()")
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        overflows = list(self._overflows[optimizer].values())
        if len(overflows) == 1 and getattr(optimizer.step, "__func__", None) is Optimizer.step:
            optimizer._step_unless(*overflows)
        elif not any(overflows):  # the host must decide for several devices, or for a `step` of the user's
            optimizer.step()

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjusts the scale, or sets it. Call it once in each iteration, after all the optimisers have stepped."""
        if not self._enabled:
            return
        if self._state is None or (new_scale is None and not self._overflows):
            raise RuntimeError("there is nothing to update the scale by; call scaler.step(optimizer) first")
        scale, count = self._state
        if new_scale is None:
            overflows = [x.to(scale.device) for each in self._overflows.values() for x in each.values()]
            _adjust[1](scale, count, float(self._growth), float(self._backoff), self._interval, *overflows)
        else:
            if not isinstance(new_scale, Tensor):
                _check(new_scale, self._growth, self._backoff, self._interval)
            with no_grad():
                scale[...] = new_scale
        self._overflows, self._stepped = {}, set()

    def _numbers(self) -> tuple[float, int]:
        return self._start if self._state is None else (self._state[0].item(), self._state[1].item())

    def get_scale(self) -> float:
        """It waits for the device."""
        return float(self._numbers()[0]) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth

    def get_backoff_factor(self) -> float:
        return self._backoff

    def get_growth_interval(self) -> int:
        return self._interval

    def set_growth_factor(self, new_factor: float) -> None:
        _check(1, new_factor, self._backoff, self._interval)
        self._growth = new_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        _check(1, self._growth, new_factor, self._interval)
        self._backoff = new_factor

    def set_growth_interval(self, new_interval: int) -> None:
        _check(1, self._growth, self._backoff, new_interval)
        self._interval = new_interval

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Tensor]:
        """PyTorch's entries, as tensors on the CPU. `T.save` takes it as it is."""
        if not self._enabled:
            return {}
        scale, count = self._numbers()
        numbers = scale, self._growth, self._backoff, self._interval, count
        dtypes = kp.f64, kp.f64, kp.f64, kp.i32, kp.i32
        return {key: ops.asarray(x, dtype=to, device="cpu") for key, x, to in zip(_KEYS, numbers, dtypes, strict=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, or PyTorch's numbers."""
        refuse_if_frozen("load_state_dict", "load before the step")
        if self._enabled:
            require_keys(self, [key for key in _KEYS if key not in state], [key for key in state if key not in _KEYS])
            scale, growth, backoff, interval, count = (state[key] for key in _KEYS)
            self._set(float(scale), float(growth), float(backoff), operator.index(interval), operator.index(count))


def _check(scale: float, growth: float, backoff: float, interval: int) -> None:
    if not 0 < scale <= kp.f32.max:
        raise ValueError(f"the scale must be above 0 and finite in f32, but is {scale}")
    if not 0 < backoff < 1 < growth < math.inf:
        raise ValueError(f"GradScaler needs 0 < backoff_factor < 1 < growth_factor, but got {backoff} and {growth}")
    if operator.index(interval) < 1:
        raise ValueError(f"growth_interval must be at least 1, but is {interval}")


@logged
def _unscale(scale: Tensor, grads: list[Tensor]) -> Tensor:
    """Takes the largest first, and gives 1 if any is not finite, or else 0."""
    arrays = [grad.__kernelpy_array__(written=True) for grad in grads]
    return Tensor(stored(call_traced(_launch_unscaling, None, [fusion.evaluate(scale._value), *arrays])))


def _launch_unscaling(_: None, scale: kp.Array, *grads: kp.Array) -> kp.Array:
    overflow = kp.zeros((), kp.i32, scale.device)
    for batch in batches(len(grads), _MAX_UNSCALED, 1, 2, scale.device):
        views = [x.transpose(order) if (order := order_of(x._descriptor)) else x for x in grads[batch]]
        dense = [x if is_contiguous(x) else lib.map(unchanged, x, dtype=x.dtype) for x in views]
        _divide[dense[0].size](scale, overflow, *[x.reshape(x.size) for x in dense])
        for view, copy in zip(views, dense, strict=True):
            if copy is not view:
                lib.map(unchanged, copy, out=view)
    return overflow


@kp.kernel
def _divide(scale: Any, overflow: Any, *grads: Any) -> None:
    i, is_finite = kp.global_id(), True
    for grad in grads:
        if i < len(grad):
            working = working_dtype(grad.dtype)
            grad[i] = unscaled = working(grad[i]) * working(1 / scale[()])
            is_finite = is_finite & kp.isfinite(unscaled)
    if not is_finite:
        kp.atomic_max(overflow, (), 1)


@kp.kernel
def _adjust(scale: Any, count: Any, growth: float, backoff: float, interval: int, *overflows: Any) -> None:
    if kp.global_id() == 0:  # it is the only thread, which spares the updates from being atomic
        if sum([overflow[()] for overflow in overflows]):
            scale[()], count[()] = scale[()] * backoff, 0
        elif count[()] + 1 < interval:
            count[()] += 1
        else:
            scale[()], count[()] = scale[()] * growth if scale[()] <= kp.f32.max / growth else scale[()], 0
