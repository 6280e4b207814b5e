"""Flash attention: a running softmax over tiles of keys, in memory that is linear in the length."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.operands import DeviceOption, Operand, Place, dtype_of
from kernelpy.lib.products.matrices import Geometry, batch_of, entry, fitting, has_awkward_rows, realigned
from kernelpy.lib.teams import ceil_div

_MAX_DIM = 256


def attention(q: Any, k: Any, v: Any, causal: bool = False, *, device: DeviceOption = None) -> Any:
    """`softmax(q @ k.T / sqrt(dim)) @ v` for arrays of shape `(..., length, dim)`, whose leading axes broadcast.

    The causal mask lets the last query see the last key. A query that sees no key gives NaN.
    """
    place = Place.of(device, q, k, v)
    q, k, v = map(place.take, (q, k, v))
    dtype, batch = check_operands("attention", q, k, v)
    (length, dim), value_dim = q.shape[-2:], v.shape[-1]
    out = place.empty((*batch, length, value_dim), dtype)
    if out.size:
        dims = padded_dims(q, v)
        if has_tensor_cores(place, dtype):
            q, k, v = with_aligned_rows(place, q, k, v)
            queries = 64 if length <= 64 else 192 if length > 1024 and max(dims) <= 64 else 128
            keys = 128 if max(dims) <= 128 else 64
        elif place.is_cpu:
            # The keys and values are read where they lie: by up to six rows, or by a vector with a lane for each query.
            queries = fitting(length, (1, 6) if dtype is kp.f64 and length <= 24 else (1, 6, 16, 32, 64))
            keys = fitting(k.shape[-2], (64, 128, 256) if queries <= 6 else (32, 64))
        else:
            queries, keys = 64 if length > 16 and max(dims) <= 128 else 16, 64
        plan = bool(causal), queries, keys, *dims
        launch = _attend_roughly if dtype.is_half else _attend
        launch[math.prod(batch), ceil_div(length, queries)](q, k, v, out, dim**-0.5, plan, device=place.device)
    return place.give(out)


def check_operands(name: str, q: Operand, k: Operand, v: Operand) -> tuple[kp.DType, tuple[int, ...]]:
    """Returns their dtype and their batch."""
    dtype = dtype_of(q)
    if not dtype.is_float or any(dtype_of(x) is not dtype for x in (k, v)):
        raise TypeError(f"{name} takes floats of one dtype, but got {dtype}, {dtype_of(k)} and {dtype_of(v)}")
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{name} cannot combine q, k and v of the shapes {q.shape}, {k.shape} and {v.shape}")
    if not 0 < q.shape[-1] <= _MAX_DIM or v.shape[-1] > _MAX_DIM:
        raise ValueError(f"{name} takes a dim from 1 to {_MAX_DIM}, but q has {q.shape[-1]} and v has {v.shape[-1]}")
    return dtype, batch_of(name, q.shape, k.shape, v.shape)


def padded_dims(q: Operand, v: Operand) -> tuple[int, int]:
    """The widths of their tiles."""
    return ceil_div(q.shape[-1], 32) * 32, max(1, ceil_div(v.shape[-1], 32)) * 32


def has_tensor_cores(place: Place, dtype: kp.DType) -> bool:
    return place.is_cuda and dtype.is_half


def with_aligned_rows(place: Place, *arrays: Operand) -> list[Operand]:
    return realigned(place, arrays, [has_awkward_rows(Geometry(x.shape, x.strides), dtype_of(x)) for x in arrays])


def weigh(scores: Any, top: Any, origin: tuple[Any, Any], ahead: Any, length: Any, scale: Any) -> tuple[Any, Any, Any]:
    """In a kernel: one step of the running softmax, over the scores of a tile of queries and some of `length` keys.

    Returns the highest score so far, the chances relative to that, and the factor that rescales earlier chances.
    """
    (first, start), (queries, keys) = origin, scores.shape
    if start + keys > min(first + ahead + 1, length):
        last = min(tile.rows(queries) + (first + ahead), length - 1) - start
        scores = kp.where(tile.columns(keys) <= last, scores, -math.inf)
    new_top = max(top, tile.max(scores, axis=1))
    # The subtraction comes first, or a huge score would be left with the rounding error of its product.
    level = kp.where(new_top == -math.inf, 0, new_top)
    return new_top, kp.exp2((scores - level) * scale), kp.exp2((top - level) * scale)


def _attend_to_keys(q: Any, k: Any, v: Any, out: Any, scale: float, plan: Const) -> None:
    is_causal, queries, keys, dim, value_dim = plan
    batch, number = out.shape[:-2], kp.global_id(0)
    q, k, v, out = (entry(x, batch, number) for x in (q, k, v, out))
    # The longest go first, so that none is left to the end. A ragged tile, whose padding is wasted, is the shortest.
    first = (max(len(q), queries) if is_causal else kp.grid_size(1) * queries) - (kp.global_id(1) + 1) * queries
    ahead = len(k) - len(q) if is_causal else len(k)  # how far past its own place a query sees
    wide, scale = working_dtype(q.dtype), scale * math.log2(math.e)

    query = tile.load(q, (first, 0), (queries, dim))
    top, weight = tile.full((queries, 1), -math.inf, wide), tile.zeros((queries, 1), wide)
    total = tile.zeros((queries, value_dim), wide)
    for start in range(0, min(first + queries + ahead, len(k)) if is_causal else len(k), keys):
        scores = query @ tile.load(k, (start, 0), (keys, dim)).T
        top, chances, shrink = weigh(scores, top, (first, start), ahead, len(k), scale)
        weight = weight * shrink + tile.sum(chances, axis=1)
        total = total * shrink + chances.astype(v.dtype) @ tile.load(v, (start, 0), (keys, value_dim))
    tile.store(out, (first, 0), kp.where(weight > 0, total * (1 / weight), math.nan))


_attend = kp.kernel(_attend_to_keys)
_attend_roughly = kp.kernel(_attend_to_keys, fast_math=True)
