"""The ops that a step has been seen to call, as a tree in which each path from the root is one sequence of them.

Tensors are numbered in the order in which a sequence meets them, whether they come from outside or from an op.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelpy.interop.traces import Descriptor
from tensor._core.modes import Setting, without_autocast
from tensor._core.tensor import Tensor


class Slot(NamedTuple):
    """Stands for a tensor. The descriptor is given where an op's result is a new one."""

    number: int
    like: Descriptor | None = None


class NumberSlot(NamedTuple):
    number: int


class Entry:
    """One call of an op, after those of its ancestors."""

    def __init__(self, parent: Entry | None = None) -> None:
        self.parent = parent
        self.children: dict[Hashable, Entry] = {}
        self.function: Callable[..., Any] = tuple
        self.arguments: Any = ()  # the positional ones and the items of the named ones, with slots in them
        self.result: Any = None  # likewise
        self.modes: tuple[Any, ...] = ()
        self.guards: Sequence[Any] = ()
        self.can_wait = True
        self.depth: int = parent.depth + 1 if parent else 0
        self.draws: bool = parent is not None and parent.draws  # whether the sequence draws random numbers
        self.inputs = self.numbers = 0  # how many the sequence has met

    def sequence(self) -> list[Entry]:
        entries, entry = [], self
        while entry.parent is not None:
            entries.append(entry)
            entry = entry.parent
        return entries[::-1]


def run(
    last: Entry,
    tensors: dict[int, Tensor],
    numbers: Sequence[Any],
    kept: Collection[int],
    made: Callable[[int, Tensor], Tensor] = lambda _, tensor: tensor,
) -> None:
    """Calls the ops. `tensors` starts with the inputs, and loses each one after its last use unless it is `kept`."""
    entries = last.sequence()
    used = [[slot.number for slot in _slots((entry.arguments, entry.result))] for entry in entries]
    last_uses = {number: position for position, numbers_used in enumerate(used) for number in numbers_used}
    for position, entry in enumerate(entries):
        _call(entry, tensors, numbers, made)
        for number in used[position]:
            if last_uses[number] == position and number not in kept:
                tensors.pop(number, None)


def _call(entry: Entry, tensors: dict[int, Tensor], numbers: Sequence[Any], made: Callable[..., Tensor]) -> None:
    args, keywords = substituted(entry.arguments, lambda x: (tensors if type(x) is Slot else numbers)[x.number])
    tracks_gradients, fuses, device = entry.modes
    with (
        Setting("tracks_gradients", tracks_gradients),
        Setting("fuses", fuses),
        Setting("device", device),
        without_autocast,
    ):
        result = entry.function(*args, **dict(keywords))
    for slot, tensor in zip(_slots(entry.result), _tensors(result), strict=True):
        if slot.like is None:
            assert tensor is tensors[slot.number], "an op's result depends on more than its log knows"
        else:
            tensors[slot.number] = made(slot.number, tensor)


def substituted(tree: Any, replace: Callable[[Any], Any], kinds: Any = Slot | NumberSlot) -> Any:
    if isinstance(tree, kinds):
        return replace(tree)
    if not isinstance(tree, tuple | list):
        return tree
    items = [substituted(item, replace, kinds) for item in tree]
    return items if type(tree) is list else tuple.__new__(type(tree), items)  # type: ignore[type-var]


def _slots(tree: Any) -> Iterator[Slot]:
    if type(tree) is Slot:
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            yield from _slots(item)


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            yield from _tensors(item)
