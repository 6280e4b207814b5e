"""Modules that hold others in order, or by name."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from tensor.nn._module import Module


class _Series(Module):
    """Each is an attribute, named by its position unless it has a name."""

    def _add(self, name: str, module: Module) -> None:
        _require_module(self, module)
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


class ModuleDict(Module):
    """A dict of modules, each of which is also an attribute."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())

    def _held(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def __getitem__(self, key: str) -> Any:
        return self._held()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        _require_module(self, module)
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._held())

    def __iter__(self) -> Iterator[str]:
        return iter(self._held())

    def keys(self) -> KeysView[str]:
        return self._held().keys()

    def values(self) -> ValuesView[Any]:
        return self._held().values()

    def items(self) -> ItemsView[str, Any]:
        return self._held().items()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self[key] = module

    def pop(self, key: str) -> Any:
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        for key in self:
            del self[key]


def _require_module(container: Module, module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{type(container).__name__} holds modules, not {type(module).__name__}")
