"""The Python objects that a function reaches: what their tensors are called, and how to put them back as they were."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from tensor._core.tensor import Tensor
from tensor._ops.quantized import QuantizedTensor
from tensor._transforms.jit import Jitted
from tensor._transforms.reach import cell_contents, global_names, has_state, plain
from tensor.nn import Module
from tensor.optim import Optimizer
from tensor.random import Generator

_MOST_ITEMS = 1000  # of a list or a dict
_MOST_OBJECTS = 2  # of unknown classes, on the way to anything

Named = tuple[str, Any]


class Surroundings:
    def __init__(self, roots: Iterable[Named]) -> None:
        """A function among the roots leads to its variables, by their own names."""
        self._holders: list[Named] = []  # tensors, and whatever names its own
        self._undo: list[Callable[[], None]] = []
        self._optimiser_states: list[Callable[[], None]] = []
        self._seen: dict[int, object] = {}
        self._globals: dict[str, Any] | None = None
        for name, root in roots:
            self._globals = None
            self._visit(name, root, _MOST_OBJECTS)

    def _visit(self, name: str, item: Any, objects_left: int) -> None:
        if id(item) not in self._seen:
            self._seen[id(item)] = item
            is_unknown = has_state(item) and not isinstance(item, _KNOWN)
            if objects_left or not is_unknown:
                for inner_name, inner in self._enter(name, item):
                    self._visit(inner_name, inner, objects_left - is_unknown)

    def _enter(self, name: str, item: Any) -> Iterable[Named]:
        """Notes how to restore `item`, and gives what it leads to."""
        if isinstance(item, Tensor | Module | Optimizer | Generator):
            self._holders.append((name, item))
        if isinstance(item, Generator):
            self._undo.append(_restorer(item._starts))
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
            self._undo += [_restorer(vars(each)) for each in (item, *item.param_groups)]
            self._undo += [_restorer(vars(group.settings)) for group in item.param_groups]
            self._optimiser_states.append(_restorer(item.state))
            return []
        if isinstance(item, list | dict):
            self._undo.append(_restorer(item))
        if isinstance(item, tuple | list | dict):
            items = item.items() if isinstance(item, dict) else enumerate(item)
            return _within(name, itertools.islice(items, _MOST_ITEMS))
        if has_state(item) and isinstance(vars(item), dict) and not isinstance(item, Tensor | Generator):
            self._undo.append(_restorer(vars(item)))
            return _within(name, vars(item).items())
        return []

    def _variables(self, function: Any) -> list[Named]:
        """Globals are followed within the module of the first function alone."""
        function = plain(function)
        if not isinstance(function, FunctionType):
            return [("", function)]
        self._globals = scope = self._globals or function.__globals__
        found = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found.append((name, value := cell_contents(cell)))
            self._undo.append(functools.partial(_refill, cell, value))
        if function.__globals__ is scope:
            named = {name: scope[name] for name in global_names(function.__code__) if name in scope}
            self._undo.append(functools.partial(scope.update, named))
            found += named.items()
        return found

    def restore(self, *, keep_optimiser_states: bool = False) -> None:
        """An optimiser makes its state when it first steps, and the functions of one bundle must share that."""
        for undo in self._undo + self._optimiser_states * (not keep_optimiser_states):
            undo()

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


def _restorer(container: list[Any] | dict[Any, Any]) -> Callable[[], None]:
    def identities(of: Iterable[Any]) -> list[int]:
        return list(map(id, itertools.chain(of, of.values()) if isinstance(of, Mapping) else of))

    before: Any = dict(container) if isinstance(container, dict) else list(container)

    def restore() -> None:
        if identities(container) != identities(before):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)

    return restore


def _refill(cell: Any, value: object) -> None:
    if cell_contents(cell) is not value:
        cell.cell_contents = value
