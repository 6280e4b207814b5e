"""Swaps the grid and a loop, so that one thread sums each tile of a gradient in its registers.

    thread (h, i):  for k in range(start, stop, 64): d_v[h, k] += f(h, i, k)
    thread (h, k):  for each i whose loop has k: total += f(h, i, k)
                    d_v[h, k] += total

The second is a stage of its own. It is a copy of the whole program, of which all but `f` is then dead code.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import chain

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import (
    Block,
    Breakable,
    Buffer,
    Cell,
    Const,
    For,
    Id,
    Instr,
    Message,
    Program,
    Space,
    Value,
    const,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.tiles import Access, Dot, Fill
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import bool_, void
from kernelpy.passes.dead_code import remove_unused_work
from kernelpy.passes.linear_grid import unravel
from kernelpy.passes.tiles.axes import side_along
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.vjp.plan import Plan, Stage
from kernelpy.passes.vjp.saving import load_whole, stored_shape
from kernelpy.passes.vjp.tiles.owners import Owned, axes_behind, find_owned, place_of
from kernelpy.passes.vjp.tiles.products import flipped
from kernelpy.passes.vjp.tiles.retiling import OwnRows, Reach, Span
from kernelpy.passes.vjp.tiles.saved import costly_values, hoist_costly_values, save, saved_type
from kernelpy.passes.vjp.tiles.shapes import tile_op, transpose_of, zeros
from kernelpy.passes.vjp.tiles.sizing import Sizing, distributed, in_strips

_WRAPPED = Message("a bound of this loop overflows", OverflowError)


def interchange(
    program: Program, gradients: Container[Buffer], plan: Plan, assumptions: Assumptions, read_once: Container[Buffer]
) -> list[Stage]:
    program = hoist_costly_values(program)
    costly, stages, moved = costly_values(program), [], set()
    saved: dict[Value, Buffer] = {}
    for owned in chain.from_iterable(map(distributed, find_owned(program, gradients, costly, plan))):
        sizing = Sizing(program, owned, plan, assumptions, read_once)
        swaps = (_Swap(program, owned, costly, saved, plan, count) for count in dict.fromkeys([sizing.joined(), 1]))
        if sizing.is_possible and (stage := next(filter(None, (swap.stage(sizing) for swap in swaps)), None)):
            stages.append(stage)
            moved.update(owned.additions)
    read = {array for stage in stages for array in buffers(stage.program.body, Space.GLOBAL)}
    first = save(program, {value: array for value, array in saved.items() if array in read}, moved)
    return [plan.on_forward_grid(in_strips(remove_unused_work(first))), *stages]


class _Swap:
    def __init__(
        self, program: Program, owned: Owned, costly: set[Value], saved: dict[Value, Buffer], plan: Plan, joined: int
    ) -> None:
        self.program, self.owned, self.costly, self.saved, self.plan = program, owned, costly, saved, plan
        self.b, (self.loop, kept, self.added, is_aligned), self.joined = Builder(), owned.owners, joined
        b, loop, self.positions = self.b, self.loop, program.positions(Id.GLOBAL)
        b.where = loop.where
        self.others = [axis for axis in range(len(program.grid)) if axis not in kept]
        self.grid = *(program.grid[axis] for axis in kept), *(plan.size("tiles") for _ in self.added)
        own = replace(program, grid=self.grid).positions(Id.GLOBAL)
        # What is the same for all the threads whose work this one does.
        self.shared: dict[Value, Value] = {self.positions[axis]: at for axis, at in zip(kept, own, strict=False)}
        for (value, step), at in zip(self.added, own[len(kept) :], strict=True):
            self.shared[value] = b.emit(ops.MUL, b.cast(at, value.dtype), step)
        # These stand for positions in the final grid, which growing the tiles must leave alone.
        self.number, self.part = (Value(own[-1].dtype, name=name) for name in ("number", "part"))
        self.rows = OwnRows(b, self.shared[loop.index], self.number, self.added[-1].step, joined, is_aligned=is_aligned)
        self.lost = Buffer(bool_, "lost", Space.GLOBAL, (), ())  # it stands for what this stage cannot know
        are_monotonic = all(self.direction(bound) is not None for bound in (loop.start, loop.stop))
        self.is_contiguous = are_monotonic and loop in program.body and len(self.added) == 1
        self.is_even = all(map(self.is_shared, (loop.start, loop.stop)))  # all the threads have the same iterations

    def stage(self, sizing: Sizing) -> Stage | None:
        b, parts = self.b, sizing.parts(self.joined)
        grid = self.grid if parts is None else (self.plan.size("parts"), *self.grid)
        first, stop = self.threads_with_work()
        if parts is not None:
            share = (Index(b, b.emit(ops.SUB, stop, first)) - 1) // Index(b, grid[0]) + 1
            first = (share * Index(b, self.part) + Index(b, first)).value
            stop = (share + Index(b, first)).min(Index(b, stop)).value
        if self.rows.is_retiled and not self.is_even:
            with self.rows.each_run(first, stop, lambda number, reach: _Thread(self, number, reach).emit()) as run:
                self.sum_over(*run)
        else:
            with b.when(b.emit(ops.LT, first, stop)):
                self.sum_over(first, stop, self.rows.span(*self.shared_bounds()) if self.rows.is_retiled else None)
        swapped = self.rows.grown(replace(self.program, body=b.block, grid=self.grid))
        if swapped is None or self.lost in buffers(swapped.body, Space.GLOBAL):
            return None
        swapped = sizing.in_strips(swapped, self.joined)
        final, old = Rewriter(replace(swapped, grid=grid)), swapped.positions(Id.GLOBAL)
        new = final.program.positions(Id.GLOBAL)
        final.values = dict(zip(old, new[-len(old) :], strict=True)) | {self.number: new[-1], self.part: new[0]}
        lengths = sizing.lengths(self.joined)
        return Stage(final.run(), lengths if parts is None else (parts, *lengths))

    def sum_over(self, first: Value, stop: Value, span: Span | None) -> None:
        self.hoist(x for x in self.loop.body if isinstance(x, Instr) and x.shape and x.dtype.is_float)
        b, sums = self.b, {addition: _Sum(self, addition) for addition in self.owned.additions}
        loop = b.add(For(Value(first.dtype, name="thread"), first, stop, const(first.dtype, 1)))
        with b.inside(loop.body):
            _Iteration(self, loop.index, sums).emit()
        for each in sums.values():
            each.add_to_gradient(span)

    def threads_with_work(self) -> tuple[Value, Value]:
        """The number of the first whose loop has this iteration, and of the one after the last."""
        b, count = self.b, reduce(partial(self.b.emit, ops.MUL), (self.program.grid[axis] for axis in self.others))
        zero = const(count.dtype, 0)
        if self.is_even and self.is_contiguous:
            return zero, b.emit(ops.SELECT, b.all_of(self.rows.meet(*self.shared_bounds())), count, 0)
        first, stop, found = b.declare("first", count), b.declare("stop", zero), b.declare("found", zero)
        with b.counting(count, "thread") as loop:

            def note(*bounds: Value) -> None:
                with b.provided(self.rows.meet(*bounds)):
                    b.write(first, b.emit(ops.MIN, b.read(first), loop.index))
                    b.write(stop, b.emit(ops.ADD, loop.index, 1))
                    b.write(found, b.emit(ops.ADD, b.read(found), 1))

            _Thread(self, loop.index, note).emit()
        if self.is_contiguous and not self.rows.is_retiled:
            span = b.emit(ops.MAX, b.emit(ops.SUB, b.read(stop), b.read(first)), 0)
            b.emit(ops.CHECK, b.emit(ops.EQ, b.read(found), span), target=_WRAPPED)
        return b.read(first), b.read(stop)

    def shared_bounds(self) -> tuple[Value, Value]:
        known, (start, stop) = dict(self.shared), (self.loop.start, self.loop.stop)
        self.recompute([start, stop], known)
        return known.get(start, start), known.get(stop, stop)

    def is_shared(self, value: Value) -> bool:
        behind = axes_behind([value], self.program, self.shared)
        return value not in self.costly and not any(axis in behind for axis in self.others)

    def hoist(self, values: Iterable[Value]) -> None:
        self.recompute(filter(self.is_shared, values), self.shared)

    def recompute(self, values: Iterable[Value], known: dict[Value, Value]) -> None:
        hoister = Hoister(self.program, self.b, set(instructions(self.program.body)))
        hoister.values = known
        for value in values:
            hoister.value(value)

    def direction(self, value: Value) -> int | None:
        """1 if it never falls from one thread to the next, -1 if it never rises, and 0 if it is shared."""
        if self.is_shared(value):
            return 0
        if not isinstance(value, Instr) or value in self.costly:
            return 1 if [value] == [self.positions[axis] for axis in self.others] else None
        op, (first, *rest) = value.op, [self.direction(arg) for arg in value.args] or [None]
        if first is None or None in rest or not value.dtype.is_integer:
            return None
        if op in (ops.ADD, ops.SUB, ops.MIN, ops.MAX):
            last = (rest[0] or 0) * (-1 if op is ops.SUB else 1)
            return None if first * last < 0 else first or last
        if op in (ops.MUL, ops.FLOORDIV, ops.SHR_WRAPPING) and isinstance(factor := value.args[1], Const):
            return first if factor.value >= 0 else -first
        return first if op is ops.CAST else -first if op is ops.NEG else None

    def load_saved(self, value: Value, thread: Value) -> Value:
        if value not in self.saved:
            shape = self.plan.threads(), *stored_shape(value.shape)
            self.saved[value] = self.plan.temporary(f"saved_{value.name}".rstrip("_"), saved_type(value), shape)
        return self.b.cast(load_whole(self.b, self.saved[value], (thread,), value.shape), value.dtype)


class _Sum:
    """Of one addition over the threads."""

    def __init__(self, swap: _Swap, addition: Instr) -> None:
        b, self.swap, self.addition = swap.b, swap, addition
        self.access = Access.of(addition.args)
        # A right factor needs no transposing between threads, so the one that is computed here goes there.
        amount, inside = self.access.value, set(instructions(swap.loop.body))
        left = transpose_of(Dot.of(amount.args).a) if isinstance(amount, Instr) and amount.op is ops.TILE_DOT else None
        self.is_transposed = (
            left in inside and isinstance(left, Instr) and left.op is not ops.TILE_LOAD and left in swap.costly
        )
        shape = self.access.shape[::-1] if self.is_transposed else self.access.shape
        self.total = b.declare(addition.buffer.name, zeros(b, amount.dtype, shape), shape)
        # That of the sum which the loop's counter moves. Only a tile that starts at the counter can grow.
        origins = [side and side.origin for side in map(partial(side_along, self.access), (0, 1))]
        self.axis = (origins[1] is swap.loop.index) ^ self.is_transposed
        # Under a branch, its indices may be out of range unless it has been reached.
        self.is_reached = None if addition in swap.loop.body else b.declare("is_reached", const(bool_, False))

    def add(self, amount: Value) -> None:
        b = self.swap.b
        if self.is_transposed and isinstance(amount, Instr):
            amount = flipped(b, amount)
        b.write(self.total, b.emit(ops.ADD, b.read(self.total), amount))
        if self.is_reached:
            b.write(self.is_reached, True)

    def add_to_gradient(self, span: Span | None) -> None:
        b, known = self.swap.b, dict(self.swap.shared)
        b.where = self.addition.where
        with b.provided([b.read(self.is_reached)] if self.is_reached else []):
            self.swap.recompute(place_of(self.access), known)
            total = self.swap.rows.masked(b.read(self.total), self.axis, span) if span else b.read(self.total)
            access = replace(Access.of([known.get(arg, arg) for arg in self.addition.args]), value=total)
            access = access.transposed() if self.is_transposed else access
            b.instruction(ops.TILE_ATOMIC_ADD, access.args(), void, self.addition.buffer)


class _Thread(Rewriter):
    """The program of one of the old threads, up to the iteration, with no effects."""

    def __init__(self, swap: _Swap, number: Value, reach: Reach) -> None:
        super().__init__(swap.program, swap.b)
        self.swap, self.reach, grid = swap, reach, swap.program.grid
        indices = unravel(self.b, number, [grid[axis] for axis in swap.others])
        self.values = swap.shared | {swap.positions[axis]: at for axis, at in zip(swap.others, indices, strict=True)}
        self.thread = self.values[swap.positions[0]]
        for length, own in zip(grid[1:], swap.positions[1:], strict=True):
            self.thread = self.b.emit(ops.ADD, self.b.emit(ops.MUL, self.thread, length), self.values[own])
        self.inside, self.written = set(walk(swap.loop.body)), written_arrays(swap.program.body)

    def emit(self) -> None:
        """It does nothing unless it computes the owner's origin."""
        swap, origins = self.swap, [value for value, _ in self.swap.added[:-1]]
        own: dict[Value, Value] = {position: self.values[position] for position in swap.positions}
        swap.recompute(origins, own)
        with self.b.provided([self.b.emit(ops.EQ, own[origin], swap.shared[origin]) for origin in origins]):
            self.block(self.program.body)

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement not in self.swap.shared])

    def region(self, old: Breakable) -> None:
        if old in self.inside:
            super().region(old)
        elif old is self.swap.loop and isinstance(old, For):
            self.reach(self.value(old.start), self.value(old.stop))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        is_local = isinstance(instr.target, Buffer) and instr.target.space is Space.LOCAL
        has_effect = instr.dtype is void or instr.op.effect is Effect.ATOMIC
        if instr not in self.inside:
            if has_effect:
                return instr
            return self.swap.load_saved(instr, self.thread) if instr in self.swap.costly else super().instr(instr, args)
        is_carried = isinstance(instr.target, Cell) and instr.op is not ops.DECLARE and instr.target not in self.cells
        if has_effect and (is_carried or not (is_local or isinstance(instr.target, Cell))):
            return instr
        if is_carried or instr.target in self.written:
            unknown = self.b.cast(self.b.emit(ops.LOAD, target=self.swap.lost), instr.dtype)
            fill = Fill.shaped(instr.shape or (1, 1), unknown)
            return tile_op(self.b, ops.TILE_FILL, fill, instr.dtype) if instr.shape else unknown
        return super().instr(instr, args)


class _Iteration(_Thread):
    def __init__(self, swap: _Swap, number: Value, sums: Mapping[Instr, _Sum]) -> None:
        super().__init__(swap, number, self.iterate)
        self.sums = sums

    def iterate(self, start: Value, stop: Value) -> None:
        swap = self.swap
        is_certain = swap.is_contiguous or swap.rows.is_retiled
        with self.b.provided([] if is_certain else swap.rows.meet(start, stop)):
            self.block(swap.loop.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.sums:
            self.sums[instr].add(Access.of(args).value)
        return super().instr(instr, args)
