"""What a piece of a program reads, writes and uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Buffer,
    Cell,
    Const,
    For,
    Id,
    If,
    Instr,
    Loop,
    Native,
    Param,
    Program,
    Space,
    Statement,
    Value,
)
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.traversal import all_blocks, always_breaks, blocks, instructions, operands, walk
from kernelpy.ir.types import PackType
from kernelpy.ir.updates import AtomicUpdate


def has_effect(block: Block, *effects: Effect) -> bool:
    return any(instr.op.effect in effects for instr in instructions(block))


def buffers(block: Block, space: Space, *effects: Effect) -> list[Buffer]:
    """The buffers in `space` that are accessed with one of `effects`, or at all, in order of first use."""
    targets = [x.target for x in instructions(block) if x.target and (not effects or x.op.effect in effects)]
    touched = (each for target in targets for each in (target.buffers if isinstance(target, Native) else (target,)))
    return list(dict.fromkeys(each for each in touched if isinstance(each, Buffer) and each.space is space))


def accesses_by_buffer(block: Block, *effects: Effect) -> dict[Buffer, list[Instr]]:
    accesses: dict[Buffer, list[Instr]] = {}
    for instr in instructions(block):
        if isinstance(instr.target, Buffer) and (not effects or instr.op.effect in effects):
            accesses.setdefault(instr.target, []).append(instr)
    return accesses


def written_arrays(block: Block) -> list[Buffer]:
    return buffers(block, Space.GLOBAL, Effect.STORE, Effect.ATOMIC)


def read_only_arrays(program: Program) -> set[Buffer]:
    return set(program.arrays) - set(written_arrays(program.body))


def commuting_updates(program: Program) -> dict[Buffer, Op]:
    """The arrays that are only updated, in any order. Each has an atomic that can make all its updates."""
    found, uses = {}, use_counts(program.body)
    for array, accesses in accesses_by_buffer(program.body).items():
        used = {access.op for access in accesses}
        used -= {ops.ATOMIC_ADD} if ops.ATOMIC_ADD_EXACT in used else set()
        op = used.pop()
        is_plain = op.effect is Effect.ATOMIC and op.combine and not isinstance(op, AtomicUpdate)
        if array.space is Space.GLOBAL and is_plain and not used and uses.keys().isdisjoint(accesses):
            found[array] = op
    return found


def stored_by_position(program: Program) -> list[Buffer]:
    """The arrays that are never read, and in which every thread stores the element at its own position."""
    own, read = program.positions(Id.GLOBAL), buffers(program.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)
    stores = (statement for statement in program.body if isinstance(statement, Instr) and statement.op is ops.STORE)
    return [store.buffer for store in stores if [*store.indices] == [*own] and store.buffer not in read]


def spans_a_barrier(block: Block, buffer: Buffer) -> bool:
    """Whether a thread may access `buffer` both before and after some barrier."""
    events = ""
    for statement in walk(block):
        # A loop's body is listed twice, since any access in it may follow any other.
        repeated = [*instructions(statement.body)] * 2 if isinstance(statement, For | Loop) else []
        for instr in [statement] if isinstance(statement, Instr) else repeated:
            events += "a" * (instr.target is buffer) + "|" * (instr.op is ops.BARRIER)
    return "|" in events.strip("|")


def memory_bytes(block: Block, space: Space) -> int:
    """The size of all the shared or local arrays."""
    return sum(buffer.size * buffer.dtype.itemsize for buffer in buffers(block, space))


def written_cells(block: Block) -> set[Cell]:
    return {instr.cell for instr in instructions(block) if instr.op is ops.WRITE}


def writes_that_only_the_loop_reads(body: Block) -> list[Instr]:
    """A thread that has left the loop never reads these, so it does not matter whether they go on happening."""
    reads = _reads(body)
    found = []
    for block in all_blocks(body):
        declared = {s.cell for s in block if isinstance(s, Instr) and s.op is ops.DECLARE}
        for loop in (s for s in block if isinstance(s, For | Loop)):
            inside = _reads(loop.body)
            writes = (s for s in loop.body if isinstance(s, Instr) and s.op is ops.WRITE)
            found += [write for write in writes if write.cell in declared and inside[write.cell] == reads[write.cell]]
    return found


def _reads(block: Block) -> Counter[object]:
    return Counter(instr.cell for instr in instructions(block) if instr.op is ops.READ)


def invariants(loop: For | Loop) -> tuple[set[Value], set[Value]]:
    """Of the values that `loop` defines, those that could be computed before it, and the others."""
    movable: set[Value] = set()
    changing: set[Value] = set()
    for statement in walk([loop]):
        if isinstance(statement, For):
            changing.add(statement.index)
        elif isinstance(statement, Instr):
            (movable if is_repeatable(statement) and changing.isdisjoint(statement.args) else changing).add(statement)
    return movable, changing


def launch_constants(program: Program) -> Collection[Instr]:
    """The numbers outside all branches and loops that follow from the launch's arguments alone, in order."""
    found: dict[Instr, None] = {}
    for instr in (x for x in program.body if isinstance(x, Instr) and not x.shape):
        if instr.op.effect is Effect.NONE and all(isinstance(x, Const | Param) or x in found for x in instr.args):
            found[instr] = None
    return found


