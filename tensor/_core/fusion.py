"""Defers elementwise ops and products, and launches as few kernels as it can when their results are needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import kernelpy as kp
from kernelpy import lib
from tensor._core.expressions import Expression
from tensor._core.layouts import Layout
from tensor._core.modes import modes, unrecorded
from tensor._core.partition import MAX_FUSED_OPS, next_to_materialise
from tensor._core.values import Function, Memory, Operand, Shape, Value, product, stored, unchanged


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
    value = Value(shape, dtype, on, Memory(), None, function, operands)
    op_count, can_wait = 1, True
    for operand in operands:
        if isinstance(operand, Value):
            if operand.memory.recording is not None:
                _refuse_abandoned(operand)
            op_count += operand.op_count
            operand.memory.add_reader(value)
            can_wait &= not operand.memory.is_foreign
    value.op_count = op_count if op_count < MAX_FUSED_OPS else _count_ops(value)
    if not can_wait:
        evaluate(value)
    return value


def _count_ops(value: Value) -> int:
    """The exact count, after materialising the largest operands until it is within the limit."""
    while (op_count := len(Expression(value).pending)) > MAX_FUSED_OPS:
        evaluate(max((each for each in value.operands if isinstance(each, Value)), key=lambda each: each.op_count))
    return op_count


def evaluate(value: Value) -> kp.Array:
    """The array of `value`, to be read at once."""
    if (recording := modes.recording) is not None and value.memory.recording is not recording.token:
        recording.read.add(weakref.ref(value.memory))
        if value.array is None:
            with unrecorded():  # it was asked for once, and not at each replay
                evaluate(value)
    if value.memory.recording is not None:
        _refuse_abandoned(value)
    while value.array is None:
        expression = _partition(value, takes_product=True)
        if value.array is None:
            value.materialise(_compute(expression, value))
    return value.array


def _refuse_abandoned(value: Value) -> None:
    if value.memory.is_abandoned:
        raise kp.CaptureError("this tensor was never computed, because the call under T.jit that made it failed")


def reduce(reduction: Callable[..., kp.Array], value: Value, **options: Any) -> Value:
    """A reduction of `kp.lib`, which computes a pending value as it reads it."""
    if value.array is None:
        expression = _partition(value, takes_product=False)
        if value.array is None:
            mapped = lib.Mapped(expression.function, _arguments(expression.leaves), value.shape, value.dtype)
            return stored(reduction(mapped, device=value.device, **options))
    return stored(reduction(evaluate(value), **options))


def write(target: Value, source: Value, *, is_last_use: bool = False) -> None:
    """Stores `source`, broadcast. At its last use it need not be kept, so it may read the elements that it replaces."""
    array, memory = evaluate(target), target.memory
    can_run_in_place = is_last_use and not source.memory.pending_readers()
    if source.array is None:
        expression = _partition(source, takes_product=False)
        aliases = [leaf for leaf in expression.leaves if isinstance(leaf, Value) and leaf.memory is memory]
        is_inner = any(reader in expression and reader is not source for reader in memory.pending_readers())
        if aliases and (is_inner or not can_run_in_place or aliases != [target]):
            evaluate(source)
    elif source.memory is memory or (source.memory.is_foreign and memory.is_foreign):
        if source.memory is memory and Layout.of(source.array) == Layout.of(array):
            return
        source = stored(_compute(Expression(source), source))
    prepare_to_write(memory, sparing=source)
    expression = _partition(source, takes_product=False)
    lib.map(expression.function, *_arguments(expression.leaves), out=array)


def prepare_to_write(memory: Memory, sparing: Value | None = None) -> None:
    """Runs the pending readers, so that each sees its operands as they were when it was asked for."""
    if memory.readers:
        for reader in memory.pending_readers():
            if reader is not sparing and not reader.memory.is_abandoned:
                evaluate(reader)
        memory.readers = []
    if (recording := modes.recording) is not None:
        recording.written.add(memory)


def _partition(root: Value, takes_product: bool) -> Expression:
    """Computes parts of `root`, or all of it, until one kernel can do the rest."""
    _refuse_abandoned(root)
    while True:
        expression = Expression(root)
        is_ready = root.array is not None or (takes_product and root.function is product)
        if is_ready or (part := next_to_materialise(expression, root, takes_product)) is None:
            return expression
        evaluate(part)


def _compute(expression: Expression, root: Value) -> kp.Array:
    for leaf in expression.leaves:
        if isinstance(leaf, Value) and leaf.array is None:
            return _multiply(leaf, root)
    out = kp.empty(root.shape, root.dtype, root.device)
    lib.map(expression.function, *_arguments(expression.leaves), out=out)
    return out


def _multiply(matmul: Value, root: Value) -> kp.Array:
    epilogue: dict[str, Any] = {}
    if matmul is not root:
        expression = Expression(root, first_leaf=matmul)
        epilogue = {"epilogue": expression.function, "operands": _arguments(expression.leaves[1:]), "dtype": root.dtype}
    result: kp.Array = lib.matmul(*_arguments(matmul.operands)[:2], **epilogue)
    return result


def _arguments(leaves: list[Operand] | tuple[Operand, ...]) -> tuple[Any, ...]:
    return tuple([evaluate(leaf) if isinstance(leaf, Value) else leaf for leaf in leaves])
