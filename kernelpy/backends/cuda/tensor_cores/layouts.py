"""Puts the factors of each product where its instruction wants them, and makes the product an `mma`.

A factor that is loaded is copied straight to shared memory. Any other is converted where it is computed, except that a
left one usually stays in registers. A transpose costs nothing, since an instruction reads either way round.

    a = tile_load x              async_copy @x, tile_load x;  a = wait @x
    b = mul w, scale       ->    b = convert_layout @b, mul w, scale
    c = tile_dot a, b.T          c = mma_wait (mma a, b, transposes_b=True)

The loads that a factor is computed from are copied too, and then converted to registers, so that they are fetched
ahead of time. A slice of a copied tile is read from its stage.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelpy.analysis.effects import written_arrays, written_cells
from kernelpy.backends.cuda.tensor_cores.copies import suits_tma
from kernelpy.backends.cuda.tensor_cores.epilogues import operands_to_copy
from kernelpy.backends.cuda.tensor_cores.gathers import copyable_gathers
from kernelpy.backends.cuda.tensor_cores.instructions import can_be_held, can_transpose, depth_unit, is_wgmma_of_tf32
from kernelpy.backends.cuda.tensor_cores.registers import WARP_ROWS
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Const,
    For,
    Id,
    Instr,
    MatrixInstruction,
    Program,
    Shape,
    SharedLayout,
    Value,
    const,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, Gather, MaskedGather, Mma, MmaWait, Move, Operands, Transpose
from kernelpy.ir.traversal import computed_from, instructions, loops, reachable
from kernelpy.ir.types import bool_, i32, void
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.known_indices import known_indices
from kernelpy.passes.tiles.window import is_masked

_MIN_PREFETCHED = 8, 32  # rows, and bytes in each
_ROW_MULTIPLE = 32  # words, which make a panel


class Prefetching(Enum):
    """Which of the loads that factors are computed from are copied ahead of time."""

    NONE = auto()
    IN_LOOPS = auto()
    ALL = auto()


class _Source(NamedTuple):
    """What a shared tile holds: a tile in registers, or its transpose."""

    tile: Value
    shape: Shape  # as it lies in shared memory
    is_transposed: bool
    is_copied: bool
    is_tf32: bool = False


class _Factor(NamedTuple):
    source: _Source
    is_transposed: bool  # from how the source lies
    start: int = 0  # along the depth


def assign_layouts(program: Program, prefetching: Prefetching, *, has_producer: bool) -> Program:
    return remove_dead_code(_Assign(program, has_producer, prefetching).run())


class _Assign(Rewriter):
    def __init__(self, program: Program, has_producer: bool, prefetching: Prefetching) -> None:
        super().__init__(program)
        self.has_producer, self.written = has_producer, set(written_arrays(program.body))
        self.loops = {x: loop for loop in loops(program.body) for x in instructions(loop.body)}  # the innermost
        self.gathers = copyable_gathers(program) if has_producer else {}
        self.padded: dict[_Source, Shape] = {}
        self.shared: dict[_Source, Value] = {}
        products = [instr for instr in instructions(program.body) if isinstance(instr.target, MatrixInstruction)]
        self.factors = {product: [self.factor(product, axis) for axis in (0, 1)] for product in products}
        if prefetching is Prefetching.NONE or not has_producer:
            return
        for load in self.inputs_of_factors():
            is_wanted = prefetching is Prefetching.ALL or load in self.loops
            if is_wanted and self.copied(load)._replace(is_tf32=True) not in self.padded:
                self.pad(self.copied(load), (1, 1))
        for load in filter(self.is_repeated_row, self.loops):
            self.padded[_Source(load, load.shape, False, True)] = load.shape
        for load in operands_to_copy(program, self.can_copy) if prefetching is Prefetching.ALL else ():
            self.padded[self.copied(load)] = load.shape

    def factor(self, product: Instr, axis: int) -> _Factor | None:
        """How the left factor, for axis 0, or the right one lies in shared memory. None if it stays in registers."""
        dot, instruction = Dot.of(product.args), product.target
        assert isinstance(instruction, MatrixInstruction)
        tile, shape, is_transposed = dot.factors[axis], (dot.k, dot.columns) if axis else (dot.rows, dot.k), False
        while isinstance(tile, Instr) and tile.op is ops.TILE_TRANSPOSE:
            tile, shape, is_transposed = Transpose.of(tile.args).tile, shape[::-1], not is_transposed
        unit, is_tf32 = depth_unit(tile.dtype), is_wgmma_of_tf32(instruction)
        options = [(_Source(tile, shape, False, False), 0), (_Source(tile, shape[::-1], True, False), 0)]
        whole, start = _as_slice(tile, (1 - axis) ^ is_transposed) or (tile, 0)
        is_whole = tile.shape == shape and dot.k % unit == 0 and start % unit == 0  # a copy does not pad with zeros
        if is_whole and self.can_copy(whole) and (not is_tf32 or (self.has_producer and suits_tma(whole))):
            options.insert(0, (self.copied(whole), start))
        elif axis == 0 and not is_transposed and self.can_hold(tile, product, instruction):
            return None
        for source, start in options:
            factor = _Factor(source._replace(is_tf32=is_tf32), is_transposed != source.is_transposed, start)
            rows_run_along_depth = factor.is_transposed == bool(axis)
            if rows_run_along_depth or can_transpose(instruction) or (is_tf32 and axis == 0 and source.is_copied):
                multiples = WARP_ROWS if axis else max(WARP_ROWS, instruction.rows), unit
                self.pad(factor.source, multiples if rows_run_along_depth else multiples[::-1])
                return factor
        raise AssertionError("a tile or its transpose runs along the depth")

    def can_hold(self, left: Value, product: Instr, instruction: MatrixInstruction) -> bool:
        """ptxas 13.0 may overwrite the registers of a wgmma's factor that is the same in every iteration of a loop."""
        if not (can_be_held(instruction) and instruction.is_asynchronous):
            return can_be_held(instruction)
        loop = self.loops.get(product)
        body = loop.body if loop else self.program.body  # which a workgroup repeats for each of its threads of the grid
        counters = [loop.index] if isinstance(loop, For) else [] if loop else self.program.positions(Id.GLOBAL)
        written = written_cells(body)
        changing = [x for x in instructions(body) if x.op is ops.TILE_DOT or (x.op is ops.READ and x.cell in written)]
        return not computed_from([left], body).isdisjoint([*counters, *changing])

    def can_copy(self, tile: Value) -> bool:
        if not isinstance(tile, Instr) or tile.target in self.written or tile.dtype is bool_:
            return False
        if tile.op is ops.TILE_LOAD:
            return not is_masked(tile) and len(Access.of(tile.args).sides) == 2
        return tile in self.gathers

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

    def inputs_of_factors(self) -> list[Instr]:
        """The loads that factors are computed from, if they are large enough to be worth a copy."""
        instrs = list(instructions(self.program.body))
        computed = (x for x in instrs if x.op not in (ops.TILE_DOT, ops.LOAD) and x not in self.gathers)
        inputs: dict[Value, tuple[Value, ...]] = {x: x.args for x in computed}
        feeding = reachable([x for product in self.factors for x in Dot.of(product.args).factors], inputs)
        loads = (x for x in instrs if x in feeding and x.shape and self.can_copy(x))
        rows, row_bytes = _MIN_PREFETCHED
        return [x for x in loads if (s := self.copied(x).shape)[0] >= rows and s[1] * x.dtype.itemsize >= row_bytes]

    def is_repeated_row(self, load: Instr) -> bool:
        """Whether it is a vector of words that a loop of products needs, of which each thread would load a quarter."""
        if load.op is not ops.TILE_LOAD or load.buffer in self.written or load.dtype.itemsize != 4 or is_masked(load):
            return False
        access, is_row = Access.of(load.args), load.shape[0] == 1 and load.shape[1] % _ROW_MULTIPLE == 0
        is_zero = isinstance(access.value, Const) and not any(access.value.scalar.tobytes())
        is_beside_products = any(self.loops.get(product) is self.loops[load] for product in self.factors)
        return is_row and is_zero and is_beside_products and len(access.sides) == 1

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.factors:
            result = self.product(instr, Dot.of(args))
        else:
            result = super().instr(instr, self.from_stage(instr, args) if instr.op is ops.TILE_GATHER else args)
        # Converting a tile where it is made keeps that out of any loop that only uses it. A copy comes first.
        sources = (source for source in self.padded if source.tile is instr)
        for source in sorted(sources, key=lambda source: not source.is_copied):
            self.shared[source] = self.to_shared(source, result)
            if source.is_copied and not source.is_tf32:
                move = Move.shaped(instr.shape, source.is_transposed, self.shared[source])
                result = self.b.instruction(ops.CONVERT_LAYOUT, move.args(), instr.dtype)
        return result

    def from_stage(self, instr: Instr, args: tuple[Value, ...]) -> tuple[Value, ...]:
        """The operands of a gather, which reads a copied tile where it lies if its places are known."""
        old, new = Gather.of(instr.args), Gather.of(args)
        source = next((x for x in self.shared if x.tile is old.tile and x.is_copied and not x.is_tf32), None)
        if source is None or _known_places(old) is None:
            return args
        rows, columns = (new.from_row, new.from_column)[:: -1 if source.is_transposed else 1]
        return replace(new, from_row=rows, from_column=columns, tile=self.shared[source]).args()

    def to_shared(self, source: _Source, tile: Value) -> Value:
        b, move = self.b, Move.shaped(source.shape, source.is_transposed, tile)
        load = _load_under(tile)
        name = load.buffer.name if source.is_copied and isinstance(load, Instr) else source.tile.name or "computed"
        layout = SharedLayout(tile.dtype, name, self.padded[source], source.is_tf32)
        if not source.is_copied:
            return b.instruction(ops.CONVERT_LAYOUT, move.args(), tile.dtype, layout)
        b.instruction(ops.ASYNC_COPY, move.args(), void, layout)
        return b.instruction(ops.WAIT, Operands.shaped(source.shape).args(), tile.dtype, layout)

    def product(self, instr: Instr, dot: Dot) -> Value:
        mma = Mma.shaped(dot.shape, dot.k, dot.a, dot.b, dot.addend, False, False)
        left, right = self.factors[instr]
        assert right is not None
        if left and left.is_transposed and left.source.is_tf32:
            mma = replace(mma, a=self.in_order_of_tf32(left, (dot.rows, dot.k)))
        elif left:
            mma = replace(mma, a=self.in_shared(left.source), transposes_a=left.is_transposed, a_start=left.start)
        mma = replace(mma, b=self.in_shared(right.source), transposes_b=right.is_transposed, b_start=right.start)
        running = self.b.instruction(ops.MMA, mma.args(), instr.dtype, instr.target)
        return self.b.instruction(ops.MMA_WAIT, MmaWait.shaped(dot.shape, 0, running).args(), instr.dtype)

    def in_order_of_tf32(self, left: _Factor, shape: Shape) -> Value:
        """Reads it across the stage. A lane holds columns 2t and 2t + 1, which wgmma takes for t and t + 4."""
        b = self.b
        rows, columns = (
            Index(b, b.instruction(ops.TILE_INDEX, Operands.shaped(each).args(), i32))
            for each in ((shape[0], 1), (1, shape[1]))
        )
        steps = (columns & ~7) + (columns & 7) // 2 + (columns & 1) * 4 + left.start
        stage = self.in_shared(left.source)
        gather = Gather.shaped(shape, steps.value, rows.value, const(stage.dtype, 0), stage)
        return b.instruction(ops.TILE_GATHER, gather.args(), stage.dtype)

    def in_shared(self, source: _Source) -> Value:
        """A constant or a parameter is made nowhere, so it is converted at each use."""
        return self.shared.get(source) or self.to_shared(source, self.value(source.tile))


