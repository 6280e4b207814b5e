"""Turns each augmented assignment to an element into a plain store if that is safe, and into an atomic if not.

    out[i] += v       ->  out[i] = out[i] + v         no other thread has this `i`
    bins[x[i]] += 1   ->  atomic_add(bins, x[i], 1)

The front end writes a load, the arithmetic, and an `update`. `store_private_updates` runs before `fix_widths`, while
Python's integers are known not to wrap, and `make_updates_atomic` runs after it. The interpreter runs what was decided
here, so it would report a wrong proof as a race.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import dataclass, field, replace

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependences import Dependences, differ_in_a_constant
from kernelpy.analysis.effects import accesses_by_buffer, use_counts
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Instr, Program, Space, Value, broadcast, const
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import bool_, f32
from kernelpy.ir.updates import AtomicUpdate, atomic_update
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.python_floats import fix_float_widths
from kernelpy.passes.simplify import clean_up
from kernelpy.passes.unroll import unroll_barrier_loops

_ATOMICS = {
    ops.ADD: ops.ATOMIC_ADD,
    ops.SUB: ops.ATOMIC_ADD,
    ops.AND: ops.ATOMIC_AND,
    ops.OR: ops.ATOMIC_OR,
    ops.XOR: ops.ATOMIC_XOR,
}


@dataclass(eq=False)
class _Update:
    load: Instr
    store: Instr
    steps: list[Instr] = field(default_factory=list)  # all that is computed from what was loaded
    # Python loads the element before it evaluates the right side, which can do anything.
    writes_between: list[Instr] = field(default_factory=list)
    has_barrier_between: bool = False


def store_private_updates(program: Program, assumptions: Assumptions) -> None:
    """Changes the program in place."""
    updates = _find(program)
    contended = _contended(program, updates, assumptions) if updates else set()
    for store in (update.store for update in updates if update not in contended):
        store.op, store.args = ops.STORE, (*store.indices, store.args[-1])


def make_updates_atomic(program: Program) -> Program:
    updates = _find(program)
    return _MakeAtomic(program, updates).run() if updates else program


def _find(program: Program) -> list[_Update]:
    body = list(instructions(program.body))
    stores = {instr.args[-2]: instr for instr in body if instr.op is ops.UPDATE}
    updates: dict[Value, _Update] = {load: _Update(load, stores[load]) for load in body if load in stores}
    if not updates:
        return []
    times = {instr: time for time, instr in enumerate(body)}
    writes: defaultdict[Buffer | None, list[Instr]] = defaultdict(list)  # barriers are under None
    sources = dict(updates)
    for instr in body:
        if instr.op is ops.UPDATE:
            update = updates[instr.args[-2]]
            own, barriers = (
                some[bisect.bisect(some, times[update.load], key=times.__getitem__) :]
                for some in (writes[instr.buffer], writes[None])
            )
            update.writes_between = [write for write in own if write.shape or not differ_in_a_constant(write, instr)]
            update.has_barrier_between = bool(barriers)
        if instr.op.effect in (Effect.STORE, Effect.ATOMIC) or instr.op is ops.BARRIER:
            writes[instr.buffer if instr.target else None].append(instr)
        elif instr.op.evaluate and (source := next((sources[x] for x in instr.args if x in sources), None)):
            sources[instr] = source
            source.steps.append(instr)
    return list(updates.values())


def _contended(program: Program, updates: list[_Update], assumptions: Assumptions) -> set[_Update]:
    """The proof runs on a simplified copy. Each update is marked there by a unique op, which survives unrolling."""
    probes = {update: Op("probe", Rule.VOID, effect=Effect.ATOMIC) for update in updates}
    places = {update.store: op for update, op in probes.items()}
    places |= {update.load: op for update, op in probes.items() if update.has_barrier_between}
    probed = _Probe(replace(program, checked=True), places).run()
    probed = clean_up(remove_scopes(fix_float_widths(probed)))
    if program.workgroup:
        probed = clean_up(unroll_barrier_loops(probed))
    accesses = accesses_by_buffer(probed.body, Effect.ATOMIC)
    dependences, own = Dependences(probed, assumptions), set(probes.values())
    racing: set[Op] = set()
    for some in accesses.values():
        marked, has_windows = (
            [instr for instr in some if instr.op in own],
            any(i.op is ops.TILE_ATOMIC_ADD for i in some),
        )
        racing.update(instr.op for instr in (marked if has_windows else dependences.racing(marked, some)))
    return {update for update, op in probes.items() if op in racing and _has_an_index_for_each(update.store)}


def _has_an_index_for_each(store: Instr) -> bool:
    """A tile that does not fit its indices stays a store, which `tiles.rules` refuses."""
    return not store.shape or store.shape == broadcast((1, 1), *(index.shape for index in store.indices))


class _Probe(Rewriter):
    def __init__(self, program: Program, places: dict[Instr, Op]) -> None:
        super().__init__(program)
        self.places = places

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.places:
            self.b.emit(self.places[instr], *args[: len(instr.buffer.shape)], target=instr.buffer)
        return instr if instr.op is ops.UPDATE else super().instr(instr, args)


class _MakeAtomic(Rewriter):
    def __init__(self, program: Program, contended: list[_Update]) -> None:
        super().__init__(program)
        self.updates = {instr: update for update in contended for instr in (update.load, *update.steps, update.store)}
        self.interrupted: defaultdict[Instr, list[_Update]] = defaultdict(list)
        self.saved: dict[_Update, tuple[Cell, Cell]] = {}  # whether the right side wrote the element, and its old value
        uses = use_counts(program.body)
        for update in contended:
            inner = use_counts([*update.steps, update.store])
            if any(uses[value] > inner[value] for value in (update.load, *update.steps)):
                raise _cannot_be_atomic(update, "its operator is more than arithmetic")
            for write in update.writes_between:
                if write.shape or update.store.shape:
                    raise _cannot_be_atomic(update, "its right side writes to the same array")
                self.interrupted[write].append(update)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, update = self.b, self.updates.get(instr)
        for outer in self.interrupted.get(instr, ()):
            self.save_if_overwritten(outer, args)
        if update is None:
            return super().instr(instr, args)
        if instr is update.store:
            self.finish(update, args[:-2])
        elif instr is update.load and update.writes_between:
            self.saved[update] = b.declare("is_saved", const(bool_, False)), b.declare("old", const(instr.dtype, 0))
        return instr

    def save_if_overwritten(self, update: _Update, written: tuple[Value, ...]) -> None:
        b, (is_saved, old) = self.b, self.saved[update]
        element = tuple(map(self.value, update.load.args))
        is_same = [b.emit(ops.EQ, x, y) for x, y in zip(element, written, strict=False)]
        with b.when(b.all_of([*is_same, b.emit(ops.NOT, b.read(is_saved))])):
            b.write(old, b.emit(ops.LOAD, *element, target=update.load.buffer))
            b.write(is_saved, True)

    def finish(self, update: _Update, element: tuple[Value, ...]) -> None:
        b, buffer = self.b, update.store.buffer
        op, operands = atomic_update(update.load, update.steps, update.store.args[-1])
        operands = list(map(self.value, operands))
        if update not in self.saved:
            return self.atomic(op, buffer, element, operands)
        is_saved, old = map(b.read, self.saved[update])
        with b.when(is_saved) as branch:  # as in Python, what the right side wrote to this element is lost
            b.emit(ops.STORE, *element, op.emit(b, old, *operands), target=buffer)
        with b.inside(branch.otherwise):
            self.atomic(op, buffer, element, operands)

    def atomic(self, op: AtomicUpdate, buffer: Buffer, element: tuple[Value, ...], operands: list[Value]) -> None:
        """Uses an atomic that hardware has, where that gives the same bits."""
        b, dtype = self.b, buffer.dtype
        # The low bits of these integer operations do not depend on the high ones, so their width does not matter.
        is_same = all(step.dtype is dtype or (step.dtype.is_integer and dtype.is_integer) for step in op.steps)
        is_same &= all(step.dtype.bits >= dtype.bits for step in op.steps) and dtype is not bool_
        if not is_same or op.combine not in _ATOMICS:
            b.emit(op, *element, *operands, target=buffer)
            return
        operand = b.cast(operands[0], dtype)
        needs_exact = dtype is f32 and buffer.space is Space.GLOBAL and not b.fast
        atomic = ops.ATOMIC_ADD_EXACT if needs_exact else _ATOMICS[op.combine]
        b.emit(atomic, *element, b.emit(ops.NEG, operand) if op.combine is ops.SUB else operand, target=buffer)


def _cannot_be_atomic(update: _Update, cause: str) -> CompileError:
    return CompileError(
        f"other threads may update this element of {update.store.buffer.name}, and this cannot be atomic: {cause}",
        "Compute a number first, and update with that. If no other thread touches the element, write x[i] = x[i] + v.",
        update.store.where,
    )
