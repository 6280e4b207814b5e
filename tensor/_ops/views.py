"""Views and in-place writes, and the gradients that pass through them.

A view knows the tensor that owns its memory, its *base*. After `v = x[:2]; x[0] = y`, the write has given `x` a new
edge in the autograd graph. `v` is then *rebased* when it is next used: it gets a new edge, as a view of `x`.
A view and its base differ in dtype if one sees as pairs of floats what the other sees as complex numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.launches import open_hooks
from tensor._core import fusion, sharing, tape
from tensor._core.layouts import Layout, as_floats, can_broadcast
from tensor._core.modes import Setting, modes
from tensor._core.oplog import logged, logged_view
from tensor._core.orders import dense, order_of
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored, unchanged
from tensor._ops.creation import ones, zeros, zeros_like
from tensor._ops.elementwise import where
from tensor._ops.mapping import copy


def view(x: Tensor, array: kp.Array, gradient: Callable[..., Any], *saved: Any) -> Tensor:
    """The tensor of `array`, which is a view of that of `x`."""
    result = Tensor(stored(array, x._value.memory))
    if x._edge is not None:
        tape.derive(result, (x, gradient, *saved))
    make_view_of(x, result)
    return result


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def make_view_of(x: Tensor, result: Tensor) -> None:
    base = base_of(x)
    result._base, result._base_edge, result._rebase = base, base._own_edge, _rebase


def restrided(x: Tensor, move: Callable[[Layout], Layout]) -> Tensor:
    """Any view, given how it changes a layout. Its elements must be distinct, but for axes of stride 0."""
    array, whole = x._array(), Layout.contiguous(x.shape, order_of(x._value.descriptor))
    part = None if x._edge is None else move(whole)
    return view(x, move(Layout.of(array)).view_of(array), _moved, part, whole)


@logged_view
def view_as_real(x: Tensor, /) -> Tensor:
    """A view of complex numbers as floats, with a new last axis for the real part and the imaginary part."""
    require_tensors("view_as_real", x)
    if not x.dtype.is_complex:
        raise TypeError(f"view_as_real takes complex numbers, not {x.dtype}")
    return view(x, as_floats(x._array()), _paired)


@logged_view
def view_as_complex(x: Tensor, /) -> Tensor:
    """A view of floats as complex numbers, whose parts lie side by side on a last axis of length 2."""
    require_tensors("view_as_complex", x)
    if x.dtype not in (kp.f32, kp.f64):
        raise TypeError(f"view_as_complex takes float32 or float64, not {x.dtype}; cast with astype")
    if x.shape[-1:] != (2,):
        raise ValueError(f"view_as_complex needs a last axis of length 2, but the shape is {x.shape}")
    array = x._array()
    try:
        array = kp.view_as_complex(array)
    except ValueError:
        raise ValueError("view_as_complex needs each pair to be adjacent and aligned; pass x.clone()") from None
    return view(x, array, view_as_real)


def _paired(x: Tensor) -> Tensor:
    """`view_as_complex`, of a copy if need be."""
    try:
        return view_as_complex(x)
    except ValueError:
        return view_as_complex(copy(x))


def is_untaped(x: Tensor) -> bool:
    """Whether it is a view, made under `no_grad`, of a tensor that required gradients."""
    return x._base is not None and x._own_edge is None and x._base_edge is not None


def _rebase(x: Tensor) -> None:
    """Gives a view a new edge, after its base has got one."""
    base = x._base
    assert base is not None
    if is_untaped(x):
        return
    x._base_edge, x._own_edge = base._own_edge, None
    with Setting("tracks_gradients", True):
        tape.derive(x, (base, _moved_between, _Place.of(x), _Place.of(base)))


@logged
def assign(target: Tensor, source: Tensor, *, is_last_use: bool = False) -> None:
    """Writes `source`, broadcast and cast. See `fusion.write` for `is_last_use`."""
    if source.device is not target.device:
        raise ValueError(f"cannot write a tensor on {source.device} into one on {target.device}; move it with .to")
    if not can_broadcast(source.shape, target.shape):
        raise ValueError(f"cannot write a tensor of shape {source.shape} into one of shape {target.shape}")
    base = base_of(target)
    if modes.tracks_gradients and base._own_edge is not None and base.is_leaf:
        raise RuntimeError("a leaf that requires gradients cannot be written in place, except under T.no_grad()")
    if modes.tracks_gradients and base._own_edge is not None and is_untaped(target):
        raise RuntimeError("a view made under T.no_grad() can be written only there, since gradients would miss it")
    old, new = target._value, source._value
    if open_hooks:
        sharing.prepare_for_capture(old, written=True)
    if new.dtype is not old.dtype:
        new = fusion.defer(unchanged, (new,), dense(new.shape, old.dtype, new.device, order_of(new.descriptor)))
    if is_last_use and old.array is None and new.shape == old.shape and old.memory.recording is new.memory.recording:
        target._hold(new)  # a pending value has no views, so the chain can go on
    else:
        fusion.write(old, new, is_last_use=is_last_use)
    if target.dtype.is_inexact and tape.is_tracked(base, source):
        track_write(base, target, source)


def track_write(base: Tensor, target: Tensor, source: Tensor) -> None:
    """Gives `base` a new edge, now that `target`, which is it or a view of it, holds `source`."""
    if target is base and source._edge is None:
        tape.derive(base, (base, zeros_like))
    elif target is base:
        tape.derive(base, (source, unchanged))
    else:
        tape.record(base, (base, source), _write_backward, _Place.of(target), _Place.of(base))


def _write_backward(grad: Tensor, wanted: Sequence[bool], part: _Place, whole: _Place) -> list[Tensor | None]:
    of_source = _moved_between(grad, whole, part) if wanted[1] else None
    if not wanted[0]:
        return [None, of_source]
    is_written = _moved(ones(part.layout.shape, dtype=kp.bool, device=grad.device), part.layout, whole.layout)
    return [whole.numbers(where(is_written, 0, whole.floats(grad))), of_source]


class _Place(NamedTuple):
    """Where a tensor lies in its memory, counted in floats, which real and complex views of it can agree on."""

    layout: Layout
    is_complex: bool

    @staticmethod
    def of(x: Tensor) -> _Place:
        return _Place(Layout.of(as_floats(x._array())), x.dtype.is_complex)

    def floats(self, x: Tensor) -> Tensor:
        return view_as_real(x) if self.is_complex else x

    def numbers(self, floats: Tensor) -> Tensor:
        return _paired(floats) if self.is_complex else floats


def _moved_between(x: Tensor, source: _Place, target: _Place) -> Tensor:
    return target.numbers(_moved(source.floats(x), source.layout, target.layout))


def _moved(x: Tensor, source: Layout, target: Layout) -> Tensor:
    """Adds `x` into zeroed memory at `source`, and gives what then lies at `target`."""
    if 0 in source.shape or 0 in target.shape:
        return zeros(target.shape, dtype=x.dtype, device=x.device)
    axes = source.repeated_axes()
    value = fusion.reduce(lib.sum, x._value, axis=axes, keepdims=True) if axes else x._value
    starts, stops = zip(source.span(), target.span(), strict=True)
    memory = kp.zeros(max(stops) - min(starts), x.dtype, x.device)
    into = Layout(value.shape if axes else source.shape, source.strides, source.offset - min(starts)).view_of(memory)
    out_of = target._replace(offset=target.offset - min(starts)).view_of(memory)
    fusion.write(stored(into), value)
    return tape.derive(Tensor(stored(out_of)), (x, _moved, target, source))
