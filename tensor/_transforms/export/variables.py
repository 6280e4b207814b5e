"""The variables of an exported function: what their tensors are called, and how to put them back as they were.

A bundle names its state by these paths. What is computed never depends on them.

Every change is undone, but only some suggest that a second call would differ: those to a variable, to its own items
and attributes, to an attribute of a module, and to what the code spells out, as in `config.model.scale`. Anything
further in is taken for a cache, such as the one in a logger.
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
_MOST_SEARCHED = 1000  # for a device

Named = tuple[str, Any]
_Undo = Callable[[], list[str]]  # it gives the names of what had changed
_Path = tuple[str, ...] | None  # the attributes that lead to something from a variable; None if more than attributes do


class Variables:
    def __init__(self, roots: Iterable[Named]) -> None:
        """A function among the roots leads to its variables, by their own names."""
        self._holders: list[Named] = []  # tensors, and whatever names its own
        self._undo: list[_Undo] = []
        self._other_bindings: list[_Undo] = []  # the variables of other code, such as a decorator that counts calls
        self._optimiser_states: list[_Undo] = []
        self._seen: dict[int, object] = {}
        self._globals: dict[str, Any] | None = None
        self._paths: dict[int, list[tuple[str, ...]]] = {}  # to each item, by its id
        self._spelled: set[str] = set()  # the names in the code of the functions
        for name, root in roots:
            self._globals = None
            self._visit(name, root, _MOST_OBJECTS, ())

    @staticmethod
    def nearest_device(roots: Iterable[Named]) -> kp.Device | None:
        """That of the tensor or the array that is fewest steps away, whether or not it would have a name."""
        search, queue = Variables(()), list(roots)
        for name, item in queue:
            if isinstance(item, Tensor | kp.Array):
                return item.device
            if id(item) not in search._seen and len(search._seen) < _MOST_SEARCHED:
                inner = list(enumerate(item._params()) if isinstance(item, Optimizer) else search._enter(name, item))
                if inner:
                    search._seen[id(item)] = item
                    queue += [("", each) for _, each in inner]
        return None

    def _visit(self, name: str, item: Any, objects_left: int, path: _Path) -> None:
        if path is not None:
            self._paths.setdefault(id(item), []).append(path)
        if id(item) not in self._seen:
            self._seen[id(item)] = item
            is_unknown = _has_state(item) and not isinstance(item, _KNOWN)
            if objects_left or not is_unknown:
                for inner_name, inner in self._enter(name, item):
                    inner_path = self._path_to(inner_name.rpartition(".")[2], inner, item, path)
                    self._visit(inner_name, inner, objects_left - is_unknown, inner_path)

    def _path_to(self, key: str, inner: Any, item: Any, path: _Path) -> _Path:
        if isinstance(item, Module) and isinstance(inner, list | dict):
            items = inner.values() if isinstance(inner, dict) else inner
            if any(isinstance(each, Module | Tensor) for each in items):
                return ()  # it is a part of the model
        if isinstance(item, FunctionType):
            return () if self._is_own(item) else None
        if isinstance(item, Jitted | MethodType | functools.partial):
            return path
        return None if path is None or isinstance(item, tuple | list | dict) else (*path, key)

    def _is_own(self, function: FunctionType) -> bool:
        """Whether it is an exported function, or one of the same module that such a function names."""
        inner = inspect.unwrap(function)
        is_foreign = isinstance(inner, FunctionType) and inner.__globals__ is not self._globals
        return () in self._paths.get(id(function), ()) and not is_foreign

    def _matters(self, item: Any, key: Any) -> bool:
        """Whether a change to this item or attribute of `item` suggests that a second call would differ."""
        paths = self._paths.get(id(item), [])
        if isinstance(item, list | dict):
            return any(map(self._spelled.issuperset, paths))
        is_spelled = any(self._spelled.issuperset((*path, key)) for path in paths)
        return key != "training" and (isinstance(item, Module) or () in paths or is_spelled)

    def _enter(self, name: str, item: Any) -> Iterable[Named]:
        """Notes how to restore `item`, and gives what it leads to."""
        if isinstance(item, Tensor | Module | Optimizer | Generator):
            self._holders.append((name, item))
        if isinstance(item, Module) and isinstance(forward := inspect.unwrap(type(item).forward), FunctionType):
            self._keep_bindings(forward, are_compared=True, with_globals=True)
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
            self._undo += [_restorer(vars(group.settings), name, lambda key: True) for group in item.param_groups]
            self._optimiser_states.append(_restorer(item.state))
            return []
        if isinstance(item, list | dict):
            self._undo.append(_restorer(item, name, functools.partial(self._matters, item)))
        if isinstance(item, tuple | list | dict):
            items = item.items() if isinstance(item, dict) else enumerate(item)
            return _within(name, itertools.islice(items, _MOST_ITEMS))
        if _has_state(item) and isinstance(vars(item), dict) and not isinstance(item, Tensor | Generator):
            self._undo.append(_restorer(vars(item), name, functools.partial(self._matters, item)))
            return _within(name, vars(item).items())
        return []

    def _variables(self, outer: FunctionType) -> list[Named]:
        """Globals are followed within the module of the first function alone."""
        function = inspect.unwrap(outer)
        if not isinstance(function, FunctionType):
            return [("", function)]
        if not _is_ours(function):
            self._globals = self._globals or function.__globals__
        if is_own := self._is_own(outer):
            self._spelled.update(_all_names(function.__code__))
        return self._keep_bindings(function, are_compared=is_own, with_globals=function.__globals__ is self._globals)

    def _keep_bindings(self, function: FunctionType, *, are_compared: bool, with_globals: bool) -> list[Named]:
        """Notes how to restore its variables, and gives them."""
        if _is_ours(function):
            return []
        found, scope = [], function.__globals__
        undo: list[_Undo] = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            found.append((name, value := _contents(cell)))
            undo.append(functools.partial(_refill, name, cell, value))
        if with_globals:
            named = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
            undo.append(functools.partial(_rebind, scope, named))
            found += named.items()
        (self._undo if are_compared else self._other_bindings).extend(undo)
        return found

    def restore(self, *, keep_optimiser_states: bool = False) -> list[str]:
        """Gives the names of what had changed.

        An optimiser makes its state when it first steps, and the functions of one bundle must share that.
        """
        changed = [name for undo in self._undo for name in undo()]
        for undo in self._other_bindings + self._optimiser_states * (not keep_optimiser_states):
            undo()
        return changed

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


def _is_ours(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in ("tensor", "kernelpy")


def _all_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_all_names(each) for each in code.co_consts if isinstance(each, CodeType)))


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> list[str]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return own + [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]


def _contents(cell: CellType) -> object:
    return None if cell == CellType() else cell.cell_contents


def _restorer(
    container: list[Any] | dict[Any, Any], name: str = "", matters: Callable[[Any], bool] = lambda key: False
) -> _Undo:
    before: Any = dict(container) if isinstance(container, dict) else list(container)

    def restore() -> list[str]:
        then, now = (dict(x) if isinstance(x, Mapping) else dict(enumerate(x)) for x in (before, container))
        changed = [key for key in then | now if key not in then or key not in now or not _is_same(then[key], now[key])]
        if changed:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        return [name or str(key) for key in changed if matters(key)]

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
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | complex | str) and repr(a) == repr(b))
