"""An atomic that applies any pure function to an element, as `x[i] *= v` needs, and facts about the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, evaluate
from kernelpy.ir.nodes import Buffer, Const, Instr, Program, Value, const
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AtomicUpdate(Op):
    """`combine` is set only if the function, apart from casts, is the single op `combine(element, operand)`."""

    inputs: tuple[Value, ...]  # stand for the old element, and then for each operand after the indices
    steps: tuple[Instr, ...]
    result: Value

    def emit(self, b: Builder, *inputs: Value) -> Value:
        """Emits the function, which is not atomic by itself."""
        copy = Rewriter(Program(self.name, []), b)
        copy.values.update(zip(self.inputs, inputs, strict=True))
        copy.block([*self.steps])
        return copy.value(self.result)

    def compute(self, *inputs: Array) -> Array:
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            values[step] = evaluate(step.op, [values[arg] for arg in step.args], step.dtype)
        return values[self.result]


def identity(combine: Op, dtype: DType) -> Const:
    """What `combine` leaves every value unchanged by, even a zero of either sign."""
    low, high = (-math.inf, math.inf) if dtype.has_infinity else (dtype.min, dtype.max)
    ones, zero = -1 if dtype.kind == "i" else high, -0.0 if dtype.is_float else 0
    return const(dtype, {ops.ADD: zero, ops.MIN: high, ops.MAX: low, ops.AND: ones, ops.OR: 0, ops.XOR: 0}[combine])


def updated_shape(array: Buffer, op: Op) -> tuple[Value, ...]:
    """The axes that pick the element which an atomic updates."""
    return array.shape[:-2] if op is ops.ATOMIC_ADD_PARTIAL else array.shape


def atomic_update(old: Value, steps: Sequence[Instr], new: Value) -> tuple[AtomicUpdate, list[Value]]:
    """The atomic that does `steps`, which lead from `old` to `new`, and the other values that they use."""
    own = {old, *steps}
    used = [*(arg for step in steps for arg in step.args), new]
    operands = list(dict.fromkeys(value for value in used if value not in own))
    inputs = [Value(value.dtype) for value in (old, *operands)]
    copy = Rewriter(Program("", []))
    copy.values.update(zip((old, *operands), inputs, strict=True))
    copy.block([*steps])

    texts = {old: "old"} | {operand: f"#{number}" for number, operand in enumerate(operands)}
    for step in steps:
        texts[step] = f"{step.dtype if step.op is ops.CAST else step.op}({', '.join(texts[x] for x in step.args)})"
    arithmetic = [step for step in steps if step.op is not ops.CAST]
    is_plain = len(arithmetic) == 1 and [*arithmetic[0].args[1:]] == operands != []
    op = AtomicUpdate(
        f"atomic_update[{texts[new]}]",
        Rule.READ,
        effect=Effect.ATOMIC,
        cost=ops.ATOMIC_CAS.cost + sum(step.op.cost for step in steps),
        combine=arithmetic[0].op if is_plain else None,
        inputs=tuple(inputs),
        steps=tuple(step for step in copy.b.block if isinstance(step, Instr)),
        result=copy.value(new),
    )
    return op, operands
