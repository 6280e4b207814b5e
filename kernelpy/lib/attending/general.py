"""Flash attention with every option. `kp.vjp` derives its backward pass.

For decoding, the query heads that share their keys are *folded*: they become the rows of one matrix, and so of one
tile. The keys may also be *split* among threads. Each then stores a part: for each row, its weighted sum of values,
followed by its highest score and its sum of weights.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import Const, tile
from kernelpy.lib.attending.call import Score
from kernelpy.lib.attending.dropout import is_kept, row_words
from kernelpy.lib.attending.masks import HIDDEN, MaskLayout, masked, state_at
from kernelpy.lib.products.flash import in_parts
from kernelpy.lib.products.matrices import matrix_at, shared_matrix_at
from kernelpy.lib.reducers import working_dtype

STATISTICS = 2  # the columns that a part has after its values


class Plan(NamedTuple):
    rows: int  # of a tile of scores
    keys: int
    dim: int
    value_dim: int
    limits_before: bool  # whether a query sees only so many keys before its own
    limits_after: bool
    mask: MaskLayout | None
    has_dropout: bool
    score: Score | None
    scales_first: bool  # otherwise the scale joins the factor that makes `exp` an `exp2`
    is_folded: bool
    is_split: bool
    is_long: bool  # its sums need a second accumulator
    # For a batch of two axes that the grid also has: how many heads share one of k, and one of v. `kp.vjp` can then
    # prove that threads write distinct elements, which saves it a launch and atomics.
    sharing: tuple[int, int] | None


def _attend(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    mask: Any,
    states: Any,
    lengths: Any,
    seed: Any,
    threshold: Any,
    gain: float,
    scale: float,
    length: int,
    before: int,
    after: int,
    plan: Const,
    *operands: Any,
) -> None:
    """The grid is the batch, the tiles of rows, and the splits. An array that the call lacks is a number."""
    rows, keys, working = plan.rows, plan.keys, working_dtype(q.dtype)
    out = out[kp.global_id(2)] if plan.is_split else out
    batch = out.shape[:-2]
    if plan.sharing is None:
        number, axis = kp.global_id(0), 1
        q, out = (matrix_at(x, batch, number) for x in (q, out))
        k, v = (shared_matrix_at(x, batch, number) for x in (k, v))
    else:
        outer, head, axis = kp.global_id(0), kp.global_id(1), 2
        number, q, out = outer * batch[1] + head, q[outer, head], out[outer, head]
        k, v = k[outer, head // plan.sharing[0]], v[outer, head // plan.sharing[1]]
    if lengths.ndim:
        count = length_of(matrix_at(lengths, batch, number)[0, 0], len(k))
        k, v = k[:count], v[:count]  # so that nothing beyond is read
    if plan.mask is not None:
        mask, states = matrix_at(mask, batch, number), matrix_at(states, batch, number)

    # Rows past the end repeat the last one's position, so that a score function can index by it.
    first = (kp.grid_size(axis) - 1 - kp.global_id(axis)) * rows  # the longest go first, so none is left to the end
    row, group = min(tile.rows(rows) + first, len(q) - 1), len(q) // length if plan.is_folded else 1
    member, query = divmod(row, length) if plan.is_folded else (tile.rows(1), row)
    matrix, heads = number * group + member, (batch[-1] if batch else 1) * group
    if plan.has_dropout:
        words = row_words(seed, matrix, query)

    # The last query lines up with the last key.
    least, most = (0, length - 1) if plan.is_folded else (first, min(first + rows, length) - 1)

    def first_key(query: Any) -> Any:
        return max(query + (len(k) - length - before), 0) if plan.limits_before else 0

    def end_key(query: Any) -> Any:
        return min(query + (len(k) - length + after + 1), len(k)) if plan.limits_after else len(k)

    begin, end = first_key(least) // keys * keys, end_key(most)
    if plan.is_split:  # of the keys that count, so that a cache that is nearly empty is shared out too
        share = -(-max(end - begin, 0) // (keys * kp.grid_size(2))) * keys
        begin += kp.global_id(2) * share
        end = min(end, begin + share)

    unit = working((1 if plan.scales_first else scale) * math.log2(math.e))
    queries = tile.load(q, (first, 0), (rows, plan.dim))
    top, total = tile.full((rows, 1), -math.inf, working), tile.zeros((rows, 1), working)
    acc = tile.zeros((rows, plan.value_dim), working)
    earlier_total, earlier = total, acc
    for start in range(begin, end, keys):
        if plan.is_long:
            earlier_total, total = in_parts(earlier_total, total, start, keys)
            earlier, acc = in_parts(earlier, acc, start, keys)
        if plan.mask is not None:
            state = state_at(states, plan.mask, (first, start))
            if state == HIDDEN:
                continue
        key = tile.columns(keys) + start
        scores = queries @ tile.load(k, (start, 0), (keys, plan.dim)).T
        if plan.scales_first:
            scores *= working(scale)
        if plan.score is not None:
            position = number * group // heads, matrix % heads, query, min(key, len(k) - 1)
            scores = _like(scores, plan.score(scores, *position, *operands))
        if plan.mask is not None:
            scores = masked(scores, mask, plan.mask, state, (first, start), length)
        if start < first_key(most) or start + keys > end_key(least):
            is_seen = (key >= first_key(query)) & (key < end_key(query))
            scores = kp.where(is_seen, scores, -math.inf)
        new = max(top, tile.max(scores, axis=1))
        safe = kp.where(new == -math.inf, 0, new)
        # The subtraction comes first, or a huge score would be left with the rounding error of its product.
        probs, correction = kp.exp2((scores - safe) * unit), kp.exp2((top - safe) * unit)
        top, total = new, total * correction + tile.sum(probs, axis=1)
        if plan.has_dropout:
            probs = kp.where(is_kept(words, key, threshold), probs, 0)
        acc = acc * correction + probs.astype(v.dtype) @ tile.load(v, (start, 0), (keys, plan.value_dim))
        if plan.is_long:
            earlier_total, earlier = earlier_total * correction, earlier * correction
    if plan.is_long:
        total, acc = total + earlier_total, acc + earlier
    if plan.has_dropout:
        acc *= working(gain)

    is_empty = total == 0
    # Unless something else may have hidden the keys, a sum of 0 over some keys means that their scores overflowed.
    may_hide = plan.mask is not None or plan.score is not None
    has_overflowed = False if may_hide else is_empty & (max(first_key(query), begin) < min(end_key(query), end))
    if plan.is_split:
        width = out.shape[1] - STATISTICS
        tile.store(out[:, :width], (first, 0), kp.where(is_empty, 0, acc))
        tile.store(out[:, width], first, kp.where(has_overflowed, -working.max, top))
        tile.store(out[:, width + 1], first, total)
    else:
        result = acc * (1 / kp.where(is_empty, 1, total))
        tile.store(out, (first, 0), kp.where(is_empty, kp.where(has_overflowed, math.nan, 0.0), result))


attend = {is_half: kp.kernel(_attend, fast_math=is_half) for is_half in (False, True)}


@kp.kernel
def merge(parts: Any, out: Any, scale: float, most_parts: Const, value_dim: Const) -> None:
    """Weighs each part of a row by its share of the softmax's sum. `scale` is what the highest scores still lack."""
    row, width = kp.global_id(), out.shape[1]
    own, column = parts[:, row], (most_parts, 1)
    tops = tile.load(own[:, width], 0, column, fill=-math.inf)
    top = tile.max(tops, axis=0)
    weights = kp.where(tops == -math.inf, 0, kp.exp((tops - top) * scale))
    total = tile.sum(weights * tile.load(own[:, width + 1], 0, column), axis=0)
    acc = tile.sum(weights * tile.load(own[:, :width], (0, 0), (most_parts, value_dim)), axis=0)
    tile.store(out, (row, 0), kp.where(top == -math.inf, 0, kp.where(total == 0, math.nan, acc / total)))


def length_of(given: Any, keys: Any) -> Any:
    count = keys.dtype(given)
    if not 0 <= count <= keys or given.dtype(count) != given:
        raise ValueError(f"attention got a length of {given}, but there are {keys} keys")
    return min(max(count, 0), keys)


def _like(scores: Any, changed: Any) -> Any:
    """A score function may give any type, and need not depend on both the query and the key."""
    changed = scores.dtype(changed)
    return changed if changed.shape == scores.shape else changed + tile.zeros(scores.shape, scores.dtype)
