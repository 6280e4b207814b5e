"""Makes sure that a launch in which a check fails still ends.

Threads that cooperate can wait for ever on one that has stopped, or loop on a value that it never
wrote, so their loops look for a fault now and then. Where a thread may not stop, it goes on without
writing anything, and its workgroup takes each decision that leads to a barrier from the first thread.
"""

from __future__ import annotations

from kernelpy.analysis.effects import buffers, exited_regions, has_effect, trip_count
from kernelpy.analysis.uniformity import within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.nodes import Break, Breakable, For, If, Instr, Program, Space, Statement, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import bool_, u32
from kernelpy.passes.target import Stopping, Target

_TRIPS_BETWEEN_LOOKS = 1024


def contain_faults(program: Program, target: Target) -> Program:
    if not any(instr.op is ops.CHECK for instr in instructions(program.body)):
        return _AgreeOnBarriers(program).run() if target.proves_uniformity else program
    if target.stopping is Stopping.WORKGROUP:  # the CPU's long loops poll, which finds a fault too
        return program
    cooperates = program.workgroup is not None or bool(buffers(program.body, Space.GLOBAL, Effect.ATOMIC))
    if target.stopping is Stopping.NOTHING:
        return _AgreeOnBarriers(_CarryOn(program, cooperates).run()).run()
    return _Watch(program).run() if cooperates else program


class _Watch(Rewriter):
    def region(self, old: Breakable) -> None:
        if not self.needs_watching(old):
            return super().region(old)
        b = self.b
        trips = b.declare("trips", self.first_count(old))
        new = self.open_region(old)
        with b.inside(new.body):
            count = b.emit(ops.ADD, b.read(trips), 1)
            b.write(trips, count)
            with b.when(b.emit(ops.EQ, b.emit(ops.AND, count, _TRIPS_BETWEEN_LOOKS - 1), 0)):
                with b.when(b.emit(ops.FAULTED, dtype=bool_)):
                    self.give_up(old)
            self.block(old.body)

    def first_count(self, loop: Breakable) -> Value:
        return const(u32, 0)

    def needs_watching(self, loop: Breakable) -> bool:
        return not isinstance(loop, For) or loop.index.dtype.bits > 32

    def give_up(self, old: Breakable) -> None:
        self.b.emit(ops.EXIT)


class _CarryOn(_Watch):
    """WebGPU confines every access to its buffer, so only writes need holding back."""

    def __init__(self, program: Program, cooperates: bool) -> None:
        super().__init__(program)
        self.cooperates = cooperates
        self.is_sound = self.b.declare("is_sound", const(bool_, True))
        # Whether a loop has been given up. Loops with barriers have their own, on which a workgroup agrees.
        self.has_given_up = [self.b.declare("has_given_up", const(bool_, False)) for _ in (False, True)]

    def region(self, old: Breakable) -> None:
        if self.cooperates or not self.needs_watching(old):
            return super().region(old)
        b, new = self.b, self.open_region(old)
        with b.inside(new.body):
            with b.when(b.emit(ops.NOT, b.read(self.is_sound))):
                b.add(Break(new))
            self.block(old.body)

    def needs_watching(self, loop: Breakable) -> bool:
        trips = trip_count(loop) if isinstance(loop, For) else None
        return trips is None or trips > _TRIPS_BETWEEN_LOOKS

    def first_count(self, loop: Breakable) -> Value:
        """Later loops look at once, or each level of a nest would multiply the trips."""
        has_given_up = self.b.read(self.has_given_up[has_effect(loop.body, Effect.COLLECTIVE)])
        return self.b.emit(ops.SELECT, has_given_up, const(u32, _TRIPS_BETWEEN_LOOKS - 1), 0)

    def give_up(self, old: Breakable) -> None:
        self.b.write(self.is_sound, False)
        self.b.write(self.has_given_up[has_effect(old.body, Effect.COLLECTIVE)], True)
        self.b.add(Break(self.targets[old]))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b = self.b
        if instr.op is ops.CHECK:
            with b.when(b.all_of([b.emit(ops.NOT, args[0]), b.read(self.is_sound)])):
                b.write(self.is_sound, False)
                return b.emit(ops.REPORT, *args[1:], target=instr.message)
        if instr.op is ops.REPORT or (instr.op.effect is Effect.STORE and instr.buffer.space is Space.GLOBAL):
            with b.when(b.read(self.is_sound)):
                return super().instr(instr, args)
        if instr.op.effect is Effect.ATOMIC:
            old = b.declare(instr.name, const(instr.dtype, 0))
            with b.when(b.read(self.is_sound)):
                b.write(old, super().instr(instr, args))
            return b.read(old)
        return super().instr(instr, args)


class _AgreeOnBarriers(Rewriter):
    """Where a fault could split the threads on their way to a barrier, they all follow the first."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        leading = {control for _, around in within_workgroup(program).collectives for control in around}
        leaving = {s for s in walk(program.body) if isinstance(s, If) and not leading.isdisjoint(exited_regions(s))}
        self.decisive: set[object] = {*leading, *leaving}
        self.divergence = within_workgroup(program, also=_may_differ_after_fault, agreed=self.decisive)

    def agreed(self, statement: Statement, old: Value) -> Value:
        new = self.value(old)
        return self.b.emit(ops.GROUP_FIRST, new) if statement in self.decisive and old in self.divergence else new

    def branch(self, old: If) -> None:
        new = self.b.add(If(self.agreed(old, old.condition)))
        self.block_into(old.then, new.then)
        self.block_into(old.otherwise, new.otherwise)

    def open_region(self, old: Breakable) -> Breakable:
        if not isinstance(old, For):
            return super().open_region(old)
        start, stop = self.agreed(old, old.start), self.agreed(old, old.stop)
        new = super().open_region(old)
        assert isinstance(new, For)
        new.start, new.stop = start, stop
        return new


def _may_differ_after_fault(value: Value) -> bool:
    return isinstance(value, Instr) and (value.op is ops.FAULTED or value.op.effect is Effect.LOAD)
