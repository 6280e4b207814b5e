"""Reads the arguments of a call: their types, and which of them are the same memory."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from kernelpy.backends.arena import allocation
from kernelpy.backends.device import Storage
from kernelpy.backends.hooks import export_target
from kernelpy.ir.types import (
    ArrayType,
    DType,
    Layout,
    as_dtype,
    bool_,
    f32,
    f64,
    fixed,
    i32,
    i64,
    python_complex,
    python_float,
    python_int,
)
from kernelpy.lang.components import frozen
from kernelpy.lang.guards import constant_key
from kernelpy.runtime.arrays.array import Array, ArrayAnnotation, refuse_masked, unwrapped
from kernelpy.runtime.arrays.descriptors import StreamOwner, check_shape
from kernelpy.runtime.arrays.foreign import READ_ONLY, producer_of
from kernelpy.runtime.arrays.views import View
from kernelpy.runtime.parameters import Const, Gradient, Parameter
from kernelpy.runtime.signature import Alias, ArgumentType, Constant, Signature, index_type, size_limit

_CONST_HINT = "; annotate it kp.Const to pass a compile-time constant"


@dataclass(eq=False)
class ArrayArgument:
    name: str
    array: Array | np.ndarray[Any, Any]
    dtype: DType
    view: View
    memory: object  # what the view's address is relative to: a storage, a device, or None for the host

    @staticmethod
    def of(name: str, array: Array | np.ndarray[Any, Any]) -> ArrayArgument:
        if isinstance(array, Array):
            device = array.device
            memory = None if device._in_host_memory else device if device._has_pointers else allocation(array._storage)
            return ArrayArgument(name, array, array.dtype, array._view, memory)
        refuse_masked(array)
        return ArrayArgument(name, array, as_dtype(array.dtype), View.of(array), None)

    @property
    def producer(self) -> StreamOwner | None:
        return self.array._descriptor.producer if isinstance(self.array, Array) else None

    def is_same(self, other: ArrayArgument) -> bool:
        """Empty arrays never are, though on a GPU they all have the same null address."""
        is_alike = self.memory is other.memory and self.view == other.view and self.array.dtype == other.array.dtype
        return is_alike and 0 not in self.view.shape

    def binding(self) -> Storage | None:
        """The storage that a GPU without pointers would bind. `Kernel.source` may be given host arrays for it."""
        array = self.array
        if isinstance(array, Array) and (self.memory is not array.device or export_target()):
            return allocation(array._storage)
        return None

    def needs_copy(self, in_host_memory: bool) -> bool:
        array = self.array
        return isinstance(array, np.ndarray) and not (in_host_memory and array.dtype.isnative and array.flags.aligned)

    def uploaded_shape(self) -> tuple[int, ...]:
        """A broadcast axis is copied once."""
        return tuple(min(n, 1) if s == 0 else n for n, s in zip(self.view.shape, self.view.strides, strict=True))

    def copied_view(self, address: int) -> View:
        """The geometry of a copy of this array that starts at `address`."""
        copy = View.contiguous(address, self.uploaded_shape(), self.view.itemsize)
        strides = tuple(new if old else 0 for old, new in zip(self.view.strides, copy.strides, strict=True))
        return copy._replace(shape=self.view.shape, strides=strides).normalised()

    def array_type(self, in_host_memory: bool) -> ArrayType:
        view = self.copied_view(0) if self.needs_copy(in_host_memory) else self.view
        return view.array_type(self.dtype, alignment_matters=not in_host_memory)


class Arguments:
    """`values` has an `ArrayArgument`, a NumPy scalar or None for each parameter; None takes no slot."""

    def __init__(
        self,
        kernel: str,
        parameters: Sequence[Parameter],
        given: Sequence[Any],
        grid: tuple[int, ...],
        workgroup: tuple[int, ...] | None,
        in_host_memory: bool,
    ) -> None:
        self.kernel, self.grid = kernel, grid
        originals, given = given, unwrap_all(kernel, parameters, given)
        self._wrappers = {p.name: a for p, a, b in zip(parameters, originals, given, strict=True) if a is not b}
        pairs = list(zip(parameters, given, strict=True))
        shapes = [grid, *(value.shape for value in given if isinstance(value, Array | np.ndarray))]
        limit = size_limit(shapes)
        self.default_int = index_type(limit)
        self.default_float = f64 if any(_is_double(*pair) for pair in pairs) else f32
        self.values: list[ArrayArgument | np.generic | None] = []
        self._read_only = {p.name for p, value in pairs if _is_read_only(value)}
        types = []
        for parameter, value in pairs:
            try:
                types.append(self._add(parameter, value, in_host_memory))
            except (TypeError, OverflowError) as error:
                raise type(error)(f"argument {parameter.name} of kernel {kernel}: {error}") from None
        self.arrays = [value for value in self.values if isinstance(value, ArrayArgument)]
        if not in_host_memory:
            types = [self._mark_sharing(*pair) for pair in zip(types, self.values, strict=True)]
        self.signature = Signature(tuple(types), len(grid), workgroup, limit, self.default_float, not in_host_memory)

    def _add(self, parameter: Parameter, value: Any, in_host_memory: bool) -> ArgumentType:
        annotation, is_array = parameter.annotation, isinstance(value, Array | np.ndarray)
        if annotation is Const or value is None:
            if is_array:
                raise TypeError("an array cannot be a kp.Const")
            self.values.append(None)
            return Constant(constant_key(value), frozen(value))
        if not is_array:
            dtype = self._scalar_type(annotation, value)
            self.values.append(_as_scalar(value, dtype))
            return dtype
        try:
            check_shape(value.shape)
        except ValueError as error:
            raise ValueError(f"argument {parameter.name} of kernel {self.kernel}: {error}") from None
        argument = ArrayArgument.of(parameter.name, value)
        actual = ArrayAnnotation(argument.dtype, value.ndim)
        if annotation is not None and not _allows(annotation, actual):
            raise TypeError(f"expected {_show(annotation)}, but got {actual}")
        for position, earlier in enumerate(self.values):
            if isinstance(earlier, ArrayArgument) and earlier.is_same(argument):
                self.values.append(None)
                if parameter.name not in self._read_only:  # results are copied back through this one
                    earlier.array = argument.array
                return Alias(position)
        self.values.append(argument)
        return argument.array_type(in_host_memory)

    def _scalar_type(self, annotation: Any, value: Any) -> DType:
        if isinstance(value, np.generic):
            natural, is_weak = as_dtype(value.dtype), False
        elif isinstance(value, complex) or (annotation is complex and isinstance(value, int | float)):
            natural, is_weak = self.default_float.complex, True
        elif isinstance(value, int | float):
            is_weak = not isinstance(value, bool)
            integer = self.default_int if i32.min <= value <= i32.max else i64
            natural = self.default_float if isinstance(value, float) else integer if is_weak else bool_
        else:
            hint = _hint_for(value)
            raise TypeError(f"expected a NumPy array, a kp.Array or a number, but got {type(value).__name__}{hint}")
        if annotation is float and is_weak and not natural.is_complex:
            natural = self.default_float
        builtin, holders = {"f": (float, "fc"), "c": (complex, "c")}.get(natural.kind, (int, "iufc"))
        if isinstance(annotation, DType) and is_weak and annotation.kind in holders:
            return annotation
        if annotation is None or annotation is natural or annotation is builtin:
            if not is_weak or natural.real is f64:
                return natural
            return python_complex if natural.is_complex else python_float if natural is f32 else python_int(natural)
        raise TypeError(f"expected {_show(annotation)}, but got {natural} ({value!r})")

    def _mark_sharing(self, type: ArgumentType, value: object) -> ArgumentType:
        bound = value.binding() if isinstance(value, ArrayArgument) else None
        if isinstance(type, ArrayType) and bound and sum(other.binding() is bound for other in self.arrays) > 1:
            return type._replace(layout=min(type.layout, Layout.ROWS), shares_storage=True)
        return type

    def integers(self) -> dict[int, int]:
        """The lengths and the integer arguments, by their slots in the argument block."""
        slots: list[object] = [*self.grid]
        for value in self.values:
            if isinstance(value, ArrayArgument):
                shape = (value.view.parts() if value.dtype.is_complex else value.view).shape
                slots += [None, *shape, *[None] * len(shape)]
            elif value is not None:
                slots += [None, None] if isinstance(value, np.complexfloating) else [value.item()]
        return {slot: number for slot, number in enumerate(slots) if isinstance(number, int)}

    def check_writes(self, written: Sequence[bool], written_names: Set[str]) -> None:
        """Refuses a launch whose result would depend on the order of its threads. `written` follows `arrays`."""
        for argument in (array for array, is_written in zip(self.arrays, written, strict=True) if is_written):
            subject = f"kernel {self.kernel} writes {argument.name}, which"
            if argument.view.overlaps_itself():
                raise ValueError(
                    f"{subject} holds some elements more than once, as a broadcast array does; pass a copy"
                )
            for other in self.arrays:
                if other is not argument and other.memory is argument.memory and other.view.overlaps(argument.view):
                    raise ValueError(f"{subject} overlaps {other.name} without being the same array; copy one of them")
        if refused := self._read_only & written_names:
            name = min(refused)
            producer = producer_of(type(wrapper := self._wrappers.get(name)))
            reason = producer.why_read_only(wrapper) if producer else READ_ONLY
            raise ValueError(f"kernel {self.kernel} writes {name}, which {reason}")

    def mark_written(self, written_names: Set[str]) -> None:
        for name, wrapper in self._wrappers.items():
            if name not in written_names:
                continue
            if producer := producer_of(type(wrapper)):
                producer.mark_written(wrapper)
            else:
                wrapper.__kernelpy_array__(True)


def unwrap_all(kernel: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor or foreign array replaced by the array behind it."""
    values = []
    for parameter, value in zip(parameters, given, strict=True):
        try:
            values.append(unwrapped(value))
        except BufferError as error:
            raise type(error)(f"argument {parameter.name} of kernel {kernel}: {error}") from None
    return values


