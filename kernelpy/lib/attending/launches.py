"""Schedules the general kernel of attention, and launches it or its backward kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.attending import one_query
from kernelpy.lib.attending.call import Call, Options, heads_of
from kernelpy.lib.attending.dropout import Dropout
from kernelpy.lib.attending.general import STATISTICS, Plan, attend, merge
from kernelpy.lib.attending.masks import MaskLayout, block_states, unrepeated
from kernelpy.lib.elementwise.broadcasting import broadcast_strides
from kernelpy.lib.elementwise.mapping import map as map_elements
from kernelpy.lib.operands import Operand, Shape, dtype_of, is_contiguous
from kernelpy.lib.products.flash import (
    attend_plainly,
    forward_tile,
    has_room,
    has_tensor_cores,
    is_long,
    padded_dims,
    with_aligned_rows,
)
from kernelpy.lib.products.flash_gradients import backward_tile, plain_gradients
from kernelpy.lib.reducers import unchanged, working_dtype
from kernelpy.lib.schedules import ceil_div

_MAX_DECODED = 16  # queries of each head; more have enough arithmetic to hide their reads of the keys
_MIN_DECODED_KEYS = 2048  # with fewer, the plain kernel's cheaper launch counts for more
_MIN_GPU_SHARE, _MIN_CPU_SHARE = 256, 8192  # of the keys; fewer do not pay for the launch that merges the parts
_FEW_SPLITS, _MAX_SPLITS = 32, 128  # the heights of the tile that merges them
_GPU_CORES = 128  # if the driver does not tell
_NO_DROPOUT, _NO_OPTIONS = Dropout(0, np.uint32(0), 1.0), Options()
_REMEMBERED = 1024


class Schedule(NamedTuple):
    rows: int  # of a tile
    keys: int
    group: int = 1  # how many heads are folded into one matrix
    splits: int = 1  # of the keys
    is_long: bool = False
    sharing: tuple[int, int] | None = None  # as in `Plan`


def forward(call: Call, out: Operand, keeps_statistics: bool = False) -> kp.Array | None:
    """A call without options takes the plain kernel, unless it gains from folding its heads or splitting its keys.

    Only that kernel keeps statistics, and only on tensor cores: elsewhere the backward pass may sum a score in another
    order, and a huge one would then not cancel.
    """
    place, q, k, v, dtype, options = *call[:4], dtype_of(out), call.options or _NO_OPTIONS
    keeps_statistics = keeps_statistics and has_tensor_cores(place, dtype)
    if one_query.suits(call, options):
        one_query.attend(call, options.lengths, _scale(call, options), out)
        return None
    if call.options is None and (q.shape[-2] > _MAX_DECODED or k.shape[-2] < _MIN_DECODED_KEYS):
        return attend_plainly(place, q, k, v, out, call.causal, keeps_statistics)
    if options.mask is not None:
        options = options._replace(mask=unrepeated(options.mask))
    schedule = _cached_schedule(call, options)
    if call.options is None and schedule.group == schedule.splits == 1:
        return attend_plainly(place, q, k, v, out, call.causal, keeps_statistics)
    _attend_with_options(call, options, schedule, out)
    return None


def _attend_with_options(call: Call, options: Options, schedule: Schedule, out: Operand) -> None:
    place, q, k, v, dtype = *call[:4], dtype_of(out)
    if max(schedule.group, schedule.splits) > 1 and not is_contiguous(out):
        _attend_with_options(
            call, options, schedule, dense := kp.empty(out.shape, dtype, place.device)
        )  # which can be reshaped
        map_elements(unchanged, dense, out=out)
        return
    if has_tensor_cores(place, dtype) and q.shape[-2] > _MAX_DECODED:  # decoding reads the keys just once
        q, k, v = with_aligned_rows(place, q, k, v)
    q, out = _folded(q, schedule.group), _folded(out, schedule.group)
    grid, (plan, arguments) = _grid(out, schedule), _arguments(call, options, schedule)
    if schedule.splits == 1:
        attend[dtype.is_half][grid](q, k, v, out, *arguments, device=place.device)
        return
    *leading, width = out.shape
    parts = kp.empty((schedule.splits, *leading, width + STATISTICS), working_dtype(dtype), place.device)
    attend[dtype.is_half][*grid, schedule.splits](q, k, v, parts, *arguments, device=place.device)
    rows, scale = math.prod(leading), 1.0 if plan.scales_first else _scale(call, options)
    shape = _MAX_SPLITS if len(parts) > _FEW_SPLITS else _FEW_SPLITS, plan.value_dim
    merged = out.reshape((rows, width), copy=False)
    merge[rows](parts.reshape(len(parts), rows, -1), merged, scale, *shape, device=place.device)


def backward(
    call: Call,
    out: Operand,
    d_out: Operand,
    names: Sequence[str],
    into: Mapping[str, Operand],
    statistics: Operand | None,
) -> dict[str, Operand]:
    """The gradients of at least the arrays with these names, which are the kernel's."""
    options, heads = call.options or _NO_OPTIONS, heads_of(call.shape)
    groups = {1 if heads_of(x.shape) in (1, heads) else heads // x.shape[-3] for x in (call.k, call.v)}
    others = options.mask, options.window, options.lengths, options.dropout, options.score
    if len(groups) > 1 or (scale := _scale(call, options)) <= 0 or any(x is not None for x in others):
        return _derived_backward(call, options, d_out, names, into)
    return plain_gradients(*call[:4], out, d_out, call.causal, scale, groups.pop(), into, statistics)


def _derived_backward(
    call: Call, options: Options, d_out: Operand, names: Sequence[str], into: Mapping[str, Operand]
) -> dict[str, Operand]:
    if options.mask is not None and "mask" not in names:
        options = options._replace(mask=unrepeated(options.mask))
    place, q, k, v, dtype = *call[:4], dtype_of(d_out)
    if has_tensor_cores(place, dtype):
        q, k, v, d_out = with_aligned_rows(place, q, k, v, d_out)
    q, k, v = (_with_batch(x, call) for x in (q, k, v))
    arrays = {"q": q, "k": k, "v": v, "mask": options.mask}
    arrays |= {f"operands[{number}]": x for number, x in enumerate(options.operands)}
    grads = {name: kp.zeros(arrays[name].shape, working_dtype(dtype_of(arrays[name])), place.device) for name in names}
    if d_out.size and k.shape[-2]:
        rows, keys = backward_tile(place, dtype, q.shape[-2], k.shape[-2], max(padded_dims(q, v)))
        is_light = all(x is None for x in (options.mask, options.dropout, options.score))
        # With 128 keys, their owners fill two warpgroups.
        schedule = Schedule(rows, 128 if rows == 128 and is_light and has_room(place) else keys)
        grid: Shape = _grid(d_out, schedule)
        given = {"out": d_out, **grads}
        if len(call.batch) <= 2:
            q, k, v, d_out = map(_with_four_axes, (q, k, v, d_out))
            given |= {name: _with_four_axes(given[name]) for name in given.keys() & {"q", "k", "v", "out"}}
            schedule = schedule._replace(sharing=(q.shape[1] // k.shape[1], q.shape[1] // v.shape[1]))
            grid = *q.shape[:2], grid[1]
        _, arguments = _arguments(call, options, schedule)
        out = kp.empty(d_out.shape, dtype, place.device)  # only its shape matters, but it may alias no input
        kp.vjp(attend[dtype.is_half])[grid](q, k, v, out, *arguments, grads=given, device=place.device)
    return {name: _cast(gradient, dtype_of(arrays[name]), into.get(name)) for name, gradient in grads.items()}


def _cached_schedule(call: Call, options: Options) -> Schedule:
    mask, lengths = options.mask, options.lengths
    found = _schedules_for(
        (call.place, dtype_of(call.q), call.q.shape, call.k.shape, call.v.shape, call.causal, options.window),
        None if mask is None else (mask.shape, mask.strides),
        None if lengths is None else lengths.shape,
        options.dropout is None,
        options.score is None,
    )
    if not found:
        found.append(_forward_schedule(call, options))
    return found[0]


@lru_cache(_REMEMBERED)
def _schedules_for(*traits: Hashable) -> list[Schedule]:
    """A place for one. The key holds no array, which it would keep alive."""
    return []


def _forward_schedule(call: Call, options: Options) -> Schedule:
    """It may depend only on what `_cached_schedule` has in its key."""
    place, dtype, dim = call.place, dtype_of(call.q), max(padded_dims(call.q, call.v))
    length, keys = call.q.shape[-2], call.k.shape[-2]
    before, after = _limits(call, options)
    seen = keys if before is None or after is None else min(keys, length + before + after)
    group = splits = 1
    if length <= _MAX_DECODED:
        shared, most_rows = _shared_heads(call, options), forward_tile(place, dtype, 64, keys, dim)[0]
        group = next(n for n in range(min(shared, most_rows // length), 0, -1) if shared % n == 0)
    rows, step = forward_tile(place, dtype, group * length, keys, dim)
    if group > 1 and rows < group * length:  # a folded matrix is one tile
        rows, step = forward_tile(place, dtype, 32, keys, dim)
    if has_tensor_cores(place, dtype) and any(x is not None for x in (options.mask, options.dropout, options.score)):
        rows, step = min(rows, 128), 64  # which leaves registers for their work on each score
    if length <= _MAX_DECODED:
        capabilities, tiles = place.capabilities, math.prod(call.batch) // group * ceil_div(group * length, rows)
        cores = capabilities.cores or (_GPU_CORES if capabilities.hides_latency else 1)
        if tiles < cores:  # twice as many threads as cores, so that an uneven share of them costs less
            share = _MIN_GPU_SHARE if capabilities.hides_latency else _MIN_CPU_SHARE
            splits = max(1, min(2 * cores // tiles, seen // share, _MAX_SPLITS))
    return Schedule(rows, step, group, splits, is_long(place, dtype, seen // splits))


def _shared_heads(call: Call, options: Options) -> int:
    """How many neighbouring query heads read the same keys and values, and so can be folded."""
    heads, mask = heads_of(call.q.shape), options.mask
    if options.lengths is not None and heads_of(options.lengths.shape) > 1:
        return 1
    if mask is not None and min(heads_of(mask.shape), mask.shape[-2]) > 1 and not _can_fold(mask):
        return 1
    return 1 if heads == 1 else math.gcd(*(heads // heads_of(x.shape) for x in (call.k, call.v)))


def _can_fold(x: Operand) -> bool:
    """Without a copy."""
    return x.shape[-2] == 1 or x.strides[-3] == x.shape[-2] * x.strides[-2]


def _folded(x: Operand, group: int) -> Operand:
    if group == 1 or heads_of(x.shape) == 1:
        return x
    *outer, heads, rows, columns = x.shape
    x = x if _can_fold(x) else map_elements(unchanged, x, dtype=x.dtype)
    return x.reshape(*outer, heads // group, group * rows, columns)


def _grid(out: Operand, schedule: Schedule) -> tuple[int, int]:
    return math.prod(out.shape[:-2]), ceil_div(out.shape[-2], schedule.rows)


def _arguments(call: Call, options: Options, schedule: Schedule) -> tuple[Plan, tuple[Any, ...]]:
    """The kernel's plan, and all of its arguments after `out`."""
    length, scale, (before, after) = call.q.shape[-2], _scale(call, options), _limits(call, options)
    mask: Any = 0
    states: Any = 0
    layout = None
    if options.mask is not None:
        layout, mask = _mask_layout(options.mask, length, schedule), _folded(options.mask, schedule.group)
        states = block_states(call.place, mask, layout)
    plan = Plan(
        schedule.rows,
        schedule.keys,
        *padded_dims(call.q, call.v),
        limits_before=before is not None,
        limits_after=after is not None,
        mask=layout,
        has_dropout=options.dropout is not None,
        score=options.score,
        scales_first=scale <= 0 or options.score is not None or (layout is not None and dtype_of(mask).is_float),
        is_folded=schedule.group > 1,
        is_split=schedule.splits > 1,
        is_long=schedule.is_long,
        sharing=schedule.sharing,
    )
    plan = _interned(plan) if options.score is None else plan  # the cache would keep a closure's arrays alive
    arrays = mask, states, 0 if options.lengths is None else options.lengths
    numbers = *(options.dropout or _NO_DROPOUT), scale, length, before or 0, after or 0
    return plan, (*arrays, *numbers, plan, *options.operands)


@lru_cache(_REMEMBERED)
def _interned(plan: Plan) -> Plan:
    """A launch recognises the same object at once, but must compare each field of an equal one."""
    return plan


def _mask_layout(mask: Operand, length: int, schedule: Schedule) -> MaskLayout:
    by_head, by_query = schedule.group > 1 and heads_of(mask.shape) > 1, mask.shape[-2] > 1
    row_by = "row" if schedule.group == 1 or length == 1 or by_head == by_query else "head" if by_head else "query"
    return MaskLayout(schedule.rows if by_head or by_query else 1, schedule.keys if mask.shape[-1] > 1 else 1, row_by)


def _scale(call: Call, options: Options) -> float:
    return float(call.q.shape[-1] ** -0.5) if options.scale is None else options.scale


def _limits(call: Call, options: Options) -> tuple[int | None, int | None]:
    """How many keys a query sees before its own, and after it."""
    before, after = options.window or (None, None)
    return (
        None if before is None else min(before, call.k.shape[-2]),
        0 if call.causal else None if after is None else min(after, call.q.shape[-2]),
    )


def _with_batch(x: Operand, call: Call) -> Operand:
    shape = call.gradient_shape(x)
    if shape == x.shape:
        return x
    if isinstance(x, kp.Array):
        return x.as_strided(shape, broadcast_strides(x.shape, x.strides, shape))
    return np.broadcast_to(x, shape)


def _with_four_axes(x: Operand) -> Operand:
    return x[(None,) * (4 - x.ndim)]


def _cast(x: kp.Array, dtype: kp.DType, out: Operand | None) -> Operand:
    return x if x.dtype is dtype and out is None else map_elements(unchanged, x, dtype=dtype, out=out)
