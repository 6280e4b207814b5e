"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy import lib
from tensor import _ops as ops
from tensor import random
from tensor._core import tape
from tensor._core.modes import is_grad_enabled
from tensor._core.oplog import logged, report_impure
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.autocasting import lowered
from tensor.nn._attention_layouts import gradients_like, result_like
from tensor.nn._attention_weights import Settings, Window, is_grouped, taped_gradients

Lengths = Tensor | Sequence[int] | int

_MOST_ARRAYS = 16  # that a launch of the library's derived backward pass takes, without a score function


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: Window | None = None,
    lengths: Lengths | None = None,
    dropout: float = 0.0,
    score: Callable[..., Any] | None = None,
    operands: Sequence[Tensor | float] = (),
    generator: random.Generator | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v` for `(..., heads, length, dim)`, in memory that is linear in the length.

    The options are those of `kp.lib.attention`. A `mask` of floats and the tensors among `operands` get gradients.
    """
    if not isinstance(operands, tuple | list):
        raise TypeError(f"the operands of attention are a tuple or a list, not {type(operands).__name__}")
    if lengths is not None:
        lengths = as_lengths(lengths, require_tensors("attention", q))
    seed = None
    if dropout:
        seed = random.randint(kp.i32.min, kp.i32.max + 1, device=require_tensors("attention", q), generator=generator)
    q, k, v = map(lowered, (q, k, v))  # and not a mask, whose copy could be far larger than they are
    return _attention(q, k, v, mask, lengths, seed, causal, scale, window, dropout, score, *operands)


def as_lengths(lengths: Lengths, device: kp.Device) -> Tensor:
    return lengths if isinstance(lengths, Tensor) else ops.asarray(lengths, device=device)


@logged
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    dropout: float,
    score: Callable[..., Any] | None,
    *operands: Any,
) -> Tensor:
    others = [x for x in (mask, lengths, *operands) if x is not None]
    require_tensors("attention", q, k, v, *[x for x in others if not isinstance(x, int | float | np.generic)])
    if score is not None:
        report_impure()  # a replay would miss a change to a global that it reads
    settings = Settings(causal, scale, tuple(window) if isinstance(window, list) else window, dropout, score)
    options = _options(settings, mask, lengths, seed, operands)
    is_taped = tape.is_tracked(q, k, v)
    found = lib.attention(
        q._array(), k._array(), v._array(), **options, out=result_like(q, k, v), return_statistics=is_taped
    )
    array, statistics = found if is_taped else (found, None)
    out = Tensor(stored(array))
    saved = (
        q,
        k,
        v,
        out,
        None if statistics is None else Tensor(stored(statistics)),
        settings,
        mask,
        lengths,
        seed,
        operands,
    )
    tape.record(out, (q, k, v, mask, *operands), _backward, *saved, pure=score is None)
    return out


def _options(settings: Settings, mask: Any, lengths: Any, seed: Any, operands: Sequence[Any]) -> dict[str, Any]:
    """The library's keywords."""
    mask, lengths, seed, *arrays = (
        x._array() if isinstance(x, Tensor) else x for x in (mask, lengths, seed, *operands)
    )
    return {**settings._asdict(), "mask": mask, "lengths": lengths, "seed": seed, "operands": arrays}


def _backward(
    grad: Tensor,
    wanted: Sequence[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor | None,
    settings: Settings,
    mask: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    operands: Sequence[Any],
) -> Sequence[Tensor | None]:
    if settings.score is None and (is_grad_enabled() or _has_too_many_arrays(q, k, v, settings, mask, lengths)):
        return taped_gradients(grad, q, k, v, settings, mask, lengths, seed)
    names = "q", "k", "v", "mask", *(f"operands[{number}]" for number in range(len(operands)))
    wrt = [name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted]
    arrays = q._array(), k._array(), v._array(), out._array(), grad._array()
    inputs = {name: x for name, x in zip("qkv", (q, k, v), strict=True) if name in wrt}
    into, memory = gradients_like(inputs, out.shape[:-2])
    options = _options(settings, mask, lengths, seed, operands)
    kept = None if statistics is None else statistics._array()
    found = lib.attention_gradients(*arrays, **options, wrt=wrt, into=into, statistics=kept)
    gradients = {name: Tensor(stored(x, memory if name in into else None)) for name, x in zip(wrt, found, strict=True)}
    tape.record(tuple(gradients.values()), (grad, q, k, v, mask, *operands), _refuse_second_derivative)
    return [gradients.get(name) for name in names]


def _has_too_many_arrays(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, mask: Tensor | None, lengths: Tensor | None
) -> bool:
    """Whether the library's backward pass would exceed the device's limit, as a browser's is exceeded by any option."""
    limit = (kp.export_target() or q.device).capabilities.max_arrays
    if limit is None or limit >= _MOST_ARRAYS:
        return False
    has_option = settings.dropout or any(x is not None for x in (settings.scale, settings.window, mask, lengths))
    return bool(has_option) or (q.ndim > 2 and any(is_grouped(x, q.shape[:-2]) for x in (k, v)))


def _refuse_second_derivative(*_: object) -> Sequence[None]:
    raise RuntimeError(
        "attention with a score function has no second derivative; give a bias as a mask of floats, "
        "or write the attention with tensor ops"
    )
