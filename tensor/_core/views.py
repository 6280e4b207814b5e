"""Views and in-place writes, and the gradients that pass through them.

A view knows the tensor that owns its memory, its *base*. A tracked write through any view gives the base a new origin,
and each view of it then takes its own from there, by where the two lie in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import kernelpy as kp
import tensor as T
from tensor._core import fusion, tape
from tensor._core.modes import Setting, modes
from tensor._core.tensor import Tensor
from tensor._core.values import stored, unchanged
from tensor._core.windows import Window, can_broadcast


def view(x: Tensor, array: kp.Array, gradient: Callable[[Tensor], Tensor]) -> Tensor:
    """The tensor of `array`, which is a view of that of `x`."""
    result, base = Tensor(stored(array, x._value.memory)), x if x._base is None else x._base
    if x._origin is not None:
        tape.derive(result, (x, gradient))
    result._base, result._base_origin = base, base._own_origin
    return result


def windowed(x: Tensor, move: Callable[[Window], Window]) -> Tensor:
    """Any view, given how it moves a window. Its elements must be distinct, but for axes of stride 0."""
    array, whole = x._array(), Window.contiguous(x.shape)
    return view(x, move(Window.of(array)).onto(array), lambda grad: _moved(grad, move(whole), whole))


def _is_untaped(x: Tensor) -> bool:
    """Whether it is a view, made under `no_grad`, of a tensor that required gradients."""
    return x._base is not None and x._own_origin is None and x._base_origin is not None


def follow_base(x: Tensor) -> None:
    """Gives a view a new origin, after its base has got one."""
    base = x._base
    assert base is not None
    if _is_untaped(x):
        return
    x._base_origin, x._own_origin = base._own_origin, None
    own, whole = Window.of(x._array()), Window.of(base._array())
    with Setting("tracks_gradients", True):
        tape.derive(x, (base, lambda grad: _moved(grad, own, whole)))


def assign(target: Tensor, source: Tensor, *, is_spent: bool = False) -> None:
    """Writes `source`, broadcast and cast. See `fusion.write` for `is_spent`."""
    if source.device is not target.device:
        raise ValueError(f"cannot write a tensor on {source.device} into one on {target.device}; move it with .to")
    if not can_broadcast(source.shape, target.shape):
        raise ValueError(f"cannot write a tensor of shape {source.shape} into one of shape {target.shape}")
    base = target if target._base is None else target._base
    if modes.tracks_gradients and base._own_origin is not None and base.is_leaf:
        raise RuntimeError("a leaf that requires gradients cannot be written in place, except under T.no_grad()")
    if modes.tracks_gradients and base._own_origin is not None and _is_untaped(target):
        raise RuntimeError("a view made under T.no_grad() can be written only there, since gradients would miss it")
    old, new = target._value, source._value
    if new.dtype is not old.dtype:
        new = fusion.defer(unchanged, (new,), new.shape, old.dtype, new.device)
    if is_spent and old.array is None and new.shape == old.shape and old.memory.recording is new.memory.recording:
        target._hold(new)  # a pending value has no views, so the chain can go on
    else:
        fusion.write(old, new, is_spent=is_spent)
    if target.dtype.is_float and tape.is_tracked(base, source):
        _track_write(base, target, source)


def _track_write(base: Tensor, target: Tensor, source: Tensor) -> None:
    if target is base and source._origin is None:
        tape.derive(base, (base, T.zeros_like))
    elif target is base:
        tape.derive(base, (source, unchanged))
    else:
        part, whole, device = Window.of(target._array()), Window.of(base._array()), base.device

        def backward(grad: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
            of_source = _moved(grad, whole, part) if wanted[1] else None
            if not wanted[0]:
                return None, of_source
            return T.where(_moved(T.ones(part.shape, dtype=kp.bool, device=device), part, whole), 0, grad), of_source

        tape.record(base, (base, source), backward)


def _moved(x: Tensor, source: Window, target: Window) -> Tensor:
    """Adds `x` into zeroed memory at `source`, and gives what then lies at `target`."""
    if 0 in source.shape or 0 in target.shape:
        return T.zeros(target.shape, dtype=x.dtype, device=x.device)
    if axes := source.repeated_axes():
        x = T.sum(x, axis=axes, keepdims=True)
        source = source._replace(shape=x.shape)
    starts, stops = zip(source.span(), target.span(), strict=True)
    memory = kp.zeros(max(stops) - min(starts), x.dtype, x.device)
    into, out_of = (window._replace(offset=window.offset - min(starts)).onto(memory) for window in (source, target))
    fusion.write(stored(into), x._value)
    return tape.derive(Tensor(stored(out_of)), (x, lambda grad: _moved(grad, target, source)))
