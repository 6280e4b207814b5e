"""Turns the scatter in a stencil's backward kernel into a gather, which needs no atomics.

    atomic_add(d_x, i - 1, g(i)); atomic_add(d_x, i + 1, g(i))   ->   d_x[i] += g(i + 1) + g(i - 1)

Each thread repeats the work of the neighbours that add to its own element. Only elements beyond the grid keep atomics.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kernelpy.analysis.effects import buffers
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Program, Space, Value, base_and_offset, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, loops
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.simplify import simplify

_MAX_COST = 20_000  # of all the copies, before what each does not need is dropped

Shift = tuple[int, ...]
Element = tuple[Buffer, tuple[Value, ...]]  # indexed by the thread's own position and by constants


def gather_stencils(program: Program) -> Program:
    body = list(instructions(program.body))
    has_state = buffers(program.body, Space.LOCAL) or any(instr.op is ops.ATOMIC_EXCHANGE for instr in body)
    if program.workgroup or loops(program.body) or has_state:
        return program
    own: list[Value] = [*program.positions(Id.GLOBAL)]
    adds = _shifted_adds(body, own)
    shifts = sorted({shift for _, shift in adds.values()})
    if not adds or len(shifts) * sum(instr.op.cost for instr in body) > _MAX_COST:
        return program
    b = Builder()
    b.where = next(iter(adds)).where
    totals = {element: b.declare(element[0].name, const(element[0].dtype, 0)) for element, _ in adds.values()}

    def moved(shift: Shift, op: ops.Op) -> list[Value]:
        return [b.emit(op, at, step) for at, step in zip(own, shift, strict=True)]

    def in_grid(thread: list[Value]) -> Value:
        return b.all_of([b.emit(ops.IN_RANGE, *pair) for pair in zip(thread, program.grid, strict=True)])

    def elsewhere(write: Instr, args: tuple[Value, ...]) -> None:
        if write not in adds:
            b.instruction(write.op, args, write.dtype, write.target)

    def beyond_the_grid(write: Instr, args: tuple[Value, ...]) -> None:
        if write in adds:
            with b.when(b.emit(ops.NOT, in_grid(moved(adds[write][1], ops.ADD)))):
                b.instruction(write.op, args, write.dtype, write.target)

    def to_this_thread(shift: Shift, write: Instr, args: tuple[Value, ...]) -> None:
        if write in adds and adds[write][1] == shift:
            total = totals[adds[write][0]]
            b.write(total, b.emit(ops.ADD, b.read(total), args[-1]))

    _Copy(program, b, elsewhere).block(program.body)
    with b.when(b.emit(ops.NOT, b.all_of([in_grid(moved(shift, ops.ADD)) for shift in shifts]))):
        _Copy(program, b, beyond_the_grid).block(program.body)
    for shift in shifts:
        neighbour, at = _Copy(program, b, partial(to_this_thread, shift)), moved(shift, ops.SUB)
        neighbour.values.update(zip(own, at, strict=True))
        with b.when(in_grid(at)):
            neighbour.block(program.body)
    for (gradient, index), total in totals.items():
        with b.when(b.emit(ops.NE, b.read(total), 0)):  # or there may be no such element
            old = b.emit(ops.LOAD, *index, target=gradient)
            b.emit(ops.STORE, *index, b.emit(ops.ADD, old, b.read(total)), target=gradient)
    return remove_unused_work(simplify(replace(program, body=b.block)))


def _shifted_adds(body: list[Instr], own: list[Value]) -> dict[Instr, tuple[Element, Shift]]:
    """The atomic additions to those gradients that are only ever indexed at a constant shift from the thread."""
    by_gradient: defaultdict[Buffer, dict[Instr, tuple[Element, Shift]]] = defaultdict(dict)
    for add in (instr for instr in body if instr.op is ops.ATOMIC_ADD):
        parts = list(map(base_and_offset, add.args[:-1]))
        shift = tuple(next((step for base, step in parts if base is at), 0) for at in own)
        by_gradient[add.buffer][add] = (add.buffer, tuple(base for base, _ in parts)), shift
    found: dict[Instr, tuple[Element, Shift]] = {}
    for adds in by_gradient.values():
        layouts = {tuple(None if isinstance(x, Const) else x for x in index) for (_, index), _ in adds.values()}
        varying = [x for x in layouts.pop() if x is not None]
        if not layouts and len(varying) == len(own) and set(varying) == set(own):
            found |= adds
    return found


class _Copy(Rewriter):
    """Leaves each write to `on_write`."""

    def __init__(self, program: Program, b: Builder, on_write: Callable[[Instr, tuple[Value, ...]], None]) -> None:
        super().__init__(program, b)
        self.on_write = on_write

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect not in (Effect.STORE, Effect.ATOMIC):
            return super().instr(instr, args)
        self.on_write(instr, args)
        return instr
