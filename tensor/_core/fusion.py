"""Defers elementwise ops and products, and launches as few kernels as it can when their results are needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import kernelpy as kp
from kernelpy import lib
from tensor._core.cuts import MOST_STEPS, next_cut
from tensor._core.expressions import Expression
from tensor._core.modes import modes
from tensor._core.values import Function, Memory, Operand, Shape, Value, product, stored, unchanged
from tensor._core.windows import Window


def defer(function: Function, operands: tuple[Operand, ...], shape: Shape, dtype: kp.DType, device: kp.Device) -> Value:
    """`function` may be inlined on tiles, so it chooses with `kp.where`, and never with a run-time branch."""
    if dtype.bits == 64 and not device.supports(dtype):  # now, and not wherever the value comes to be computed
        raise kp.DeviceError(f"{device!r} lacks {dtype}; cast to a 32-bit type or use another device")
    value = _pending(function, operands, shape, dtype, device)
    if not modes.fuses:
        evaluate(value)
    return value


def constant(number: Any, shape: Shape, dtype: kp.DType, device: kp.Device) -> Value:
    """It stays pending even with fusion off: a number that a gradient uses takes no launch."""
    return _pending(unchanged, (number,), shape, dtype, device)


def snapshot(value: Value) -> Value:
    """What `value` holds now, for `recalled`. It is copied only if it is about to be written."""
    return _pending(unchanged, (value,), value.shape, value.dtype, value.device)


def recalled(snapshot: Value) -> Value:
    original = snapshot.operands[0] if snapshot.array is None else snapshot
    assert isinstance(original, Value)
    return original


def _pending(function: Function, operands: tuple[Operand, ...], shape: Shape, dtype: kp.DType, on: kp.Device) -> Value:
    value = Value(shape, dtype, on, Memory())
    value.function, value.operands = function, operands
    steps, can_wait = 1, True
    for operand in operands:
        if isinstance(operand, Value):
            if operand.memory.recording is not None:
                _refuse_abandoned(operand)
            steps += operand.steps
            operand.memory.add_reader(value)
            can_wait &= not operand.memory.is_foreign
    value.steps = steps if steps < MOST_STEPS else _count_steps(value)
    if not can_wait:
        evaluate(value)
    return value


def _count_steps(value: Value) -> int:
    """Exactly, after making room if there are too many."""
    while (steps := len(Expression(value).pending)) > MOST_STEPS:
        evaluate(max((each for each in value.operands if isinstance(each, Value)), key=lambda each: each.steps))
    return steps


def evaluate(value: Value) -> kp.Array:
    """The array of `value`, to be read at once."""
    if (recording := modes.recording) is not None and value.memory.recording is not recording.token:
        recording.note_read(value.memory)
        if value.array is None:
            with recording.paused():  # it was asked for once, and not at each replay
                evaluate(value)
    if value.memory.recording is not None:
        _refuse_abandoned(value)
    while value.array is None:
        expression = _cut_down(value, takes_product=True)
        if value.array is None:
            value.settle(_compute(expression, value))
    return value.array


def _refuse_abandoned(value: Value) -> None:
    if value.memory.is_abandoned:
        raise kp.CaptureError("this tensor was never computed, because the call under T.jit that made it failed")


def reduce(reduction: Callable[..., kp.Array], value: Value, **options: Any) -> Value:
    """A reduction of `kp.lib`, which computes a pending value as it reads it."""
    if value.array is None:
        expression = _cut_down(value, takes_product=False)
        if value.array is None:
            mapped = lib.Mapped(expression.function, _arguments(expression.leaves), value.shape, value.dtype)
            return stored(reduction(mapped, device=value.device, **options))
    return stored(reduction(evaluate(value), **options))


def write(target: Value, source: Value, *, is_spent: bool = False) -> None:
    """Stores `source`, broadcast. If it `is_spent`, nothing will ask for it again, so it may read what it replaces."""
    array, memory = evaluate(target), target.memory
    can_stream = is_spent and not source.memory.pending_readers()
    if source.array is None:
        expression = _cut_down(source, takes_product=False)
        aliases = [leaf for leaf in expression.leaves if isinstance(leaf, Value) and leaf.memory is memory]
        is_inner = any(reader in expression and reader is not source for reader in memory.pending_readers())
        if aliases and (is_inner or not can_stream or aliases != [target]):
            evaluate(source)
    elif source.memory is memory or (source.memory.is_foreign and memory.is_foreign):
        if source.memory is memory and Window.of(source.array) == Window.of(array):
            return
        source = stored(_compute(Expression(source), source))
    prepare_to_write(memory, sparing=source)
    expression = _cut_down(source, takes_product=False)
    lib.map(expression.function, *_arguments(expression.leaves), out=array)


def prepare_to_write(memory: Memory, sparing: Value | None = None) -> None:
    """Runs the pending readers, so that each sees its operands as they were when it was asked for."""
    if memory.readers:
        for reader in memory.pending_readers():
            if reader is not sparing and not reader.memory.is_abandoned:
                evaluate(reader)
        memory.readers = []
    if (recording := modes.recording) is not None:
        recording.note_write(memory)


def _cut_down(root: Value, takes_product: bool) -> Expression:
    """Computes parts of `root`, or all of it, until one kernel can do the rest."""
    _refuse_abandoned(root)
    while True:
        expression = Expression(root)
        is_plain_product = takes_product and root.function is product
        if root.array is not None or is_plain_product or (cut := next_cut(expression, root, takes_product)) is None:
            return expression
        evaluate(cut)


def _compute(expression: Expression, root: Value) -> kp.Array:
    for leaf in expression.leaves:
        if isinstance(leaf, Value) and leaf.array is None:
            return _multiply(leaf, root)
    out = kp.empty(root.shape, root.dtype, root.device)
    lib.map(expression.function, *_arguments(expression.leaves), out=out)
    return out


def _multiply(factors: Value, root: Value) -> kp.Array:
    epilogue: dict[str, Any] = {}
    if factors is not root:
        expression = Expression(root, first_leaf=factors)
        epilogue = {"epilogue": expression.function, "operands": _arguments(expression.leaves[1:]), "dtype": root.dtype}
    result: kp.Array = lib.matmul(*_arguments(factors.operands)[:2], **epilogue)
    return result


def _arguments(leaves: list[Operand] | tuple[Operand, ...]) -> tuple[Any, ...]:
    return tuple([evaluate(leaf) if isinstance(leaf, Value) else leaf for leaf in leaves])
