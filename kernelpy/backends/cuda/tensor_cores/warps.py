"""Specialises warps: splits a tile program into a *producer*, which only copies, and *consumers*, which do the rest.

Both follow the whole control flow, which never depends on a tile. So the producer can run ahead, into later iterations
of a loop and into the next thread of the grid.
"""

from __future__ import annotations

from collections.abc import Container

from kernelpy.analysis.effects import written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Break, For, Instr, Loop, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Move
from kernelpy.ir.traversal import computed_from, instructions, walk
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.thread_local import is_thread_local


def may_diverge(program: Program) -> bool:
    """Whether the warps of a workgroup could take different ways, and leave each other waiting.

    They may read different values from an array that the kernel writes, or notice another's fault at different times.
    """
    polls = any(isinstance(s, Loop) or (isinstance(s, For) and s.index.dtype.bits > 32) for s in walk(program.body))
    return _sees_writes(program) or (
        polls and any(x.op is ops.CHECK and not x.shape for x in instructions(program.body))
    )


def needs_checks_to_end(program: Program) -> bool:
    """Whether a loop could run for ever if threads went on after a failed check of a tile, as consumers do."""
    left = {s.target for s in walk(program.body) if isinstance(s, Break)}
    is_open = any(isinstance(s, Loop) and (s not in left or _sees_writes(program)) for s in walk(program.body))
    return is_open and any(x.op is ops.CHECK and x.shape for x in instructions(program.body))


def _sees_writes(program: Program) -> bool:
    written = written_arrays(program.body)
    return any(x.op is ops.LOAD and not x.shape and x.buffer in written for x in instructions(program.body))


def specialise_warps(program: Program) -> tuple[Program, Program]:
    """The producer's program and the consumers'. The producer makes the checks that it can."""
    instrs, written = list(instructions(program.body)), set(written_arrays(program.body))
    copied = computed_from([Move.of(x.args).tile for x in instrs if x.op is ops.ASYNC_COPY], program.body)
    checks = {
        check
        for check in instrs
        if check.op is ops.CHECK and all(is_thread_local(arg, written) for arg in check.args)
        if not check.shape or any(x.shape and x in copied for x in computed_from(check.args, program.body))
    }
    producer, consumer = (remove_dead_code(side(program, checks).run()) for side in (_Producer, _Consumer))
    return producer, consumer


class _Side(Rewriter):
    def __init__(self, program: Program, producers_checks: Container[Instr]) -> None:
        super().__init__(program)
        self.producers_checks = producers_checks


class _Producer(_Side):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        is_pure = instr.op.effect in (Effect.NONE, Effect.CELL, Effect.LOAD)
        is_kept = is_pure or instr.op is ops.ASYNC_COPY or instr in self.producers_checks
        return super().instr(instr, args) if is_kept else instr  # only dead code uses what is dropped


class _Consumer(_Side):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.ASYNC_COPY and instr not in self.producers_checks:
            return super().instr(instr, args)
        if instr.op is ops.CHECK and not instr.shape:
            with self.b.when(self.b.emit(ops.NOT, args[0])):
                self.b.emit(ops.EXIT)
        return instr
