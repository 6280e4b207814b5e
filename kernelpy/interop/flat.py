"""The inputs of an op, with structs taken apart, so that the library that differentiates sees each of their arrays.

A struct becomes a header and then its fields. The header is a plain tuple, which any library passes on as a constant.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kernelpy.lang.structs import is_struct
from kernelpy.runtime.parameters import Parameter
from kernelpy.runtime.structures import parts_of

_MARK = "the fields of"


def flattened(inputs: Sequence[Any]) -> list[Any]:
    """Dynamo traces this, and in PyTorch 2.11 cannot follow `is_struct`."""
    flat: list[Any] = []
    for value in inputs:
        is_split = isinstance(value, tuple) and hasattr(value, "_fields")
        flat += [(_MARK, type(value)), *flattened(value)] if is_split else [value]
    return flat


def assembled(flat: Sequence[Any]) -> list[Any]:
    return list(_values(iter(flat)) if tuple in map(type, flat) else flat)


def _values(flat: Iterator[Any]) -> Iterator[Any]:
    for value in flat:
        if type(value) is tuple and value and isinstance(value[0], str) and value[0] == _MARK:
            value = tuple.__new__(value[1], itertools.islice(_values(flat), len(value[1]._fields)))
        yield value


def flat_parameters(parameters: Sequence[Parameter], inputs: Sequence[Any]) -> Iterator[Parameter]:
    for parameter, value in zip(parameters, inputs, strict=False):
        yield parameter
        kind: Any = type(value)
        if is_struct(kind):
            yield from flat_parameters(parts_of(parameter.name, kind), value)


def flat_gradients(op: str, gradients: Any, inputs: Sequence[Any], position: str = "") -> Iterator[Any]:
    """That of a struct is None, or has one for each field."""
    gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
    if len(gradients) != len(inputs):
        wanted = f"fields of input {position[:-1]}" if position else "inputs"
        raise ValueError(f"the backward of {op} gave {len(gradients)} gradients for {len(inputs)} {wanted}")
    for at, gradient, x in zip(getattr(inputs, "_fields", itertools.count()), gradients, inputs, strict=False):
        if is_struct(type(x)):
            yield None
            yield from flat_gradients(op, [None] * len(x) if gradient is None else gradient, x, f"{position}{at}.")
        elif hasattr(gradient, "shape") and hasattr(x, "shape") and gradient.shape != x.shape:
            raise ValueError(
                f"the backward of {op} gave a gradient of shape {tuple(gradient.shape)} "
                f"for input {position}{at}, which has shape {tuple(x.shape)}"
            )
        else:
            yield gradient
