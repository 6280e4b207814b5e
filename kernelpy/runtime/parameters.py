"""A kernel's parameters, and what their annotations ask of each argument."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from types import FunctionType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import numpy as np

from kernelpy import limits, reflection
from kernelpy.ir.types import DType, as_dtype, bool_
from kernelpy.lang.data_classes import is_dataclass
from kernelpy.lang.structs import is_struct
from kernelpy.lang.vectors import Compound
from kernelpy.runtime.arrays.array import Array, ArrayAnnotation

Annotation = type | DType | ArrayAnnotation | None  # the types are Const, int, float, complex, vectors and structs

OPTIONS = ("device", "workgroup", "grid", "grads")


class Const:
    """Annotates a parameter whose value is known at compile time. Each value compiles its own kernel."""

    def __class_getitem__(cls, item: object) -> type[Const]:
        return cls


class Parameter(NamedTuple):
    name: str
    annotation: Annotation


class Gradient(Parameter):
    """One that `kp.vjp` adds to a kernel. It has no say in the default float, which must be the forward kernel's."""


def signature_of(function: FunctionType) -> inspect.Signature:
    signature = reflection.signature(function, follow_wrapped=False)
    limits.PARAMETERS.check(len(signature.parameters))
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            raise TypeError(f"kernel {function.__name__} cannot take {parameter}; give each parameter a name")
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name in OPTIONS:
            raise TypeError(f"{parameter.name}= is an option of every launch, so it cannot be a keyword-only parameter")
    return signature


def added_parameters(stems: Iterable[str], taken: Container[str] = ()) -> list[inspect.Parameter]:
    """Parameters that the compiler makes up, with distinct names that are valid in Python."""
    names: list[str] = []
    for stem in stems:
        name = re.sub(r"\W+", "_", stem).rstrip("_")
        while name in taken or name in names:
            name += "_"
        names.append(name)
    return [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]


def split(signature: inspect.Signature) -> tuple[list[inspect.Parameter], int | None]:
    """The parameters that take one argument each, and the position among them of the `*args`, if any."""
    parameters = signature.parameters.values()
    named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    return named, next((position for position, p in enumerate(parameters) if p.kind is p.VAR_POSITIONAL), None)


class Parameters:
    """A launch has its arguments in the order of the `declared` parameters, with any number for the `*args`."""

    def __init__(self, function: FunctionType) -> None:
        signature = signature_of(function)
        self.declared = tuple(
            Parameter(name, meaning(parameter.annotation, function.__globals__, _closure(function)))
            for name, parameter in signature.parameters.items()
        )
        self._rest_at = split(signature)[1]
        self.rest = None if self._rest_at is None else self.declared[self._rest_at]

    def taking(self, count: int) -> tuple[Parameter, ...]:
        """One for each of this many arguments, with names such as `args[1]`."""
        if (at := self._rest_at) is None:
            return self.declared
        limits.PARAMETERS.check_value(count)
        name, annotation = self.declared[at]
        rest = (Parameter(f"{name}[{n}]", annotation) for n in range(count + 1 - len(self.declared)))
        return *self.declared[:at], *rest, *self.declared[at + 1 :]

    def assembled(self, arguments: Sequence[Any], join: Any = None) -> dict[str, Any]:
        """Each argument as the caller gave it, by name. `join(kind, parts)` may make something else of a struct."""
        return {p.name: value for p, value in zip(self.taking(len(arguments)), arguments, strict=True)}

    def gathered(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The value of each declared parameter."""
        if (at := self._rest_at) is not None:
            end = at + len(arguments) + 1 - len(self.declared)
            arguments = *arguments[:at], tuple(arguments[at:end]), *arguments[end:]
        return {parameter.name: value for parameter, value in zip(self.declared, arguments, strict=True)}


def _closure(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


def _evaluated(annotation: Any, namespace: dict[str, Any], closure: dict[str, Any]) -> Any:
    annotation = getattr(annotation, "__forward_arg__", annotation)  # as a NamedTuple keeps a string
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, namespace, closure)
    except SyntaxError:  # a remark, and not a type
        return None
    except NameError:  # a name that only a type checker imports, or a local that Python did not keep
        return Const if annotation.partition("[")[0].endswith("Const") else None


def meaning(annotation: Any, namespace: dict[str, Any], closure: dict[str, Any]) -> Annotation:
    annotation = _evaluated(annotation, namespace, closure)
    if get_origin(annotation) is Annotated:  # which hides from a type checker what it cannot read, such as `kp.f32`
        parts = (meaning(part, namespace, closure) for part in reversed(get_args(annotation)))
        return next((part for part in parts if part is not None), None)
    if get_origin(annotation) in (Union, UnionType):  # None may be passed for any parameter
        others = [part for part in get_args(annotation) if part is not type(None)]
        return meaning(others[0], namespace, closure) if len(others) == 1 else None
    if annotation is str:
        return Const
    kind = annotation if isinstance(annotation, type) else object
    if is_struct(kind) or is_dataclass(kind) or issubclass(kind, Compound):
        return kind
    if annotation is Array or annotation is np.ndarray:
        return ArrayAnnotation()
    if isinstance(annotation, ArrayAnnotation) or any(annotation is kind for kind in (Const, int, float, complex)):
        return annotation  # type: ignore[no-any-return]
    if isinstance(annotation, DType | np.dtype) or issubclass(kind, np.generic):
        return as_dtype(annotation)
    return bool_ if annotation is bool else None
