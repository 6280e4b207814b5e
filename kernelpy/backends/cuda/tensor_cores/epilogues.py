"""Computes a large tile a few columns at a time, as it is stored.

The registers of a product's result are freed only all together, so a second tile of that size would spill. And each
part of a loaded operand fits a stage of the product's ring, so the producer fetches it while the last products run.

    y = total + tile_load x                  for each part:
    tile_store h, y                   ->         y = total[:, part] + tile_load x[:, part]
    tile_store out, gelu(y)                      tile_store h[:, part], y
                                                 tile_store out[:, part], gelu(y)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis.effects import use_counts, written_arrays
from kernelpy.backends.cuda.tensor_cores.copies import suits_tma
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP, WARPGROUP_ROWS, warpgroups_for
from kernelpy.backends.cuda.tensor_cores.stages import MAX_PANEL_BYTES
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Const, For, Instr, Program, Statement, Value, const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, Gather, Operands
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import i32
from kernelpy.passes.tiles.axes import side_along
from kernelpy.passes.tiles.window import is_masked

_MIN_ELEMENTS = 96  # in each thread
_MIN_COLUMNS = 32
_ROW_BYTES = 512  # of shared memory, that the rings of the largest product leave free


class _Epilogue(NamedTuple):
    instrs: list[Instr]  # stores of one shape, and the elementwise steps that serve them alone, in order
    columns: int  # of a part


def split_epilogues(program: Program) -> Program:
    return _Split(program).run()


class _Split(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.uses, self.written = use_counts(program.body), set(written_arrays(program.body))
        self.row = _row_to_copy(program)  # which stays whole

    def block(self, block: Block) -> None:
        found = [epilogue for stores in _store_groups(block) if (epilogue := self.epilogue(block, stores))]
        ends, deferred = {x.instrs[-1]: x for x in found}, {instr for x in found for instr in x.instrs}
        for statement in block:
            if statement in ends:
                self.in_parts(ends[statement])
            elif statement not in deferred:
                self.statement(statement)

    def epilogue(self, block: Block, stores: list[Instr]) -> _Epilogue | None:
        (height, width), served, steps = stores[0].shape, use_counts([*stores]), set[Instr]()
        for instr in reversed(block):
            if isinstance(instr, Instr) and served[instr] == self.uses[instr] > 0 and self.is_step(instr, width):
                served.update(instr.args)
                steps.add(instr)
        columns = max(_MIN_COLUMNS, *(MAX_PANEL_BYTES // store.buffer.dtype.itemsize for store in stores))
        is_large = height * width >= _MIN_ELEMENTS * WARPGROUP * warpgroups_for(height)
        does_more_than_cast = len(steps) > (stores[0].buffer.dtype.bits < 32)
        loads = any(step.op is ops.TILE_LOAD for step in steps) and height >= WARPGROUP_ROWS
        if width % columns or width == columns or not (loads or (is_large and does_more_than_cast)):
            return None
        return _Epilogue([x for x in block if isinstance(x, Instr) and (x in steps or x in stores)], columns)

    def is_step(self, instr: Instr, width: int) -> bool:
        if instr.shape[1:] != (width,):
            return False
        if instr.op is ops.TILE_LOAD:
            return instr is not self.row and instr.buffer not in self.written and not is_masked(instr)
        return instr.op.effect is Effect.NONE and instr.op.rule is not Rule.TILE

    def in_parts(self, epilogue: _Epilogue) -> None:
        """The loads that the producer cannot copy are a part ahead, to hide their latency."""
        columns, width = epilogue.columns, epilogue.instrs[-1].shape[1]
        loads = (x for x in epilogue.instrs if x.op is ops.TILE_LOAD and not any(arg.shape for arg in x.args))
        early = [x for x in loads if x.shape[0] == 1 or not _has_whole_panels(x)]
        ahead = self.part(early, {}, 0, columns)
        for left in range(0, width, columns):
            done, ahead = ahead, self.part(early, {}, left + columns, columns) if left + columns < width else {}
            self.part([x for x in epilogue.instrs if x not in early], done, left, columns)

    def part(self, instrs: list[Instr], parts: dict[Value, Value], left: int, columns: int) -> dict[Value, Value]:
        for instr in instrs:
            self.b.where, self.b.fast = instr.where, instr.fast
            for arg in instr.args:
                if arg not in parts:
                    parts[arg] = self.sliced(self.value(arg), left, columns)
            args = tuple(parts[arg] for arg in instr.args)
            if instr.op.rule is Rule.TILE:
                args = self.moved(Access.of(args), left, columns)
            parts[instr] = self.instr(instr, args)
        return parts

    def sliced(self, tile: Value, left: int, columns: int) -> Value:
        if tile.shape[1:] in ((), (1,)):
            return tile
        b, height = self.b, tile.shape[0]
        rows, own = (
            b.instruction(ops.TILE_INDEX, Operands(*shape).args(), i32) for shape in ((height, 1), (1, columns))
        )
        gather = Gather(height, columns, rows, b.emit(ops.ADD, own, left), const(tile.dtype, 0), tile)
        return b.instruction(ops.TILE_GATHER, gather.args(), tile.dtype)

    def moved(self, access: Access, left: int, columns: int) -> tuple[Value, ...]:
        along = side_along(access, 1)
        sides = (x._replace(origin=self.b.emit(ops.ADD, x.origin, left)) if x is along else x for x in access.sides)
        return replace(access, columns=columns, sides=tuple(sides)).args()


def _store_groups(block: Block) -> list[list[Instr]]:
    """Stores of whole tiles of one shape to different arrays, with nothing between them that could notice the order."""
    groups: list[list[Instr]] = [[]]
    for statement in block:
        if isinstance(statement, Instr) and _stores_whole_tile(statement):
            if any(x.shape != statement.shape or x.buffer is statement.buffer for x in groups[-1]):
                groups.append([])
            groups[-1].append(statement)
        elif not isinstance(statement, Instr) or statement.op.effect not in (Effect.NONE, Effect.REPORT):
            groups.append([])
    return [group for group in groups if group]


def _stores_whole_tile(instr: Instr) -> bool:
    return instr.op is ops.TILE_STORE and not is_masked(instr) and Access.of(instr.args).value.shape == instr.shape


def operands_to_copy(program: Program, can_copy: Callable[[Value], bool]) -> list[Instr]:
    """Of what a program loads after its one loop of products: the tiles that fit either factor's stages, and a row."""
    if not (tail := _from_the_loop_on(program)):
        return []
    products = (x for x in instructions(tail[:1]) if x.op is ops.TILE_DOT)
    factors = [x for product in products for x in Dot.of(product.args).factors]
    factors = [x.args[-1] if isinstance(x, Instr) and x.op is ops.TILE_TRANSPOSE else x for x in factors]
    is_plain = all(can_copy(x) and isinstance(x, Instr) and x.op is ops.TILE_LOAD and suits_tma(x) for x in factors)
    room, loads = min(map(_nbytes, factors)) * is_plain, _loads(tail)
    tiles = [x for x in loads if x.shape[0] >= WARPGROUP_ROWS and _nbytes(x) <= room and _has_whole_panels(x)]
    return [*filter(can_copy, tiles), *filter(None, [_row_to_copy(program)])]