def is_read_in_place(right: Value, instruction: MatrixInstruction) -> bool:
    """Whether a right factor is likely to need no threads on its way from its array to the instruction."""
    is_transposed = False
    while isinstance(right, Instr) and right.op in (ops.TILE_TRANSPOSE, ops.TILE_GATHER):
        is_transposed ^= right.op is ops.TILE_TRANSPOSE
        right = right.args[-1]
    load = _load_under(right)
    if not isinstance(load, Instr) or load.op.effect is not Effect.LOAD or load.dtype is not instruction.b:
        return False
    runs_along_depth = is_transposed != (load.op is ops.TILE_LOAD and Access.of(load.args).is_transposed)
    return runs_along_depth or can_transpose(instruction)


def _load_under(tile: Value) -> Value:
    """The tile itself, unless it only masks a gather."""
    return gather.load if (gather := MaskedGather.of(tile)) else tile


def _known_places(gather: Gather) -> list[NDArray[Any]] | None:
    """Its rows and its columns, if they are all inside the tile."""
    known = [known_indices(each, gather.shape) for each in (gather.from_row, gather.from_column)]
    inside = [x for x, n in zip(known, gather.tile.shape, strict=True) if x is not None and 0 <= x.min() <= x.max() < n]
    return inside if len(inside) == 2 else None


def _as_slice(tile: Value, axis: int) -> tuple[Value, int] | None:
    """The tile that it is cut from along this axis alone, and where it starts."""
    if not isinstance(tile, Instr) or tile.op is not ops.TILE_GATHER:
        return None
    gather = Gather.of(tile.args)
    if (places := _known_places(gather)) is None or gather.tile.shape[1 - axis] != tile.shape[1 - axis]:
        return None
    start = int(places[axis][0, 0])
    places[axis] = places[axis] - start
    return (gather.tile, start) if np.array_equal(places, np.indices(tile.shape)) else None
