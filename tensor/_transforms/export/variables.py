"""The variables of an exported function: what their tensors are called, and how to put them back as they were.

A bundle names its state by these paths. What is computed never depends on them.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import kernelpy as kp
from tensor._core.tensor import Tensor
from tensor._ops.quantized import QuantizedTensor
from tensor._transforms.jit import Jitted
from tensor.nn import Module
from tensor.optim import Optimizer
from tensor.random import Generator

_MOST_ITEMS = 1000  # of a list or a dict
_MOST_OBJECTS = 2  # of unknown classes, on the way to anything

Named = tuple[str, Any]
_Undo = Callable[[], list[str]]  # it gives the names of what had changed


class Variables:
    def __init__(self, roots: Iterable[Named]) -> None:
        """A function among the roots leads to its variables, by their own names."""
        self._holders: list[Named] = []  # tensors, and whatever names its own
        self._undo: list[_Undo] = []
        self._optimiser_states: list[_Undo] = []
        self._seen: dict[int, object] = {}
        self._globals: dict[str, Any] | None = None
        for name, root in roots:
            self._globals = None
            self._visit(name, root, _MOST_OBJECTS)

    def _visit(self, name: str, item: Any, objects_left: int) -> None:
        if id(item) not in self._seen:
            self._seen[id(item)] = item
            is_unknown = _has_state(item) and not isinstance(item, _KNOWN)
            if objects_left or not is_unknown:
                for inner_name, inner in self._enter(name, item):
                    self._visit(inner_name, inner, objects_left - is_unknown)

    def _enter(self, name: str, item: Any) -> Iterable[Named]:
        """Notes how to restore `item`, and gives what it leads to."""
        if isinstance(item, Tensor | Module | Optimizer | Generator):
            self._holders.append((name, item))
        if isinstance(item, Generator):
            self._undo.append(_restorer(item._starts, None))
        if isinstance(item, QuantizedTensor):
            return [(name, item.data)]
        if isinstance(item, Jitted):
            return [(name, item._f)]
        if isinstance(item, MethodType):
            return [(name, item.__self__), (name, item.__func__)]
        if isinstance(item, functools.partial):
            return [(name, item.func), *item.keywords.items(), *_within(name, enumerate(item.args))]
        if isinstance(item, FunctionType):
            return self._variables(item)
        if isinstance(item, Optimizer):
            self._undo += [_restorer(vars(each), None) for each in (item, *item.param_groups)]
            self._undo += [_restorer(vars(group.settings), name) for group in item.param_groups]
            self._optimiser_states.append(_restorer(item.state, None))
            return []
        if isinstance(item, list | dict):
            self._undo.append(_restorer(item, name))
        if isinstance(item, tuple | list | dict):
            items = item.items() if isinstance(item, dict) else enumerate(item)
            return _within(name, itertools.islice(items, _MOST_ITEMS))
        if _has_state(item) and isinstance(vars(item), dict) and not isinstance(item, Tensor | Generator):
            self._undo.append(_restorer(vars(item), name))
            return _within(name, vars(item).items())
        return []

    def _variables(self, function: Any) -> list[Named]:
        """Globals are followed within the module of the first function alone."""
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            return [("", function)]
        if function.__globals__.get("__name__", "").partition(".")[0] in ("tensor", "kernelpy"):
            return []
        self._globals = scope = self._globals or function.__globals__
        found = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found.append((name, value := _contents(cell)))
            self._undo.append(functools.partial(_refill, name, cell, value))
        if function.__globals__ is scope:
            named = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
            self._undo.append(functools.partial(_rebind, scope, named))
            found += named.items()
        return found

    def restore(self, *, keep_optimiser_states: bool = False) -> list[str]:
        """Gives the names of what had changed.

        An optimiser makes its state when it first steps, and the functions of one bundle must share that.
        """
        return [name for undo in self._undo + self._optimiser_states * (not keep_optimiser_states) for name in undo()]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, holder in self._holders:
            yield from _within(name, _tensors_of(holder)) if not isinstance(holder, Tensor) else [(name, holder)]


_KNOWN = Tensor, Module, Optimizer, Generator, Jitted, MethodType, functools.partial, list, dict, tuple


def _tensors_of(holder: Module | Optimizer | Generator) -> Iterator[Named]:
    if isinstance(holder, Module):
        yield from (*holder.named_parameters(), *holder.named_buffers())
    elif isinstance(holder, Generator):
        yield from (("state", state) for state in holder._states.values())
    else:
        for number, group in enumerate(holder.param_groups):
            name = "lr" if len(holder.param_groups) == 1 else f"param_groups.{number}.lr"
            yield from ((name, rate) for rate in group._rates.values())
        for number, param in enumerate(holder._params()):
            yield from _within(f"state.{number}", holder.state.get(param, {}).items())


def _within(prefix: str, items: Iterable[tuple[Any, Any]]) -> list[Named]:
    plain_keys = ((key, item) for key, item in items if isinstance(key, str | int))
    return [(f"{prefix}.{key}" if prefix else str(key), item) for key, item in plain_keys]


def _has_state(holder: object) -> bool:
    is_code = isinstance(holder, ModuleType | type | FunctionType | kp.Kernel | kp.Device)
    return hasattr(holder, "__dict__") and not is_code


def _global_names(code: CodeType) -> list[str]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return own + [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]


def _contents(cell: CellType) -> object:
    return None if cell == CellType() else cell.cell_contents


def _restorer(container: list[Any] | dict[Any, Any], name: str | None) -> _Undo:
    """Without a name, a change is no sign that a second call would differ. Nor is a switch to training, or from it."""
    before: Any = dict(container) if isinstance(container, dict) else list(container)

    def restore() -> list[str]:
        then, now = (dict(x) if isinstance(x, Mapping) else dict(enumerate(x)) for x in (before, container))
        changed = [key for key in then | now if key not in then or key not in now or not _is_same(then[key], now[key])]
        if changed:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        return [name or str(key) for key in changed if name is not None and key != "training"]

    return restore


def _rebind(scope: dict[str, Any], before: Mapping[str, Any]) -> list[str]:
    changed = [name for name, value in before.items() if not _is_same(scope.get(name), value)]
    scope.update(before)
    return changed


def _refill(name: str, cell: CellType, value: object) -> list[str]:
    if _is_same(_contents(cell), value):
        return []
    cell.cell_contents = value
    return [name]


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
