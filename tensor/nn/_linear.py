"""The functions of `Linear`, `Embedding` and `Dropout`."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import kernelpy as kp
from kernelpy.interop.traces import Descriptor, contiguous
from tensor import _ops as ops
from tensor import random
from tensor._core import fusion, tape
from tensor._core.dtypes import promote, scalar, working_dtype
from tensor._core.modes import modes
from tensor._core.oplog import logged, logged_with_numbers
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Product, Shape, stored
from tensor._ops.autocasting import get_autocast_dtype, is_castable, lowered
from tensor._ops.gather_kernels import GatherSpec
from tensor._ops.gathering import scatter_add
from tensor._ops.mapping import cast, mapped
from tensor._ops.quantized import QuantizedTensor, rows_of
from tensor.nn._activations import in_place_if
from tensor.nn._operands import require_floats, require_one_dtype, require_shape

_GROUP = 32, 8  # threads down a column, and columns
_MAX_ROWS = 32 * _GROUP[0]  # for one workgroup
_BY_ROWS = Product(transposes=True)
_BY_MATMUL = {"f8e4m3", "f8e5m2", "c64", "c128"}  # weights whose product and gradients need its rules
_MAX_RESULTS = 1024
_results: dict[Hashable, Descriptor] = {}  # by the descriptors of operands that have passed the checks


def linear(x: Tensor, weight: Tensor | QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape `(outputs, inputs)`."""
    x, weight = lowered(x), lowered(weight)
    if isinstance(weight, QuantizedTensor) or (isinstance(weight, Tensor) and weight.dtype.name in _BY_MATMUL):
        _check_linear(x, weight, bias := lowered(bias))
        return x @ weight.mT if bias is None else x @ weight.mT + bias
    return _linear(x, weight, bias, get_autocast_dtype())


@logged
def _linear(x: Tensor, weight: Tensor, given_bias: Tensor | None, autocast: kp.DType | None) -> Tensor:
    """It casts the bias itself, so that the sums of its gradient are stored in its own dtype."""
    require_tensors("linear", x, weight, weight if given_bias is None else given_bias)
    bias = cast(given_bias, autocast) if autocast and is_castable(given_bias) else given_bias
    key = x._value.descriptor, weight._value.descriptor, None if bias is None else bias._value.descriptor
    if (result := _results.get(key)) is None:
        _check_linear(x, weight, bias)
        if len(_results) == _MAX_RESULTS:
            _results.clear()
        result = _results[key] = contiguous((*x.shape[:-1], weight.shape[0]), x.dtype, x.device)
    fusion.evaluate(x._value)
    fusion.evaluate(weight._value)
    value = fusion.defer(_BY_ROWS, (x._value, weight._value), result)
    out = Tensor(value if bias is None else fusion.defer(operator.add, (value, bias._value), result))
    if modes.tracks_gradients:
        saved = None if weight._edge is None else x, None if x._edge is None else weight
        tape.record(
            out, (x, weight, given_bias), _linear_backward, *saved, None if given_bias is None else given_bias.dtype
        )
    return out


def _check_linear(x: Tensor, weight: Tensor | QuantizedTensor, bias: Tensor | None) -> None:
    plain = None if isinstance(weight, QuantizedTensor) else weight
    require = require_tensors if weight.dtype.is_complex else require_floats
    require("linear", x, *[each for each in (plain, bias) if each is not None])
    require_one_dtype("linear", x, plain, bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"linear cannot apply a weight of shape {weight.shape} to an input of shape {x.shape}")
    require_shape("linear", weight.shape[:1], bias=bias)


def _linear_backward(
    grad: Tensor, wanted: Sequence[bool], x: Tensor, weight: Tensor, of_bias: kp.DType
) -> list[Tensor | None]:
    """The weight's gradient comes in the weight's own layout, so it becomes `.grad` with no copy."""
    ops.evaluate(grad)
    rows = _as_rows(grad)
    return [
        grad @ weight if wanted[0] else None,
        rows.mT @ _as_rows(x) if wanted[1] else None,
        _column_sums(rows, of_bias) if wanted[2] else None,
    ]


