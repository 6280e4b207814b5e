"""Activity analysis: finds the values on a differentiable path from an input with a gradient to an output with one.

An integer is on such a path only if it holds the bits of a float, and then the kernel is refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Instr, Program, Space, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import instructions, reachable
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.passes.vjp.request import Request

Node = Value | Cell | Buffer
_DECLARE_A_DERIVATIVE = (
    "Put it in a helper that declares its derivative with @kp.derivative, or cut it off with kp.detach()."
)


def find_active(program: Program, request: Request) -> set[Node]:
    forward: defaultdict[Node, list[Node]] = defaultdict(list)
    backward: defaultdict[Node, list[Node]] = defaultdict(list)
    for source, destination in _data_flow_edges(program):
        forward[source].append(destination)
        backward[destination].append(source)
    active = reachable([*request.inputs, *request.outputs], forward) & reachable(request.outputs, backward)
    for instr in instructions(program.body):
        _check(instr, active)
    return active


def answer_questions(program: Program, active: set[Node]) -> None:
    """Gives each `if_active` its value as its first operand."""
    for instr in instructions(program.body):
        if instr.op is ops.IF_ACTIVE and instr.args[2] in active:
            instr.args = instr.args[1], *instr.args[1:]


def _data_flow_edges(program: Program) -> Iterator[tuple[Node, Node]]:
    names: defaultdict[int, set[Buffer]] = defaultdict(set)  # the buffers that share each argument's memory
    for instr in instructions(program.body):
        target = instr.target
        if isinstance(target, Cell | Buffer):
            values = _written_values(instr)
            yield from ((value, target) for value in values)
            if _reads(instr):
                yield target, instr
            if instr.op is ops.TILE_LOAD:
                yield Access.of(instr.args).value, instr
            if isinstance(target, Buffer) and target.space is Space.GLOBAL and values:
                names[target.slot].add(target)
        elif _is_differentiable(instr):
            yield from ((arg, instr) for arg in instr.args)
    for instr in instructions(program.body):
        if isinstance(instr.target, Buffer) and _reads(instr):
            yield from ((written, instr) for written in names[instr.target.slot])


def _reads(access: Instr) -> bool:
    return access.op.rule is Rule.READ or access.op is ops.TILE_LOAD


def _written_values(access: Instr) -> tuple[Value, ...]:
    if access.op.rule is Rule.TILE:
        return () if access.op is ops.TILE_LOAD else (Access.of(access.args).value,)
    return access.args if isinstance(access.target, Cell) else access.args[len(access.indices) :]


def _is_differentiable(instr: Instr) -> bool:
    if instr.op in (ops.CAST, ops.TO_INTEGER) and instr.args[0].dtype.is_float:
        return instr.dtype.is_float
    return instr.dtype.kind in "iuf" and not (instr.dtype.is_float and instr.op.derivative is ops.zero_derivative)


def _needs_no_old_value(update: Instr, active: set[Node]) -> bool:
    """The gradient of a global array is only read, so an update cannot scale it for the writes that came before."""
    combine = update.op.combine
    is_linear = combine in (ops.MUL, ops.DIV, ops.MOD) and update.args[-1] not in active
    return update.buffer.space is Space.SHARED and (is_linear or combine in (ops.ADD, ops.SUB))


def _check(instr: Instr, active: set[Node]) -> None:
    op, where = instr.op, instr.where
    if isinstance(op, AtomicUpdate):
        if instr.buffer in active and not _needs_no_old_value(instr, active):
            reason = f"the gradient of this update needs what {instr.buffer.name} held before it, which is gone"
            raise CompileError(reason, "Keep the value in a variable, or read one array and write another.", where)
    elif op.effect is Effect.ATOMIC and instr.buffer in active and op not in (ops.ATOMIC_ADD, ops.TILE_ATOMIC_ADD):
        hint = "Find the winning thread in one kernel, and gather its value in another."
        raise CompileError(f"kp.{op}() on {instr.buffer.name} has no derivative", hint, where)
    if instr not in active:
        return
    if not instr.dtype.is_float and op is ops.BITCAST:
        raise CompileError("the gradient would be lost in the bits of this float", _DECLARE_A_DERIVATIVE, where)
    if op.effect is Effect.COLLECTIVE and op.derivative is None and op is not ops.GROUP_SCAN:
        raise CompileError(f"kp.{op}() has no derivative", "Pass the values through a shared array instead.", where)
