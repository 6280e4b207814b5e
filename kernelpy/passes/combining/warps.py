"""Combines the updates to one element in a thread's registers, and then across its warp.

    for j in ...: atomic_add(out, row, x[j])   ->   total = 0; for j in ...: total += x[j]
                                                    lanes with the same `row` hand their totals to one of them
                                                    if it still holds one: atomic_add(out, row, total)

An update is put off until the end of the innermost loop body in which its index changes, or else of the kernel. Needs
a linear grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cache

from kernelpy.analysis.effects import has_exits, invariants
from kernelpy.analysis.slopes import Slopes
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Breakable, Buffer, For, Instr, Loop, Program, Value, const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import with_controls
from kernelpy.ir.types import i32
from kernelpy.ir.updates import identity
from kernelpy.passes.combining.tables import element_number

Scope = For | None  # the loop after whose every iteration updates are made, or the whole kernel
Element = tuple[Buffer, tuple[Value, ...]]


def combine_in_warps(
    program: Program, updates: Mapping[Buffer, Op], in_tables: Container[Buffer], thread: Value, warp_size: int
) -> Program:
    slopes, divergence = Slopes(program, {thread}), within_workgroup(program)
    changing = cache(lambda loop: invariants(loop)[1])
    scopes: defaultdict[Scope, dict[Element, list[Instr]]] = defaultdict(dict)
    for instr, controls in with_controls(program.body):
        if instr.op.effect is not Effect.ATOMIC or instr.buffer not in updates:
            continue
        of_indices = [slopes.of(index) for index in instr.indices]
        # Neighbours rarely share an element that they look up, and a table takes such updates cheaply.
        if any(of_indices) or (None in of_indices and instr.buffer in in_tables):
            continue
        is_compensated = instr.op is ops.ATOMIC_ADD_PARTIAL  # a register must not take many of its terms
        loops = [control for control in controls if isinstance(control, For | Loop)]
        ends = [loop for loop in loops if is_compensated or not changing(loop).isdisjoint(instr.indices)]
        scope = ends[-1] if ends else None
        around = controls[: controls.index(scope) + 1] if scope else ()
        if isinstance(scope, Loop) or (scope and has_exits(scope)) or any(each in divergence for each in around):
            continue
        scopes[scope].setdefault((instr.buffer, instr.indices), []).append(instr)
    return _Defer(program, scopes, updates, thread, warp_size).run() if scopes else program


class _Pending:
    """An update that a thread has yet to make."""

    def __init__(self, b: Builder, array: Buffer, op: Op, indices: tuple[Value, ...]) -> None:
        assert op.combine
        self.b, self.array, self.op, self.combine = b, array, op, op.combine
        self.total = b.declare(f"{array.name}_total", identity(op.combine, array.dtype))
        self.indices = [b.declare("index", const(index.dtype, 0)) for index in indices]
        self.element = b.declare("element", const(array.shape[0].dtype if indices else i32, -1))  # -1 is none

    def take(self, *args: Value) -> None:
        b, (*indices, amount) = self.b, args
        b.write(self.total, b.emit(self.combine, b.read(self.total), amount))
        b.write(self.element, element_number(b, self.array, self.op, indices))
        for cell, index in zip(self.indices, indices, strict=True):
            b.write(cell, index)

    def make(self, thread: Value, warp_size: int) -> None:
        b = self.b
        total, element, lane = b.read(self.total), b.read(self.element), b.cast(thread, i32)
        for power in range(warp_size.bit_length() - 1):
            partner = b.emit(ops.XOR, lane, 1 << power)
            other_total, other_element = (
                b.emit(ops.SUBGROUP_SHUFFLE, value, partner, dtype=value.dtype) for value in (total, element)
            )
            is_same = b.emit(ops.EQ, element, other_element)
            total = b.emit(ops.SELECT, is_same, b.emit(self.combine, total, other_total), total)
            element = b.emit(ops.SELECT, b.all_of([is_same, b.emit(ops.LT, partner, lane)]), -1, element)
        with b.when(b.emit(ops.LE, 0, element)):
            b.emit(self.op, *map(b.read, self.indices), total, target=self.array)


class _Defer(Rewriter):
    def __init__(
        self,
        program: Program,
        scopes: Mapping[Scope, Mapping[Element, list[Instr]]],
        updates: Mapping[Buffer, Op],
        thread: Value,
        warp_size: int,
    ) -> None:
        super().__init__(program)
        self.scopes, self.updates, self.thread, self.warp_size = scopes, updates, thread, warp_size
        self.pending: dict[Instr, _Pending] = {}

    def run(self) -> Program:
        self.scope(None)
        arrays = (array for elements in self.scopes.values() for array, _ in elements)
        return replace(self.program, body=self.b.block, combined_in=dict.fromkeys(arrays, ("the warp",)))

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For):
            return super().region(old)
        with self.b.inside(self.open_region(old).body):
            self.scope(old)

    def scope(self, loop: Scope) -> None:
        own = []
        for (array, indices), instrs in self.scopes.get(loop, {}).items():
            own.append(_Pending(self.b, array, self.updates[array], indices))
            self.pending |= dict.fromkeys(instrs, own[-1])
        self.block(loop.body if loop else self.program.body)
        for pending in own:
            pending.make(self.thread, self.warp_size)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.pending:
            return super().instr(instr, args)
        self.pending[instr].take(*args)
        return instr  # nothing uses its value
