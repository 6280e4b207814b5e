"""Parameters that share their hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import working_dtype
from tensor._core.modes import modes, no_grad, refuse_if_frozen, unrecorded
from tensor._core.tensor import Tensor


class Group(Mapping[str, Any]):
    """It has "params", "lr" and the other settings. Kernels read the rate from the device, so a replay sees changes."""

    def __init__(self, params: tuple[Tensor, ...], given: Mapping[str, Any], check: Callable[[Any], None]) -> None:
        self.params, self.largest_first = params, sorted(params, key=lambda param: -param.size)
        self.settings = SimpleNamespace(**{name: value for name, value in given.items() if name != "lr"})
        self._check = check
        self._rates: dict[tuple[str, str], Tensor] = {}
        self._lr: float | None = 0.0  # None while only a device knows it
        self._is_set_by_replays = False
        check(self.settings)
        self["lr"] = given["lr"]

    def rate(self, device: kp.Device, dtype: kp.DType) -> Tensor:
        """The learning rate, for kernels."""
        if (rate := self._rates.get(key := (device.name, dtype.name))) is None:
            with unrecorded():
                rate = self._rates[key] = ops.asarray(self["lr"], dtype=dtype, device=device)
        return rate

    def __getitem__(self, name: str) -> Any:
        if name != "lr":
            return self.params if name == "params" else vars(self.settings)[name]
        refuse_if_frozen("reading the learning rate", "set it between steps, or set it to a tensor")
        return next(iter(self._rates.values())).item() if self._lr is None else self._lr

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "params":
            raise ValueError("the parameters of a group are fixed; add others with add_param_group")
        if name == "lr":
            self._set_rate(value)
        else:
            self._check(SimpleNamespace(**vars(self.settings) | {name: value}))
            setattr(self.settings, name, value)

    def _set_rate(self, lr: float | Tensor) -> None:
        if not isinstance(lr, Tensor):
            require_non_negative(lr=lr)
        elif lr.ndim:
            raise ValueError(f"lr is one number, not a tensor of shape {lr.shape}")
        self._is_set_by_replays |= modes.recording is not None
        if is_hidden := isinstance(lr, Tensor) or self._is_set_by_replays:
            for param in self.params:
                self.rate(param.device, working_dtype(param.dtype))
        with no_grad():
            for rate in self._rates.values():
                rate[...] = lr.to(rate.device) if isinstance(lr, Tensor) else float(lr)
        self._lr = None if is_hidden else float(lr)

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *vars(self.settings)))

    def __len__(self) -> int:
        return 2 + len(vars(self.settings))

    def __repr__(self) -> str:
        return repr({name: self[name] for name in self if name != "params"})


def require_non_negative(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, but is {number}")
