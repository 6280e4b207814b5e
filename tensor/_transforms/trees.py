"""Arguments and results that are nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

_SEQUENCES = tuple, list


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Appends the leaves, and gives the structure that `rebuild` takes."""
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if isinstance(tree, _SEQUENCES):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    leaves.append(tree)
    return None


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, structures = structure
    return container(kind, keys, [rebuild(each, leaves) for each in structures])


def container(kind: Any, keys: tuple[Any, ...] | None, items: list[Any]) -> Any:
    if keys is not None:
        mapping = kind()
        mapping.update(dict(zip(keys, items, strict=True)))
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def items_of(tree: tuple[Any, ...] | list[Any] | dict[Any, Any]) -> Iterable[Any]:
    return tree.values() if isinstance(tree, dict) else tree
