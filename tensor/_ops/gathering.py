"""Reads and writes the elements that index tensors pick. Gathering and adding back are each other's gradients."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import index_dtype, working_dtype
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._core.views import assign
from tensor._core.windows import broadcast_shapes
from tensor._ops import picking as kernels
from tensor._ops.creation import zeros
from tensor._ops.elementwise import where
from tensor._ops.mapping import cast, copy
from tensor._ops.picking import Picking, grid_over
from tensor._ops.shaping import broadcast_to, reshape

Indices = tuple[Tensor, ...]

_FEW_TERMS = 4096  # a sum of more, in one f32, would lose digits


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The elements at these positions along an axis, which gives way to those of `indices`."""
    _require_indices("take", x, indices)
    if axis is None and x.ndim != 1:
        raise ValueError(f"take needs an axis for a tensor of shape {x.shape}")
    along = normalize_axis_index(axis or 0, x.ndim)
    return gather(x, (indices,), Picking.of(x.shape, (along,), along, indices.shape))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """From each line along an axis, the elements at the positions in that line of `indices`. Other axes broadcast."""
    _require_indices("take_along_axis", x, indices)
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis needs as many axes in the indices {indices.shape} as in x {x.shape}")
    along = normalize_axis_index(axis, x.ndim)
    others = broadcast_shapes(*((*each.shape[:along], *each.shape[along + 1 :]) for each in (x, indices)))
    x, indices = (broadcast_to(each, (*others[:along], each.shape[along], *others[along:])) for each in (x, indices))
    return gather(x, (indices,), Picking.of(x.shape, (along,), along, (indices.shape[along],)))


def _require_indices(name: str, x: Tensor, indices: Tensor) -> None:
    require_tensors(name, x, indices)
    if not indices.dtype.is_integer:
        raise TypeError(f"{name} takes integers as indices, not {indices.dtype}")


def gather(x: Tensor, indices: Indices, picking: Picking) -> Tensor:
    out = kp.empty(picking.picked_shape, x.dtype, x.device)
    kernels.gather[grid_over(out.shape)](out, x._array(), picking.route, *_arrays(indices))
    return tape.derive(Tensor(stored(out)), (x, added_back, indices, picking))


def added_back(values: Tensor, indices: Indices, picking: Picking) -> Tensor:
    """Zeros, with `values` added where they would be gathered from."""
    device, are_many = values.device, math.prod(picking.lengths) > _FEW_TERMS
    is_serial = not device.capabilities.fast_atomics and device.supports(kp.f64)
    sums = kp.zeros(picking.shape, kp.f64 if is_serial and are_many else working_dtype(values.dtype), device)
    picked, grid, rest = values._array(), grid_over(picking.picked_shape), (picking.route, *_arrays(indices))
    if is_serial:
        kernels.add_in_order[grid_over(picking.kept_shape)](picked, sums, *rest)
    elif are_many:  # a derived gradient stays accurate without f64
        unread = kp.empty((), values.dtype, values.device).as_strided(picking.shape, (0,) * len(picking.shape))
        kp.vjp(kernels.gather)[grid](picked, unread, *rest, grads={"picked": picked, "tensor": sums})
    else:
        kernels.add_atomically[grid](picked, sums, *rest)
    return cast(tape.derive(Tensor(stored(sums)), (values, gather, indices, picking)), values.dtype)


def scatter(x: Tensor, indices: Indices, picking: Picking, values: Tensor, *, are_distinct: bool) -> None:
    """Writes `values`, which have the dtype of `x` and broadcast. Where an index repeats, the last wins."""
    wins = None if are_distinct or math.prod(picking.lengths) <= 1 else _last_uses(indices, picking)
    if tape.is_tracked(x, x._base, values) and x.dtype.is_float:
        assign(x, _replaced(x, indices, picking, values, wins))
    else:
        _write(x, tuple(_apart(index, x) for index in indices), picking, _apart(values, x), wins)


def _last_uses(indices: Indices, picking: Picking) -> Tensor:
    count, device = math.prod(picking.lengths), indices[0].device
    claims = kp.zeros(picking.indexed_shape, index_dtype(count), device)
    wins = kp.empty(picking.lengths, kp.bool, device)
    kernels.claim[count](claims, *_arrays(indices))
    kernels.judge_claims[count](wins, claims, *_arrays(indices))
    return Tensor(stored(wins))


def _replaced(x: Tensor, indices: Indices, picking: Picking, values: Tensor, wins: Tensor | None) -> Tensor:
    out = copy(x.detach())
    _write(out, indices, picking, values, wins)
    saved = indices, picking, wins
    return tape.derive(out, (x, _gradient_of_kept, *saved), (values, _gradient_of_written, *saved))


def _gradient_of_kept(grad: Tensor, indices: Indices, picking: Picking, wins: Tensor | None) -> Tensor:
    return _replaced(grad, indices, picking, zeros((), dtype=grad.dtype, device=grad.device), wins)


def _gradient_of_written(grad: Tensor, indices: Indices, picking: Picking, wins: Tensor | None) -> Tensor:
    picked = gather(grad, indices, picking)
    return picked if wins is None else where(reshape(wins, wins.shape + (1,) * picking.trailing_axes), picked, 0)


def _write(x: Tensor, indices: Indices, picking: Picking, values: Tensor, wins: Tensor | None) -> None:
    source = broadcast_to(values.detach(), picking.picked_shape)._array()
    guard = True if wins is None else wins._array()
    kernels.scatter[grid_over(source.shape)](source, x, picking.route, guard, *_arrays(indices))


def _apart(operand: Tensor, written: Tensor) -> Tensor:
    """`operand`, or a copy if it may share memory with what is about to be written."""
    one, other = operand._value.memory, written._value.memory
    return copy(operand) if one is other or (one.is_foreign and other.is_foreign) else operand


def _arrays(indices: Indices) -> list[kp.Array]:
    return [index._array() for index in indices]
