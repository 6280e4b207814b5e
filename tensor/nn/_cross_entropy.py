"""Cross-entropy against class indices: two launches forward, and one backward."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import scalar
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.elementwise import chain
from tensor._ops.mapping import cast
from tensor.nn._activations import tape_log_softmax
from tensor.nn._losses import require_reduction
from tensor.nn._operands import positions, require_floats, widened

_THREADS = 256
_MAX_ROWS_FOR_ONE_GROUP = 16 * _THREADS


class _Options(NamedTuple):
    ignored: int | None  # None if no label can have that value
    smoothing: float
    reduction: str


def cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """`-log_softmax(logits)` at each label. The classes are on axis 1, or on the only axis.

    Labels equal to `ignore_index` add nothing, and do not count in the mean. Any other that is no class is an error.
    """
    _check(logits, labels, reduction, label_smoothing)
    if labels.dtype.bits < 32:
        labels = cast(labels, kp.i32)
    index, kind = operator.index(ignore_index), labels.dtype
    options = _Options(index if kind.min <= index <= kind.max else None, label_smoothing, reduction)
    rows, flat = widened(logits), labels
    if rows.ndim != 2:
        rows = rows if rows.ndim == 1 else ops.permute_dims(rows, (0, *range(2, rows.ndim), 1))
        rows, flat = ops.reshape(rows, (labels.size, rows.shape[-1])), ops.reshape(labels, labels.size)
    if reduction != "none" and 0 < flat.size <= _MAX_ROWS_FOR_ONE_GROUP:
        return cast(_losses(rows, flat, options), logits.dtype)
    losses = _losses(rows, flat, options._replace(reduction="none"))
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


@logged
def _losses(logits: Tensor, labels: Tensor, options: _Options) -> Tensor:
    arrays = call_traced(_forward, options, [logits._array(), labels._array()])
    out, logs, divisor = [None if array is None else Tensor(stored(array)) for array in arrays]
    assert out is not None and logs is not None
    if tape.is_tracked(logits):
        tape_log_softmax(logs, logits, -1)  # for second derivatives
        classes = positions(logits.shape[1], labels.dtype, labels.device)
        tape.derive(out, (logits, _gradient, logs, labels, classes, divisor, options))
    return out


def _forward(options: _Options, logits: kp.Array, labels: kp.Array) -> tuple[kp.Array, kp.Array, kp.Array | None]:
    """The loss, the log-probabilities, and what a total was divided by."""
    logs, (ignored, smoothing, reduction) = lib.log_softmax(logits, -1), options
    smoothed = (lib.sum(logs, axis=1), scalar(smoothing, logs.dtype)) if smoothing else ()
    given = logs, labels, ignored is not None, scalar(ignored or 0, labels.dtype), *smoothed
    if reduction == "none":
        _each_loss[labels.size](out := kp.empty(labels.shape, logs.dtype, logs.device), *given)
        return out, logs, None
    out, divisor = (kp.empty((), logs.dtype, logs.device) for _ in range(2))
    _total_loss[_THREADS](out, divisor, reduction == "mean", *given)
    return out, logs, divisor


def _gradient(
    grad: Tensor, logs: Tensor, labels: Tensor, classes: Tensor, divisor: Tensor | None, options: _Options
) -> Tensor:
    (ignored, smoothing, _), labels = options, labels[:, None]
    is_label, probs = classes == labels, ops.exp(logs)
    errors = ops.where(is_label, probs - (1 - smoothing), probs)
    if smoothing:
        errors = errors - smoothing / len(classes)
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
