"""Batch normalisation. The statistics of 16-bit floats are taken in f32.

In training, each direction sums over the batch once, and leaves the rest pending. So the result fuses with a residual
and an activation after it, and their gradients are computed as the sums read them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import kernelpy as kp
from tensor import _ops as ops
from tensor._core import fusion, orders, tape
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.inlining import inlined
from tensor._core.modes import modes
from tensor._core.oplog import logged_with_numbers
from tensor._core.tensor import Tensor
from tensor._core.values import Function, Value, stored
from tensor._ops.elementwise import chain
from tensor._ops.mapping import cast, in_order
from tensor.nn import _channel_statistics
from tensor.nn._channel_sums import Plan, plan_for
from tensor.nn._operands import require_floats, require_shape, widened


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel, on axis 1. In training it uses the batch's statistics, and updates the running ones."""
    return counted_batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps, None)


def counted_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    batches: Tensor | None,
) -> Tensor:
    """In training it also adds 1 to `batches`, which then takes no launch of its own."""
    require_floats("batch_norm", x, running_mean, running_var, weight, bias)
    if x.ndim < 2:
        raise ValueError(f"batch_norm takes (batch, channels, ...), but got shape {x.shape}")
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    require_shape("batch_norm", x.shape[1:2], **vectors)
    if training and not x.size:  # there are no statistics, and nothing to normalise
        running_mean = running_var = ops.ones(x.shape[1], dtype=x.dtype, device=x.device)
        if batches is not None:
            batches += 1
    elif training:
        if _count(x) < 2:
            raise ValueError(f"batch_norm needs several values for each channel in training, but got shape {x.shape}")
        wide = working_dtype(x.dtype)
        rate = ops.reshape(momentum, 1) if isinstance(momentum, Tensor) else scalar(momentum, wide)
        return _train(x, weight, bias, (running_mean, running_var, batches), scalar(eps, wide), rate)
    if running_mean is None or running_var is None:
        raise ValueError("batch_norm needs running_mean and running_var, unless training=True")
    scale, column = ops.rsqrt(widened(running_var) + eps), _column_shape(x)
    out = (widened(x) - ops.reshape(running_mean, column)) * ops.reshape(_times(scale, weight), column)
    return cast(out if bias is None else out + ops.reshape(bias, column), x.dtype)


@logged_with_numbers
def _train(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, updated: Sequence[Tensor | None], eps: Any, momentum: Any
) -> Tensor:
    plan = plan_for(x._value.descriptor, (kp.export_target() or x.device).capabilities)
    x = in_order(x, plan.order)
    fusion.evaluate(x._value)
    for each in updated:
        if each is not None:
            each.__kernelpy_array__(written=True)
    optional = weight, *updated
    operands = [each._value if isinstance(each, Tensor) else each for each in (x, eps, momentum, *optional)]
    constant = plan, _count(x), tuple([each is not None for each in optional])
    statistics = fusion.launch(_launch_forward, constant, [each for each in operands if each is not None])
    mean, _, scale = _columns(statistics, x)
    deviations = _deferred(operator.sub, x, x._value, mean)
    if bias is None:
        out = Tensor(_deferred(operator.mul, x, deviations, scale, dtype=x.dtype))
    else:
        shift = stored(bias._array().reshape(_column_shape(x)), bias._value.memory)
        out = Tensor(_deferred(_scaled_and_shifted, x, deviations, scale, shift, dtype=x.dtype))
    dtypes = tuple([x.dtype if each is None else each.dtype for each in (weight, bias)])
    tape.record(out, (x, weight, bias), _backward, x, weight, eps, statistics, plan, dtypes)
    return out


def _launch_forward(constant: tuple[Plan, int, Any], x: kp.Array, eps: Any, momentum: Any, *arrays: Any) -> kp.Array:
    (plan, count, given), rest = constant, iter(arrays)
    optional = [next(rest) if is_given else None for is_given in given]
    return _channel_statistics.statistics(plan.launch(None, x), count, eps, momentum, *optional)


