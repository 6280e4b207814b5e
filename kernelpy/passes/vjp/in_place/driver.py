"""Chooses where each load of an updated array gets its value, and plans the stages that this takes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependences import Dependences
from kernelpy.analysis.effects import buffers
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Space, Value, const, position
from kernelpy.ir.types import DType, u32
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.simplify import clean_up, simplify
from kernelpy.passes.vjp.checks import check_indices
from kernelpy.passes.vjp.in_place.arrays import (
    Sources,
    accesses_by_slot,
    find_sources,
    is_ordered_by_barriers,
    split_atomic_updates,
)
from kernelpy.passes.vjp.in_place.forwarding import ForwardStores, can_forward
from kernelpy.passes.vjp.in_place.races import may_race
from kernelpy.passes.vjp.in_place.tapes import ReadTapes, Record, Tape, most_loads
from kernelpy.passes.vjp.plan import Plan, Stage
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.terms import gradient_type

_MAX_RANK = 3  # of a grid


class InPlace:
    def __init__(self, primal: Program, request: Request, plan: Plan, assumptions: Assumptions) -> None:
        self._request, self._plan = request, plan
        self._tapes: list[Tape] = []
        self._unbounded: list[Buffer] = []  # the tapes whose lengths must be counted
        self._racing: dict[Buffer, Id] = {}  # each array that may have a race, with what counts as one thread
        self._forward = self.primal = primal  # in the second, no load needs a value that its argument lacks
        if not request.updated:
            return
        primal = split_atomic_updates(primal)
        forwarded, taped = self._classify(primal, assumptions)
        forwarder = ForwardStores(primal, forwarded)
        self._forward = forwarder.run()
        for array, loads in taped.items():
            self._add_tape(array, [load for load in map(forwarder.value, loads) if isinstance(load, Instr)])
        unneeded = [array for array in request.updated if array not in request.outputs and array not in taped]
        self.primal = clean_up(ReadTapes(self._forward, self._tapes, unneeded).run())

    def _classify(self, primal: Program, assumptions: Assumptions) -> tuple[Sources, dict[Buffer, Sources]]:
        forwarded: Sources = {}
        taped, by_slot = {}, accesses_by_slot(primal)
        for array in (array for array in self._request.updated if array.slot in by_slot):
            accesses, dependences = by_slot[array.slot], Dependences(primal, assumptions)
            takes_turns = is_ordered_by_barriers(primal, accesses) and not dependences.are_private(accesses)
            if may_race(accesses, dependences):
                self._racing[array] = Id.GROUP if takes_turns else Id.GLOBAL
            sources = find_sources(accesses, dependences)
            if not sources or (not takes_turns and can_forward(primal, sources)):
                forwarded |= sources
            elif other := next((load for load in sources if load.buffer is not array), None):
                reason = f"{other.buffer.name} and {array.name} are one array, and this may read what the kernel wrote"
                raise CompileError(reason, "Pass two arrays, or read it under the name that is written.", other.where)
            else:
                taped[array] = sources
        return forwarded, taped

    def _add_tape(self, array: Buffer, loads: Sequence[Instr]) -> None:
        length = most_loads(self._forward, set(loads))
        values = self._plan.temporary(f"{array.name}_tape", array.dtype, (length or 0, self._plan.threads()))
        self._tapes.append(Tape(array, loads, values))
        self._unbounded += [values] * (length is None)

    def with_gradients(self, active: Container[object]) -> Request:
        """A gradient may pass through an array that was given none, which then gets a temporary one."""
        request = self._request
        missing = [tape.array for tape in self._tapes if tape.array in active and tape.array not in request.outputs]
        added = {array: self._zeros_like(array, f"d_{array.name}", gradient_type(array.dtype)) for array in missing}
        self._request = request._replace(outputs={**request.outputs, **added})
        return self._request

    def add_stages(self, backward: Program) -> None:
        """Those that must come before this one."""
        plan, outputs, used = self._plan, self._request.outputs, buffers(backward.body, Space.GLOBAL)
        filled, slots = [tape.values for tape in self._tapes if tape.values in used], {array.slot for array in used}
        racing = {x: id for x, id in self._racing.items() if filled or x.slot in slots or outputs.get(x) in used}
        if not (filled or racing):
            return
        copies = {tape.array.slot: self._like(tape.array, tape.array.name, tape.array.dtype) for tape in self._tapes}
        copying = [self._filling(copies[tape.array.slot], tape.array) for tape in self._tapes]
        if counted := [tape for tape in filled if tape in self._unbounded]:
            lengths = {tape: plan.temporary("length", plan.forward.grid[0].dtype, (1,)) for tape in counted}
            counter = Record(self._forward, self._tapes, copies, {}, ())
            plan.stages += [*map(self._filling, lengths.values()), *copying]
            plan.stages.append(self._finished(counter, counter.counting(lengths)))
            plan.counted |= lengths
        marks = {array.slot: (self._zeros_like(array, array.name, u32), id) for array, id in racing.items()}
        recorder = Record(self._forward, self._tapes, copies, marks, filled)
        plan.stages += [*copying, self._finished(recorder, recorder.run())]

    def _finished(self, recorder: Record, program: Program) -> Stage:
        program = remove_unused_work(simplify(remove_unused_work(program)))
        recorder.refuse_lost_values(program)
        program = replace(program, arrays=self._plan.forward.arrays, marks_derivatives=False)
        return self._plan.on_forward_grid(check_indices(program))

    def _like(self, array: Buffer, name: str, dtype: DType) -> Buffer:
        return self._plan.temporary(name, dtype, [*map(self._plan.length, array.shape)])

    def _zeros_like(self, array: Buffer, name: str, dtype: DType) -> Buffer:
        self._plan.stages.append(self._filling(zeros := self._like(array, name, dtype)))
        return zeros

    def _filling(self, temporary: Buffer, source: Buffer | None = None) -> Stage:
        """Copies an argument to a temporary, or zeroes it. The first axis of the grid may stand for several."""
        plan, b, shape = self._plan, Builder(), self._plan.temporaries[temporary]
        merged = max(len(shape) - _MAX_RANK + 1, 1)
        lengths = symbolic.product(shape[:merged]), *shape[merged:]
        grid = tuple(plan.size(f"grid{axis}") for axis in range(len(lengths)))
        index: list[Value] = [position(Id.GLOBAL, axis, length.dtype, None) for axis, length in enumerate(grid)]
        for length in reversed(temporary.shape[1:merged]):
            index[:1] = b.emit(ops.FLOORDIV, index[0], length), b.emit(ops.MOD, index[0], length)
        index = index[: len(shape)]
        value = const(temporary.dtype, 0) if source is None else b.emit(ops.LOAD, *index, target=source)
        b.emit(ops.STORE, *index, value, target=temporary)
        return Stage(replace(plan.forward, body=b.block, grid=grid, workgroup=None, marks_derivatives=False), lengths)
