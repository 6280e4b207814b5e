"""Dataclasses as structs. A kernel holds the fields in a tuple, whose class knows the one that it stands for."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType
from typing import Any, ClassVar, Self

from kernelpy.errors import CompileError
from kernelpy.lang.tracer import current

_FIXED = "__getattribute__ __getitem__ __iter__ __len__ __bool__ __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"


class Fields(tuple[Any, ...]):
    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]
    _declared: ClassVar[type]

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Self:
        return tuple.__new__(cls, items)


def is_dataclass(kind: object) -> bool:
    """One of the user's. Ours, such as `DType`, mean something else."""
    is_one = isinstance(kind, type) and hasattr(kind, "__dataclass_fields__")
    return is_one and not kind.__module__.startswith("kernelpy.")


def class_of(value: object) -> type:
    """The class that the user wrote."""
    return value._declared if isinstance(value, Fields) else type(value)


@lru_cache(1024)
def struct_for(kind: Any) -> type[Fields]:
    for name in _FIXED.split():
        if _is_written_out(getattr(kind, name, None)):
            raise CompileError(
                f"{kind.__name__} defines {name}, which a kernel would not call",
                "Give the method another name. A struct may define arithmetic operators, methods and properties.",
            )
    names = tuple(field.name for field in dataclasses.fields(kind))
    members = {name: property(operator.itemgetter(at)) for at, name in enumerate(names)}
    return type(kind.__name__, (Fields,), {"__slots__": (), "_fields": names, "_declared": kind, **members})


def rebuilt(kind: Any, values: Iterable[Any]) -> Any:
    """An instance with these fields, for which no code of the class runs."""
    made = object.__new__(kind)
    for field, value in zip(dataclasses.fields(kind), values, strict=True):
        object.__setattr__(made, field.name, value)
    return made


def construct(kind: Any, /, *args: Any, **keywords: Any) -> Fields:
    """`kind(...)` in a kernel."""
    b, fields = current(), dataclasses.fields(kind)
    if _is_written_out(kind.__init__) or hasattr(kind, "__post_init__") or not all(field.init for field in fields):
        reason = f"a kernel cannot make a {kind.__name__}, since that does more than set its fields"
        raise CompileError(reason, "Make it outside the kernel, and pass it.")
    call, given = b.call, inspect.signature(kind).bind(*args, **keywords).arguments

    def default(field: dataclasses.Field[Any]) -> Any:
        return call(field.default_factory, [], {}) if field.default is dataclasses.MISSING else field.default

    return struct_for(kind)._make([given[each.name] if each.name in given else default(each) for each in fields])


def replace(instance: Any, /, **changes: Any) -> Fields:
    """`dataclasses.replace` in a kernel."""
    if not is_dataclass(kind := class_of(instance)):
        raise CompileError("dataclasses.replace() takes an instance of a dataclass", "A NamedTuple has ._replace().")
    names = [name for name in struct_for(kind)._fields if name not in changes]
    read = getattr if isinstance(instance, Fields) else lambda *args: current().guards.observe(getattr, *args)
    return construct(kind, **{name: read(instance, name) for name in names}, **changes)


def member(struct: Fields, name: str) -> Any:
    """What is no field. A property is left for the caller to inline."""
    found = current().guards.observe(getattr, struct._declared, name)
    static = inspect.getattr_static(struct._declared, name)
    # An instance may have its own value, which the launch did not pass. `dataclass` lists each `ClassVar`.
    if not (callable(found) or name in struct._declared.__dataclass_fields__):  # type: ignore[attr-defined]
        raise CompileError(f".{name} of {type(struct).__name__} is no field", "Annotate it, as a field or a ClassVar.")
    return found.__get__(struct) if isinstance(static, FunctionType) else found


def _is_written_out(method: object) -> bool:
    """`dataclass` compiles its own methods from strings."""
    return isinstance(method, FunctionType) and not (
        method.__code__.co_filename == "<string>" and "__create_fn__" in method.__code__.co_qualname
    )
