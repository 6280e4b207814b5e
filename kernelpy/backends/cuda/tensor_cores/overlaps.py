"""Finds the products that a loop can leave running at the end of an iteration.

If all its products add to one total, as in a matrix product, an iteration waits only for those of the one before. If
the last product alone makes the total, as in attention, the next iteration waits for it along with its own first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import has_exits
from kernelpy.backends.cuda.tensor_cores.allocation import Ring
from kernelpy.backends.cuda.tensor_cores.registers import WARP_ROWS
from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Instr, MatrixInstruction, SharedLayout, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Mma
from kernelpy.ir.traversal import instructions


class Overlap(NamedTuple):
    total: Instr  # its read, from the cell that carries it
    products: list[Instr]  # all that the loop has
    running: list[Instr]  # the waits of those that are left running
    finish: Instr  # the wait after which those of the iteration before are complete
    factors: list[Instr]  # of those, as far as the loop puts them in shared memory
    takes_turns: bool

    @property
    def is_chain(self) -> bool:
        return self.finish in self.running


def find_overlap(
    loop: For, uses: Counter[Value], rings: Mapping[SharedLayout, Ring], warpgroups: int
) -> Overlap | None:
    instrs = list(instructions(loop.body))
    products, waits = ([instr for instr in instrs if instr.op is op] for op in (ops.MMA, ops.MMA_WAIT))
    calls_out = any(instr.op in (ops.CHECK, ops.REPORT) for instr in instrs)  # a call must wait for the products
    if not waits or has_exits(loop) or calls_out or any(wait not in loop.body for wait in waits):
        return None
    write = next((x for x in loop.body if isinstance(x, Instr) and x.op is ops.WRITE and x.args[0] is waits[-1]), None)
    if write is None or uses[waits[-1]] > 1 or write.shape != waits[-1].shape:
        return None
    read, *others = (instr for instr in instrs if instr.target is write.cell)
    early = instrs[: instrs.index(waits[0])]
    if others != [write] or read.op is not ops.READ or read not in early or read not in loop.body:
        return None
    addends = [Mma.of(product.args).addend for product in products]
    only_adds = addends == [read, *waits[:-1]] and all(uses[addend] == 1 for addend in addends)
    if only_adds and all(Mma.of(product.args).a.layout for product in products):  # or it would rewrite its registers
        count, finish = len(products), waits[-1]
    elif len(products) > 1 and not any(read in instr.args for instr in early):
        count, finish = 1, waits[0]
    else:
        return None
    factors = [x for x in instrs if x.layout and any(x in product.args for product in products[-count:])]
    if not (all(map(_can_run_on, products[-count:])) and _have_spare_stages(factors, rings)):
        return None
    between = [*instrs[: instrs.index(products[0])], *instrs[instrs.index(products[-1]) + 2 :]]
    copies = [instr for instr in instrs if instr.op is ops.WAIT]
    may_hold_turn = all(map(_needs_no_barrier, between)) and _have_spare_stages(copies, rings)  # without a deadlock
    takes_turns = warpgroups > 1 and finish is not waits[-1] and may_hold_turn and _can_run_on(products[0])
    return Overlap(read, products, waits[-count:], finish, factors, takes_turns)


def _can_run_on(product: Instr) -> bool:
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