def _is_read_only(value: object) -> bool:
    if isinstance(value, Array):
        return not value.writeable
    return isinstance(value, np.ndarray) and not value.flags.writeable


def _is_double(parameter: Parameter, value: Any) -> bool:
    if isinstance(value, Array | np.ndarray | np.generic):
        return (value.dtype.kind, value.dtype.itemsize) in (("f", 8), ("c", 16)) and not isinstance(parameter, Gradient)
    return isinstance(parameter.annotation, DType) and parameter.annotation.real is f64


def _as_scalar(value: Any, dtype: DType) -> np.generic:
    if isinstance(value, np.generic):
        return value
    if dtype.is_complex:
        parts = (_as_scalar(part, dtype.real).item() for part in (value.real, value.imag))
        return cast(np.generic, dtype(complex(*parts)))
    passed = fixed(dtype)
    if not passed.is_float and not passed.min <= value <= passed.max:
        raise OverflowError(f"{value} is out of range for {passed}")
    scalar: np.generic = passed(float(value) if passed.is_float else int(value))
    if (math.isinf(scalar.item()) and not math.isinf(value)) or (passed is f32 and value and not scalar):
        raise OverflowError(f"{value} is out of range for {passed}; pass np.float64({value}) to compute in f64")
    return np.float64(value) if dtype is python_float else scalar  # the kernel may want all of its digits


def _allows(annotation: object, actual: ArrayAnnotation) -> bool:
    return (
        isinstance(annotation, ArrayAnnotation)
        and (annotation.dtype is None or annotation.dtype is actual.dtype)
        and annotation.ndim in (None, actual.ndim)
    )


def _show(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def _hint_for(unusable: object) -> str:
    if hasattr(unusable, "nnz"):  # np.asarray would give one object
        return "; pass the arrays of a sparse matrix, such as .indptr, .indices and .data"
    return "; convert it with np.asarray" if isinstance(unusable, list) or hasattr(unusable, "shape") else _CONST_HINT
