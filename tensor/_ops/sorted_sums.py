"""Adds up the slices that go to each index, without atomics: the gradient of an embedding, or of any gather of slices.

A stable sort of the indices makes each one's slices a *run*. A thread sums one element of a run, and writes it once in
the result's dtype. So there is no temporary of the result's size, and the sums are the same at every launch.

One index may have most of the slices, so a tree over the sorted slices has the sum of each node that lies within a run.
With a fan-out of 4, the run 3:22 is slices 3, 20 and 21, and nodes 1 to 4 of the first level. That bounds a thread's
work, and also its rounding error.
"""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from kernelpy import lib
from tensor._core.dtypes import index_dtype, working_dtype
from tensor._ops.gather_kernels import GatherSpec, unravelled

_FAN_OUT = 16
_MIN_SLICE = 32  # elements, among which the cost of sorting an index is shared


def suits(spec: GatherSpec, indices: tuple[kp.Array, ...]) -> bool:
    return all(index.shape == spec.lengths for index in indices) and slices_shape(spec)[2] >= _MIN_SLICE


def slices_shape(spec: GatherSpec) -> tuple[int, int, int]:
    """The gathered elements, with the indices' axes merged into the middle one."""
    (start, stop, _), shape = spec.axis_map, spec.gathered_shape
    return math.prod(shape[:start]), math.prod(spec.lengths), math.prod(shape[stop:])


def add_slices(spec: GatherSpec, slices: kp.Array, indices: tuple[kp.Array, ...]) -> kp.Array:
    (outer, count, inner), targets, device = slices.shape, math.prod(spec.indexed_shape), slices.device
    sums = kp.empty((outer, targets, inner), slices.dtype, device)
    keys = kp.empty(count, kp.u16 if targets <= 1 << 16 else index_dtype(targets), device)  # a pass sorts each byte
    _number_targets[count](keys, slices.as_strided(spec.indexed_shape, (0,) * len(indices)), *indices)
    order = lib.argsort(keys)
    runs = kp.zeros((targets, 2), order.dtype, device)
    _find_runs[count](runs, keys, order)
    tree = kp.empty((outer, count // (_FAN_OUT - 1) + 1, inner), working_dtype(slices.dtype), device)
    height, level = 0, 0
    while nodes := count // (span := _FAN_OUT ** (height + 1)):
        _sum_nodes[outer, nodes, inner](tree, slices, keys, order, level, span, height == 0)
        height, level = height + 1, level + nodes
    _sum_runs[sums.shape](sums, tree, slices, order, runs, height)
    return _with_axes_of(spec, sums)


def _with_axes_of(spec: GatherSpec, sums: kp.Array) -> kp.Array:
    (start, stop, sources), shape, rank = spec.axis_map, spec.gathered_shape, len(spec.indexed_shape)
    axes = [start + ~axis if axis < 0 else axis if axis < start else axis - stop + start + rank for axis in sources]
    return sums.reshape((*shape[:start], *spec.indexed_shape, *shape[stop:])).transpose(axes)


@kp.kernel
def _number_targets(keys: Any, indexed_axes: Any, *indices: Any) -> None:
    """`indexed_axes` is there for its shape. The gather has reported any bad index, which here does no harm."""
    here, key = unravelled(kp.global_id(), indices[0].shape), 0
    for index, length in zip(indices, indexed_axes.shape):  # noqa: B905
        key = key * length + int(index[here]) % length
    keys[kp.global_id()] = key


@kp.kernel
def _find_runs(runs: Any, keys: Any, order: Any) -> None:
    rank = kp.global_id()
    key = keys[order[rank]]
    if rank == 0 or keys[order[rank - 1]] != key:
        runs[key, 0] = rank
    if rank == len(order) - 1 or keys[order[rank + 1]] != key:
        runs[key, 1] = rank + 1


@kp.kernel(checked=False)
def _sum_nodes(tree: Any, slices: Any, keys: Any, order: Any, level: Any, span: Any, is_lowest: kp.Const) -> None:
    """The tree's levels follow one another, and this one starts at `level`. Each of its nodes has `span` slices."""
    i, node, j = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    if keys[order[node * span]] == keys[order[(node + 1) * span - 1]]:
        total, below = tree.dtype(0), level - len(order) // (span // _FAN_OUT)
        for n in range(_FAN_OUT):
            child = node * _FAN_OUT + n
            total += tree.dtype(slices[i, order[child], j]) if is_lowest else tree[i, below + child, j]
        tree[i, level + node, j] = total


@kp.kernel(checked=False)
def _sum_runs(sums: Any, tree: Any, slices: Any, order: Any, runs: Any, height: Any) -> None:
    i, target, j = kp.global_id(0), kp.global_id(1), kp.global_id(2)
    start, stop = runs[target, 0], runs[target, 1]
    total, start, stop = _sum_ends(lambda rank: tree.dtype(slices[i, order[rank], j]), tree.dtype(0), start, stop)
    level, nodes = order.dtype(0), order.dtype(len(order) // _FAN_OUT)
    for _ in range(height if start < stop else 0):
        total, start, stop = _sum_ends(lambda node: tree[i, level + node, j], total, start, stop)  # noqa: B023
        level, nodes = level + nodes, nodes // _FAN_OUT
    sums[i, target, j] = sums.dtype(total)


def _sum_ends(read: Any, total: Any, start: Any, stop: Any) -> tuple[Any, Any, Any]:
    """Adds the ends of a range that fill no node of the next level. Also gives the range of nodes between them."""
    middle_start = min(start + -start % _FAN_OUT, stop)
    middle_stop = max(stop - stop % _FAN_OUT, middle_start)
    for n in range(start, stop - (middle_stop - middle_start)):
        total += read(n if n < middle_start else n + (middle_stop - middle_start))
    return total, middle_start // _FAN_OUT, middle_stop // _FAN_OUT
