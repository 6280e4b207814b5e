"""Emits the forward computation again, without its effects, from any state that was saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, replace

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Cell, If, Instr, Program, Space, Statement, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import blocks, instructions
from kernelpy.ir.types import void


@dataclass
class State:
    """The cells and local arrays that a branch or a loop uses, as they were before it."""

    cells: dict[Cell, Value]
    arrays: dict[Buffer, Buffer]


class Replay(Rewriter):
    def __init__(self, program: Program, *, has_old_values: bool = False) -> None:
        """`has_old_values` says that no load needs anything but what its argument held before the launch."""
        super().__init__(program)
        self.arrays: dict[Buffer, Buffer] = {}  # where each local array is for now
        self.frozen: set[Cell] = set()  # their final value is already known, so writes to them are skipped
        self.is_first_run = True  # only then is shared memory written
        self.lost: dict[Buffer, Instr] = {}  # placeholders for reads that cannot be repeated; using one is an error
        self._accesses = Counter(instr.target for instr in instructions(program.body))
        self._written_slots = () if has_old_values else {array.slot for array in written_arrays(program.body)}
        self._write_once = [array for array in buffers(program.body, Space.SHARED) if _is_write_once(program, array)]

    def is_lost(self, read: Instr) -> bool:
        """Whether the value that the forward launch read here may have been overwritten."""
        buffer = read.buffer
        if buffer.space is Space.GLOBAL:
            return buffer.slot in self._written_slots
        return buffer.space is Space.SHARED and not (read.op is ops.LOAD and buffer in self._write_once)

    def refuse_lost_gradients(self, active: Container[object]) -> None:
        """No gradient can pass through a value that an array no longer holds."""
        for instr in instructions(self.program.body):
            is_global_load = instr.op.effect is Effect.LOAD and instr.buffer.space is Space.GLOBAL
            if instr in active and (instr.op.effect is Effect.ATOMIC or (is_global_load and self.is_lost(instr))):
                raise _lost(instr)

    def refuse_lost_values(self, replayed: Program) -> None:
        """`replayed` must be rid of its unused work."""
        for instr in instructions(replayed.body):
            if instr.target in self.lost:
                raise _lost(self.lost[instr.buffer])

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        op, target = instr.op, instr.target
        if op.rule is Rule.MARK:
            return args[0]
        if (op is ops.WRITE and target in self.frozen) or (op is ops.BARRIER and not self._shares()):
            return instr
        if not isinstance(target, Buffer):
            return super().instr(instr, args)
        if target.space is Space.LOCAL or (op.effect is Effect.LOAD and not self.is_lost(instr)):
            return self.b.instruction(op, args, instr.dtype, self.arrays.get(target, target))
        if target in self._write_once and self.is_first_run:
            super().instr(instr, args)
        if instr.dtype is void:
            return instr
        self.lost[placeholder := replace(target)] = instr
        if op is ops.TILE_LOAD:
            return self.b.instruction(op, args, instr.dtype, placeholder)
        return self.b.emit(ops.LOAD, *args[: len(target.shape)], target=placeholder)

    def _shares(self) -> bool:
        return self.is_first_run and bool(self._write_once)

    def save(self, statement: Statement, overwritten: Collection[object]) -> State:
        """`overwritten` has the arrays that may change before the state is restored."""
        inside = list(instructions([statement]))
        declared = {instr.cell for instr in inside if instr.op is ops.DECLARE}
        cells = dict.fromkeys(i.target for i in inside if isinstance(i.target, Cell) and i.target not in declared)
        state, own = State({cell: self.b.read(self.cells[cell]) for cell in cells}, {}), self.own_arrays(statement)
        for array in buffers([statement], Space.LOCAL):
            state.arrays[array] = current = self.arrays.get(array, array)
            if array in overwritten:
                state.arrays[array] = replace(array)
                if array not in own:
                    copy(self.b, array.shape, (current,), (state.arrays[array],))
        return state

    def restore(self, state: State) -> None:
        self.cells |= {cell: self.b.declare(cell.name, value, cell.shape) for cell, value in state.cells.items()}
        self.arrays |= state.arrays

    def own_arrays(self, statement: Statement) -> list[Buffer]:
        """The local arrays that are made within a statement, and so start afresh each time."""
        inside = Counter(instr.target for instr in instructions([statement]))
        return [array for array in buffers([statement], Space.LOCAL) if inside[array] == self._accesses[array]]


Part = tuple[Buffer, *tuple[Value, ...]]  # an array, and leading indices


def copy(b: Builder, shape: tuple[Value, ...], source: Part, destination: Part) -> None:
    def move(*index: Value) -> None:
        value = b.emit(ops.LOAD, *source[1:], *index, target=source[0])
        b.emit(ops.STORE, *destination[1:], *index, value, target=destination[0])

    for_each_element(b, shape, move)


def for_each_element(b: Builder, shape: tuple[Value, ...], body: Callable[..., object], *index: Value) -> None:
    if len(index) == len(shape):
        body(*index)
    else:
        with b.counting(shape[len(index)], "element") as loop:
            for_each_element(b, shape, body, *index, loop.index)


def stored_arrays(statements: Iterable[Statement]) -> list[Buffer]:
    return buffers(list(statements), Space.LOCAL, Effect.STORE)


def _is_write_once(program: Program, array: Buffer) -> bool:
    """Whether a shared array is never written after it has been read, so that it can be read again at any time."""

    def accesses(statement: Statement) -> str:
        if isinstance(statement, Instr):
            return "" if statement.target is not array else "r" if statement.op is ops.LOAD else "w"
        within = "".join(accesses(each) for block in blocks(statement) for each in block)
        return within if isinstance(statement, If) else "rw" if len(set(within)) == 2 else within

    return "rw" not in "".join(map(accesses, program.body))


def _lost(read: Instr) -> CompileError:
    name = read.buffer.name
    if read.op.effect is not Effect.LOAD:
        reason = f"the gradient depends on what kp.{read.op}() returns, which differs from launch to launch"
        return CompileError(reason, "Store that in an array, and use it in a second kernel.", read.where)
    if read.buffer.space is Space.SHARED:
        reason = f"the gradient needs this element of the shared array {name}, which is written again later"
        hint = "Write each shared array before any read of it, or use group operations or a local array."
    else:
        reason = f"{name} is both read and written, so the backward kernel cannot know what was read here"
        hint = "Keep the value in a variable, or read one array and write another."
        hint += " To add to it, use kp.tile.atomic_add." * (read.op is ops.TILE_LOAD)
    return CompileError(reason, hint, read.where)
