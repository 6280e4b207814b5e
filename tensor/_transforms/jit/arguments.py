"""The arguments of a step. Each NumPy array among them becomes a tensor, and gets back what the step writes to that."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import chosen_device
from tensor._core.tensor import Tensor
from tensor._transforms import trees

_LEAVES = {Tensor, np.ndarray, int, float}  # the usual ones
_NOT_FOR_TENSORS = "OSUTMm"  # the kinds of objects, strings and times


class Arguments:
    """`device` is that of the tensors or the one asked for. Without either it is None, and arrays go to `usual`."""

    def __init__(
        self, args: tuple[Any, ...], keywords: dict[str, Any], device: kp.Device | None, usual: kp.Device | None
    ) -> None:
        self.args, self.keywords, self.device = args, keywords, device
        self._uploads: dict[int, tuple[np.ndarray[Any, Any], Tensor]] = {}  # by the id of the array
        self._copies: list[tuple[Any, Any, list[Any]]] = []  # a list or a dict, its copy, and what that started with
        leaves: Any = args
        if keywords or not {*map(type, args)} <= _LEAVES:
            trees.flatten((args, keywords), leaves := [])
        has_arrays = False
        for x in leaves:
            if not isinstance(x, Tensor):
                has_arrays |= isinstance(x, np.ndarray)
            elif self.device is None:
                self.device = x.device
            elif device is not None and x.device is not device:
                raise ValueError(f"T.jit was given the device {device}, but an argument is on {x.device}")
        if has_arrays:
            self.args, self.keywords = self._converted((args, keywords), self.device or chosen_device(usual))

    def uploads(self) -> list[Tensor]:
        return [tensor for _, tensor in self._uploads.values()]

    def _converted(self, tree: Any, device: kp.Device) -> Any:
        """Only the containers on the way to an array are copied."""
        if isinstance(tree, np.ndarray) and tree.dtype.kind not in _NOT_FOR_TENSORS:
            if id(tree) not in self._uploads:
                self._uploads[id(tree)] = tree, (tensor := ops.asarray(tree, device=device))
                tensor._value.memory.stands_for_numpy = True
            return self._uploads[id(tree)][1]
        if not isinstance(tree, tuple | list | dict):
            return tree
        items = [self._converted(item, device) for item in trees.items_of(tree)]
        if all(map(operator.is_, items, trees.items_of(tree))):
            return tree
        copy = trees.container(type(tree), tuple(tree) if isinstance(tree, dict) else None, items)
        if not isinstance(tree, tuple):
            self._copies.append((tree, copy, _contents(copy)))
        return copy

    def write_back(self) -> None:
        originals: dict[int, Any] = {}
        for array, tensor in self._uploads.values():
            originals[id(tensor)] = array
            if tensor._value.memory.was_written and (written := tensor.numpy()).tobytes() != array.tobytes():
                if any(other is not array and np.shares_memory(array, other) for other, _ in self._uploads.values()):
                    raise ValueError("a step cannot write a NumPy argument that overlaps another; pass tensors")
                array[...] = written
        for original, copy, before in self._copies:
            originals[id(copy)] = original
            if list(map(id, _contents(copy))) != list(map(id, before)):
                items: Iterable[Any] = [originals.get(id(item), item) for item in trees.items_of(copy)]
                original.clear()
                if isinstance(original, dict):
                    original.update(dict(zip(copy, items, strict=True)))
                else:
                    original.extend(items)


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
