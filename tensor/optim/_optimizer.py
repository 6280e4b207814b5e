"""What the optimisers share: groups, state, and saving both."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.traces import Descriptor, call_traced
from tensor import _ops as ops
from tensor._core import fusion
from tensor._core.dtypes import working_dtype
from tensor._core.modes import modes, refuse_if_frozen, unrecorded
from tensor._core.oplog import logged_with_numbers
from tensor._core.orders import dense, is_dense, order_of
from tensor._core.tensor import Tensor
from tensor._ops.mapping import in_order
from tensor._states import TensorSpec, checked, require_keys
from tensor.nn._gradients import clear
from tensor.optim._groups import Group
from tensor.optim._updates import SKIP, Update, skippable

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class Optimizer(ABC):
    """Takes parameters; or groups of them, each a dict with "params" and the settings that differ."""

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults = defaults
        self.param_groups: tuple[Group, ...] = ()
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes an iterable of tensors, not one tensor; put it in a list")
        given: list[Any] = list(params)
        if not given:
            raise ValueError("the optimiser got no parameters")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    @abstractmethod
    def _check(self, settings: SimpleNamespace) -> None:
        """Raises if they are out of range."""

    @staticmethod
    @abstractmethod
    def _moments(param: TensorSpec) -> dict[str, TensorSpec]:
        """The state that a parameter may have. It starts at zero."""

    def _has_moments(self, settings: SimpleNamespace) -> bool:
        return True

    @abstractmethod
    def _update(self, settings: SimpleNamespace, dtype: kp.DType) -> tuple[Update, Sequence[np.generic]]:
        """What to launch, and the settings that are run-time values, in the dtype of the arithmetic."""

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        settings = self.defaults | dict(group)
        given = settings.pop("params")
        if unknown := [name for name in settings if name not in (*self.defaults, "name")]:
            raise ValueError(f"{type(self).__name__} has no setting {unknown[0]!r}, only {', '.join(self.defaults)}")
        params, seen = (given,) if isinstance(given, Tensor) else tuple(given), set(self._params())
        for param in params:
            if not isinstance(param, Tensor) or not param.dtype.is_inexact:
                kind = f"a tensor of {param.dtype}" if isinstance(param, Tensor) else type(param).__name__
                raise TypeError(f"an optimiser takes tensors of floats or complex numbers, not {kind}")
            if not param.is_leaf:
                raise ValueError("an optimiser takes leaves, since only they get a .grad; detach this result first")
            if param in seen:
                raise ValueError(f"a parameter of shape {param.shape} was given to the optimiser twice")
            seen.add(param)
        self.param_groups += (Group(params, settings, self._check),)

    @property
    def lr(self) -> Any:
        """The learning rate of the first group. Setting it sets that of all."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, lr: float | Tensor) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            clear(group.params, set_to_none)

    def step(self) -> None:
        """Updates, in place, each parameter that has a gradient."""
        self._step_unless(None)

    def _step_unless(self, is_skipped: Tensor | None) -> None:
        for group in self.param_groups:
            if modes.recording is not None:
                modes.recording.settings.append((vars(group.settings), vars(group.settings).copy()))
            alike: dict[tuple[str, str], list[Tensor]] = {}
            has_moments = self._has_moments(group.settings)
            for param in group.largest_first:
                if (grad := param.grad) is not None:
                    like = param._value.descriptor
                    tensors = alike.setdefault((like.device.name, like.dtype.name), [])
                    tensors += grad, param
                    tensors += self._state_of(param, has_moments)
            for tensors in alike.values():
                rate = group.rate(tensors[1].device, working_dtype(tensors[1].dtype.real))
                update, numbers = self._update(group.settings, rate.dtype)
                if is_skipped is not None:
                    update, rate = update._replace(rule=skippable(update.rule)), ops.where(is_skipped, SKIP, rate)
                _launch(update, tensors, rate, *numbers)

    def _state_of(self, param: Tensor, has_moments: bool) -> list[Tensor]:
        """It is made when first needed, and follows a parameter that has been moved or cast, in its memory order."""
        state, found = self.state.get(param, {}), []
        if "master" in state and not param.dtype.is_narrow_float:
            del state["master"]
        for name, like in _layout(type(self), param._value.descriptor, has_moments):
            x = state.get(name)
            if x is None or (x._value.descriptor is not like and not _is_like(x._value.descriptor, like)):
                spec, state = TensorSpec.of(like), self.state.setdefault(param, state)
                with unrecorded():
                    x = state[name] = in_order(spec.zeros() if x is None else spec.copy_of(x), order_of(like))
                    ops.evaluate(x)
            found.append(x)
        return found

    def state_dict(self) -> dict[str, Tensor]:
        """The settings, as f64 on the CPU, and views of the state. `T.save` takes it as it is."""
        found = {}
        for number, group in enumerate(self.param_groups):
            for name in self.defaults:
                found[f"param_groups.{number}.{name}"] = ops.asarray(group[name], dtype=kp.f64, device="cpu")
            found[f"param_groups.{number}.size"] = ops.asarray(len(group.params), device="cpu")
        for number, param in enumerate(self._params()):
            found |= {f"state.{number}.{name}": x.detach() for name, x in self.state.get(param, {}).items()}
        return found

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Takes a copy of what `state_dict` gave. If anything does not fit, it changes nothing."""
        refuse_if_frozen("load_state_dict", "load before the step")
        specs = {name: TensorSpec.of(x) for name, x in self.state_dict().items() if name.startswith("param_groups.")}
        names: dict[Tensor, dict[str, str]] = {}
        for number, param in enumerate(self._params()):
            spec = TensorSpec.of(param)
            for own in (self._moments(spec), _master(spec)):  # each is missing until an update has needed it
                keys = {name: f"state.{number}.{name}" for name in own}
                if any(key in state for key in keys.values()):
                    names.setdefault(param, {}).update(keys)
                    specs |= {key: own[name] for name, key in keys.items()}
        require_keys(self, [key for key in specs if key not in state], [key for key in state if key not in specs])
        given = checked(self, state, specs)
        settings = [self._settings_in(given, number) for number in range(len(self.param_groups))]
        loaded_state = {
            param: {name: specs[key].copy_of(given[key]) for name, key in keys.items()} for param, keys in names.items()
        }
        for replaced in (x for each in self.state.values() for x in each.values()):
            replaced._value.memory.is_replaced = True
        self.state = loaded_state
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group["lr"] = loaded.pop("lr")
            vars(group.settings).update(loaded)

    def _settings_in(self, state: Mapping[str, Tensor], number: int) -> dict[str, Any]:
        prefix, params = f"param_groups.{number}.", self.param_groups[number].params
        if (size := state[prefix + "size"].item()) != len(params):
            raise ValueError(f"group {number} has {len(params)} parameters, but the state is for {size}")
        settings = {name: state[prefix + name].tolist() for name in self.defaults}
        for name, value in settings.items():
            if isinstance(value, list) or isinstance(self.defaults[name], bool):
                settings[name] = tuple(value) if isinstance(value, list) else bool(value)
        Group(params, settings, self._check)  # which checks them
        return settings

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group.params]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"


@logged_with_numbers
def _launch(update: Update, tensors: list[Tensor], rate: Tensor, *numbers: np.generic) -> None:
    """For each parameter, `tensors` has its gradient, itself, its moments and any master copy."""
    width, arrays = update.width(tensors[1].dtype), [x._array() for x in tensors]
    for position, x in enumerate(tensors):
        if position % width:
            fusion.prepare_to_write(x._value.memory)
    call_traced(Update.launch, update, [rate._array(), *numbers, *arrays])


def _master(param: TensorSpec) -> dict[str, TensorSpec]:
    """A 16-bit parameter is updated through an f32 copy, or steps below its precision would be lost."""
    return {"master": param._replace(dtype=kp.f32)}


@lru_cache(4096)
def _layout(kind: type[Optimizer], param: Descriptor, has_moments: bool) -> list[tuple[str, Descriptor]]:
    spec = TensorSpec.of(param)
    specs = (kind._moments(spec) if has_moments else {}) | (_master(spec) if param.dtype.is_narrow_float else {})
    return [(name, dense(*each, order_of(param) if each.shape else ())) for name, each in specs.items()]


def _is_like(x: Descriptor, like: Descriptor) -> bool:
    return TensorSpec.of(x) == TensorSpec.of(like) and is_dense(x, order_of(like))
