"""Takes the tuples, structs, vectors and structured arrays among a call's arguments apart, into their leaves.

step(Body(mass=2.0, at=kp.vec2(3.0, 4.0)), out)   ->   step(2.0, 3.0, 4.0, out)
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelpy import limits, reflection
from kernelpy.lang import data_classes
from kernelpy.lang.records import numeric_fields, records_of
from kernelpy.lang.structs import check_struct, is_struct
from kernelpy.lang.vectors import Compound, Matrix
from kernelpy.runtime.arrays.array import ArrayAnnotation, refuse_masked
from kernelpy.runtime.parameters import Annotation, Const, Parameter, Parameters, meaning


class RecordType(NamedTuple):
    """That of a structured array, or of one record. Each field is a view."""

    dtype: np.dtype[Any]
    ndim: int


class Branch(NamedTuple):
    kind: type | RecordType
    parts: Structure


Join = Callable[[Any, list[Any]], Any]  # makes a value of some kind from its parts
Structure = tuple[Branch | None, ...]  # how some values are nested, with None for a leaf


def structure_of(kernel: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> Structure | None:
    """None if all are leaves."""
    structure = tuple(_branch(kernel, *pair) for pair in zip(parameters, given, strict=True))
    return structure if any(structure) else None


def kind_of(value: Any) -> Any:
    """None for a leaf."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.void):
        return RecordType(value.dtype, value.ndim) if value.dtype.names else None
    is_split = kind is tuple or is_struct(kind) or issubclass(kind, Compound) or data_classes.is_dataclass(kind)
    return kind if is_split and not any(hasattr(kind, name) for name in ("__kernelpy_array__", "__dlpack__")) else None


def field_names(kind: Any) -> tuple[str, ...] | None:
    """None for a kind of tuple, whose items are its parts."""
    if isinstance(kind, RecordType):
        return numeric_fields(kind.dtype)
    return data_classes.struct_for(kind)._fields if data_classes.is_dataclass(kind) else None


def values_in(value: Any, kind: Any) -> Sequence[Any]:
    if (names := field_names(kind)) is None:
        return value  # type: ignore[no-any-return]
    return [value[name] if isinstance(kind, RecordType) else getattr(value, name) for name in names]


def _branch(kernel: str, parameter: Parameter, value: Any) -> Branch | None:
    if parameter.annotation is Const or (kind := kind_of(value)) is None:
        return None
    wanted, subject = parameter.annotation, f"argument {parameter.name} of kernel {kernel}"
    if isinstance(kind, RecordType):
        refuse_masked(value)
        if not numeric_fields(kind.dtype):
            raise TypeError(f"{subject}: no field of {kind.dtype} holds numbers")
        if wanted not in (None, ArrayAnnotation(), ArrayAnnotation(None, kind.ndim)):
            raise TypeError(f"{subject}: expected {getattr(wanted, '__name__', wanted)}, but got a structured array")
    else:
        if is_struct(kind):
            check_struct(kind)
        expected = getattr(wanted, "__name__", str(wanted))
        # By name, since a notebook that runs a cell again, or a pickle, makes another class.
        if wanted is not None and expected not in (base.__name__ for base in kind.__mro__):
            raise TypeError(f"{subject}: expected {expected}, but got {kind.__name__}")
    values = values_in(value, kind)
    limits.PARAMETERS.check_value(len(values))
    parts = zip(parts_of(parameter.name, kind, len(values)), values, strict=True)
    return Branch(kind, tuple(_branch(kernel, *pair) for pair in parts))


@lru_cache(1024)
def parts_of(name: str, kind: Any, count: int = 0) -> tuple[Parameter, ...]:
    """Only a plain tuple needs the `count`."""
    if kind is tuple:
        return tuple(Parameter(f"{name}[{at}]", None) for at in range(count))
    if isinstance(kind, RecordType):
        return tuple(Parameter(f"{name}.{key}", None) for key in numeric_fields(kind.dtype))
    if issubclass(kind, Matrix) or (issubclass(kind, Compound) and kind.shape[0] > 4):
        return tuple(Parameter(f"{name}[{row}]", None) for row in range(kind.shape[0]))
    if issubclass(kind, Compound):
        return tuple(Parameter(f"{name}.{letter}", None) for letter in "xyzw"[: kind.shape[0]])
    return tuple(
        Parameter(f"{name}.{key}", _annotation(kind, key)) for key in field_names(kind) or getattr(kind, "_fields", ())
    )


def _annotation(kind: type, field: str) -> Annotation:
    for base in kind.__mro__:
        if field in (annotations := reflection.annotations_of(base)):
            # A class that was pickled by value has left its module behind.
            module = getattr(sys.modules.get(base.__module__), "__dict__", {})
            return meaning(annotations[field], {"kp": sys.modules["kernelpy"], "np": np} | module, {})
    return None


class Leaves(Parameters):
    """One parameter for each leaf of a structure, with names such as `body.position`."""

    def __init__(self, whole: Parameters, structure: Structure) -> None:
        self._whole, self.structure = whole, structure
        self.declared = tuple(_leaf_parameters(whole.taking(len(structure)), structure))
        self.rest = self._rest_at = None
        limits.PARAMETERS.check_value(len(self.declared))

    def assembled(self, arguments: Sequence[Any], join: Join | None = None) -> dict[str, Any]:
        return self._whole.assembled(_assembled(iter(arguments), self.structure, join or _for_host))

    def gathered(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return self._whole.gathered(_assembled(iter(arguments), self.structure, _for_kernel))


def leaves_of(values: Sequence[Any], structure: Structure) -> tuple[Any, ...]:
    pairs = zip(values, structure, strict=True)
    return tuple(
        leaf
        for value, branch in pairs
        for leaf in (leaves_of(values_in(value, branch.kind), branch.parts) if branch else [value])
    )


def _leaf_parameters(parameters: Sequence[Parameter], structure: Structure) -> Iterator[Parameter]:
    for parameter, branch in zip(parameters, structure, strict=True):
        if branch:
            yield from _leaf_parameters(parts_of(parameter.name, branch.kind, len(branch.parts)), branch.parts)
        else:
            yield parameter


def _assembled(leaves: Iterator[Any], structure: Structure, join: Join) -> list[Any]:
    return [join(each.kind, _assembled(leaves, each.parts, join)) if each else next(leaves) for each in structure]


def _for_kernel(kind: Any, parts: list[Any]) -> Any:
    if isinstance(kind, RecordType):
        return records_of(*kind, parts)
    return tuple.__new__(data_classes.struct_for(kind) if data_classes.is_dataclass(kind) else kind, parts)


def _for_host(kind: Any, parts: list[Any]) -> Any:
    if isinstance(kind, RecordType):
        return joined_records(kind, parts)
    return data_classes.rebuilt(kind, parts) if data_classes.is_dataclass(kind) else tuple.__new__(kind, parts)


def joined_records(kind: RecordType, fields: Sequence[Any]) -> Any:
    """A copy of the fields in one structured array, which keeps their dtypes."""
    names, arrays = numeric_fields(kind.dtype), [np.asarray(field) for field in fields]
    dtype = [(name, array.dtype, array.shape[kind.ndim :]) for name, array in zip(names, arrays, strict=True)]
    records = np.empty(arrays[0].shape[: kind.ndim], dtype)
    for name, array in zip(names, arrays, strict=True):
        records[name] = array
    return records if kind.ndim else records[()]
