"""Checks at run time that threads do not race on an array that is updated in place.

Each element has a *mark*: the first thread that came to it, the kinds of access so far, and whether another has come.
"""

from __future__ import annotations

from kernelpy.analysis.dependences import Dependences
from kernelpy.errors import RaceError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Message, Program, Value, const
from kernelpy.ir.types import u32
from kernelpy.passes.vjp.memory import linear_id

_READ, _ADDED, _STORED, _SHARED = 1, 2, 4, 8
_FLAG_BITS = 4
_RACE = (
    "one thread writes an element of {} that another reads or writes, so no gradient is right; "
    "read one array and write another"
)


def may_race(accesses: list[Instr], dependences: Dependences) -> bool:
    writes = [access for access in accesses if access.op is not ops.LOAD]
    return any(access.op.effect is not ops.Effect.ATOMIC for access in accesses) and bool(
        dependences.racing(writes, accesses)
    )


def check_access(b: Builder, program: Program, access: Instr, index: tuple[Value, ...], marks: Buffer, id: Id) -> None:
    """Those with the same `id` count as one thread. The last access to an element sees the flags of all the others."""
    number = b.emit(ops.MOD, b.cast(linear_id(b, program, id), u32), 2 ** (u32.bits - _FLAG_BITS) - 1)
    own = b.emit(ops.ADD, number, 1)
    mark = b.emit(ops.ATOMIC_CAS, *index, const(u32, 0), b.emit(ops.SHL_WRAPPING, own, _FLAG_BITS), target=marks)
    first = b.emit(ops.SHR_WRAPPING, mark, _FLAG_BITS)
    is_own = b.emit(ops.OR, b.emit(ops.EQ, first, 0), b.emit(ops.EQ, first, own))
    kind = {ops.LOAD: _READ, ops.STORE: _STORED}.get(access.op, _ADDED)
    flags = b.emit(ops.SELECT, is_own, const(u32, kind), kind | _SHARED)
    flags = b.emit(ops.OR, b.emit(ops.ATOMIC_OR, *index, flags, target=marks), flags)
    # Many threads may read an element, or many may add to it.
    is_sound = b.emit(ops.LE, b.emit(ops.AND, flags, 2**_FLAG_BITS - 1), _SHARED | _ADDED)
    b.emit(ops.CHECK, is_sound, target=Message(_RACE.format(access.buffer.name), RaceError))
