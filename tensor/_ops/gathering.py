"""Reads and writes the elements that index tensors select. Gather and scatter-add are each other's gradients."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_index

import kernelpy as kp
from kernelpy.interop.traces import call_traced
from tensor._core import tape
from tensor._core.dtypes import index_dtype
from tensor._core.layouts import broadcast_shapes
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops import gather_kernels as kernels
from tensor._ops.complex_numbers import complex, imag, real
from tensor._ops.creation import zeros
from tensor._ops.elementwise import where
from tensor._ops.gather_kernels import GatherSpec, grid_over
from tensor._ops.mapping import cast, copy
from tensor._ops.scattered_sums import scattered_sums
from tensor._ops.shaping import broadcast_to, reshape
from tensor._ops.views import assign

Indices = tuple[Tensor, ...]


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The elements at these positions along an axis, which is replaced by the axes of `indices`."""
    _require_indices("take", x, indices)
    if axis is None and x.ndim != 1:
        raise ValueError(f"take needs an axis for a tensor of shape {x.shape}")
    along = normalize_axis_index(axis or 0, x.ndim)
    return gather(x, (indices,), GatherSpec.of(x.shape, (along,), along, indices.shape))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """From each row along an axis, the elements at the positions in that row of `indices`. Other axes broadcast."""
    _require_indices("take_along_axis", x, indices)
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis needs as many axes in the indices {indices.shape} as in x {x.shape}")
    along = normalize_axis_index(axis, x.ndim)
    others = broadcast_shapes(*((*each.shape[:along], *each.shape[along + 1 :]) for each in (x, indices)))
    x, indices = (broadcast_to(each, (*others[:along], each.shape[along], *others[along:])) for each in (x, indices))
    return gather(x, (indices,), GatherSpec.of(x.shape, (along,), along, (indices.shape[along],)))


def _require_indices(name: str, x: Tensor, indices: Tensor) -> None:
    require_tensors(name, x, indices)
    if not indices.dtype.is_integer:
        raise TypeError(f"{name} takes integers as indices, not {indices.dtype}")


@logged
def gather(x: Tensor, indices: Indices, spec: GatherSpec) -> Tensor:
    out = kp.empty(spec.gathered_shape, x.dtype, x.device)
    kernels.gather[grid_over(out.shape)](out, x._array(), spec.axis_map, *_arrays(indices))
    return tape.derive(Tensor(stored(out)), (x, scatter_add, indices, spec))


def scatter_add(values: Tensor, indices: Indices, spec: GatherSpec) -> Tensor:
    """Zeros, with `values` added where they would be gathered from."""
    if values.dtype.is_complex:
        return complex(scatter_add(real(values), indices, spec), scatter_add(imag(values), indices, spec))
    sums = call_traced(scattered_sums, spec, _arrays((values, *indices)))
    return cast(tape.derive(Tensor(stored(sums)), (values, gather, indices, spec)), values.dtype)


@logged
def scatter(x: Tensor, indices: Indices, spec: GatherSpec, values: Tensor, *, are_unique: bool) -> None:
    """Writes `values`, which have the dtype of `x` and broadcast. Where an index repeats, the last wins."""
    is_last = None if are_unique or math.prod(spec.lengths) <= 1 else _last_uses(indices, spec)
    if tape.is_tracked(x, x._base, values) and x.dtype.is_inexact:
        assign(x, _replaced(x, indices, spec, values, is_last))
    else:
        _write(x, tuple(_unaliased(index, x) for index in indices), spec, _unaliased(values, x), is_last)


def _last_uses(indices: Indices, spec: GatherSpec) -> Tensor:
    count, device = math.prod(spec.lengths), indices[0].device
    last_uses = kp.zeros(spec.indexed_shape, index_dtype(count), device)
    is_last, has_failed = kp.empty(spec.lengths, kp.bool, device), kp.zeros((), kp.bool, device)
    kernels.mark_last_uses[count](last_uses, has_failed, *_arrays(indices))
    kernels.find_last_uses[count](is_last, last_uses, has_failed, *_arrays(indices))
    return Tensor(stored(is_last))


def _replaced(x: Tensor, indices: Indices, spec: GatherSpec, values: Tensor, is_last: Tensor | None) -> Tensor:
    out = copy(x.detach())
    _write(out, indices, spec, values, is_last)
    saved = indices, spec, is_last
    return tape.derive(out, (x, _gradient_of_kept, *saved), (values, _gradient_of_written, *saved))


def _gradient_of_kept(grad: Tensor, indices: Indices, spec: GatherSpec, is_last: Tensor | None) -> Tensor:
    return _replaced(grad, indices, spec, zeros((), dtype=grad.dtype, device=grad.device), is_last)


def _gradient_of_written(grad: Tensor, indices: Indices, spec: GatherSpec, is_last: Tensor | None) -> Tensor:
    gathered = gather(grad, indices, spec)
    return (
        gathered if is_last is None else where(reshape(is_last, is_last.shape + (1,) * spec.trailing_axes), gathered, 0)
    )


def _write(x: Tensor, indices: Indices, spec: GatherSpec, values: Tensor, is_last: Tensor | None) -> None:
    source = broadcast_to(values.detach(), spec.gathered_shape)._array()
    guard = True if is_last is None else is_last._array()
    kernels.scatter[grid_over(source.shape)](source, x, spec.axis_map, guard, *_arrays(indices))


def _unaliased(operand: Tensor, written: Tensor) -> Tensor:
    """`operand`, or a copy if it may share memory with what is about to be written."""
    one, other = operand._value.memory, written._value.memory
    return copy(operand) if one is other or (one.is_foreign and other.is_foreign) else operand


def _arrays(indices: Indices) -> list[kp.Array]:
    return [index._array() for index in indices]
