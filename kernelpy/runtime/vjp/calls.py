"""Describes a call by all that a backward launch must have in common with the forward one whose results it loads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelpy.backends.device import Device
from kernelpy.lang.guards import constant_key
from kernelpy.runtime import devices, grids
from kernelpy.runtime.arguments import unwrap_all
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Const, Parameter
from kernelpy.runtime.structures import kind_of, parts_of, values_in


class Call(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    device: Device
    arguments: tuple[Hashable, ...]  # shapes and dtypes, constants, and the types of numbers

    def difference(self, other: Call) -> str:
        """What this one has, and the other has not."""
        if self.kernel is not other.kernel:
            return f"another kernel, {self.kernel.__name__}"
        if self.grid != other.grid:
            return f"the grid {self.grid}, not {other.grid}"
        if self.device is not other.device:
            return f"the device {self.device}, not {other.device}"
        parameters = self.kernel._parameters.taking(len(self.arguments))
        for parameter, own, new in zip(parameters, self.arguments, other.arguments, strict=False):
            if own != new:
                return f"another {'value' if parameter.annotation is Const else 'shape or dtype'} of {parameter.name}"
        return f"{len(self.arguments)} arguments, not {len(other.arguments)}"


def describe(kernel: Kernel, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    _, *given, option, _ = kernel._binder(None, *args, **keywords)
    places: list[Device] = []
    kinds = _kinds(kernel, kernel._parameters.taking(len(given)), given, places)
    device = places[0] if places and option is None else devices.device("cpu" if option is None else option)
    is_plain = type(grid) is tuple and set(map(type, grid)) == {int}
    return Call(
        kernel, grid if is_plain else (grid,) if type(grid) is int else grids.as_lengths(grid, "grid", 0), device, kinds
    )


def _kinds(
    kernel: Kernel, parameters: Sequence[Parameter], values: Sequence[Any], places: list[Device]
) -> tuple[Hashable, ...]:
    """It adds the device of each array to `places`."""
    kinds: list[Any] = []
    for parameter, value in zip(parameters, values, strict=True):
        if parameter.annotation is Const:
            kinds.append(constant_key(value))
            continue
        if type(value) not in (Array, np.ndarray, int, float):
            try:
                value = unwrapped(value)
            except BufferError:
                unwrap_all(kernel.__name__, [parameter], [value])  # which names the argument
        if type(value) is Array:
            places.append((descriptor := value._descriptor).device)
            kinds.append((descriptor.shape, descriptor.dtype.dtype))
        elif isinstance(value, np.ndarray):
            kinds.append((value.shape, value.dtype))
        elif kind := kind_of(value):
            inner = values_in(value, kind)
            kinds.append((kind, *_kinds(kernel, parts_of(parameter.name, kind, len(inner)), inner, places)))
        else:
            kinds.append(type(value))
    return tuple(kinds)
