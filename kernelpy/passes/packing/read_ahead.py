"""Keeps many loads in flight in a loop that few threads of a workgroup enter, since no others hide their latency.

for j in range(n):   ->   a0 = x[0]; a1 = x[1]; ...; a15 = x[15]
    s += x[j]             for j in range(0, n - 15, 16): s += a0; a0 = x[j + 16]; s += a1; a1 = x[j + 17]; ...
                          s += a0; s += a1; ..., for the iterations that remain

Plain unrolling is not enough: ptxas saves registers by moving each load back to just before its use.
"""

from __future__ import annotations

from kernelpy.analysis.effects import has_exits, read_only_arrays, trip_count
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Breakable, Cell, For, If, Instr, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import computed_from, instructions, loops, walk
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.packing.neighbours import Neighbours

_WORDS_IN_FLIGHT = 24  # with more, a workgroup of 1024 threads runs out of registers
_MAX_COST = 40  # of an iteration; a dearer one hides the latency itself


def read_ahead(program: Program) -> Program:
    may_gain = program.workgroup is not None and program.coarsening == 1 and loops(program.body)
    return _ReadAhead(program).run() if may_gain else program


class _ReadAhead(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        neighbours, branches = Neighbours(program), (s for s in walk(program.body) if isinstance(s, If))
        rare = (s for s in branches if s in neighbours.divergence and not neighbours.is_usually_shared(s.condition))
        self.lonely = set(loops([*rare]))
        self.constant_arrays = read_only_arrays(program)

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or old not in self.lonely or not (early := self.early_part(old)):
            return super().region(old)
        loads = [instr for instr in early if isinstance(instr, Instr) and instr.op is ops.LOAD]
        depth = _WORDS_IN_FLIGHT // sum(max(1, load.dtype.bits // 32) for load in loads)
        if depth < 2 or (trip_count(old) or depth) < depth:
            return super().region(old)
        b, count = self.b, emit_trip_count(self.b, *map(self.value, (old.start, old.stop, old.step)))
        with b.when(b.emit(ops.LE, depth, count)) as branch:
            ring = [{load: b.declare(load.name, const(load.dtype, 0)) for load in loads} for _ in range(depth)]
            self.pipeline(old, early, ring, count)
        with b.inside(branch.otherwise):
            super().region(old)

    def pipeline(self, loop: For, early: Block, ring: list[dict[Instr, Cell]], count: Value) -> None:
        b, depth = self.b, len(ring)

        def fetch(first: Value, slot: int) -> None:
            copy = self.iteration(loop, first, slot)
            copy.block(early)
            for load, cell in ring[slot].items():
                b.write(cell, copy.values[load])

        def finish(first: Value, slot: int) -> None:
            copy = self.iteration(loop, first, slot)
            copy.values |= {load: b.read(cell) for load, cell in ring[slot].items()}
            copy.block([s for s in loop.body if not (isinstance(s, Instr) and _reads_or_checks(s))])

        for slot in range(depth):
            fetch(const(count.dtype, 0), slot)
        rounds = b.emit(ops.QUOT, count, depth)
        with b.counting(rounds, "round") as round_:
            first = b.emit(ops.MUL, round_.index, depth)
            following = b.emit(ops.ADD, first, depth)
            left = b.emit(ops.SUB, count, following)
            for slot in range(depth):
                finish(first, slot)
                with b.when(b.emit(ops.LT, slot, left)):
                    fetch(following, slot)
        done = b.emit(ops.MUL, rounds, depth)
        for slot in range(depth - 1):
            with b.when(b.emit(ops.LT, slot, b.emit(ops.SUB, count, done))):
                finish(done, slot)

    def iteration(self, loop: For, first: Value, later: int) -> Rewriter:
        """What copies statements for the iteration whose number is `first + later`."""
        b, copy, start, step = self.b, Rewriter(self.program, self.b), self.value(loop.start), self.value(loop.step)
        base = b.emit(ops.ADD, start, b.emit(ops.MUL, b.cast(first, start.dtype), step))
        copy.values = self.values | {loop.index: b.emit(ops.ADD, base, b.emit(ops.MUL, step, later))}
        copy.cells = dict(self.cells)
        return copy

    def early_part(self, loop: For) -> Block:
        """The loads and checks, and what they need. It is empty unless all of them can run ahead of the rest."""
        instrs = list(instructions(loop.body))
        is_cheap = sum(instr.op.cost for instr in instrs) <= _MAX_COST
        if not is_cheap or loop.index.dtype.bits < 32 or loops(loop.body) or has_exits(loop):
            return []
        effects = [instr for instr in instrs if instr.op.effect not in (Effect.NONE, Effect.CELL)]
        loads = [instr for instr in effects if instr.op is ops.LOAD]
        needed = computed_from((arg for instr in effects for arg in instr.args), loop.body).intersection(instrs)
        early: Block = [instr for instr in instrs if instr in effects or instr in needed]
        only_reads = all(map(_reads_or_checks, effects)) and self.constant_arrays.issuperset(x.buffer for x in loads)
        follows_index = all(instr.op.effect is Effect.NONE for instr in instrs if instr in needed)
        return early if loads and only_reads and follows_index and set(early) <= set(loop.body) else []


def _reads_or_checks(instr: Instr) -> bool:
    return instr.op in (ops.LOAD, ops.CHECK)
