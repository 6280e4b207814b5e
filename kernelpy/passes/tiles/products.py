"""Matrix products on any GPU: a few steps of both factors are staged in shared memory, and each step adds an
outer product to a block of registers. The next steps are fetched meanwhile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from functools import partial

from kernelpy.analysis.effects import memory_bytes, use_counts, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Instr, Program, Space, Value, const
from kernelpy.ir.tiles import Dot, Gather, MaskedGather, Transpose
from kernelpy.ir.traversal import instructions
from kernelpy.passes.tiles import exchanges, layouts
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Layout
from kernelpy.passes.tiles.prefetching import prefetch_tiles
from kernelpy.passes.tiles.reductions import ReducingTiles
from kernelpy.passes.tiles.registers import Fragment, flat
from kernelpy.passes.tiles.slices import Slices
from kernelpy.passes.tiles.spreading import shapes
from kernelpy.passes.tiles.staging import Copied, Gathered, Stage
from kernelpy.passes.tiles.thread_local import is_thread_local
from kernelpy.passes.tiles.window import Window, is_masked

_STAGED_BYTES = 64  # of each row of the left factor, at a time
_THRIFTS = 1, 2, 4, 8
_MAX_UNROLLED_PRODUCTS = 1024
_RUN = 4  # elements that one wide access moves


def to_registers(program: Program, shared_bytes: float = math.inf, shuffle_width: int = 1) -> Program:
    """Stages less at a time until it fits in `shared_bytes`, if it can."""
    for thrift in _THRIFTS:
        lowered = _in_registers(program, thrift, shuffle_width)
        if memory_bytes(lowered.body, Space.SHARED) <= shared_bytes:
            break
    return lowered


def _in_registers(program: Program, thrift: int, shuffle_width: int) -> Program:
    loads, products = factor_loads(program), (x for x in instructions(program.body) if x.op is ops.TILE_DOT)
    sliced = {
        product
        for product in products
        if Slices.suit(product, thrift) and loads.issuperset(Dot.of(product.args).factors)
    }
    # The products choose, unless another tile is larger: beside a matrix times a vector, it would crowd a few threads.
    gathered = gathered_tiles(program)
    held = [tile for tile in held_tiles(program) if tile not in gathered]
    candidates = max(shapes(program), key=math.prod), max((x.shape for x in held), key=math.prod)
    options = [layouts.blocked(shape, is_full=bool(sliced), run=_run(program)) for shape in dict.fromkeys(candidates)]
    layout = min(options, key=partial(_work, held))
    if not any(tile.op is ops.TILE_DOT for tile in held_tiles(program)):  # a product has no registers to spare
        program = prefetch_tiles(program, layout)
    return MultiplyingTiles(program, layout, sliced, thrift, shuffle_width, gathered).run()


def _run(program: Program) -> int:
    """A whole pack, if its widest tiles are of 16-bit elements in memory. A product wants square blocks."""
    tiles = held_tiles(program)
    if any(tile.op is ops.TILE_DOT for tile in tiles):
        return _RUN
    width = max(tile.shape[1] for tile in tiles)
    moved = (x.buffer.dtype for x in tiles if x.op in (ops.TILE_LOAD, ops.TILE_STORE) and x.shape[1] == width)
    return _RUN * 2 if any(dtype.itemsize == 2 for dtype in moved) else _RUN


def _work(tiles: Sequence[Instr], layout: Layout) -> int:
    """About how many steps each thread takes."""
    return sum(
        math.prod(layouts.counts(layout, tile.shape)) * (Dot.of(tile.args).k if tile.op is ops.TILE_DOT else 1)
        for tile in tiles
    )


def to_elements(program: Program) -> Program:
    """For the interpreter, which has no limit on a workgroup and is slow for each instruction."""
    return MultiplyingTiles(program, layouts.scattered(max(shapes(program), key=math.prod))).run()


def factor_loads(program: Program) -> set[Value]:
    """The loads that only products use. They go from their arrays to shared memory without ever being tiles."""
    uses, instrs, written = use_counts(program.body), list(instructions(program.body)), written_arrays(program.body)
    uses.subtract(factor for instr in instrs if instr.op is ops.TILE_DOT for factor in Dot.of(instr.args).factors)
    loads = (load for load in instrs if load.op is ops.TILE_LOAD and not is_masked(load))
    return {load for load in loads if not uses[load] and load.buffer not in written}


def gathered_tiles(program: Program) -> set[Value]:
    """The gathers that only products use, and the tiles that only those use. Threads compute them as they fetch."""
    uses, instrs, written = use_counts(program.body), list(instructions(program.body)), written_arrays(program.body)
    factors = [x for instr in instrs if instr.op is ops.TILE_DOT for x in Dot.of(instr.args).factors]
    uses.subtract(x for x in factors if MaskedGather.of(x) and 1 not in x.shape and is_thread_local(x, written))
    found: set[Value] = set()
    for instr in reversed(instrs):
        if instr.shape and instr in uses and not uses[instr]:
            found.add(instr)
            uses.subtract(instr.args)
    return found


def held_tiles(program: Program) -> list[Instr]:
    """The instructions whose tiles are in registers."""
    loads = factor_loads(program)
    return [instr for instr in instructions(program.body) if instr.shape and instr not in loads]


class MultiplyingTiles(ReducingTiles):
    def __init__(
        self,
        program: Program,
        layout: Layout,
        sliced: Container[Instr] = (),
        thrift: int = 1,
        shuffle_width: int = 1,
        gathered: Container[Value] = (),
    ) -> None:
        super().__init__(program, layout, thrift, shuffle_width)
        self.factor_loads = factor_loads(program)
        self.sliced, self.gathered = sliced, gathered
        self.windows: dict[Value, Window] = {}

    def block(self, block: Block) -> None:
        super().block([statement for statement in block if statement not in self.gathered])

    def is_elementwise(self, statement: object) -> bool:
        return statement not in self.factor_loads and super().is_elementwise(statement)

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr in self.factor_loads:
            self.windows[instr] = Window.of(self.b, instr, args)
        elif instr.op is ops.TILE_DOT:
            self.fragments[instr] = self.product(instr, args)
        elif instr.op is ops.TILE_TRANSPOSE:
            self.fragments[instr] = exchanges.transposed(self, Transpose.of(args))
        elif instr.op is ops.TILE_GATHER:
            self.fragments[instr] = exchanges.gathered(self, Gather.of(args))
        else:
            super().tile_instr(instr, args)

    def product(self, instr: Instr, args: tuple[Value, ...]) -> Fragment:
        dot = Dot.of(args)
        if instr not in self.sliced:
            most = _STAGED_BYTES // self.thrift // instr.dtype.itemsize
            steps = max(n for n in range(1, most + 1) if dot.k % n == 0)
            return self.accumulate(instr, dot, self.fragment(dot.addend, instr.shape), steps)
        slices = Slices(self, instr)
        zeros: Fragment = [[const(instr.dtype, 0) for _ in slices.places[1]] for _ in slices.places[0]]
        return slices.added(self.accumulate(instr, dot, zeros, slices.steps, slices), dot.addend)

    def stage(self, product: Instr, factor: Value, axis: int, steps: int) -> Stage:
        if isinstance(factor, Instr) and factor in self.windows:
            return Copied(self, product, factor, axis, steps, self.windows[factor])
        return (Gathered if factor in self.gathered else Stage)(self, product, factor, axis, steps)

    def accumulate(self, instr: Instr, dot: Dot, start: Fragment, steps: int, slices: Slices | None = None) -> Fragment:
        """`start` plus the product, or plus this thread's slice of it. So many `steps` are staged at a time."""
        b, depth, own_steps = self.b, dot.k, steps // slices.count if slices else steps
        left, right = stages = [self.stage(instr, factor, axis, steps) for axis, factor in enumerate(dot.factors)]
        totals = self.declare(instr.name, start)

        def add_outer_product(step: Index) -> None:
            step = slices.number * own_steps + step if slices else step
            sides = [stage.at(step, slices.places[stage.axis] if slices else stage.places()) for stage in stages]
            for cell, (x, y) in zip(flat(totals), itertools.product(*sides), strict=True):
                b.write(cell, self.multiply_add(x, y, b.read(cell)))

        has_gather = any(isinstance(stage, Gathered) for stage in stages)  # whose end only the other factor shows
        reach = (Index.min if has_gather else Index.max)(left.reach(), right.reach())
        rounds = reach.ceil_div(steps) if steps < depth else self.index(1)
        for stage in stages:
            stage.fetch(self.index(0))
        with self.each(rounds if steps < depth else 1, "round") as number:
            self.barrier()
            for stage in stages:
                stage.fill(number * steps)
            self.barrier()
            with b.when(number + 1 < rounds):
                for stage in stages:
                    stage.fetch((number + 1) * steps)
            if 1 < len(flat(totals)) <= _MAX_UNROLLED_PRODUCTS // own_steps:
                for step in range(own_steps):
                    add_outer_product(self.index(step))
            else:
                with self.each(own_steps, "step") as index:
                    add_outer_product(index)
        return self.read(totals)
