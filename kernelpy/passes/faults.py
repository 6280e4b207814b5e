"""Makes sure that a launch still ends after one of its threads fails a check, which is a *fault*.

A thread may be waiting for one that has stopped, so long loops poll the launch's fault flag. In a shader a thread may
not stop at all, since it must reach every barrier. It goes on with its writes masked:

    check i < n      ->   if not i < n and is_sound: is_sound = False; report
    x[i] = v              if is_sound: x[i] = v

Threads may then disagree on a branch that leads to a barrier, so the workgroup takes the first thread's condition.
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

_ITERATIONS_BETWEEN_POLLS = 1024


def contain_faults(program: Program, target: Target) -> Program:
    if not any(instr.op is ops.CHECK for instr in instructions(program.body)):
        return _MakeBarriersUniform(program).run() if target.proves_uniformity else program
    if target.stopping is Stopping.WORKGROUP:  # the CPU's long loops poll, which finds a fault too
        return program
    cooperates = program.workgroup is not None or bool(buffers(program.body, Space.GLOBAL, Effect.ATOMIC))
    if target.stopping is Stopping.NOTHING:
        return _MakeBarriersUniform(_MaskAfterFault(program, cooperates).run()).run()
    return _PollInLoops(program).run() if cooperates else program


class _PollInLoops(Rewriter):
    def region(self, old: Breakable) -> None:
        if not self.needs_polling(old):
            return super().region(old)
        b = self.b
        iterations = b.declare("iterations", self.first_count(old))
        new = self.open_region(old)
        with b.inside(new.body):
            count = b.emit(ops.ADD, b.read(iterations), 1)
            b.write(iterations, count)
            with b.when(b.emit(ops.EQ, b.emit(ops.AND, count, _ITERATIONS_BETWEEN_POLLS - 1), 0)):
                with b.when(b.emit(ops.FAULTED, dtype=bool_)):
                    self.abandon(old)
            self.block(old.body)

    def first_count(self, loop: Breakable) -> Value:
        return const(u32, 0)

    def needs_polling(self, loop: Breakable) -> bool:
        return not isinstance(loop, For) or loop.index.dtype.bits > 32

    def abandon(self, old: Breakable) -> None:
        self.b.emit(ops.EXIT)


class _MaskAfterFault(_PollInLoops):
    """WebGPU confines every access to its buffer, so only writes need holding back."""

    def __init__(self, program: Program, cooperates: bool) -> None:
        super().__init__(program)
        self.cooperates = cooperates
        self.is_sound = self.b.declare("is_sound", const(bool_, True))
        # Whether a loop has been abandoned. Loops with barriers have a second flag, which is uniform in a workgroup.
        self.has_abandoned = [self.b.declare("has_given_up", const(bool_, False)) for _ in (False, True)]

    def region(self, old: Breakable) -> None:
        if self.cooperates or not self.needs_polling(old):
            return super().region(old)
        b, new = self.b, self.open_region(old)
        with b.inside(new.body):
            with b.when(b.emit(ops.NOT, b.read(self.is_sound))):
                b.add(Break(new))
            self.block(old.body)

    def needs_polling(self, loop: Breakable) -> bool:
        iterations = trip_count(loop) if isinstance(loop, For) else None
        return iterations is None or iterations > _ITERATIONS_BETWEEN_POLLS

    def first_count(self, loop: Breakable) -> Value:
        """After one loop is abandoned, the others poll at once, or each level of a nest would multiply the wait."""
        has_abandoned = self.b.read(self.has_abandoned[has_effect(loop.body, Effect.COLLECTIVE)])
        return self.b.emit(ops.SELECT, has_abandoned, const(u32, _ITERATIONS_BETWEEN_POLLS - 1), 0)

    def abandon(self, old: Breakable) -> None:
        self.b.write(self.is_sound, False)
        self.b.write(self.has_abandoned[has_effect(old.body, Effect.COLLECTIVE)], True)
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


class _MakeBarriersUniform(Rewriter):
    """Where a fault could split the threads on their way to a barrier, they all follow the first."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        leading = {control for _, around in within_workgroup(program).collectives for control in around}
        leaving = {s for s in walk(program.body) if isinstance(s, If) and not leading.isdisjoint(exited_regions(s))}
        self.controls_barrier: set[object] = {*leading, *leaving}
        self.divergence = within_workgroup(program, also=_may_differ_after_fault, known_uniform=self.controls_barrier)

    def made_uniform(self, statement: Statement, old: Value) -> Value:
        new = self.value(old)
        return (
            self.b.emit(ops.GROUP_FIRST, new) if statement in self.controls_barrier and old in self.divergence else new
        )

    def branch(self, old: If) -> None:
        new = self.b.add(If(self.made_uniform(old, old.condition)))
        self.block_into(old.then, new.then)
        self.block_into(old.otherwise, new.otherwise)

    def open_region(self, old: Breakable) -> Breakable:
        if not isinstance(old, For):
            return super().open_region(old)
        start, stop = self.made_uniform(old, old.start), self.made_uniform(old, old.stop)
        new = super().open_region(old)
        assert isinstance(new, For)
        new.start, new.stop = start, stop
        return new


def _may_differ_after_fault(value: Value) -> bool:
    return isinstance(value, Instr) and (value.op is ops.FAULTED or value.op.effect is Effect.LOAD)