def _column_sums(rows: Tensor, dtype: kp.DType) -> Tensor:
    """On a GPU, `sum` takes two launches for all but the smallest batch, and the launches are most of its cost."""
    if not rows.device.capabilities.on_chip_shared_memory or len(rows) > _MAX_ROWS or modes.tracks_gradients:
        return ops.sum(rows, axis=0, dtype=promote(rows.dtype, dtype))
    sums = kp.empty(rows.shape[1], dtype, rows.device)
    _add_columns[_GROUP[0], sums.size](rows._array(), sums)
    return Tensor(stored(sums))


@kp.kernel(workgroup=_GROUP)
def _add_columns(rows: Any, sums: Any) -> None:
    parts = kp.shared(_GROUP, working_dtype(rows.dtype))
    part, lane, column, total = kp.local_id(0), kp.local_id(1), kp.global_id(1), parts.dtype(0)
    if column < len(sums):
        for row in range(part, len(rows), _GROUP[0]):
            total += rows[row, column]
    parts[part, lane] = total
    kp.barrier()
    if part == 0 and column < len(sums):
        sums[column] = sum(parts[each, lane] for each in range(_GROUP[0]))


def _as_rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def embedding(indices: Tensor, weight: Tensor | QuantizedTensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at `indices`, none of which may be negative. Row `padding_idx` gets no gradient."""
    require_tensors("embedding", indices, weight.data if isinstance(weight, QuantizedTensor) else weight)
    if not indices.dtype.is_integer:
        raise TypeError(f"embedding takes integer indices, not {indices.dtype}; cast with astype")
    if weight.ndim != 2:
        raise ValueError(f"the weight of embedding is a matrix, but has shape {weight.shape}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx is {padding_idx}, but the embedding has {len(weight)} rows")
    if isinstance(weight, QuantizedTensor):
        return rows_of(weight, indices)
    return _embedding(indices, weight, padding_idx)


@logged
def _embedding(indices: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    flat, width = ops.reshape(indices, -1), weight.shape[1]
    rows = kp.empty((flat.size, width), weight.dtype, weight.device)
    _look_up[rows.shape](flat._array(), weight._array(), rows)
    out = Tensor(stored(rows.reshape((*indices.shape, width))))
    return tape.derive(out, (weight, _embedding_gradient, flat, weight.shape, padding_idx))


def _embedding_gradient(grad: Tensor, flat: Tensor, shape: Shape, padding_idx: int | None) -> Tensor:
    total = scatter_add(_as_rows(grad), (flat,), GatherSpec.of(shape, (0,), 0, flat.shape))
    if padding_idx is not None:
        total[padding_idx] = 0
    return total


@kp.kernel
def _look_up(indices: Any, weight: Any, rows: Any) -> None:
    i, j = kp.global_id(0), kp.global_id(1)
    index = indices[i]
    assert index >= 0, f"the index {index} of an embedding is negative"
    rows[i, j] = weight[index, j]


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: random.Generator | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""
    device = require_floats("dropout", x)
    if not 0 <= p <= 1:
        raise ValueError(f"the probability of dropout is from 0 to 1, but got {p}")
    if not training or p == 0:
        return x
    is_dropped = random.bernoulli(x.shape, p, device=device, generator=generator)
    return in_place_if(inplace, x, _dropped(x, is_dropped, scalar(1 / (1 - p) if p < 1 else 0, working_dtype(x.dtype))))


@logged_with_numbers
def _dropped(x: Tensor, is_dropped: Tensor, scale: Any) -> Tensor:
    """`x` is the first operand, so the result has its memory order."""
    out = mapped("dropout", _drop, (x, is_dropped, scale), x.dtype)
    return tape.derive(out, (x, _dropped, is_dropped, scale))


def _drop(x: Any, is_dropped: Any, scale: Any) -> Any:
    return kp.where(is_dropped, 0, x * scale)


def dropout2d(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: random.Generator | None = None,
) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, height, width)`."""
    device = require_floats("dropout2d", x)
    if x.ndim != 4:
        raise ValueError(f"dropout2d takes (batch, channels, height, width), but got shape {x.shape}")
    ones = ops.ones((*x.shape[:2], 1, 1), dtype=working_dtype(x.dtype), device=device)
    factors = dropout(ones, p, training, generator=generator)
    return x if factors is ones else in_place_if(inplace, x, ops.astype(x * factors, x.dtype, copy=False))
