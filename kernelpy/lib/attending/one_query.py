"""Attention of one query to a short cache, on a GPU. A tile would have one useful row, and wait for each load in turn.

A workgroup has one head. A few lanes share each key, so the workgroup reads many keys and values at once.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib.attending.call import Call, Options
from kernelpy.lib.attending.general import length_of
from kernelpy.lib.operands import Operand, dtype_of
from kernelpy.lib.products.flash import has_tensor_cores
from kernelpy.lib.products.matrices import matrix_at, shared_matrix_at
from kernelpy.lib.reducers import working_dtype
from kernelpy.lib.schedules import unsigned

_LANES = kp.subgroup_size()
_FEW_THREADS, _MANY_THREADS = 256, 512  # the second if there are more keys than the first
_MAX_HEADS = 128  # in the whole batch; more fill the GPU, and then gain from sharing their keys
_MAX_KEYS, _MAX_KEYS_WITH_TENSOR_CORES = 1024, 512  # beyond these, tiles that split the keys are faster
_DIMS = 32, 64, 128
_WIDTH = 4  # elements of a key, for each lane
_IN_FLIGHT = 4  # keys, for each lane


def suits(call: Call, options: Options) -> bool:
    (length, dim), dtype = call.q.shape[-2:], dtype_of(call.q)
    if length != 1 or not call.place.capabilities.tiles_in_registers or dtype is kp.f64:
        return False
    most_keys = _MAX_KEYS_WITH_TENSOR_CORES if has_tensor_cores(call.place, dtype) else _MAX_KEYS
    is_small = math.prod(call.batch) <= _MAX_HEADS and 0 < call.k.shape[-2] <= most_keys
    is_plain = all(x is None for x in (options.mask, options.window, options.dropout, options.score))
    return is_small and is_plain and dim == call.v.shape[-1] and dim in _DIMS


def attend(call: Call, lengths: Operand | None, scale: float, out: Operand) -> None:
    place, q, k, v = call[:4]
    wanted = _FEW_THREADS if k.shape[-2] <= _FEW_THREADS else _MANY_THREADS
    threads = min(wanted, place.capabilities.workgroup_threads // _LANES * _LANES)
    launch = _kernel(q.shape[-1], threads)[math.prod(call.batch) * threads]
    launch(q, k, v, out, 0 if lengths is None else lengths, scale, device=place.device)


@cache
def _kernel(dim: int, threads: int) -> kp.Kernel:
    lanes = dim // _WIDTH
    slots = threads // lanes  # keys that the workgroup reads side by side

    @kp.kernel(workgroup=threads, checked=False)
    def attend_one(q: Any, k: Any, v: Any, out: Any, lengths: Any, scale: float) -> None:
        batch, number, thread, working = out.shape[:-2], kp.group_id(), kp.local_id(), working_dtype(q.dtype)
        q, out = (matrix_at(x, batch, number) for x in (q, out))
        k, v = (shared_matrix_at(x, batch, number) for x in (k, v))
        count = length_of(matrix_at(lengths, batch, number)[0, 0], len(k)) if lengths.ndim else len(k)
        slot, lane = divmod(thread, lanes)

        def part_of(matrix: Any, row: Any) -> Any:
            return [working(matrix[unsigned(row), lane * _WIDTH + column]) for column in range(_WIDTH)]

        # Each slot has an online softmax of its own. Past the end it repeats the last key, which spares a branch.
        query, top = part_of(q, kp.i32(0)), working(-math.inf)
        sums = [working(0) for _ in range(_WIDTH + 1)]  # of the weighted values, and of the weights
        for start in range(0, count, slots * _IN_FLIGHT):
            keys = [start + each * slots + slot for each in range(_IN_FLIGHT)]
            rows, values = ([part_of(x, min(key, count - 1)) for key in keys] for x in (k, v))
            dots = [sum([x * y for x, y in zip(query, row, strict=True)]) for row in rows]
            scores = [_over_lanes(dot, 1, lanes) * scale for dot in dots]
            earlier, top = top, max(top, *scores)
            correction = _weight(earlier, top)
            sums = [acc * correction for acc in sums]
            for key, score, value in zip(keys, scores, values, strict=True):
                weight = _weight(score, top)
                sums = [kp.where(key < count, acc + weight * x, acc) for acc, x in zip(sums, [*value, 1], strict=True)]
        correction = _weight(top, kp.group_max(top))
        sums = [_over_lanes(acc * correction, lanes, _LANES) for acc in sums]

        partials = kp.shared((threads // _LANES, dim + 1), working)
        if thread % _LANES < lanes:
            for column in kp.unroll(range(_WIDTH)):
                partials[thread // _LANES, lane * _WIDTH + column] = sums[column]
        if thread % _LANES == 0:
            partials[thread // _LANES, dim] = sums[_WIDTH]
        kp.barrier()
        if thread < dim:
            acc, total = (sum([partials[each, at] for each in range(threads // _LANES)]) for at in (thread, dim))
            out[0, thread] = acc / total if count else 0

    return attend_one


def _weight(score: Any, top: Any) -> Any:
    return kp.exp(score - kp.where(top == -math.inf, 0, top))


def _over_lanes(x: Any, first: int, stop: int) -> Any:
    """The sum over the lanes whose numbers differ only in the bits from `first` up to `stop`."""
    for level in kp.unroll(range(first.bit_length() - 1, stop.bit_length() - 1)):
        x += kp.subgroup_shuffle(x, kp.local_id() ^ (1 << level))
    return x
