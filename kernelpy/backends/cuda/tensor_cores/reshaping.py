"""Finds shapes of a program that suit the tensor cores better than the one in which it was written.

It is *transposed* if that moves a factor that threads must handle from the right, where it would go through shared
memory, to the left, where it can stay in registers. It is *coarsened* while its results leave registers idle.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelpy.analysis.effects import written_arrays
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores.layouts import is_read_in_place
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP, WARPGROUP_ROWS, warpgroups_for
from kernelpy.backends.cuda.tensor_cores.selection import choose
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, MatrixInstruction, Program
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Dot, Reduction
from kernelpy.ir.traversal import computed_from, instructions
from kernelpy.passes.tiles.coarsening import Tiling, coarsen, find_tiling
from kernelpy.passes.tiles.transposes import transpose_tiles

_MOST_RESULTS = 128 * 256  # elements, over all of a program's totals
_MOST_REGISTERS = 192  # for those
_MIN_STAGES = 3

Table = Sequence[MatrixInstruction]


class Shaped(NamedTuple):
    program: Program
    coarsening: tuple[int, ...]


def best_orientation(program: Program, table: Table) -> Program:
    """A transposed program has all its products on the tensor cores."""
    instrs = list(instructions(program.body))
    reduced = (Reduction.of(x.args) for x in instrs if x.op in (ops.TILE_SUM, ops.TILE_MIN, ops.TILE_MAX))
    if any(x.columns < x.tile_columns for x in reduced) or any(x.op is ops.TILE_GATHER for x in instrs):
        return program  # a row lies in a few lanes, and a column in all the warps
    transposed = transpose_tiles(program)
    return transposed if _cost(transposed, table) < _cost(program, table) else program


def _cost(program: Program, table: Table) -> tuple[float, int]:
    """The registers that a thread lacks, and the elements that threads move to shared memory."""
    chosen, obstacles = choose(program, table)
    dots = ((Dot.of(product.args), instruction) for product, instruction in chosen.items())
    threads = WARPGROUP * warpgroups_for(max((product.shape[0] for product in chosen), default=1))
    lacking = math.inf if obstacles else max(_held(program) // threads - _MOST_REGISTERS, 0)
    return lacking, 0 if obstacles else sum(dot.k * dot.columns for dot, x in dots if not is_read_in_place(dot.b, x))


def coarsened(program: Program, table: Table, architecture: Architecture) -> Shaped:
    """Rows come first, until there are two warpgroups of them, and also if they share the work on a right factor."""
    counts = [1] * len(program.grid)
    while program.joinable and math.prod(counts) < program.most_coarsening:
        chosen, _ = choose(program, table)
        product = max(chosen, key=lambda x: math.prod(x.shape))
        is_short = product.shape[0] <= WARPGROUP_ROWS
        best = 0 if is_short or not is_read_in_place(Dot.of(product.args).b, chosen[product]) else 1
        tilings = spare_tilings(program, counts)
        options = ((axis, coarsen(program, x)) for axis, x in tilings.items() if _grows(x, product, best, tilings))
        if (found := next((x for x in options if _fits(x[1], table, architecture)), None)) is None:
            break
        axis, program = found
        counts[axis] *= 2
    return Shaped(program, tuple(counts))


def spare_tilings(program: Program, coarsening: Sequence[int]) -> dict[int, Tiling]:
    """By the axes of the grid that have the threads to join twice as many."""
    found = {axis: find_tiling(program, axis) for axis, most in program.joinable.items() if coarsening[axis] < most}
    return {axis: tiling for axis, tiling in found.items() if tiling}


def _grows(tiling: Tiling, product: Instr, best: int, tilings: dict[int, Tiling]) -> bool:
    """Whether it runs along the best axis of the product, or along the other if none does."""
    return (product, best if any((product, best) in x.axes for x in tilings.values()) else 1 - best) in tiling.axes


def _fits(program: Program, table: Table, architecture: Architecture) -> bool:
    chosen, obstacles = choose(program, table)
    has_room = (
        _held(program) <= _MOST_RESULTS and _MIN_STAGES * _stage_bytes(program, chosen) <= architecture.shared_bytes
    )
    return has_room and not obstacles and all(x.is_asynchronous and not x.most_terms for x in chosen.values())


def _held(program: Program) -> int:
    """The elements of the results, and of the other tiles that must be in registers whole."""
    instrs, written = list(instructions(program.body)), written_arrays(program.body)
    products = [x for x in instrs if x.op is ops.TILE_DOT]
    results = set(products).difference(Dot.of(x.args).addend for x in products)
    carried = {x.cell for x in instrs if x.op is ops.WRITE and x.args[0] not in products}
    reloaded = (x for x in instrs if x.op.effect is Effect.LOAD and x.buffer in written)
    shapes = [*(x.shape for x in (*results, *reloaded)), *(cell.shape for cell in carried)]
    return sum(math.prod(shape) for shape in shapes if min(shape, default=1) > 1)


def _stage_bytes(program: Program, chosen: Mapping[Instr, MatrixInstruction]) -> int:
    dots = [(Dot.of(product.args), instruction) for product, instruction in chosen.items()]
    inputs = computed_from([factor for dot, _ in dots for factor in dot.factors], program.body)
    loads = (x for x in inputs if isinstance(x, Instr) and x.op.effect is Effect.LOAD)
    converted = (dot.k * dot.columns * x.b.itemsize for dot, x in dots if not is_read_in_place(dot.b, x))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in loads) + sum(converted)