def _row_to_copy(program: Program) -> Instr | None:
    written = written_arrays(program.body)
    rows = (x for x in _loads(_from_the_loop_on(program)) if _is_row(x) and x.buffer not in written)
    return max(rows, key=lambda x: x.shape[1], default=None)


def _from_the_loop_on(program: Program) -> Block:
    """Nothing, unless all the products are in one loop."""
    loop, *others = [x for x in program.body if _has_products(x)]
    return program.body[program.body.index(loop) :] if isinstance(loop, For) and not others else []


def _loads(block: Block) -> list[Instr]:
    return [x for x in block if isinstance(x, Instr) and x.op is ops.TILE_LOAD]


def _has_products(statement: Statement) -> bool:
    return any(x.op is ops.TILE_DOT for x in instructions([statement]))


def _nbytes(tile: Value) -> int:
    return math.prod(tile.shape) * tile.dtype.itemsize


def _has_whole_panels(load: Instr) -> bool:
    is_along = not Access.of(load.args).is_transposed
    return is_along and suits_tma(load) and load.shape[1] * load.dtype.itemsize % MAX_PANEL_BYTES == 0


def _is_row(load: Instr) -> bool:
    access = Access.of(load.args)
    is_zero = isinstance(access.value, Const) and not any(access.value.scalar.tobytes())
    is_whole = _nbytes(load) <= _ROW_BYTES and _nbytes(load) % MAX_PANEL_BYTES == 0 and load.dtype.itemsize in (2, 4)
    return load.shape[0] == len(access.sides) == 1 and is_whole and is_zero and not is_masked(load)
