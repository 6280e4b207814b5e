"""Cross-entropy against class indices: it keeps two numbers for each row, beside the logits themselves."""

from __future__ import annotations

import operator
import weakref
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import call_traced
from tensor import _ops as ops
from tensor._core import tape
from tensor._core.dtypes import scalar, working_dtype
from tensor._core.layouts import is_contiguous
from tensor._core.modes import is_grad_enabled, modes
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops.autocasting import get_autocast_dtype
from tensor._ops.elementwise import chain
from tensor._ops.mapping import cast, copy
from tensor.nn._activations import log_softmax, softmax
from tensor.nn._logits import row_statistics, write_gradient
from tensor.nn._losses import nll_loss, require_reduction
from tensor.nn._operands import positions, require_floats, widened

_THREADS = 256
_MAX_ROWS_FOR_ONE_GROUP = 16 * _THREADS


class _Options(NamedTuple):
    ignored: int | None  # None if no label can have that value
    smoothing: float
    reduction: str

    def for_kernels(self, labels: kp.Array) -> tuple[Any, ...]:
        return labels, self.ignored is not None, scalar(self.ignored or 0, labels.dtype)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log_softmax(logits)` at each label. The classes are on axis 1, or on the only axis.

    Labels equal to `ignore_index` add nothing, and do not count in the mean. Any other that is no class is an error.
    `weight` is by class.
    """
    _check(logits, labels, reduction, label_smoothing)
    dtype = logits.dtype if get_autocast_dtype() is None else working_dtype(logits.dtype)  # with no cast of the logits
    if weight is not None:
        return cast(_weighted(widened(logits), labels, weight, ignore_index, reduction, label_smoothing), dtype)
    if labels.dtype.bits < 32:
        labels = cast(labels, kp.i32)
    index, kind = operator.index(ignore_index), labels.dtype
    options = _Options(index if kind.min <= index <= kind.max else None, label_smoothing, reduction)
    rows, flat = logits, labels
    if rows.ndim != 2:
        rows = rows if rows.ndim == 1 else ops.permute_dims(rows, (0, *range(2, rows.ndim), 1))
        rows, flat = ops.reshape(rows, (labels.size, rows.shape[-1])), ops.reshape(labels, labels.size)
    if reduction != "none" and 0 < flat.size <= _MAX_ROWS_FOR_ONE_GROUP:
        return cast(_losses(rows, flat, options), dtype)
    losses = _losses(rows, flat, options._replace(reduction="none"))
    if reduction == "none":
        return cast(ops.reshape(losses, labels.shape), dtype)
    count = 1 if reduction == "sum" else flat.size if options.ignored is None else ops.sum(flat != options.ignored)
    return cast(ops.sum(losses) / count, dtype)


def _weighted(logits: Tensor, labels: Tensor, weight: Tensor, ignored: int, reduction: str, smoothing: float) -> Tensor:
    axis, counts = min(1, logits.ndim - 1), labels != float(ignored)
    losses = nll_loss(logs := log_softmax(logits, axis), labels, weight, ignore_index=ignored, reduction="none")
    if smoothing:
        spread = ops.mean(ops.moveaxis(logs, axis, -1) * weight, axis=-1)
        losses = (1 - smoothing) * losses - smoothing * ops.where(counts, spread, 0)
    if reduction != "mean":
        return losses if reduction == "none" else ops.sum(losses)
    return ops.sum(losses) / ops.sum(ops.where(counts, widened(weight[ops.where(counts, labels, 0)]), 0))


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
    logits = logits if is_contiguous(logits._array()) else copy(logits)
    arrays = call_traced(_forward, options, [logits._array(), labels._array()])
    out, statistics, *divisor = [Tensor(stored(array)) for array in arrays]
    return tape.derive(out, (logits, _gradient, options, logits, statistics, labels, *divisor))


def _forward(options: _Options, logits: kp.Array, labels: kp.Array) -> tuple[kp.Array, ...]:
    """The loss, the statistics of the rows, and for a total what it was divided by."""
    statistics = row_statistics(logits)
    given, dtype = (logits, statistics, *options.for_kernels(labels)), statistics.dtype
    if options.smoothing:
        shifted = lib.Mapped(operator.sub, (logits, statistics[:, :1]), logits.shape, dtype)
        given += lib.sum(shifted, axis=1), scalar(options.smoothing, dtype)
    if options.reduction == "none":
        _each_loss[labels.size](out := kp.empty(labels.shape, dtype, logits.device), *given)
        return out, statistics
    out, divisor = (kp.empty((), dtype, logits.device) for _ in range(2))
    _total_loss[_THREADS](out, divisor, options.reduction == "mean", *given)
    return out, statistics, divisor


def _gradient(
    grad: Tensor, options: _Options, logits: Tensor, statistics: Tensor, labels: Tensor, *divisor: Tensor
) -> Tensor:
    if is_grad_enabled():
        return _taped_gradient(grad / divisor[0] if divisor else grad[:, None], options, logits, labels[:, None])
    arrays = [x._array() for x in (logits, statistics, labels, grad, *divisor)]
    return Tensor(stored(call_traced(_backward, (options, _is_last_holder(logits)), arrays)))


def _is_last_holder(x: Tensor) -> bool:
    """Whether no other tensor, pending op or saved copy has its memory. To find out, it lets go of it for a moment."""
    array, memory = x._array(), x._value.memory
    if memory.is_foreign or memory.recording is not (modes.recording and modes.recording.token):
        return False
    reference, x._value = weakref.ref(memory), stored(array)
    del memory
    if (survivor := reference()) is not None:
        x._value = stored(array, survivor)
    return survivor is None


def _backward(
    constant: tuple[_Options, bool], logits: kp.Array, statistics: kp.Array, labels: kp.Array, *grad: kp.Array
) -> kp.Array:
    """The logits are the largest array of a language model, so their gradient takes their place if it can."""
    options, is_in_place = constant
    out = logits if is_in_place else kp.empty(logits.shape, logits.dtype, logits.device)
    smoothing = scalar(options.smoothing, statistics.dtype)
    write_gradient(logits, out, statistics, *options.for_kernels(labels), smoothing, *grad)
    return out


def _taped_gradient(grad: Tensor, options: _Options, logits: Tensor, labels: Tensor) -> Tensor:
    (ignored, smoothing, _), classes = options, logits.shape[1]
    is_label, probs = positions(classes, labels.dtype, labels.device) == labels, softmax(widened(logits))
    errors = ops.where(is_label, probs - (1 - smoothing), probs)
    result = chain(grad, errors - smoothing / classes if smoothing else errors)
    return result if ignored is None else ops.where(labels == ignored, 0, result)


def _loss_at(row: Any, logits: Any, statistics: Any, labels: Any, can_ignore: Any, ignored: Any, *smoothed: Any) -> Any:
    """The loss, and whether it counts."""
    label, classes = labels[row], logits.shape[1]
    if can_ignore and label == ignored:
        return statistics.dtype(0), 0
    assert 0 <= label < label.dtype(classes), f"the label {label} is out of range for {classes} classes"
    shifted = logits[row, label] - statistics[row, 0]
    if smoothed:
        sums, smoothing = smoothed
        shifted = (1 - smoothing) * shifted + smoothing * sums[row] / classes
    return kp.log(statistics[row, 1]) - shifted, 1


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
