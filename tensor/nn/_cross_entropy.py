"""Cross-entropy against class indices: two launches forward, and one backward."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import kernelpy as kp
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import scalar
from tensor._core.modes import no_grad
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.elementwise import chain
from tensor._ops.mapping import cast
from tensor.nn._activations import log_softmax
from tensor.nn._losses import require_reduction
from tensor.nn._operands import positions, require_floats, widened

_THREADS = 256
_MAX_ROWS_FOR_ONE_GROUP = 16 * _THREADS


class _Options(NamedTuple):
    ignored: int | None  # None if no label can have that value
    smoothing: float


def cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """`-log_softmax(logits)` at each label. The classes are on axis 1, or on the only axis.

    Labels equal to `ignore_index` add nothing, and do not count in the mean. Any other that is no class is an error.
    """
    _check(logits, labels, reduction, label_smoothing)
    labels, index = cast(labels, kp.i32) if labels.dtype.bits < 32 else labels, operator.index(ignore_index)
    options = _Options(index if labels.dtype.min <= index <= labels.dtype.max else None, label_smoothing)
    rows = logits if logits.ndim <= 2 else ops.permute_dims(logits, (0, *range(2, logits.ndim), 1))
    rows, flat = ops.reshape(widened(rows), (labels.size, rows.shape[-1])), ops.reshape(labels, labels.size)
    if reduction != "none" and 0 < flat.size <= _MAX_ROWS_FOR_ONE_GROUP:
        return cast(_losses(rows, flat, options, reduction), logits.dtype)
    losses = _losses(rows, flat, options, "none")
    if reduction == "none":
        return cast(ops.reshape(losses, labels.shape), logits.dtype)
    count = 1 if reduction == "sum" else flat.size if options.ignored is None else ops.sum(flat != options.ignored)
    return cast(ops.sum(losses) / count, logits.dtype)


def _check(logits: Tensor, labels: Tensor, reduction: str, smoothing: float) -> None:
    require_floats("cross_entropy", logits)
    require_tensors("cross_entropy", logits, labels)
    require_reduction(reduction)
    if not labels.dtype.is_integer:
        raise TypeError(f"cross_entropy takes class indices as labels, not {labels.dtype}; cast with astype")
    if not logits.ndim or labels.shape != (logits.shape[:1] + logits.shape[2:] if logits.ndim > 1 else ()):
        raise ValueError(
            "cross_entropy takes logits (batch, classes, ...) and labels (batch, ...), "
            f"but got the shapes {logits.shape} and {labels.shape}"
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is from 0 to 1, but got {smoothing}")


def _losses(logits: Tensor, labels: Tensor, options: _Options, reduction: str) -> Tensor:
    logs, (ignored, smoothing) = log_softmax(logits), options
    with no_grad():
        smoothed = (ops.sum(logs, axis=1), scalar(smoothing, logs.dtype)) if smoothing else ()
    given = logs._array(), labels, ignored is not None, scalar(ignored or 0, labels.dtype), *smoothed
    out, divisor = ops.empty(labels.shape if reduction == "none" else (), dtype=logs.dtype, device=logs.device), None
    if reduction == "none":
        _each_loss[labels.size](out, *given)
    else:
        divisor = ops.empty_like(out)
        _total_loss[_THREADS](out, divisor, reduction == "mean", *given)
    return tape.derive(out, (logits, _gradient, logs, labels, divisor, options))


def _gradient(grad: Tensor, logs: Tensor, labels: Tensor, divisor: Tensor | None, options: _Options) -> Tensor:
    (ignored, smoothing), classes, labels = options, logs.shape[1], labels[:, None]
    is_label, probs = positions(classes, labels.dtype, labels.device) == labels, ops.exp(logs)
    errors = ops.where(is_label, probs - (1 - smoothing), probs)
    if smoothing:
        errors = errors - smoothing / classes
    result = chain(grad[:, None] if divisor is None else grad / divisor, errors)
    return result if ignored is None else ops.where(labels == ignored, 0, result)


def _loss_at(row: Any, logs: Any, labels: Any, can_ignore: Any, ignored: Any, *smoothed: Any) -> Any:
    """The loss, and whether it counts."""
    label, classes = labels[row], logs.shape[1]
    if can_ignore and label == ignored:
        return logs.dtype(0), 0
    assert 0 <= label < label.dtype(classes), f"the label {label} is out of range for {classes} classes"
    if not smoothed:
        return -logs[row, label], 1
    sums, smoothing = smoothed
    return (smoothing - 1) * logs[row, label] - smoothing * sums[row] / classes, 1


@kp.kernel
def _each_loss(out: Any, *given: Any) -> None:
    row = kp.global_id()
    out[row] = _loss_at(row, *given)[0]


@kp.kernel(workgroup=_THREADS)
def _total_loss(out: Any, divisor: Any, is_mean: Any, *given: Any) -> None:
    total, count, rows = out.dtype(0), 0, len(given[0])
    for start in range(0, rows, _THREADS):
        if (row := start + kp.local_id()) < rows:
            loss, counts = _loss_at(row, *given)
            total += loss
            count += counts
    total, count = kp.group_sum(total), kp.group_sum(count)
    if kp.local_id() == 0:
        divisor[()] = count = count if is_mean else 1
        out[()] = total / count if count else kp.nan
