"""Defers elementwise ops and products, and launches as few kernels as it can when their results are needed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import kernelpy as kp
from kernelpy.interop.launches import open_hooks
from kernelpy.interop.traces import Descriptor, Traced, call_traced
from tensor._core import captures, kernels, limits
from tensor._core.expressions import Expression
from tensor._core.layouts import Layout
from tensor._core.modes import modes, unrecorded
from tensor._core.partition import MAX_FUSED_OPS, next_to_materialise
from tensor._core.values import Function, Memory, Norm, Operand, Product, Value, stored, unchanged


def defer(function: Function | Product | Norm, operands: tuple[Operand, ...], result: Descriptor) -> Value:
    """`function` may be inlined on tiles, so it chooses with `kp.where`, and never with a run-time branch."""
    value = pending(function, operands, result)
    if not modes.fuses:
        evaluate(value)
    return value


class Elementwise:
    """`defer` for one function, on operands whose descriptors and types never change."""

    __slots__ = ("_function", "_result", "_traced")

    def __init__(self, function: Function, arity: int, result: Descriptor) -> None:
        self._function, self._result = function, result
        self._traced = Traced(partial(kernels.compute, (((function, result, tuple(range(arity))),), result)))

    def apply(self, *operands: Operand) -> Value:
        if modes.fuses:
            return pending(self._function, operands, self._result)
        leaves: list[Any] = []
        for operand in operands:
            if type(operand) is not Value:
                leaves.append(operand)
            elif operand.array is None or operand.memory.recording is not None or modes.recording is not None:
                return defer(self._function, operands, self._result)
            else:
                leaves.append(operand.array)
        return Value(self._result, Memory(self._result.nbytes), self._traced.run(leaves))


def pending(function: Function | Product | Norm, operands: tuple[Operand, ...], result: Descriptor) -> Value:
    """It waits even with fusion off, as a number that a gradient uses does, so that it takes no launch."""
    if modes.log is not None:
        modes.log.flush()
    value = Value(result, Memory(result.nbytes), None)
    value.function, value.operands = function, operands
    op_count, held, span, now, can_wait = 1, 0, 0, value.memory.born, True
    most_held = 2 * result.nbytes + limits.SLACK_BYTES
    is_watched = False  # through an operand
    for operand in operands:
        if type(operand) is Value:
            memory = operand.memory
            if memory.recording is not None:
                _refuse_abandoned(operand)
            may_be_long = operand.array is None and (memory.born != now or operand.op_count > limits.MAX_INPUTS)
            if may_be_long and limits.must_end_chain(operand):
                evaluate(operand)
            if operand.array is None:
                op_count += operand.op_count
                held += operand.held
                is_watched |= operand.held > most_held
                if (reach := operand.span + (memory.born != now)) > span and operand.held:
                    span = reach
            else:
                held += memory.nbytes
                can_wait &= not memory.is_foreign
    value.op_count, value.held, value.span = op_count, held, span
    for operand in operands:
        if type(operand) is Value:
            operand.memory.add_reader(value)
    if op_count >= MAX_FUSED_OPS:
        value.op_count = _count_ops(value)
    if not can_wait:
        evaluate(value)
    elif held > most_held and not is_watched:
        release_inputs()
        limits.watch(value)
    return value


def _count_ops(value: Value) -> int:
    """The exact count, after materialising the largest operands until it is within the limit."""
    while (op_count := len(Expression(value).pending)) > MAX_FUSED_OPS:
        waiting = (each for each in value.operands if isinstance(each, Value) and each.array is None)
        evaluate(max(waiting, key=lambda each: each.op_count))
    return op_count


def release_inputs() -> None:
    """Computes the small pending values that alone keep large arrays alive."""
    if modes.watched and not (open_hooks and captures.users_graph()):  # where they would be recorded, and not run
        for value in limits.overdue():
            evaluate(value)


def snapshot(value: Value) -> Value:
    """What `value` holds now, for `recalled`. It is copied only if it is about to be written."""
    descriptor, memory = value.descriptor, value.memory
    copy = Value(descriptor, Memory(descriptor.nbytes), None)
    copy.function, copy.operands, copy.op_count, copy.held, copy.span = unchanged, (value,), 1, 0, 0
    memory.add_reader(copy)
    if memory.is_foreign:
        evaluate(copy)
    return copy


def recalled(snapshot: Value) -> Value:
    operands = snapshot.operands  # before the test, since another thread may materialise it
    return operands[0] if snapshot.array is None else snapshot  # type: ignore[return-value]


def evaluate(value: Value) -> kp.Array:
    """The array of `value`, to be read at once."""
    if modes.log is not None:
        modes.log.flush()
    if modes.recording is not None or value.memory.recording is not None:
        _note_recorded_read(value)
    while value.array is None:
        expression = partition(value, takes_product=True)
        if value.array is None:
            value.materialise(_compute(expression, value))
    return value.array


def read(value: Value) -> Any:
    """A copy on the host. A loop that reads at each iteration starts its chains afresh in the next."""
    array = evaluate(value)
    release_inputs()
    host = array.numpy()
    modes.last_read = modes.clock = modes.clock + 1
    return host


def _note_recorded_read(value: Value) -> None:
    _refuse_abandoned(value)
    if (token := value.memory.recording) is not None and token.thread not in (None, threading.get_ident()):
        raise kp.CaptureError("this tensor has no contents yet, because another thread is recording its frozen step")
    if (recording := modes.recording) is not None and value.memory.recording is not recording.token:
        recording.read.add(weakref.ref(value.memory))
        if value.array is None:
            with unrecorded():  # it was asked for once, and not at each replay
                evaluate(value)


def _refuse_abandoned(value: Value) -> None:
    if value.memory.is_abandoned:
        raise kp.CaptureError("this tensor was never computed, because the call under T.jit that made it failed")


def reduce(reduction: Callable[..., kp.Array], value: Value, **options: Any) -> Value:
    """A reduction of `kp.lib`, which computes a pending value as it reads it."""
    expression = partition(value, takes_product=False)
    constant = reduction, tuple(expression.instructions), value.descriptor, tuple(options.items())
    return stored(launch(kernels.reduce, constant, expression.leaves))


def write(target: Value, source: Value, *, is_last_use: bool = False) -> None:
    """Stores `source`, broadcast. At its last use it need not be kept, so it may read the elements that it replaces."""
    array, memory = evaluate(target), target.memory
    can_run_in_place = is_last_use and not source.memory.pending_readers()
    if source.array is None:
        expression = partition(source, takes_product=False)
        aliases = [leaf for leaf in expression.leaves if isinstance(leaf, Value) and leaf.memory is memory]
        is_inner = any(reader in expression.indices and reader is not source for reader in memory.pending_readers())
        if aliases and (is_inner or not can_run_in_place or aliases != [target]):
            evaluate(source)
    elif source.memory is memory or (source.memory.is_foreign and memory.is_foreign):
        if source.array._storage is array._storage and Layout.of(source.array) == Layout.of(array):
            return
        source = stored(_compute(Expression(source), source))
    prepare_to_write(memory, sparing=source)
    store(target, source)


def store(target: Value, source: Value) -> None:
    """`write`, where they share no memory and `target` has no readers to wait for."""
    expression = partition(source, takes_product=False)
    launch(kernels.store, tuple(expression.instructions), [target, *expression.leaves])


def prepare_to_write(memory: Memory, sparing: Value | None = None) -> None:
    """Runs the pending readers, so that each sees its operands as they were when it was asked for."""
    if memory.readers:
        for reader in memory.pending_readers():
            if reader is not sparing and not reader.memory.is_abandoned:
                evaluate(reader)
        memory.readers = []
    memory.was_written = True
    if (recording := modes.recording) is not None:
        recording.written.add(memory)


def partition(root: Value, takes_product: bool) -> Expression:
    """Computes parts of `root`, or all of it, until one kernel can do the rest."""
    if root.memory.recording is not None:
        _refuse_abandoned(root)
    while True:
        expression = Expression(root)
        is_ready = root.array is not None or (takes_product and not expression.pending)
        if is_ready or (part := next_to_materialise(expression, root, takes_product)) is None:
            return expression
        evaluate(part)


def _compute(expression: Expression, root: Value) -> kp.Array:
    instructions, leaves = tuple(expression.instructions), expression.leaves
    for product in expression.products:
        if operands := product.operands:  # or another thread has computed it
            if type(product.function) is Norm:
                return launch(_normalise, (product.function, root.dtype), list(operands))
            at, kept = expression.indices[product], expression.kept
            constant = product.function, instructions, at, None if kept is None else expression.indices[kept]
            result: Any = launch(kernels.multiply, constant, [*operands, *leaves[:at], *leaves[at + 1 :]])
            if kept is not None and kept.array is None:
                kept.materialise(result[1])
            return result if kept is None else result[0]  # type: ignore[no-any-return]
    return launch(kernels.compute, (instructions, root.descriptor), leaves)


def _normalise(constant: tuple[Norm, kp.DType], *arrays: kp.Array) -> Any:
    norm, dtype = constant
    return norm.compute(dtype, *arrays)


def launch(function: Callable[..., Any], constant: Any, leaves: list[Operand]) -> kp.Array:
    operands = [evaluate(leaf) if type(leaf) is Value else leaf for leaf in leaves]
    modes.clock += 1
    return call_traced(function, constant, operands)  # type: ignore[no-any-return]
