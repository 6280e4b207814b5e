"""Modules that hold others in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tensor.nn._module import Module


class _Series(Module):
    """Each is an attribute, named by its position unless it has a name."""

    def _add(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        setattr(self, name, module)

    def _items(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def append(self, module: Module) -> Self:
        number = len(self)
        while str(number) in vars(self):  # a slice keeps its names
            number += 1
        self._add(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self._items())

    def __setitem__(self, position: int, module: Module) -> None:
        self._add(self._items()[position][0], module)


class ModuleList(_Series):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(modules)

    def __getitem__(self, key: int | slice) -> Any:
        return ModuleList(list(self)[key]) if isinstance(key, slice) else self._items()[key][1]


class Sequential(_Series):
    """Passes its input through each module in turn. It takes the modules, or one dict that names them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if is_named else enumerate(modules):
            self._add(str(name), module)

    def __getitem__(self, key: int | slice) -> Any:
        return Sequential(dict(self._items()[key])) if isinstance(key, slice) else self._items()[key][1]

    def forward(self, x: Any) -> Any:
        for module in [*vars(self).values()]:
            if isinstance(module, Module):
                x = module(x)
        return x
