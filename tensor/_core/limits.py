"""Says when a pending value has waited long enough, so that deferral is bounded in compilations and in memory.

In `p = p * 0.8 - 2; print(T.sum(p))`, the sum fuses `p` without storing it. Left alone, `p` would grow in a loop, and
each iteration would compile a new kernel. And `big[:10] * 2` would keep all of `big` alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from tensor._core.expressions import Expression
from tensor._core.modes import modes
from tensor._core.values import Operand, Value

SLACK_BYTES = 256 << 10  # a value may always hold this much
_MAX_SPAN = 3  # a normalisation spans two reductions
_MAX_WATCHED = 16
MAX_INPUTS = 4  # in units of its own size, of the inputs that only a growing chain keeps alive


def must_end_chain(operand: Value) -> bool:
    """Whether to compute this pending value, before another op is added to it."""
    memory = operand.memory
    if not operand.held or not memory.is_owned:  # a constant does not grow, and nor does what only the tape has
        return False
    if memory.born < modes.last_read or (memory.born != modes.clock and operand.span >= _MAX_SPAN):
        return True
    if operand.op_count > MAX_INPUTS and operand.held > MAX_INPUTS * memory.nbytes + SLACK_BYTES:
        expression = Expression(operand)
        if not expression.products:  # an epilogue has a limit of its own
            operand.held = 1 + _orphaned_bytes(expression.leaves)
            return operand.held > MAX_INPUTS * memory.nbytes + SLACK_BYTES
    return False


def watch(value: Value) -> None:
    """`value` holds much more memory than its result would take."""
    modes.watched.append(weakref.ref(value))


def overdue() -> list[Value]:
    """The watched values that are now all that keeps their inputs alive, and the oldest if there are many."""
    waiting, due = list[weakref.ref[Value]](), list[Value]()
    for reference in reversed(modes.watched):
        if (value := reference()) is not None and value.array is None and not value.memory.is_abandoned:
            expression = Expression(value)
            inputs = [*expression.leaves, *(operand for each in expression.products for operand in each.operands)]
            if len(waiting) == _MAX_WATCHED or _orphaned_bytes(inputs) > 2 * value.memory.nbytes + SLACK_BYTES:
                due.append(value)
            else:
                waiting.append(reference)
    modes.watched = waiting[::-1]
    return due[::-1]


def _orphaned_bytes(operands: Sequence[Operand]) -> int:
    """Of the arrays among them whose tensors are gone."""
    memories = {each.memory for each in operands if type(each) is Value and each.array is not None}
    return sum(memory.nbytes for memory in memories if not memory.is_owned)
