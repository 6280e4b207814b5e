"""Sorts, and the sets that are found by sorting."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor._core import tape
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.complex_numbers import imag, real
from tensor._ops.creation import empty_like, full, ones
from tensor._ops.gather_kernels import GatherSpec
from tensor._ops.gathering import scatter, scatter_add, take, take_along_axis
from tensor._ops.joining import concat
from tensor._ops.scans import cumulative_sum, diff
from tensor._ops.searching import true_positions
from tensor._ops.shaping import reshape


@logged
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort each row along an axis. Equals always keep their order, and NaN is the greatest."""
    require_tensors("argsort", x)
    along = normalize_axis_index(axis, x.ndim)
    return Tensor(stored(call_traced(_ordered, (lib.argsort, along, bool(descending)), [x._array()])))


@logged
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in the order of `argsort`."""
    require_tensors("sort", x)
    along = normalize_axis_index(axis, x.ndim)
    if tape.is_tracked(x):
        return take_along_axis(x, argsort(x, axis=along, descending=descending), axis=along)
    return Tensor(stored(call_traced(_ordered, (lib.sort, along, bool(descending)), [x._array()])))


def _ordered(options: tuple[Callable[..., Any], int, bool], x: kp.Array) -> Any:
    function, axis, descending = options
    return function(x, axis, descending=descending)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: Tensor, /, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` greatest or least of each row, and their positions. NaN is the greatest, and ties go to the first.

    They start with the most extreme, unless `sorted` is false, when their order is not specified.
    """
    require_tensors("topk", x)
    return TopK(*_topk(x, operator.index(k), normalize_axis_index(axis, x.ndim), bool(largest), bool(sorted)))


@logged
def _topk(x: Tensor, k: int, axis: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    values, indices = (Tensor(stored(each)) for each in call_traced(_top, (k, axis, largest, sorted), [x._array()]))
    spec = GatherSpec.of(x.shape, (axis,), axis, (k,))
    return tape.derive(values, (x, scatter_add, (indices,), spec)), indices


def _top(options: tuple[int, int, bool, bool], x: kp.Array) -> tuple[kp.Array, ...]:
    k, axis, largest, sorted = options
    return tuple(lib.topk(x, k, axis, largest=largest, sorted=sorted))


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, ascending. Each NaN is distinct, and the zeros are not. It reads their number back."""
    return _Runs("unique_values", x).values()


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    runs = _Runs("unique_counts", x)
    return UniqueCounts(runs.values(), runs.lengths())


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """`unique_values`, and the position among them of each element."""
    runs = _Runs("unique_inverse", x)
    return UniqueInverse(runs.values(), runs.of_each_element())


def unique_all(x: Tensor, /) -> UniqueAll:
    """`unique_values`, where each first occurs in the flattened tensor, `unique_inverse`, and the counts."""
    runs = _Runs("unique_all", x)
    return UniqueAll(runs.values(), take(runs.order, runs.starts), runs.of_each_element(), runs.lengths())


def _by_parts(x: Tensor) -> Tensor:
    """The positions that sort complex numbers by their real parts, and then by their imaginary parts."""
    order = argsort(imag(x))
    return take(order, argsort(take(real(x), order)))


class _Runs:
    """The runs of equal elements in a tensor that is flattened and sorted."""

    def __init__(self, name: str, x: Tensor) -> None:
        device, flat = require_tensors(name, x), reshape(x, -1)
        self.shape, self.order = x.shape, _by_parts(flat) if x.dtype.is_complex else argsort(flat)
        self.ordered = ordered = take(flat, self.order)
        self.is_start = concat([ones(min(1, x.size), dtype=kp.bool, device=device), ordered[1:] != ordered[:-1]])
        (self.starts,) = true_positions(name, self.is_start)

    def values(self) -> Tensor:
        return take(self.ordered, self.starts)

    def lengths(self) -> Tensor:
        return diff(self.starts, append=full(1, self.order.size, dtype=self.starts.dtype, device=self.starts.device))

    def of_each_element(self) -> Tensor:
        out, spec = empty_like(self.order), GatherSpec.of(self.order.shape, (0,), 0, self.order.shape)
        scatter(out, (self.order,), spec, cumulative_sum(self.is_start) - 1, are_unique=True)
        return reshape(out, self.shape)
