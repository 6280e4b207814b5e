"""What a backend is told of a kernel whose source was written by hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.ir.types import DType

Constant = bool | int | float | DType


class RawParameter(NamedTuple):
    name: str
    dtype: DType
    slot: int  # in the argument block; an array that is passed twice has the same one twice
    ndim: int | None = None  # None for a scalar
    storage: int = 0  # an array's position among the storages of a launch
    is_written: bool = False


class RawSource(NamedTuple):
    name: str
    entry: str
    text: str
    parameters: tuple[RawParameter, ...]
    constants: Mapping[str, Constant]
    workgroup: tuple[int, ...]  # x, y and z
    slots: int
    fast_math: bool
    shared_storages: frozenset[int]  # those that more than one array is in

    def count_groups(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        """Along x, y and z, for a grid of whole workgroups."""
        return tuple(length // size for length, size in zip(as_xyz(grid), self.workgroup, strict=True))


def as_xyz(lengths: tuple[int, ...]) -> tuple[int, ...]:
    """The last axis, along which elements are neighbours, is x."""
    return (*reversed(lengths), 1, 1)[:3]
