"""Finds the products that can be left running: until the next one that adds to them, or into the next iteration.

If all of a loop's products add to one total, as in a matrix product, an iteration waits only for those of the one
before. If the last ones make the total, as in attention, the next iteration waits for them along with its own first.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import has_exits, use_counts
from kernelpy.backends.cuda.tensor_cores.allocation import Ring
from kernelpy.backends.cuda.tensor_cores.registers import WARP_ROWS, registers_for, result_registers
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Instr, MatrixInstruction, Program, SharedLayout, Statement, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Mma, MmaWait
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import f32

_MOST_REGISTERS = 208  # for the results, and the left factors of the products that run on


class Overlap(NamedTuple):
    read: Instr  # of the cell that carries the total
    products: list[Instr]
    waits: list[Instr]  # the last is dropped, and after the first the products of the iteration before are complete
    factors: list[Instr]  # of the products that are left running, as far as the loop puts them in shared memory
    takes_turns: bool


def read_totals_first(program: Program) -> Program:
    """A loop reads the tiles that it carries at the top of its body, where `find_overlap` looks for them."""
    return _ReadFirst(program).run()


class _ReadFirst(Rewriter):
    def region(self, old: Breakable) -> None:
        firsts = {x.target: x for x in reversed(list(instructions(old.body))) if x.op.effect is Effect.CELL}
        reads = [x for x in old.body if isinstance(x, Instr) and x.op is ops.READ and x.shape and firsts[x.cell] is x]
        self.block_into([*reads, *(x for x in old.body if x not in reads)], self.open_region(old).body)


def chain_products(program: Program) -> Program:
    """Drops the wait for a product that only the next one takes, as its addend. They run in order."""
    uses, dropped = use_counts(program.body), set()
    for block in all_blocks(program.body):
        for run in (list(run) for is_plain, run in itertools.groupby(block, _is_plain) if is_plain):
            products = [x for x in run if isinstance(x, Instr) and x.op is ops.MMA]
            for first, second in itertools.pairwise(products):
                wait = Mma.of(second.args).addend
                is_wait = isinstance(wait, Instr) and first in wait.args and wait.op is ops.MMA_WAIT
                if (
                    is_wait
                    and uses[wait] == 1
                    and first.shape == second.shape
                    and all(map(can_run_on, (first, second)))
                ):
                    dropped.add(wait)
    return _DropWaits(program, dropped).run()


class _DropWaits(Rewriter):
    def __init__(self, program: Program, dropped: set[Value]) -> None:
        super().__init__(program)
        self.dropped = dropped

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        return MmaWait.of(args).total if instr in self.dropped else super().instr(instr, args)


def _is_plain(statement: Statement) -> bool:
    return isinstance(statement, Instr) and statement.op.effect is not Effect.REPORT


def find_overlap(
    loop: For, uses: Counter[Value], rings: Mapping[SharedLayout, Ring], warpgroups: int
) -> Overlap | None:
    instrs = list(instructions(loop.body))
    products, waits = ([instr for instr in instrs if instr.op is op] for op in (ops.MMA, ops.MMA_WAIT))
    calls_out = any(instr.op in (ops.CHECK, ops.REPORT) for instr in instrs)  # a call must wait for the products
    if not waits or has_exits(loop) or calls_out or any(wait not in loop.body for wait in waits):
        return None
    if (read := carried_total(loop, waits[-1], uses)) is None:
        return None
    # Until the first wait, the products of the iteration before are running. Only more of their kind may use the total.
    early = instrs[: instrs.index(waits[0])]
    adds_on = len(waits) == 1 and Mma.of(products[0].args).addend is read and uses[read] == 1
    if read not in early or (not adds_on and (len(waits) == 1 or any(read in instr.args for instr in early))):
        return None
    # Nor may anything write the registers of their left factors, which ptxas does not notice.
    running = [x for x in products if len(waits) == 1 or instrs.index(x) > instrs.index(waits[-2])]
    late = _computed_after(waits[0], instrs) | {x for x in instrs if _is_packed_by_its_product(x, uses)}
    late = late if len(waits) > 1 else set()
    if not all(can_run_on(x) and (Mma.of(x.args).a.layout or Mma.of(x.args).a in late) for x in running):
        return None
    held = sum(registers_for(a.shape, a.dtype, warpgroups) // 2 for x in running if not (a := Mma.of(x.args).a).layout)
    if len(waits) > 1 and result_registers(loop.body, warpgroups) + held > _MOST_REGISTERS:
        return None
    factors = [x for x in instrs if x.layout and any(x in product.args for product in running)]
    if not _have_spare_stages(factors, rings):
        return None
    # A warpgroup has its turn from the last product to the first. Meanwhile it must not wait for the others.
    in_turn = [*instrs[: instrs.index(products[0])], *instrs[instrs.index(waits[-1]) + 1 :]]
    copies = [instr for instr in instrs if instr.op is ops.WAIT]
    may_hold_turn = all(map(_needs_no_barrier, in_turn)) and _have_spare_stages(copies, rings)
    takes_turns = warpgroups > 1 and len(waits) > 1 and may_hold_turn and can_run_on(products[0])
    return Overlap(read, products, waits, factors, takes_turns)


def carried_total(loop: For, result: Instr, uses: Counter[Value]) -> Instr | None:
    """The loop's one read of a cell, if the result goes nowhere but into that cell."""
    write = next((x for x in loop.body if isinstance(x, Instr) and x.op is ops.WRITE and x.args[0] is result), None)
    if write is None or uses[result] > 1 or write.shape != result.shape:
        return None
    read, *others = (instr for instr in instructions(loop.body) if instr.target is write.cell)
    return read if others == [write] and read.op is ops.READ and read in loop.body else None


def _computed_after(wait: Instr, instrs: list[Instr]) -> set[object]:
    """The tiles and cells in which every element depends on its result, so that no compiler can make them earlier."""
    late: set[object] = {wait}
    for instr in instrs:
        is_late = not late.isdisjoint(instr.args) and instr.op is not ops.TILE_GATHER
        if (instr.op is ops.READ and instr.cell in late) or (is_late and instr.op.effect is not Effect.CELL):
            late.add(instr)
        elif instr.op is ops.DECLARE and is_late:
            late.add(instr.cell)
        elif instr.op is ops.WRITE and not is_late:
            late.discard(instr.cell)
    return late


def _is_packed_by_its_product(tile: Instr, uses: Counter[Value]) -> bool:
    """Whether its registers are written just before the product starts, wherever the program has it."""
    return tile.op is ops.CAST and tile.dtype.is_half and tile.args[0].dtype is f32 and uses[tile] == 1


def can_run_on(product: Instr) -> bool:
    """A register that pads the total would be written while the product runs."""
    instruction = product.target
    assert isinstance(instruction, MatrixInstruction)
    is_whole = all(length % WARP_ROWS == 0 for length in product.shape)
    return instruction.is_asynchronous and not instruction.most_terms and is_whole


def _have_spare_stages(tiles: list[Instr], rings: Mapping[SharedLayout, Ring]) -> bool:
    return all(tile.layout and rings[tile.layout].stages > 1 for tile in tiles)


def _needs_no_barrier(instr: Instr) -> bool:
    if instr.op.rule is Rule.TILE:
        return instr.op in (ops.WAIT, ops.TILE_INDEX, ops.TILE_FILL)
    return instr.op.effect in (Effect.NONE, Effect.CELL, Effect.REPORT) or (instr.op is ops.LOAD and not instr.shape)
