"""What the emitter did with each line of the user's source, for `Kernel.explain`."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.effects import elements_moved
from kernelpy.backends.cpu.atomics import Atomics
from kernelpy.backends.cpu.lanes import Lanes
from kernelpy.backends.cpu.memory import Memory, Pattern
from kernelpy.backends.explanation import Explanation
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr
from kernelpy.ir.ops import Effect


def remark(explanation: Explanation, instr: Instr, args: Sequence[Lanes], atomics: Atomics) -> None:
    if instr.op is ops.CHECK:
        explanation.remark_on_check(instr)
    elif instr.op.effect is Effect.ATOMIC:
        explanation.remark_on_access(instr, "plain update" if atomics.is_plain(instr) else "atomic update")
    elif isinstance(instr.target, Buffer):
        explanation.remark_on_access(instr, _describe_access(instr, args[0], atomics.memory))


def _describe_access(access: Instr, offset: Lanes, memory: Memory) -> str:
    is_store = access.op.effect is Effect.STORE
    pattern = memory.pattern(access.buffer, offset, is_store=is_store)
    kind, scattered = ("store", "scatter") if is_store else ("load", "gather")
    if pattern is Pattern.SCATTERED:
        fields = elements_moved(access, is_flat=True)
        return f"{kind} of {fields} elements for each lane" if fields > 1 else scattered
    how = {
        Pattern.UNIFORM: f"scalar {kind}",
        Pattern.CONTIGUOUS: f"contiguous {kind}",
        Pattern.STRIDED: f"strided {kind} (stride {offset.stride}, by shuffles)",
        Pattern.SEARCHED: f"{kind} by comparing with each index",
    }[pattern]
    return how + f", or else a {scattered}" * (offset.guard is not None)
