"""Tells whether the Python state that a recorded step read is still as it was."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
from collections.abc import Callable, Container, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import kernelpy as kp
from tensor._core.recording import Recording
from tensor._core.tensor import Tensor
from tensor._ops.quantized import QuantizedTensor

Read = Callable[[], object]

_UNBOUND = object()
_MOST_SEARCHED = 1000


def variables_of(f: object) -> list[tuple[str, Read, object]]:
    """The globals and closure variables that `f` names, and those of the functions of its module that it names."""
    found, functions = [], [each for each in [plain(f)] if isinstance(each, FunctionType)]
    for function in functions:
        names = [name for name in global_names(function.__code__) if name in function.__globals__]
        reads: dict[str, Read] = {name: functools.partial(function.__globals__.get, name, _UNBOUND) for name in names}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            reads[name] = functools.partial(cell_contents, cell)
        for name, read in reads.items():
            found.append((name, read, value := read()))
            if isinstance(value, list | dict):
                found.append((name, functools.partial(_items, value), _items(value)))
            inner = plain(value)
            if isinstance(inner, FunctionType) and inner.__globals__ is function.__globals__ and inner not in functions:
                functions.append(inner)
    return found


def reachable_device(f: object, arguments: Sequence[object]) -> kp.Device | None:
    """That of the nearest tensor or device array among the arguments, the variables of `f`, and what they hold."""
    queue = [*arguments, getattr(f, "__self__", f), *(value for _, _, value in variables_of(f))]
    for item in itertools.islice(queue, _MOST_SEARCHED):
        if isinstance(item, Tensor | QuantizedTensor | kp.Array):
            return item.device
        if isinstance(item, tuple | list | dict) or has_state(item):
            queue += _items(item if isinstance(item, tuple | list | dict) else vars(item))[:_MOST_SEARCHED]
    return None


class Guards:
    def __init__(self, variables: list[tuple[str, Read, object]], recording: Recording) -> None:
        self._variables = variables
        self._attributes = list(recording.attributes.values())
        self._grads = list(recording.grads_read.items())
        self._memories = list(recording.read)

    def change(self, ignoring: Container[str] = ()) -> str | None:
        """What is no longer as it was, if anything but the attributes in `ignoring`."""
        for name, read, before in self._variables:
            if (now := read()) is not before and not _is_equal(now, before):
                return f"the variable {name} changed"
        for attributes, earlier in self._attributes:
            if len(attributes) != len(earlier) or not all(map(operator.is_, attributes.values(), earlier.values())):
                for name in attributes.keys() | earlier.keys():
                    now, before = attributes.get(name, _UNBOUND), earlier.get(name, _UNBOUND)
                    if name not in ignoring and not _is_equal(now, before):
                        return f"the attribute {name} changed"
        for tensor, grad in self._grads:
            if tensor._grad is not grad:
                return "a .grad was replaced"
        return None if self.are_tensors_alive() else "a tensor that it read was replaced"

    def are_tensors_alive(self) -> bool:
        return all(map(operator.call, self._memories))


def has_state(holder: object) -> bool:
    return hasattr(holder, "__dict__") and not isinstance(
        holder, ModuleType | type | FunctionType | kp.Kernel | kp.Device
    )


def _items(container: Sequence[Any] | dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(container.values() if isinstance(container, dict) else container)


def _is_equal(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))


def plain(f: object) -> object:
    while isinstance(f, functools.partial | MethodType) or (isinstance(f, FunctionType) and hasattr(f, "__wrapped__")):
        f = f.func if isinstance(f, functools.partial) else f.__func__ if isinstance(f, MethodType) else f.__wrapped__
    return f


@functools.lru_cache(1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in global_names(each)]
    return tuple(dict.fromkeys(own + inner))


def cell_contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
