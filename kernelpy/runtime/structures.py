"""Takes the structs and vectors among a call's arguments apart, so that the rest of a launch sees only their leaves.

step(Body(mass=2.0, at=kp.vec2(3.0, 4.0)), out)   ->   step(2.0, 3.0, 4.0, out)
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelpy import limits, reflection
from kernelpy.lang.structs import check_struct, is_struct
from kernelpy.lang.vectors import Compound, Matrix
from kernelpy.runtime.parameters import Const, Parameter, Parameters, meaning


class Branch(NamedTuple):
    kind: type
    parts: Structure


Structure = tuple[Branch | None, ...]  # how some values are nested, with None for a leaf


def structure_of(kernel: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> Structure | None:
    """None if all are leaves."""
    structure = tuple(_branch(kernel, *pair) for pair in zip(parameters, given, strict=True))
    return structure if any(structure) else None


def _branch(kernel: str, parameter: Parameter, value: Any) -> Branch | None:
    if not isinstance(value, tuple) or parameter.annotation is Const or hasattr(value, "__kernelpy_array__"):
        return None
    kind, wanted = type(value), parameter.annotation
    if is_struct(kind):
        check_struct(kind)
    elif not isinstance(value, Compound):
        return None
    expected = getattr(wanted, "__name__", str(wanted))
    # By name, since a notebook that runs a cell again, or a pickle, makes another class.
    if wanted is not None and expected not in (base.__name__ for base in kind.__mro__):
        raise TypeError(f"argument {parameter.name} of kernel {kernel}: expected {expected}, but got {kind.__name__}")
    parts = zip(parts_of(parameter.name, kind), value, strict=True)
    return Branch(kind, tuple(_branch(kernel, *pair) for pair in parts))


@lru_cache(1024)
def parts_of(name: str, kind: Any) -> tuple[Parameter, ...]:
    if issubclass(kind, Matrix) or (issubclass(kind, Compound) and kind.shape[0] > 4):
        return tuple(Parameter(f"{name}[{row}]", None) for row in range(kind.shape[0]))
    if issubclass(kind, Compound):
        return tuple(Parameter(f"{name}.{letter}", None) for letter in "xyzw"[: kind.shape[0]])
    declaring = next(base for base in kind.__mro__ if "_fields" in vars(base))
    annotations = reflection.annotations_of(declaring)
    # A class that was pickled by value has left its module behind.
    namespace = {"kp": sys.modules["kernelpy"], "np": np} | getattr(
        sys.modules.get(declaring.__module__), "__dict__", {}
    )
    return tuple(Parameter(f"{name}.{key}", meaning(annotations.get(key), namespace, {})) for key in kind._fields)


class Leaves(Parameters):
    """One parameter for each leaf of a structure, with names such as `body.position`."""

    def __init__(self, whole: Parameters, structure: Structure) -> None:
        self._whole, self.structure = whole, structure
        self.declared = tuple(_leaf_parameters(whole.taking(len(structure)), structure))
        self.rest = self._rest_at = None
        limits.PARAMETERS.check_value(len(self.declared))

    def assembled(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return self._whole.assembled(_assembled(iter(arguments), self.structure))

    def gathered(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return self._whole.gathered(_assembled(iter(arguments), self.structure))


def leaves_of(values: Sequence[Any], structure: Structure) -> tuple[Any, ...]:
    pairs = zip(values, structure, strict=True)
    return tuple(leaf for value, branch in pairs for leaf in (leaves_of(value, branch.parts) if branch else [value]))


def _leaf_parameters(parameters: Sequence[Parameter], structure: Structure) -> Iterator[Parameter]:
    for parameter, branch in zip(parameters, structure, strict=True):
        yield from _leaf_parameters(parts_of(parameter.name, branch.kind), branch.parts) if branch else [parameter]


def _assembled(leaves: Iterator[Any], structure: Structure) -> list[Any]:
    return [tuple.__new__(each.kind, _assembled(leaves, each.parts)) if each else next(leaves) for each in structure]
