"""The steps from a kernel's program to its backward program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import buffers, use_counts
from kernelpy.analysis.uniformity import check_collectives
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Message, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.simplify import simplify
from kernelpy.passes.vjp.activity import find_active
from kernelpy.passes.vjp.exits import single_exits
from kernelpy.passes.vjp.primal import prepare
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.reverse import Reverse
from kernelpy.passes.vjp.stencils import gather_stencils
from kernelpy.passes.vjp.sums import add_to_partial_sums


def differentiate(
    forward: Program, request: Request, assumptions: Assumptions
) -> tuple[Program, Mapping[Buffer, float]]:
    """The backward program, and for each gradient the largest grid for which it needs no partial sums.

    The program has the grid and the arrays of `forward`, which must include those of the request.
    """
    for instr in instructions(forward.body):
        if instr.shape:
            hint = "Write the backward kernel yourself, or use loops over elements."
            raise CompileError("kp.vjp cannot differentiate tiles", hint, instr.where)
    if forward.workgroup is not None:
        check_collectives(remove_scopes(forward))
    parameters = buffers(forward.body, Space.GLOBAL)
    primal, records = single_exits(prepare(replace(forward, arrays=tuple(parameters))))
    active, replay = find_active(primal, request), Replay(primal)
    for instr in instructions(primal.body):
        is_global_load = instr.op is ops.LOAD and instr.buffer.space is Space.GLOBAL
        if instr in active and (instr.op.effect is Effect.ATOMIC or (is_global_load and replay.is_lost(instr))):
            raise _lost(instr)
    reverse = Reverse(replay, request, active, records, assumptions)
    body = reverse.run()
    backward = remove_unused_work(simplify(remove_unused_work(replace(primal, body=body))))
    for instr in instructions(backward.body):
        if instr.target in replay.lost:
            raise _lost(replay.lost[instr.buffer])
    backward = add_to_partial_sums(gather_stencils(backward), request.partial_sums, reverse.memory.private)
    return _Finish(replace(backward, arrays=forward.arrays, marks_derivatives=False)).run(), reverse.memory.most_threads


def _lost(read: Instr) -> CompileError:
    name = read.buffer.name
    if read.op is not ops.LOAD:
        reason = f"the gradient depends on what kp.{read.op}() returns, which differs from launch to launch"
        return CompileError(reason, "Store that in an array, and use it in a second kernel.", read.where)
    if read.buffer.space is Space.SHARED:
        reason = f"the gradient needs this element of the shared array {name}, which is written again later"
        hint = "Write each shared array before any read of it, or use group operations or a local array."
    else:
        reason = f"{name} is both read and written, so the backward kernel cannot know what was read here"
        hint = "Keep the value in a variable, or read one array and write another."
    return CompileError(reason, hint, read.where)


class _Finish(Rewriter):
    """Checks the accesses that are left, skips atomics that add 0, and gives each array a single buffer again."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.arrays = {array.slot: array for array in program.arrays}
        self.uses = use_counts(program.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, buffer = self.b, instr.target
        if not isinstance(buffer, Buffer):
            return super().instr(instr, args)
        holes = ", ".join("{}" for _ in buffer.shape) + "," * (len(buffer.shape) == 1)
        for axis, (offset, length) in enumerate(zip(args, buffer.shape, strict=False)):
            index = offset.args[0] if isinstance(offset, Instr) and offset.op is ops.WRAP else offset
            text = f"index {{}} is out of range for axis {axis} of {buffer.name}, whose shape is ({holes})"
            is_inside = b.emit(ops.IN_RANGE, offset, b.cast(length, offset.dtype))
            b.emit(ops.CHECK, is_inside, index, *buffer.shape, target=Message(text, IndexError))
        access = partial(b.instruction, instr.op, args, instr.dtype, self.arrays.get(buffer.slot, buffer))
        if instr.op not in (ops.ATOMIC_ADD, ops.ATOMIC_ADD_PARTIAL) or not instr.dtype.is_float or self.uses[instr]:
            return access()
        with b.when(b.emit(ops.NE, args[-1], 0)):
            return access()
