"""Adds up values where indices send them, which is the gradient of a gather. The shapes decide how.

Whole slices are summed by sorting, and rows in a GPU's shared memory. Anything else is added to an array of zeros,
whose dtype is wide enough for the number of terms.
"""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from kernelpy import lib
from tensor._core.dtypes import index_dtype, working_dtype
from tensor._core.values import Shape
from tensor._ops import gather_kernels as kernels
from tensor._ops import row_sums, sorted_sums
from tensor._ops.gather_kernels import GatherSpec, grid_over, source_index, unravelled

_MAX_F32_TERMS = 4096  # a sum of more, in one f32, would lose digits
_MIN_ELEMENTS = 1 << 18  # fewer take less time than extra launches, and leave most of a GPU idle
_SPARSE = 32  # elements of the result for each value
_FEW_TERMS = 1024  # in a row, which each of its blocks can read in no time


def scattered_sums(spec: GatherSpec, values: kp.Array, *indices: kp.Array) -> kp.Array:
    """They have the dtype of `values`, or a wider one."""
    terms, size, working = math.prod(spec.lengths), math.prod(spec.shape), working_dtype(values.dtype)
    wide = kp.f64 if terms > _MAX_F32_TERMS and working is kp.f32 else working
    if min(size, values.size) == 0 or max(size, values.size) < _MIN_ELEMENTS:
        return _added_to_zeros(spec, values, indices, wide)
    if sorted_sums.suits(spec, indices):
        return sorted_sums.add_slices(spec, _reshaped(values, sorted_sums.slices_shape(spec)), indices)
    is_sparse = values.size * _SPARSE <= size
    if is_sparse and wide is values.dtype:  # nothing writes zeros faster than `kp.zeros`
        return _added_to_zeros(spec, values, indices, wide)
    if row_sums.suits(spec, values.device.capabilities, wide) and (terms <= _FEW_TERMS or not is_sparse):
        places = indices[0].as_strided(values.shape, (0,) * (values.ndim - indices[0].ndim) + indices[0].strides)
        return row_sums.add_along_rows(spec, _reshaped(values, (-1, terms)), _reshaped(places, (-1, terms)), wide)
    return _sparse_sums(spec, values, indices) if is_sparse else _added_to_zeros(spec, values, indices, wide)


def _added_to_zeros(spec: GatherSpec, values: kp.Array, indices: tuple[kp.Array, ...], wide: kp.DType) -> kp.Array:
    device, working = values.device, working_dtype(values.dtype)
    grid, rest = grid_over(spec.gathered_shape), (spec.axis_map, *indices)
    if not device.capabilities.fast_atomics and device.supports(kp.f64):
        kernels.add_serially[grid_over(spec.kept_shape)](values, sums := kp.zeros(spec.shape, wide, device), *rest)
    elif wide is working or device.capabilities.adds_doubles:
        kernels.add_atomically[grid](values, sums := kp.zeros(spec.shape, wide, device), *rest)
    else:  # a derived gradient stays accurate without f64
        unread = kp.empty((), values.dtype, device).as_strided(spec.shape, (0,) * len(spec.shape))
        sums = kp.zeros(spec.shape, working, device)
        kp.vjp(kernels.gather)[grid](values, unread, *rest, grads={"gathered": values, "tensor": sums})
    return sums


def _sparse_sums(spec: GatherSpec, values: kp.Array, indices: tuple[kp.Array, ...]) -> kp.Array:
    """Spares a wide copy of a result that is mostly zeros. Each sum goes to the number of one of its own values."""
    count, device, rest = values.size, values.device, (spec.axis_map, *indices)
    owners, chosen = (
        kp.empty(spec.shape, index_dtype(count), device),
        kp.empty(values.shape, index_dtype(count), device),
    )
    _choose_owners[count](values, owners, *rest)
    kernels.gather[grid_over(values.shape)](chosen, owners, *rest)
    del owners
    compact = GatherSpec.of((count,), (0,), 0, values.shape)
    totals, sums = scattered_sums(compact, values, chosen), kp.zeros(spec.shape, values.dtype, device)
    _write_totals[count](sums, totals, chosen, *rest)
    return sums


@kp.kernel
def _choose_owners(values: Any, tensor: Any, axis_map: kp.Const, *indices: Any) -> None:
    here = unravelled(kp.global_id(), values.shape)
    kp.atomic_exchange(tensor, source_index(here, axis_map, indices), tensor.dtype(kp.global_id()))


@kp.kernel
def _write_totals(tensor: Any, totals: Any, chosen: Any, axis_map: kp.Const, *indices: Any) -> None:
    here = unravelled(kp.global_id(), chosen.shape)
    if chosen[here] == kp.global_id():
        tensor[source_index(here, axis_map, indices)] = tensor.dtype(totals[kp.global_id()])


def _reshaped(x: kp.Array, shape: Shape) -> kp.Array:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:  # no view has that shape
        return lib.transpose(x, tuple(range(x.ndim))).reshape(shape)  # type: ignore[no-any-return]
