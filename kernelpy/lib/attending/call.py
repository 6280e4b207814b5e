"""Checks the arguments of attention, and puts them in the form that its kernels take."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelpy.lib.attending.dropout import Dropout
from kernelpy.lib.operands import Operand, Place, Shape, dtype_of

Score = Callable[..., Any]
Window = tuple[int | None, int | None]

MAX_ATTENTION_DIM = 256


class Options(NamedTuple):
    """Those of `attention`, with the same defaults."""

    mask: Any = None  # with the rank of the scores
    scale: float | None = None
    window: Window | None = None
    lengths: Any = None  # with the rank of the scores
    dropout: Dropout | None = None
    score: Score | None = None
    operands: Sequence[Any] = ()


class Call(NamedTuple):
    place: Place
    q: Operand
    k: Operand
    v: Operand
    batch: Shape  # of the result
    causal: bool
    options: Options | None  # none if the plain kernels can do it

    @property
    def shape(self) -> Shape:
        """That of the result."""
        return *self.batch, self.q.shape[-2], self.v.shape[-1]

    def gradient_shape(self, x: Operand) -> Shape:
        """For q, k or v. It has the whole batch, except that grouped heads stay as few as they are."""
        return *(self.batch if heads_of(x.shape) == 1 else (*self.batch[:-1], x.shape[-3])), *x.shape[-2:]


def checked_call(name: str, place: Place, q: Any, k: Any, v: Any, causal: bool, given: Options) -> Call:
    q, k, v = place.to_device(q), place.to_device(k), place.to_device(v)
    dtype = dtype_of(q)
    if not dtype.is_float or dtype_of(k) is not dtype or dtype_of(v) is not dtype:
        raise TypeError(f"{name} takes floats of one dtype, but got {dtype}, {dtype_of(k)} and {dtype_of(v)}")
    batch, is_grouped = _batch(name, q.shape, k.shape, v.shape)
    if len(given.operands) and given.score is None:
        raise TypeError(f"{name} takes operands only for a score function; pass score= too")
    if all(option is None for option in given[:-1]):
        return Call(place, q, k, v, batch, bool(causal), given if is_grouped else None)
    if not (given.score is None or callable(given.score)):
        raise TypeError(f"the score of {name} is a function, not {type(given.score).__name__}")
    scores = *batch, q.shape[-2], k.shape[-2]
    options = given._replace(
        mask=None if given.mask is None else _mask(name, place.to_device(given.mask), scores),
        scale=None if given.scale is None else _scale(name, given.scale),
        window=None if given.window is None else _window(name, given.window),
        lengths=None if given.lengths is None else _lengths(name, place, given.lengths, scores),
        operands=[x if isinstance(x, np.generic | int | float) else place.to_device(x) for x in given.operands],
    )
    return Call(place, q, k, v, batch, bool(causal), options)


def heads_of(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


@lru_cache(1024)
def _batch(name: str, q: Shape, k: Shape, v: Shape) -> tuple[Shape, bool]:
    """The result's leading axes, and whether several heads of `k` or `v` each serve a group of those of `q`."""
    shapes = f"the shapes {q}, {k} and {v}"
    if min(map(len, (q, k, v))) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(f"{name} cannot combine q, k and v of {shapes}")
    if not 0 < q[-1] <= MAX_ATTENTION_DIM or v[-1] > MAX_ATTENTION_DIM:
        raise ValueError(f"{name} takes a dim from 1 to {MAX_ATTENTION_DIM}, but q has {q[-1]} and v has {v[-1]}")
    heads = heads_of(q)
    batches = [(*x[:-3], heads) if 1 < heads_of(x) < heads and heads % x[-3] == 0 else x[:-2] for x in (k, v)]
    try:
        return np.broadcast_shapes(q[:-2], *batches), batches != [k[:-2], v[:-2]]
    except ValueError:
        raise ValueError(
            f"{name} cannot broadcast the batch axes of {shapes}; "
            "on the last of them, the heads of k and v may also divide those of q"
        ) from None


def _fits(shape: Shape, whole: Shape) -> bool:
    return len(shape) == len(whole) and all(own in (1, length) for own, length in zip(shape, whole, strict=True))


def _mask(name: str, mask: Operand, scores: Shape) -> Operand:
    if dtype_of(mask).is_integer:
        raise TypeError(f"the mask of {name} has bools or floats, not {dtype_of(mask)}; cast it")
    if not _fits(shape := (1,) * (len(scores) - mask.ndim) + mask.shape, scores):
        raise ValueError(f"{name} cannot broadcast a mask of shape {mask.shape} to scores of shape {scores}")
    return mask.reshape(shape)


def _scale(name: str, scale: Any) -> float:
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"the scale of {name} is a number, not {type(scale).__name__}")
    if not math.isfinite(scale):
        raise ValueError(f"the scale of {name} must be finite, but is {scale}")
    return float(scale)


def _window(name: str, window: Any) -> Window:
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(side is None or isinstance(side, numbers.Integral) for side in window):
        raise TypeError(f"the window of {name} is a pair of integers, (keys before, keys after), not {window!r}")
    if any(side is not None and side < -1 for side in window):
        raise ValueError(f"each side of the window of {name} is 0 or more, or None or -1 for no limit; got {window}")
    before, after = (None if side in (None, -1) else int(side) for side in window)
    return before, after


def _lengths(name: str, place: Place, lengths: Any, scores: Shape) -> Operand:
    if isinstance(lengths, int | list | tuple | np.generic):
        host = np.asarray(lengths)
        fits_32_bits = host.dtype.kind == "i" and (host == host.astype(np.int32)).all()
        lengths = host.astype(np.int32) if fits_32_bits else host  # not every device has i64
    lengths, batch = place.to_device(lengths), scores[:-2]
    if not dtype_of(lengths).is_integer:
        raise TypeError(f"the lengths of {name} are integers, not {dtype_of(lengths)}")
    if not _fits(lengths.shape, batch[: lengths.ndim]):
        raise ValueError(f"{name} cannot match lengths of shape {lengths.shape} to the first axes of the batch {batch}")
    return lengths.reshape(lengths.shape + (1,) * (len(scores) - lengths.ndim))  # type: ignore[no-any-return]
