"""Updates several parameters, and their state, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import lib
from tensor._core.layouts import as_floats, is_contiguous
from tensor._core.orders import order_of
from tensor._core.values import unchanged

SKIP = -(2.0**127)  # in place of the rate, it tells the kernels of a `skippable` rule to change nothing
_MAX_UPDATES = 8  # in one launch; each has code of its own, which takes time to compile


def batches(count: int, most: int, arrays_each: int, others: int, device: kp.Device) -> Iterator[slice]:
    """Divides `count` parameters between as few launches as can take their arrays."""
    if (limit := (kp.export_target() or device).capabilities.max_arrays) is not None:
        most = min(most, (limit - others) // arrays_each)
    return (slice(start, min(start + most, count)) for start in range(0, count, most))


class Update(NamedTuple):
    step: Callable[..., None]  # takes the rule, the rate, the numbers, and a row of arrays for each parameter
    rule: Callable[..., Any]
    moments: int  # arrays of state for each parameter, without a master copy

    def width(self, dtype: kp.DType) -> int:
        return 2 + self.moments + dtype.is_narrow_float

    def launch(self, rate: kp.Array, *operands: Any) -> None:
        """The parts of a complex parameter are updated as two real ones."""
        arrays = [as_floats(x) for x in operands if isinstance(x, kp.Array)]
        width = self.width(arrays[1].dtype)
        rows = [_in_memory_order(arrays[start : start + width]) for start in range(0, len(arrays), width)]
        self.step(self.rule, rate, operands[: -len(arrays)], rows)


def _in_memory_order(row: list[kp.Array]) -> list[kp.Array]:
    """With the axes in the order in which the parameter has them in memory, as its gradient and its state do."""
    order = order_of(row[1]._descriptor)
    return [x.transpose(order) if order and x.ndim else x for x in row]


def update(rule: Callable[..., Any], rows: Sequence[Sequence[kp.Array]], factors: kp.Array, *numbers: Any) -> None:
    """Each row is a gradient, its parameter and their state, the largest first. `factors` has a row for each too.

    `rule(factors, numbers, grad, value, *state)` takes one element of each, and gives the new value and state.
    The row of a 16-bit parameter ends with its f32 master copy, which the rule does not see.
    """
    if (dtype := rows[0][1].dtype).is_narrow_float:
        rule = _through_master(rule, dtype)
    for batch in batches(len(rows), _MAX_UPDATES, len(rows[0]), 1, factors.device):
        if all(is_contiguous(row[1]) for row in rows[batch]):
            _launch(rule, rows[batch], factors[batch], numbers)
            continue
        for number in range(batch.start, batch.stop):  # one at a time, since they may be views of the same memory
            grad, param, *state = rows[number]
            _launch(rule, [(grad, copy := _copy(param), *state)], factors[number : number + 1], numbers)
            lib.map(unchanged, copy, out=param)


def _copy(array: kp.Array) -> kp.Array:
    return lib.map(unchanged, array, dtype=array.dtype)  # type: ignore[no-any-return]


@cache
def skippable(rule: Callable[..., Any]) -> Callable[..., Any]:
    def update_unless_skipped(factors: Any, numbers: Any, grad: Any, *old: Any) -> Any:
        rate, new = factors[0] if factors.ndim else factors, rule(factors, numbers, grad, *old)
        return tuple([kp.where(rate == SKIP, before, after) for before, after in zip(old, new, strict=True)])

    return update_unless_skipped


@cache
def _through_master(rule: Callable[..., Any], dtype: kp.DType) -> Callable[..., Any]:
    def update_master(factors: Any, numbers: Any, grad: Any, value: Any, *rest: Any) -> Any:
        *state, master = rest
        # A copy that does not round to the parameter is new, or the user has written to the parameter since.
        master, *state = rule(factors, numbers, grad, kp.where(dtype(master) == value, master, value), *state)
        return master, *state, master

    return update_master


def _launch(rule: Callable[..., Any], rows: Sequence[Sequence[Any]], factors: kp.Array, numbers: Sequence[Any]) -> None:
    arrays = [x for grad, *targets in rows for x in (grad if is_contiguous(grad) else _copy(grad), *targets)]
    flat = [array if array.ndim == 1 else array.reshape(array.size) for array in arrays]
    _update[flat[0].size](rule, len(numbers), len(rows[0]), factors, *numbers, *flat)


@kp.kernel
def _update(rule: kp.Const, count: kp.Const, width: kp.Const, factors: Any, *rest: Any) -> None:
    i, numbers, arrays = kp.global_id(), rest[:count], rest[count:]
    for row in kp.unroll(range(len(arrays) // width)):
        grad, *targets = arrays[row * width : (row + 1) * width]
        if i < len(grad):
            elements = [factors.dtype(array[i]) for array in (grad, *targets)]
            for target, element in zip(targets, rule(factors[row], numbers, *elements), strict=True):
                target[i] = element
