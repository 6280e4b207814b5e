"""Attention with every option, from the whole matrix of scores in f64."""

import math

import numpy as np

from kernelpy import lib


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def chosen(*shape, seed=0):
    """A mask of bools that hides about a third."""
    return np.random.default_rng([seed, *shape]).random(shape) > 0.3


def biased(score, batch, head, query, key, slopes, table):
    """A soft cap, ALiBi and a bias by distance. It serves both as a score function and in NumPy."""
    return 3 * np.tanh(score / 3) - slopes[head] * abs(query - key) / 64 + table[batch, (query - key) % table.shape[1]]


def attended(
    q, k, v, causal=False, *, mask=None, scale=None, window=None, lengths=None, dropout=0, seed=None, score=None,
    operands=(),
):  # fmt: skip
    q, k, v = (x.astype(float) for x in (q, k, v))
    heads = q.shape[-3] if q.ndim > 2 else 1
    k, v = (x.repeat(heads // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < heads else x for x in (k, v))
    batch, m, n = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))), q.shape[-2], k.shape[-2]
    counts = np.asarray(n if lengths is None else lengths, int)
    counts = counts.reshape(counts.shape + (1,) * (len(batch) + 2 - counts.ndim))
    query, key = np.arange(m)[:, None], np.arange(n)
    k, v = (np.where(key[:, None] < counts, x, 0) for x in (k, v))

    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score is not None:
        number = np.arange(math.prod(batch)).reshape(*batch, 1, 1)
        given = (x.astype(float) if np.ndim(x) and x.dtype.kind not in "iub" else x for x in operands)
        scores = score(scores, *divmod(number, batch[-1] if batch else 1), query, key, *given)
    ahead = key - (query + counts - m)
    before, after = (math.inf if side in (None, -1) else side for side in window or (None, None))
    is_seen = (key < counts) & (-before <= ahead) & (ahead <= (0 if causal else after))
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(float)
    scores = np.broadcast_to(np.where(is_seen, scores, -np.inf), (*batch, m, n))

    probs = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e300))
    probs /= np.maximum(probs.sum(axis=-1, keepdims=True), 1e-300)
    if dropout:
        probs = np.where(lib.attention_dropout_mask(probs.shape, dropout, seed), probs / max(1 - dropout, 1e-300), 0)
    return probs @ v