def is_repeatable(instr: Instr) -> bool:
    """Whether a copy anywhere else gives the same value. With fast maths, a float might round differently."""
    return instr.op.effect is Effect.NONE and not instr.op.partial and not (instr.fast and instr.dtype.is_float)


def use_counts(block: Block) -> Counter[Value]:
    return Counter([value for statement in walk(block) for value in operands(statement)])


def params_used(block: Block) -> list[Param]:
    return [value for value in use_counts(block) if isinstance(value, Param)]


def reference_counts(block: Block) -> Counter[Value | Cell]:
    """How often each value and cell appears, counting its definition."""
    counts: Counter[Value | Cell] = Counter()
    for statement in walk(block):
        counts.update(operands(statement))
        if isinstance(statement, Instr):
            counts.update([statement, statement.target] if isinstance(statement.target, Cell) else [statement])
    return counts


def definitions(block: Block) -> list[Value | Cell]:
    """The values and cells that are still in scope at the end of `block`."""
    return [s.cell if s.op is ops.DECLARE else s for s in block if isinstance(s, Instr)]


def nesting_depth(block: Block) -> int:
    """How deep control flow nests, if all that follows a conditional break counts as inside its branch."""
    deepest = passed = 0
    for statement in block:
        if blocks(statement):
            deepest = max(deepest, passed + 1 + max(map(nesting_depth, blocks(statement))))
            passed += isinstance(statement, If) and any(map(always_breaks, blocks(statement)))
    return deepest


def exited_regions(statement: Statement) -> list[Breakable]:
    """The regions around `statement` that a break within it leaves."""
    inner = list(walk([statement]))
    own = set(inner)
    return list(dict.fromkeys(s.target for s in inner if isinstance(s, Break) and s.target not in own))


def trip_count(loop: For | Loop) -> int | None:
    """The most times that `loop` can run, if its bounds are constant."""
    bounds = [bound.value for bound in operands(loop) if isinstance(bound, Const)]
    if len(bounds) != 3:
        return None
    start, stop, step = bounds
    return max(0, -((start - stop) // step)) if step else 0


def elements_moved(access: Instr, *, is_flat: bool = False) -> int:
    """By one thread."""
    if access.op is ops.STORE_PACK:
        return len(access.args) - (1 if is_flat else len(access.indices))
    return access.dtype.itemsize // access.buffer.dtype.itemsize if isinstance(access.dtype, PackType) else 1


def has_exits(loop: For) -> bool:
    """Whether a break can end it early."""
    return any(not isinstance(statement, Instr) and exited_regions(statement) for statement in loop.body)
