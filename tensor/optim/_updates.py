"""Updates several parameters, and their state, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import kernelpy as kp
from tensor._core.tensor import Tensor
from tensor._core.windows import is_contiguous

_MOST_UPDATES = 8  # in one launch; each has code of its own, which takes time to compile


def batches(count: int, most: int, arrays_each: int, others: int, device: kp.Device) -> Iterator[slice]:
    """Divides `count` parameters between as few launches as can take their arrays."""
    if (limit := device.info["limits"].get("arrays")) is not None:
        most = min(most, (limit - others) // arrays_each)
    return (slice(start, min(start + most, count)) for start in range(0, count, most))


def update(rule: Callable[..., Any], rows: Sequence[Sequence[Tensor]], factors: kp.Array, *numbers: Any) -> None:
    """Each row is a parameter and its state, the largest first. `factors` has a row for each too.

    `rule(factors, numbers, grad, value, *state)` takes one element of each, and gives the new value and state.
    """
    width = 1 + len(rows[0])
    for batch in batches(len(rows), _MOST_UPDATES, width, 1, factors.device):
        arrays: list[kp.Array] = []
        copies = []
        for param, *state in rows[batch]:
            target = param
            if not is_contiguous(param._array()):
                copies.append((param, target := param.clone()))
            grad = param.grad
            assert grad is not None
            grad = grad if is_contiguous(grad._array()) else grad.clone()
            arrays += grad._array(), *(each.__kernelpy_array__(written=True) for each in (target, *state))
        flat = [array if array.ndim == 1 else array.reshape(array.size) for array in arrays]
        _update[flat[0].size](rule, len(numbers), width, factors[batch], *numbers, *flat)
        for param, copy in copies:
            param[...] = copy


@kp.kernel
def _update(rule: kp.Const, count: kp.Const, width: kp.Const, factors: Any, *rest: Any) -> None:
    i, numbers, arrays = kp.global_id(), rest[:count], rest[count:]
    for row in kp.unroll(range(len(arrays) // width)):
        grad, *targets = arrays[row * width : (row + 1) * width]
        if i < len(grad):
            elements = [factors.dtype(array[i]) for array in (grad, *targets)]
            for target, element in zip(targets, rule(factors[row], numbers, *elements), strict=True):
                target[i] = element
