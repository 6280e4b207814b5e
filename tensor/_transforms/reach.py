"""Finds the Python state that a function may read, from the names in its code."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import kernelpy as kp
from tensor._core.recording import items_of
from tensor._core.tensor import Tensor
from tensor._ops.quantized import QuantizedTensor

Read = Callable[[], object]
Reading = tuple[str, Read, object]  # a name, how to read it, and what it was

UNBOUND = object()
_MOST_SEARCHED = 1000


def variables_of(f: object) -> list[Reading]:
    """The globals and closure variables that `f` names, and those of the functions of its module that it names."""
    return [each for function in _functions_of(f) for name, read in _reads(function) for each in _readings(name, read)]


def attributes_named_by(f: object, holders: Sequence[object]) -> list[Reading]:
    """What the names in the code of `f` lead to from `holders`, at any depth, as in `config.model.scale`."""
    names = {name for function in _functions_of(f) for name in _all_names(function.__code__)}
    found: list[Reading] = []
    queue, seen = list(holders), set()
    for holder in itertools.islice(queue, _MOST_SEARCHED):
        if id(holder) not in seen and not isinstance(holder, Tensor | kp.Array | kp.Kernel | kp.Device | kp.DType):
            seen.add(id(holder))
            for name in (name for name in names if _is_data(holder, name)):
                found += _readings(name, functools.partial(getattr, holder, name, UNBOUND))
                queue.append(getattr(holder, name, UNBOUND))
    return found


def _functions_of(f: object) -> list[FunctionType]:
    functions = [each for each in [plain(f)] if isinstance(each, FunctionType)]
    for function in functions:
        for inner in (plain(read()) for _, read in _reads(function)):
            if isinstance(inner, FunctionType) and inner.__globals__ is function.__globals__ and inner not in functions:
                functions.append(inner)
    return functions


def _reads(function: FunctionType) -> Iterator[tuple[str, Read]]:
    for name in global_names(function.__code__):
        if name in function.__globals__:
            yield name, functools.partial(function.__globals__.get, name, UNBOUND)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(cell_contents, cell)


def _readings(name: str, read: Read) -> Iterator[Reading]:
    yield name, read, (value := read())
    if isinstance(value, list | dict):
        yield name, functools.partial(items_of, value), items_of(value)


def _is_data(holder: object, name: str) -> bool:
    """Whether it has this attribute, and reading it runs no code."""
    found = inspect.getattr_static(holder, name, UNBOUND)
    return found is not UNBOUND and (isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__"))


def reachable_device(f: object, arguments: Sequence[object]) -> kp.Device | None:
    """That of the nearest tensor or device array among the arguments, the variables of `f`, and what they hold."""
    queue = [*arguments, getattr(f, "__self__", f), *(value for _, _, value in variables_of(f))]
    for item in itertools.islice(queue, _MOST_SEARCHED):
        if isinstance(item, Tensor | QuantizedTensor | kp.Array):
            return item.device
        if isinstance(item, tuple | list | dict) or has_state(item):
            queue += items_of(item if isinstance(item, tuple | list | dict) else vars(item))[:_MOST_SEARCHED]
    return None


def has_state(holder: object) -> bool:
    return hasattr(holder, "__dict__") and not isinstance(
        holder, ModuleType | type | FunctionType | kp.Kernel | kp.Device
    )


def plain(f: object) -> object:
    """The function within partials, methods and decorators."""
    if isinstance(f, functools.partial | MethodType):
        return plain(f.func if isinstance(f, functools.partial) else f.__func__)
    wrapped = getattr(f, "__dict__", {}).get("__wrapped__") if callable(f) else None
    return f if wrapped is None else plain(wrapped)


def _all_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_all_names(each) for each in code.co_consts if isinstance(each, CodeType)))


@functools.lru_cache(1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in global_names(each)]
    return tuple(dict.fromkeys(own + inner))


def cell_contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
