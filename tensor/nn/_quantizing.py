"""Replaces the weights of a module with quantised ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tensor._core.modes import refuse_if_frozen
from tensor._ops import quantized
from tensor.nn._module import Module, Parameter

M = TypeVar("M", bound=Module)


def quantize(module: M, format: str | Callable[[str], str | None] = "int8") -> M:
    """Quantises, in place, each weight that a layer lists in `quantizable`. Tied weights stay tied.

    `format` may be a function of the weight's name, which gives None to leave it as it is.
    """
    refuse_if_frozen("nn.quantize", "quantise the module before the step")
    if not isinstance(module, Module):
        raise TypeError(f"nn.quantize takes a module, not {type(module).__name__}; T.quantize takes a tensor")
    axes: dict[Parameter, int] = {}
    for layer in module.modules():
        for name, axis in layer.quantizable.items():
            if isinstance(weight := getattr(layer, name), Parameter):
                axes.setdefault(weight, axis)
    if not axes:
        raise ValueError(
            f"this {type(module).__name__} has no weight left to quantise; a layer lists its own in `quantizable`"
        )
    # All are made before any is replaced, so that a failure changes nothing.
    made = {
        weight: quantized.quantize(weight, chosen, axis=axes[weight])
        for name, weight in module.named_parameters()
        if weight in axes and (chosen := format(name) if callable(format) else format) is not None
    }
    for layer in module.modules():
        _replaced(vars(layer), made)
    for weight in made:
        weight._value.memory.is_replaced = True
    return module


def _replaced(held: Any, made: Mapping[Parameter, object]) -> Any:
    """Wherever a module may hold a weight. Lists and dicts change in place, and a tuple is made again."""
    if isinstance(held, Parameter):
        return made.get(held, held)
    if isinstance(held, list | dict):
        for key, item in list(held.items() if isinstance(held, dict) else enumerate(held)):
            if (new := _replaced(item, made)) is not item:
                held[key] = new
    elif isinstance(held, tuple):
        items = [_replaced(item, made) for item in held]
        if any(map(operator.is_not, items, held)):
            return tuple.__new__(type(held), items)
    return held