def _backward(
    grad: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    weight: Tensor | None,
    eps: Any,
    statistics: kp.Array,
    plan: Plan,
    dtypes: tuple[kp.DType, ...],
) -> list[Tensor | None]:
    if modes.tracks_gradients:
        return _taped_backward(grad, x, weight, eps)
    value = in_order(grad, plan.order)._value
    source, leaves = inlined(value, plan.groups)
    # Storing it costs no more than reading a second array again, and a residual connection will want it too.
    keeps = sum(type(each) is Value and each.shape == x.shape and each is not x._value for each in leaves) > 1
    constant = plan, _count(x), source, keeps, dtypes
    kept, of_weight, of_bias, factors = fusion.launch(
        _launch_backward, constant, [x._value, stored(statistics), *leaves]
    )
    if keeps:
        value.materialise(kept)
    (mean, _, scale), (slope, offset) = _columns(statistics, x), _columns(factors, x)
    loss = _deferred(_linear, x, _deferred(operator.sub, x, x._value, mean), slope, offset)
    of_x = _deferred(_scaled_difference, x, value, loss, scale, dtype=x.dtype)
    return [Tensor(of_x), Tensor(stored(of_weight)), Tensor(stored(of_bias))]


def _launch_backward(constant: tuple[Any, ...], x: kp.Array, statistics: kp.Array, *leaves: Any) -> tuple[Any, ...]:
    plan, count, source, keeps, dtypes = constant
    kept = orders.empty(x.shape, x.dtype, x.device, plan.order) if keeps else None
    rest = statistics[0], *([] if kept is None else [plan.view(kept)]), *source.arguments(leaves)
    partials = plan.launch(source.read, x, *rest, keeps=keeps)
    return kept, *_channel_statistics.gradients(partials, count, statistics[1], dtypes)


def _taped_backward(grad: Tensor, x: Tensor, weight: Tensor | None, eps: Any) -> list[Tensor | None]:
    """The same in tensor ops, for higher derivatives."""
    axes, grad, x = (0, *range(2, x.ndim)), widened(grad), widened(x)
    deviations = x - ops.mean(x, axis=axes, keepdims=True)
    inverse = ops.rsqrt(ops.mean(ops.square(deviations), axis=axes) + eps)
    standard = deviations * ops.reshape(inverse, _column_shape(x))
    of_weight, of_bias = ops.sum(chain(grad, standard), axis=axes), ops.sum(grad, axis=axes)
    slope, offset, scale = (
        ops.reshape(each, _column_shape(x))
        for each in (of_weight / _count(x), of_bias / _count(x), _times(inverse, weight))
    )
    return [chain(grad - offset - chain(slope, standard), scale), of_weight, of_bias]


def _scaled_and_shifted(deviation: Any, scale: Any, shift: Any) -> Any:
    return deviation * scale + shift


def _linear(deviation: Any, slope: Any, offset: Any) -> Any:
    return kp.where(slope == 0, 0, deviation * slope) + offset


def _scaled_difference(grad: Any, loss: Any, scale: Any) -> Any:
    return kp.where(grad == loss, 0, (grad - loss) * scale)


def _deferred(function: Function, like: Tensor, *operands: Value, dtype: kp.DType | None = None) -> Value:
    order = orders.order_of(like._value.descriptor)
    return fusion.defer(
        function, operands, orders.dense(like.shape, dtype or working_dtype(like.dtype), like.device, order)
    )


def _columns(rows: kp.Array, x: Tensor) -> list[Value]:
    """Each row, shaped to broadcast along the channels of `x`."""
    columns = rows.reshape(len(rows), *_column_shape(x))
    return [stored(columns[number]) for number in range(len(rows))]


def _column_shape(x: Tensor) -> tuple[int, ...]:
    return x.shape[1], *[1] * (x.ndim - 2)


def _count(x: Tensor) -> int:
    """Of the elements in a channel."""
    return x.shape[0] * math.prod(x.shape[2:])


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor
