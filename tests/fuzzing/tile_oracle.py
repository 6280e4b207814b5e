"""Runs the text of a kernel with tiles in NumPy, with 64-bit integers standing for every type."""

from types import SimpleNamespace

import numpy as np

_LARGEST_EXACT = 2**24  # in f32


class _Exact(np.ndarray):
    """Raises `OverflowError` for a result that f32 might round, in any order of addition."""

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        operands, apply = [np.asarray(operand) for operand in operands], getattr(ufunc, method)
        if ufunc in (np.add, np.subtract, np.multiply, np.matmul):
            bound = getattr(np.add if ufunc is np.subtract else ufunc, method)(*map(np.abs, operands), **options)
            if bound.max() > _LARGEST_EXACT:
                raise OverflowError
        return apply(*operands, **options).view(_Exact)


def _overlap(x, origin, shape):
    """The indices that lie inside `x`, of the array and of the tile."""
    if x.ndim == 1:
        x, origin = (x[:, None], (origin, 0)) if shape[0] > 1 else (x[None], (0, origin))
    inside = [
        [k for k in range(length) if 0 <= start + k < end]
        for start, length, end in zip(origin, shape, x.shape, strict=True)
    ]
    moved = [[start + k for k in places] for start, places in zip(origin, inside, strict=True)]
    return x, np.ix_(*moved), np.ix_(*inside)


def _load(x, origin, shape, fill):
    (matrix, there, here), result = _overlap(x, origin, shape), _full(shape, fill)
    result[here] = matrix[there]
    return result


def _store(x, origin, tile):
    matrix, there, here = _overlap(x, origin, tile.shape)
    matrix[there] = tile[here]


def _full(shape, value, dtype=None):
    return np.full(shape, value, np.int64).view(_Exact)


_TILE = SimpleNamespace(
    load=_load,
    store=_store,
    full=_full,
    rows=lambda count: np.arange(count)[:, None],
    columns=lambda count: np.arange(count)[None],
    sum=lambda tile, axis: np.add.reduce(tile, axis, keepdims=True),
    min=lambda tile, axis: np.minimum.reduce(tile, axis, keepdims=True),
    max=lambda tile, axis: np.maximum.reduce(tile, axis, keepdims=True),
)


def outputs_of(program):
    kp = SimpleNamespace(
        min=np.minimum,
        max=np.maximum,
        where=lambda *operands: np.where(*operands).view(_Exact),
        **dict.fromkeys(("i8", "i16", "i32", "f16", "bf16", "f32"), np.int64),
    )
    scope = dict(kp=kp, tile=_TILE)
    exec(program.text, scope)
    inputs, outputs = ([x.astype(np.int64).view(_Exact) for x in each] for each in (program.inputs, program.outputs))
    for thread in range(len(outputs[0])):
        kp.global_id = lambda thread=thread: thread
        scope["tiles"](*inputs, *outputs)
    return [np.asarray(x).astype(given.dtype) for x, given in zip(outputs, program.outputs, strict=True)]
