"""Runs the text of a program with tiles in NumPy, with 64-bit integers standing for every type."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir.types import DTYPES
from kernelpy.testing.programs.program import Program

_LARGEST_EXACT = 2**24  # in f32


class _Exact(np.ndarray[Any, Any]):
    """Raises `OverflowError` for a result that f32 might round, in any order of addition."""

    def __array_ufunc__(self, *call: Any, **options: Any) -> Any:
        ufunc, method, *operands = call  # the signature differs between releases of NumPy
        arrays = [np.asarray(operand) for operand in operands]
        if ufunc in (np.add, np.subtract, np.multiply, np.matmul):
            sizes = (np.abs(array.astype(np.float64)) for array in arrays)
            if getattr(np.add if ufunc is np.subtract else ufunc, method)(*sizes, **options).max() > _LARGEST_EXACT:
                raise OverflowError
        return np.asarray(getattr(ufunc, method)(*arrays, **options)).view(_Exact)


def run_in_numpy(program: Program, arguments: Sequence[NDArray[Any]]) -> None:
    kp = SimpleNamespace(min=np.minimum, max=np.maximum, where=_exact(np.where), tile=_TILE)
    vars(kp).update({dtype.name: np.int64 for dtype in DTYPES})
    names: dict[str, Any] = {"kp": kp}
    exec(program.source, names)
    arrays = [argument.astype(np.float64).astype(np.int64).view(_Exact) for argument in arguments]
    for thread in np.ndindex(program.grid):
        kp.global_id = lambda axis=0, thread=thread: thread[axis]
        names["generated"](*arrays)
    for argument, array in zip(arguments, arrays, strict=True):
        argument[...] = array.astype(np.float64)


def _exact(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: np.asarray(function(*args, **options)).view(_Exact)


def _overlap(x: Any, origin: Any, shape: tuple[int, ...], mask: Any) -> tuple[Any, Any]:
    """The indices of the elements that are inside `x` and under the mask: in the array, and in the tile."""
    here = np.nonzero(np.broadcast_to(mask, shape))
    there = np.array([here[0] + here[1] + origin] if x.ndim == 1 else np.add(here, np.reshape(origin, (2, 1))))
    is_inside = ((there >= 0) & (there < np.reshape(x.shape, (-1, 1)))).all(0)
    return tuple(there[:, is_inside]), tuple(np.array(here)[:, is_inside])


def _load(x: Any, origin: Any, shape: tuple[int, ...], fill: int, mask: Any = True) -> Any:
    (there, here), result = _overlap(x, origin, shape, mask), np.full(shape, fill, np.int64)
    result[here] = x[there]
    return result.view(_Exact)


def _store(x: Any, origin: Any, tile: Any, mask: Any = True) -> None:
    there, here = _overlap(x, origin, tile.shape, mask)
    x[there] = tile[here]


def _atomic_add(x: Any, origin: Any, tile: Any, mask: Any = True) -> None:
    there, here = _overlap(x, origin, tile.shape, mask)
    x[there] = np.asarray(x[there]) + np.asarray(tile[here])


def _argsort(tile: Any, axis: int, descending: bool = False) -> Any:
    return np.argsort(-tile if descending else tile, axis, kind="stable").view(_Exact)


def _sort(tile: Any, axis: int, descending: bool = False) -> Any:
    return np.take_along_axis(tile, np.asarray(_argsort(tile, axis, descending)), axis)


def _topk(tile: Any, k: int, axis: int, largest: bool = True) -> tuple[Any, ...]:
    return tuple(function(tile, axis, largest).take(range(k), axis) for function in (_sort, _argsort))


def _running(function: Callable[..., Any], tiles: Any, axis: int) -> list[Any]:
    """One element after another, which gives the same as a tree only if the function is associative."""
    is_tuple = isinstance(tiles, tuple)
    whole = np.broadcast_arrays(*(tiles if is_tuple else [tiles]), subok=True)
    lines = zip(*(np.split(tile, tile.shape[axis], axis) for tile in whole), strict=True)
    return list(itertools.accumulate(lines if is_tuple else (line for (line,) in lines), function))


def _scan(function: Callable[..., Any], tiles: Any, axis: int) -> Any:
    results, join = _running(function, tiles, axis), partial(_exact(np.concatenate), axis=axis)
    return tuple(map(join, zip(*results, strict=True))) if isinstance(tiles, tuple) else join(results)


_TILE = SimpleNamespace(
    load=_load,
    store=_store,
    atomic_add=_atomic_add,
    dot=lambda a, b, tf32=False: a @ b,
    full=_exact(np.full),
    rows=_exact(lambda count: np.arange(count)[:, None]),
    columns=_exact(lambda count: np.arange(count)[None]),
    concat=_exact(np.concatenate),
    sum=partial(np.add.reduce, keepdims=True),
    min=partial(np.minimum.reduce, keepdims=True),
    max=partial(np.maximum.reduce, keepdims=True),
    argmin=partial(_exact(np.argmin), keepdims=True),
    argmax=partial(_exact(np.argmax), keepdims=True),
    cumsum=np.add.accumulate,
    cumprod=np.multiply.accumulate,
    sort=_sort,
    argsort=_argsort,
    topk=_topk,
    scan=_scan,
    reduce=lambda function, tiles, axis: _running(function, tiles, axis)[-1],
)
