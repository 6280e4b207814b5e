"""Starts independent products together, so that the tensor cores do not stand idle between them.

a = mma_wait (mma q, k)                  first, second = mma q, k;  mma g, v
p = exp(a)                       ->      a = mma_wait first;  b = mma_wait second
b = mma_wait (mma g, v)                  p = exp(a)
"""

from __future__ import annotations

from kernelpy.analysis.effects import has_effect, written_cells
from kernelpy.backends.cuda.tensor_cores.overlaps import can_run_on, is_scalar
from kernelpy.backends.cuda.tensor_cores.registers import registers_for
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, If, Instr, Program, Statement
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Mma
from kernelpy.ir.traversal import computed_from, instructions, operands, walk

_MOST_REGISTERS = {1: 192, 2: 192, 3: 120}  # for the results of a block's products, by the warpgroups


def batch_products(program: Program, warpgroups: int) -> Program:
    return _Batch(program, warpgroups).run()


class _Batch(Rewriter):
    def __init__(self, program: Program, warpgroups: int) -> None:
        super().__init__(program)
        self.warpgroups = warpgroups

    def block(self, block: Block) -> None:
        products = [x for x in block if isinstance(x, Instr) and x.op is ops.MMA]
        if len(products) > 1 and all(map(can_run_on, products)) and self.fit(products):
            for product in products[1:]:
                block = _joined_to_last_batch(block, product)
        super().block(block)

    def fit(self, products: list[Instr]) -> bool:
        addends = (Mma.of(x.args).addend for x in products)
        continued = {x.args[-1] for x in addends if isinstance(x, Instr) and x.op is ops.MMA_WAIT}
        needed = sum(registers_for(x.shape, x.dtype, self.warpgroups) for x in products if x not in continued)
        return needed <= _MOST_REGISTERS[self.warpgroups]


def _joined_to_last_batch(block: Block, product: Instr) -> Block:
    """The product, and what it needs, move up to just after the one before. Its wait comes after that one's."""
    end = block.index(product)
    start = 1 + max(at for at, x in enumerate(block[:end]) if _is(x, ops.MMA))
    between, wait = block[start:end], block[end + 1]
    if not (_is(wait, ops.MMA_WAIT) and between and _is(between[0], ops.MMA_WAIT)):
        return block
    # Exits keep their order with the waits for copies, which the producer may never make.
    scalars = [x for x in between if is_scalar(x)]
    needed = computed_from([*product.args, *(value for x in scalars for value in operands(x))], between)
    early = [x for x in between if x in needed or x in scalars]
    late = [x for x in between if x not in early]
    changed = written_cells(late)
    if not all(x in scalars or _can_move(x, changed) for x in early) or not _can_be_passed(late):
        return block
    waits = [x for x in late if _is(x, ops.MMA_WAIT)]
    return [*block[:start], *early, product, *waits, wait, *(x for x in late if x not in waits), *block[end + 2 :]]


def _is(statement: Statement, op: ops.Op) -> bool:
    return isinstance(statement, Instr) and statement.op is op


def _can_move(statement: Statement, changed: set[Cell]) -> bool:
    if not isinstance(statement, Instr):
        return False
    if statement.op is ops.CONVERT_LAYOUT:
        return statement.layout is None
    if statement.op.rule is Rule.TILE:
        return statement.op in (ops.WAIT, ops.TILE_INDEX, ops.TILE_FILL, ops.TILE_LOAD)
    return statement.op.effect is Effect.NONE or (statement.op is ops.READ and statement.cell not in changed)


def _can_be_passed(statements: Block) -> bool:
    is_straight = all(isinstance(x, Instr | If) for x in walk(statements))
    has_products = any(x.op in (ops.MMA, ops.EXIT) for x in instructions(statements))
    return is_straight and not has_products and not has_effect(statements, Effect.STORE, Effect.ATOMIC, Effect.REPORT)
