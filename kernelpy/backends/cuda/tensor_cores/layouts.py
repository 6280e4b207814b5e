"""Puts the factors of each product where its instruction wants them, and makes the product an `mma`.

A factor that is loaded is copied straight to shared memory. Any other is converted where it is computed, unless it is
a left factor, which can stay in registers. A transpose costs nothing, since an instruction reads either way round.

    a = tile_load x              async_copy @x, tile_load x;  a = wait @x
    b = mul w, scale       ->    b = convert_layout @b, mul w, scale
    c = tile_dot a, b.T          c = mma_wait (mma a, b, transposes_b=True)

The loads that a loop computes a factor from are copied too, and then converted to registers, so that they are fetched
iterations ahead.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis.effects import written_arrays
from kernelpy.backends.cuda.tensor_cores.instructions import can_be_held, can_transpose, depth_unit
from kernelpy.backends.cuda.tensor_cores.registers import WARP_ROWS
from kernelpy.backends.cuda.tensor_cores.warps import is_thread_local
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, MatrixInstruction, Program, Shape, SharedLayout, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, Mma, MmaWait, Move, Operands, Transpose
from kernelpy.ir.traversal import computed_from, instructions, loops, reachable
from kernelpy.ir.types import PACK_BYTES, Layout, bool_, void
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.indices import round_up
from kernelpy.passes.tiles.window import is_masked

_MIN_PREFETCHED = 8, 32  # rows, and bytes in each


class _Source(NamedTuple):
    """What a shared tile holds: a tile in registers, or its transpose."""

    tile: Value
    shape: Shape  # as it lies in shared memory
    is_transposed: bool
    is_copied: bool


class _Factor(NamedTuple):
    source: _Source
    is_transposed: bool  # from how the source lies


def assign_layouts(program: Program, *, has_producer: bool, prefetches: bool) -> Program:
    return remove_dead_code(_Assign(program, has_producer, prefetches).run())


class _Assign(Rewriter):
    def __init__(self, program: Program, has_producer: bool, prefetches: bool) -> None:
        super().__init__(program)
        self.has_producer, self.written = has_producer, set(written_arrays(program.body))
        self.padded: dict[_Source, Shape] = {}
        self.shared: dict[_Source, Value] = {}
        products = [instr for instr in instructions(program.body) if isinstance(instr.target, MatrixInstruction)]
        self.factors = {product: [self.factor(product, axis) for axis in (0, 1)] for product in products}
        for load in self.repeated_inputs() if prefetches else ():
            self.pad(self.copied(load), (1, 1))

    def factor(self, product: Instr, axis: int) -> _Factor | None:
        """How the left factor, for axis 0, or the right one lies in shared memory. None if it stays in registers."""
        dot, instruction = Dot.of(product.args), product.target
        assert isinstance(instruction, MatrixInstruction)
        tile, shape, is_transposed = dot.factors[axis], (dot.k, dot.columns) if axis else (dot.rows, dot.k), False
        while isinstance(tile, Instr) and tile.op is ops.TILE_TRANSPOSE:
            tile, shape, is_transposed = Transpose.of(tile.args).tile, shape[::-1], not is_transposed
        unit = depth_unit(tile.dtype)
        options = [_Source(tile, shape, False, False), _Source(tile, shape[::-1], True, False)]
        if tile.shape == shape and self.can_copy(tile) and dot.k % unit == 0:  # a copy does not pad with zeros
            options.insert(0, self.copied(tile))
        elif axis == 0 and can_be_held(tile.dtype) and not is_transposed:
            return None
        for source in options:
            factor = _Factor(source, is_transposed != source.is_transposed)
            rows_run_along_depth = factor.is_transposed == bool(axis)
            if rows_run_along_depth or can_transpose(tile.dtype):
                multiples = WARP_ROWS if axis else max(WARP_ROWS, instruction.rows), unit
                self.pad(source, multiples if rows_run_along_depth else multiples[::-1])
                return factor
        raise AssertionError("a tile or its transpose runs along the depth")

    def can_copy(self, tile: Value) -> bool:
        if not isinstance(tile, Instr) or tile.target in self.written or tile.dtype is bool_:
            return False
        if tile.op is ops.TILE_LOAD:
            return not is_masked(tile) and len(Access.of(tile.args).sides) == 2
        return (
            tile.op is ops.LOAD
            and self.has_producer
            and _gathers_rows(tile, self.program.body)
            and is_thread_local(tile, self.written)
        )

    def copied(self, load: Value) -> _Source:
        assert isinstance(load, Instr)
        is_transposed = load.op is ops.TILE_LOAD and Access.of(load.args).is_transposed
        return _Source(load, load.shape[::-1] if is_transposed else load.shape, is_transposed, True)

    def pad(self, source: _Source, multiples: Shape) -> None:
        rows, columns = self.padded.get(source, source.shape)
        least = 8, depth_unit(source.tile.dtype)  # of a swizzle's pattern
        self.padded[source] = (
            round_up(rows, max(multiples[0], least[0])),
            round_up(columns, max(multiples[1], least[1])),
        )

    def repeated_inputs(self) -> list[Instr]:
        """The loads in loops that factors are computed from, if they are large enough to be worth a copy."""
        instrs = list(instructions(self.program.body))
        inputs: dict[Value, tuple[Value, ...]] = {x: x.args for x in instrs if x.op not in (ops.TILE_DOT, ops.LOAD)}
        feeding = reachable([x for product in self.factors for x in Dot.of(product.args).factors], inputs)
        repeated = {instr for loop in loops(self.program.body) for instr in instructions(loop.body)}
        loads = (x for x in instrs if x in feeding and x in repeated and x.shape and self.can_copy(x))
        rows, row_bytes = _MIN_PREFETCHED
        return [x for x in loads if (s := self.copied(x).shape)[0] >= rows and s[1] * x.dtype.itemsize >= row_bytes]

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        result = self.product(instr, Dot.of(args)) if instr in self.factors else super().instr(instr, args)
        # Converting a tile where it is made keeps that out of any loop that only uses it. A copy comes first.
        sources = (source for source in self.padded if source.tile is instr)
        for source in sorted(sources, key=lambda source: not source.is_copied):
            self.shared[source] = self.to_shared(source, result)
            if source.is_copied:
                move = Move.shaped(instr.shape, source.is_transposed, self.shared[source])
                result = self.b.instruction(ops.CONVERT_LAYOUT, move.args(), instr.dtype)
        return result

    def to_shared(self, source: _Source, tile: Value) -> Value:
        b, move = self.b, Move.shaped(source.shape, source.is_transposed, tile)
        name = tile.buffer.name if source.is_copied and isinstance(tile, Instr) else source.tile.name or "computed"
        layout = SharedLayout(tile.dtype, name, self.padded[source])
        if not source.is_copied:
            return b.instruction(ops.CONVERT_LAYOUT, move.args(), tile.dtype, layout)
        b.instruction(ops.ASYNC_COPY, move.args(), void, layout)
        return b.instruction(ops.WAIT, Operands.shaped(source.shape).args(), tile.dtype, layout)

    def product(self, instr: Instr, dot: Dot) -> Value:
        mma = Mma.shaped(dot.shape, dot.k, dot.a, dot.b, dot.addend, False, False)
        left, right = self.factors[instr]
        assert right is not None
        if left:
            mma = replace(mma, a=self.in_shared(left.source), transposes_a=left.is_transposed)
        mma = replace(mma, b=self.in_shared(right.source), transposes_b=right.is_transposed)
        running = self.b.instruction(ops.MMA, mma.args(), instr.dtype, instr.target)
        return self.b.instruction(ops.MMA_WAIT, MmaWait.shaped(dot.shape, 0, running).args(), instr.dtype)

    def in_shared(self, source: _Source) -> Value:
        """A constant or a parameter is made nowhere, so it is converted at each use."""
        return self.shared.get(source) or self.to_shared(source, self.value(source.tile))


def _gathers_rows(load: Instr, body: Block) -> bool:
    """Whether the last index alone changes along the tile's rows, which may then be runs of the array's.

    Indices that come from a loaded matrix are the codes of a lookup table, and make no runs.
    """
    sources = (x for x in computed_from(load.indices, body) if isinstance(x, Instr) and x.op.effect is Effect.LOAD)
    if any(min(x.shape, default=1) > 1 for x in sources):
        return False
    *outer, last = load.indices
    is_aligned = load.buffer.type is not None and load.buffer.type.layout is Layout.ALIGNED
    has_whole_packs = load.shape[1] * load.dtype.itemsize % PACK_BYTES == 0
    return is_aligned and has_whole_packs and all(index.shape[1:] in ((), (1,)) for index in outer) and bool(last.shape)
