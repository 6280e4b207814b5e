"""Pooling of `(batch, channels, ...)` as ops with gradients of any order. A result lies in memory as its input does."""

from __future__ import annotations

import math
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core import fusion, orders, tape
from tensor._core.dtypes import index_dtype
from tensor._core.inlining import Inlined, inlined
from tensor._core.tensor import Tensor
from tensor._core.values import Operand, Shape, stored
from tensor._ops.gather_kernels import grid_over
from tensor._ops.mapping import in_order
from tensor.nn import _pool_kernels as kernels
from tensor.nn._pool_kernels import Divisor
from tensor.nn._pool_spreading import cells
from tensor.nn._pool_windows import Adaptive, Sliding, Windows

Axes = tuple[Sliding | Adaptive, ...]

_MAX_REPEATED_OPS = 16  # for each element of a pending input, which every window over it computes again
_BYTE_TAPS = 256


def average(x: Tensor, axes: Axes, counts: Shape, divisor: Divisor) -> Tensor:
    """It is for use inside a logged op, as is `maximum`."""
    if _is_whole_image(x, axes, counts) and divisor.override is None:
        return ops.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)
    return _average(x, _windows_for(x, axes), counts, divisor)


def _average(x: Tensor, windows: Windows, counts: Shape, divisor: Divisor) -> Tensor:
    image, leaves = _image(x, windows, counts)
    constant = windows, divisor, image, x.shape, counts, x.dtype, x.device
    out = Tensor(stored(fusion.launch(_launch_average, constant, leaves)))
    return tape.derive(out, (x, _spread_evenly, windows, x.shape[2:], divisor))


def _launch_average(constant: tuple[Any, ...], *leaves: Any) -> kp.Array:
    windows, divisor, image, shape, counts, dtype, device = constant
    out = orders.empty((*shape[:2], *counts), dtype, device, windows.order)
    target = out.transpose(windows.order)
    kernels.average[grid_over(target.shape)](
        windows, tuple(divisor), image.read, target, *shape[2:], *image.arguments(leaves)
    )
    return out


def _spread_evenly(grad: Tensor, windows: Windows, lengths: Shape, divisor: Divisor) -> Tensor:
    out = _mapped(kernels.spread_evenly, windows, (tuple(divisor),), lengths, grad)
    return tape.derive(out, (grad, _average, windows, grad.shape[2:], divisor))


def maximum(x: Tensor, axes: Axes, counts: Shape, with_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
    windows = _windows_for(x, axes)
    taps = math.prod(axis.most_taps(*given) for axis, *given in zip(axes, x.shape[2:], counts, strict=True))
    if taps > _BYTE_TAPS and _is_whole_image(x, axes, counts):  # one thread for each would be too few
        flat = ops.reshape(x.detach(), (*x.shape[:2], taps))
        winners = ops.reshape(ops.argmax(flat, axis=2), (*x.shape[:2], *counts))
        out = _pick_winners(x, windows, winners)
        return (out, winners.clone()) if with_indices else out
    image, leaves = _image(x, windows, counts)
    dtypes = (x.dtype, kp.u8 if taps <= _BYTE_TAPS else kp.i32) if with_indices or tape.is_tracked(x) else (x.dtype,)
    arrays = fusion.launch(_launch_maximum, (windows, image, x.shape, counts, dtypes, x.device), leaves)
    out, *others = (Tensor(stored(array)) for array in arrays)
    tape.derive(out, (x, _spread_to_winners, windows, *others, x.shape[2:]))
    return (out, _indices(others[0], windows, x.shape[2:])) if with_indices else out


def _launch_maximum(constant: tuple[Any, ...], *leaves: Any) -> tuple[kp.Array, ...]:
    windows, image, shape, counts, dtypes, device = constant
    results = tuple([orders.empty((*shape[:2], *counts), dtype, device, windows.order) for dtype in dtypes])
    targets = [result.transpose(windows.order) for result in results]
    kernels.maximum[grid_over(targets[0].shape)](
        windows, image.read, len(targets), *targets, *shape[2:], *image.arguments(leaves)
    )
    return results


def _spread_to_winners(grad: Tensor, windows: Windows, winners: Tensor, lengths: Shape) -> Tensor:
    out = _mapped(kernels.spread_to_winners, windows, (), lengths, grad, winners)
    return tape.derive(out, (grad, _pick_winners, windows, winners))


def _pick_winners(x: Tensor, windows: Windows, winners: Tensor) -> Tensor:
    out = _mapped(kernels.pick_winners, windows, (), winners.shape[2:], x, winners)
    return tape.derive(out, (x, _spread_to_winners, windows, winners, x.shape[2:]))


def _indices(winners: Tensor, windows: Windows, lengths: Shape) -> Tensor:
    out = orders.empty(winners.shape, index_dtype(math.prod(lengths)), winners.device, windows.order)
    target, source = out.transpose(windows.order), winners._array().transpose(windows.order)
    kernels.locate_winners[grid_over(target.shape)](windows, target, source, *lengths)
    return Tensor(stored(out))


def _mapped(kernel: kp.Kernel, windows: Windows, options: tuple[Any, ...], lengths: Shape, *given: Tensor) -> Tensor:
    """What a kernel makes of stored tensors. It is like the first, but for its lengths."""
    values: list[Operand] = [in_order(x, windows.order)._value for x in given]
    return Tensor(stored(fusion.launch(_launch, (kernel, windows, options, lengths), values)))


def _launch(constant: tuple[Any, ...], first: kp.Array, *others: kp.Array) -> kp.Array:
    kernel, windows, options, lengths = constant
    out = orders.empty((*first.shape[:2], *lengths), first.dtype, first.device, windows.order)
    arrays = [x.transpose(windows.order) for x in (out, first, *others)]
    threads = arrays[0].shape if kernel is kernels.pick_winners else cells(windows, arrays[0].shape)
    kernel[grid_over(threads)](windows, *options, *arrays)
    return out


def _windows_for(x: Tensor, axes: Axes) -> Windows:
    long = [axis for axis in orders.order_of(x._value.descriptor) if x.shape[axis] > 1]
    return Windows.of(axes, is_channels_last=long[-1:] == [1])


def _image(x: Tensor, windows: Windows, counts: Shape) -> tuple[Inlined, list[Operand]]:
    """A pending `x`, such as the result of a batch norm and an activation, is not stored if it is cheap to repeat."""
    rows = zip(windows.axes, x.shape[2:], counts, strict=True)
    reads = math.prod(axis.most_taps(length, count) * count / length for axis, length, count in rows)
    groups = tuple([(axis,) for axis in windows.order])
    image, leaves = inlined(x._value, groups)
    if image.op_count * (reads - 1) <= _MAX_REPEATED_OPS:
        return image, leaves
    ops.evaluate(x)
    return inlined(x._value, groups)


def _is_whole_image(x: Tensor, axes: Axes, counts: Shape) -> bool:
    """Whether there is one window, which is the image."""
    rows = zip(axes, x.shape[2:], counts, strict=True)
    return all(count == 1 and not axis.overhangs and axis.taps(0, length, 1) == length for axis, length, count in rows)
