"""What the rate schedules share: the count of steps, and saving it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import refuse_if_frozen
from tensor._core.tensor import Tensor
from tensor._states import TensorSpec, checked, require_keys
from tensor.optim._optimizer import Optimizer


class LRScheduler:
    """Sets the rate of each group at each `step`. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`.

    Its state is its numbers and its lists of numbers, and the state of any `_schedulers` that it is made of.
    """

    _schedulers: Sequence[LRScheduler] = ()

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if "initial_lr" not in group:
                if last_epoch != -1:
                    raise ValueError(f"last_epoch needs the initial_lr of group {number}; resume with load_state_dict")
                group["initial_lr"] = group["lr"]
        self.base_lrs = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        LRScheduler.step(self)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} takes an optimiser, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def get_lr(self) -> Sequence[float]:
        """The rate of each group, at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rates that it last set."""
        return list(self._last_lr)

    def step(self) -> None:
        refuse_if_frozen("a scheduler's step", "call it between steps")
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        if len(rates) != len(groups := self.optimizer.param_groups):
            raise ValueError(f"this schedule is for {len(rates)} groups, but the optimiser now has {len(groups)}")
        for group, rate in zip(groups, rates, strict=True):
            if group["lr"] != rate:  # which would cost a launch
                group["lr"] = rate
        self._last_lr = list(map(float, rates))

    def _each_group(self, name: str, given: Any) -> list[Any]:
        """From one setting for all groups, or a sequence with one for each."""
        count = len(self.optimizer.param_groups)
        if isinstance(given, tuple | list) and len(given) != count:
            raise ValueError(f"{name} has {len(given)} items, but the optimiser has {count} groups")
        return list(given) if isinstance(given, tuple | list) else [given] * count

    def _saved(self, prefix: str = "") -> dict[str, tuple[LRScheduler, str]]:
        """The owner and the name of each attribute in the state."""
        found = {prefix + name: (self, name) for name, value in vars(self).items() if _is_numbers(value)}
        for number, scheduler in enumerate(self._schedulers):
            found |= scheduler._saved(f"{prefix}_schedulers.{number}.")
        return found

    def state_dict(self) -> dict[str, Tensor]:
        """Its numbers, as f64 on the CPU. `T.save` takes it as it is."""
        return {key: ops.asarray(getattr(*at), dtype=kp.f64, device="cpu") for key, at in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `state_dict` gave. The rates themselves are in the optimiser's state, so load that too."""
        specs = {key: TensorSpec.of(x) for key, x in self.state_dict().items()}
        require_keys(self, [key for key in specs if key not in state], [key for key in state if key not in specs])
        given = checked(self, state, specs)
        for key, (owner, name) in self._saved().items():
            setattr(owner, name, _like(getattr(owner, name), given[key].tolist()))


def _is_numbers(value: object) -> bool:
    return all(isinstance(x, int | float) for x in (value if isinstance(value, list) else [value]))


def _like(old: Any, new: Any) -> Any:
    if isinstance(old, list):
        return list(map(_like, old, new))
    return type(old)(new) if isinstance(old, int) and new.is_integer() else new
