"""Doubles the depth of a loop's shallow product, which halves its barriers and, for fp8, its additions in f32.

for k in range(0, n, 64):              for k in range(0, pairs * 128, 128): total += a[:, k:k + 128] @ b[k:k + 128]
    total += a[:, k:k + 64] @ ...  ->  if one iteration is left: total += a[:, k:k + 64] @ ...
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.analysis.effects import has_effect, invariants, written_cells
from kernelpy.backends.cuda.tensor_cores.stages import MAX_PANEL_BYTES
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Instr, MatrixInstruction, Program, Value, is_const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.products import factor_loads


def deepen_products(program: Program) -> Program:
    return _Deepen(program).run()


class _Deepen(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.loads = factor_loads(program)
        self.doubled: Dot | None = None

    def region(self, old: Breakable) -> None:
        if not isinstance(old, For) or (dot := self.shallow_product(old)) is None:
            return super().region(old)
        b, start = self.b, Index(self.b, self.value(old.start))
        iterations = Index(b, emit_trip_count(b, start.value, self.value(old.stop), old.step))

        def iteration(number: Index) -> None:
            self.values[old.index] = (start + Index(b, b.cast(number.value, old.index.dtype)) * dot.k).value
            self.block(old.body)

        with b.counting((iterations // 2).value, "pair") as pairs:
            self.doubled = dot
            iteration(Index(b, pairs.index) * 2)
            self.doubled = None
        with b.when((iterations % 2).equals(1)):
            iteration(iterations - 1)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if (dot := self.doubled) and instr.op is ops.TILE_DOT:
            args = replace(Dot.of(args), k=2 * dot.k).args()
        elif dot and instr in dot.factors:
            access = Access.of(args)
            args = (replace(access, columns=2 * dot.k) if instr is dot.a else replace(access, rows=2 * dot.k)).args()
        return super().instr(instr, args)

    def shallow_product(self, loop: For) -> Dot | None:
        """If the loop does nothing but add it to a total, and both its factors move along the depth with the loop."""
        instrs = [x for x in loop.body if isinstance(x, Instr)]
        tiles = [x for x in instrs if x.shape and x not in self.loads]
        if instrs != loop.body or [x.op for x in tiles] != [ops.READ, ops.TILE_DOT, ops.WRITE]:
            return None
        (read, product, write), (_, changing) = tiles, invariants(loop)
        dot, instruction = Dot.of(product.args), product.target
        if not isinstance(instruction, MatrixInstruction) or 2 * dot.k * instruction.a.itemsize > MAX_PANEL_BYTES:
            return None
        if not (instruction.is_asynchronous or instruction.most_terms) or dot.k % instruction.depth:
            return None
        only_adds = dot.addend is read and write.args == (product,) and written_cells(loop.body) == {read.cell}
        reports = (x for x in instrs if x.op.effect is Effect.REPORT)
        checks_alike = all(x.op is ops.CHECK and changing.isdisjoint(x.args) for x in reports)
        is_plain = only_adds and checks_alike and not has_effect(loop.body, Effect.STORE, Effect.ATOMIC)
        moves = all(x in instrs and self.moves_along(x, 1 - axis, loop, changing) for axis, x in enumerate(dot.factors))
        return dot if is_plain and moves and is_const(loop.step, dot.k) and dot.a is not dot.b else None

    def moves_along(self, load: Value, axis: int, loop: For, changing: set[Value]) -> bool:
        assert isinstance(load, Instr)
        access = Access.of(load.args)
        origin = access.sides[axis ^ access.is_transposed].origin if len(access.sides) == 2 else None
        terms = origin.args if isinstance(origin, Instr) and origin.op is ops.ADD else (origin,)
        return [x for x in load.args if x in changing] == [origin] and [x for x in terms if x in changing] == [
            loop.index
        ]
