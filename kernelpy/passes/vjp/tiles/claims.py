"""The derivative of a write to an output, which reads that output's gradient.

If an element may be stored twice, only the last store may take its gradient. A tile has no atomic exchange, so a launch
before the backward one stores each thread's number in the *claims*. The backward launch, which meets the last store
first, then marks the element as taken. A thread that finds another's number has raced with it.
"""

from __future__ import annotations

from collections.abc import Collection

from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.errors import RaceError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Message, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import u32
from kernelpy.passes.vjp.memory import RACE, linear_id
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.request import NeedsClaims, Request
from kernelpy.passes.vjp.terms import gradient_type
from kernelpy.passes.vjp.tiles.accesses import Elements
from kernelpy.passes.vjp.tiles.footprints import Footprints
from kernelpy.passes.vjp.tiles.shapes import positions

_TAKEN = 1 << 31


class Outputs:
    def __init__(self, program: Program, request: Request, footprints: Footprints) -> None:
        self.program, self.request = program, request
        writes = accesses_by_buffer(program.body, Effect.STORE, Effect.ATOMIC)
        self.overwritten = [x for x in request.outputs if x in writes and not footprints.overwrite_nothing(writes[x])]
        if missing := [array.name for array in self.overwritten if array not in request.claims]:
            raise NeedsClaims(missing)

    def take(self, write: Instr, elements: Elements) -> Value:
        """The gradient of what was stored or added."""
        b, array, is_store = elements.b, write.buffer, write.op.effect is Effect.STORE
        amount = b.cast(elements.load(self.request.outputs[array]), gradient_type(array.dtype))
        if array not in self.overwritten:
            if is_store and array in self.request.claims:  # the caller wants to know what was stored
                elements.store(self.request.claims[array], const(u32, 1))
            return amount
        claims, own = self.request.claims[array], _number(b, self.program)

        def require(is_sound: Value) -> None:
            race = Message(RACE.format(array.name), RaceError)
            b.emit(ops.CHECK, b.emit(ops.OR, is_sound, b.emit(ops.EQ, amount, 0)), target=race)

        claim = elements.load(claims)
        require(b.emit(ops.OR, b.emit(ops.EQ, claim, 0), b.emit(ops.EQ, b.emit(ops.AND, claim, _TAKEN - 1), own)))
        if is_store and elements.shape and not elements.tile:  # a scatter may race with itself
            rows, columns = (b.cast(positions(b, self.program.grid[0].dtype, elements.shape, n), u32) for n in (0, 1))
            places = b.emit(ops.ADD, b.emit(ops.MUL, rows, elements.shape[1]), columns)
            elements.store(claims, places)
            require(b.emit(ops.EQ, elements.load(claims), places))
        if is_store:
            elements.store(claims, b.emit(ops.OR, claim, _TAKEN))
        return b.emit(ops.SELECT, b.emit(ops.LT, claim, _TAKEN), amount, 0)


class Claim(Replay):
    """The launch before the backward one."""

    def __init__(self, program: Program, request: Request, arrays: Collection[Buffer]) -> None:
        super().__init__(program)
        self.claims = {array: request.claims[array] for array in arrays}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect is Effect.STORE and instr.target in self.claims:
            Elements.of(self.b, instr, args).store(self.claims[instr.buffer], _number(self.b, self.program))
        return super().instr(instr, args)


def _number(b: Builder, program: Program) -> Value:
    return b.emit(ops.ADD, b.emit(ops.MOD, b.cast(linear_id(b, program, Id.GLOBAL), u32), _TAKEN - 1), 1)
