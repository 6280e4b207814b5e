"""The inputs of an op, with structs taken apart, so that the library that differentiates sees each of their arrays.

A struct becomes a header and then its fields. The header is a plain tuple, which any library passes on as a constant.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy.lang.data_classes import rebuilt
from kernelpy.runtime.parameters import Parameter
from kernelpy.runtime.structures import parts_of

_MARK = "the fields of"
_PLAIN = (int, float, str, type, np.generic)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Those of a struct. A tuple or a dataclass that holds no array stays whole, as a constant.

    Dynamo traces this, and in PyTorch 2.11 cannot follow `is_struct`.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))  # noqa: B905
    if type(value) is tuple:
        fields: dict[Any, Any] = dict(enumerate(value))
    elif not isinstance(value, _PLAIN) and not hasattr(value, "shape") and hasattr(value, "__dataclass_fields__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return None
    return fields if any(_holds_array(part) for part in fields.values()) else None


def _holds_array(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(_holds_array(item) for item in value)
    return not isinstance(value, _PLAIN) and (hasattr(value, "shape") or fields_of(value) is not None)


def joined(kind: type, fields: Iterable[Any]) -> Any:
    return tuple.__new__(kind, fields) if issubclass(kind, tuple) else rebuilt(kind, fields)


def flattened(inputs: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in inputs:
        fields = fields_of(value)
        flat += [value] if fields is None else [(_MARK, type(value), len(fields)), *flattened([*fields.values()])]
    return flat


def assembled(flat: Sequence[Any]) -> list[Any]:
    return list(_values(iter(flat)) if tuple in map(type, flat) else flat)


def _values(flat: Iterator[Any]) -> Iterator[Any]:
    for value in flat:
        if type(value) is tuple and value and isinstance(value[0], str) and value[0] == _MARK:
            value = joined(value[1], itertools.islice(_values(flat), value[2]))
        yield value


def flat_parameters(parameters: Sequence[Parameter], inputs: Iterable[Any]) -> Iterator[Parameter]:
    for parameter, value in zip(parameters, inputs, strict=False):
        yield parameter
        if (fields := fields_of(value)) is not None:
            kind: Any = type(value)
            yield from flat_parameters(parts_of(parameter.name, kind, len(fields)), fields.values())


def flat_gradients(op: str, gradients: Any, inputs: Mapping[Any, Any], position: str = "") -> Iterator[Any]:
    """That of a struct is None, or has one for each field."""
    if position and dataclasses.is_dataclass(gradients):
        gradients = [getattr(gradients, name) for name in inputs]
    gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
    if len(gradients) != len(inputs):
        wanted = f"fields of input {position[:-1]}" if position else "inputs"
        raise ValueError(f"the backward of {op} gave {len(gradients)} gradients for {len(inputs)} {wanted}")
    for gradient, (at, x) in zip(gradients, inputs.items(), strict=True):
        if (fields := fields_of(x)) is not None:
            yield None
            own = [None] * len(fields) if gradient is None else gradient
            yield from flat_gradients(op, own, fields, f"{position}{at}.")
        elif hasattr(gradient, "shape") and hasattr(x, "shape") and gradient.shape != x.shape:
            raise ValueError(
                f"the backward of {op} gave a gradient of shape {tuple(gradient.shape)} "
                f"for input {position}{at}, which has shape {tuple(x.shape)}"
            )
        else:
            yield gradient
