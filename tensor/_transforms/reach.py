"""Finds the Python state that a function may read, from the names in its code."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import kernelpy as kp
from tensor import nn
from tensor._core.recording import items_of
from tensor._core.tensor import Tensor
from tensor._ops.quantized import QuantizedTensor

Read = Callable[[], object]
Reading = tuple[str, Read, object]  # a name, how to read it, and what it was

UNBOUND = object()
_MOST_SEARCHED = 1000
_NOT_THE_USERS = {"tensor", "kernelpy", *sys.stdlib_module_names}


class State(NamedTuple):
    variables: list[Reading]
    attributes: list[Reading]
    holders: list[object]  # whose own attributes may be read


def state_of(f: object, arguments: Sequence[object]) -> State:
    """What a call may read, in the code of `f` and in that of the methods that it names."""
    functions, owners = _functions_of(f), [getattr(f, "__self__", f), *arguments]
    own = _variables_in(functions)
    methods = _methods_named_by(functions, [*owners, *_values(own)])
    further = _variables_in(methods)
    # What a method reads from `self` is left out: `watch` guards the attributes of a module in less time.
    named = _attributes_named_by(functions, [*owners, *_values(own)]) + _attributes_named_by(methods, _values(further))
    return State(own + further, named, [*owners, *_values(own + further)])


def _variables_in(functions: Sequence[FunctionType]) -> list[Reading]:
    """The globals and closure variables that they name."""
    return [each for function in functions for name, read in _reads(function) for each in _readings(name, read)]


def _values(readings: Sequence[Reading]) -> list[object]:
    return [value for _, _, value in readings]


def _attributes_named_by(functions: Sequence[FunctionType], holders: Sequence[object]) -> list[Reading]:
    """What the names in their code lead to from `holders`, at any depth, as in `config.model.scale`."""
    names = {name for function in functions for name in _all_names(function.__code__)}
    found: list[Reading] = []
    queue, seen = list(holders), set()
    for holder in itertools.islice(queue, _MOST_SEARCHED):
        if id(holder) not in seen and not isinstance(holder, Tensor | kp.Array | kp.Kernel | kp.Device | kp.DType):
            seen.add(id(holder))
            for name in (name for name in names if _is_data(holder, name)):
                found += _readings(name, functools.partial(getattr, holder, name, UNBOUND))
                queue.append(getattr(holder, name, UNBOUND))
    return found


def _methods_named_by(functions: Sequence[FunctionType], roots: Sequence[object]) -> list[FunctionType]:
    """Those of the user's objects within `roots` that they may call, and all that these may call in turn."""
    found, members = list(functions), _members_within(roots)
    pending = [*members.pop("__call__", ()), *members.pop("forward", ())]
    pending += [member for each in functions for name in _all_names(each.__code__) for member in members.pop(name, ())]
    for member in pending:
        for function in _functions_of(member.fget if isinstance(member, property) else member):
            if function not in found:
                found.append(function)
                pending += [each for name in _all_names(function.__code__) for each in members.pop(name, ())]
    return found[len(functions) :]


def _members_within(roots: Sequence[object]) -> dict[str, list[object]]:
    """The members of each class that is neither ours nor Python's, by name."""
    members: dict[str, list[object]] = {}
    layers = [layer for root in roots if isinstance(root, nn.Module) for layer in root.modules()]  # however many
    classes = (item if isinstance(item, type) else type(item) for item in itertools.chain(layers, _within(roots)))
    for base in dict.fromkeys(base for each in classes for base in each.__mro__):
        if str(base.__module__).partition(".")[0] not in _NOT_THE_USERS:
            for name, member in vars(base).items():
                members.setdefault(name, []).append(member)
    return members


def _within(roots: Sequence[object]) -> Iterator[object]:
    """They and the objects that they hold, nearest first."""
    queue, seen = list(roots), set[int]()
    for item in queue:
        yield item
        is_container = isinstance(item, tuple | list | dict)
        if id(item) not in seen and len(seen) < _MOST_SEARCHED and (is_container or has_state(item)):
            seen.add(id(item))
            queue += items_of(item if isinstance(item, tuple | list | dict) else vars(item))[:_MOST_SEARCHED]


def _functions_of(f: object) -> list[FunctionType]:
    """Its own, and the functions of its module that it names."""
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
    held = _within([*arguments, getattr(f, "__self__", f), *_values(_variables_in(_functions_of(f)))])
    nearest = itertools.islice(held, _MOST_SEARCHED)
    return next((item.device for item in nearest if isinstance(item, Tensor | QuantizedTensor | kp.Array)), None)


def has_state(holder: object) -> bool:
    return hasattr(holder, "__dict__") and not isinstance(
        holder, ModuleType | type | FunctionType | kp.Kernel | kp.Device
    )


def plain(f: object) -> object:
    """The function within partials, methods and decorators."""
    if isinstance(f, functools.partial | MethodType | staticmethod | classmethod):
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
