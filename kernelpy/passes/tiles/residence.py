"""Decides where on a CPU each tile is: in a panel of its own, in that of a cell, or nowhere.

A tile that is nowhere is computed again, element by element, in the loop that uses it.
"""

from __future__ import annotations

from collections import defaultdict

from kernelpy.analysis.effects import exited_regions, reference_counts, use_counts, written_arrays, written_cells
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, Instr, Program, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access, Dot
from kernelpy.ir.traversal import all_blocks, operands, walk

_FREE = (ops.TILE_FILL, ops.TILE_INDEX)
_MOVES = (ops.TILE_TRANSPOSE, ops.TILE_GATHER)  # which cannot work in place
_MAX_CHAIN = 50  # of tiles that are nowhere, each of which takes a few of Python's frames


def is_turned(access: Instr) -> bool:
    """Whether the rows of a loaded or stored matrix run across those of its array."""
    return Access.of(access.args).is_transposed and 1 not in access.shape


class Residence:
    def __init__(self, program: Program) -> None:
        self.nowhere: set[Value] = set()
        self.in_cell: dict[Value, Cell] = {}
        self._uses = use_counts(program.body)
        self._written = written_arrays(program.body)
        for block in all_blocks(program.body):
            self._share_cells(block, self._inline(block))

    def _inline(self, block: Block) -> dict[Value, int]:
        """Returns the position in `block` of the last statement that needs each value."""
        needed_until: dict[Value, int] = {}
        users: dict[Value, Instr] = {}
        chain: defaultdict[Value, int] = defaultdict(int)
        for time, statement in reversed(list(enumerate(block))):
            if isinstance(statement, Instr) and statement.shape:
                user = users.get(statement) if self._uses[statement] == 1 else None
                if statement.op in _FREE or (user and self._is_local(statement, user) and chain[user] < _MAX_CHAIN):
                    self.nowhere.add(statement)
                    chain[statement] = chain[user] + 1 if user else 0
                    time = needed_until.get(statement, time)
                users |= dict.fromkeys(statement.args, statement)
            for value in (value for inner in walk([statement]) for value in operands(inner)):
                needed_until[value] = max(time, needed_until.get(value, 0))
        return needed_until

    def _is_local(self, tile: Instr, user: Instr) -> bool:
        """Whether each element follows from the same element of others, and is wanted once."""
        if tile.op is ops.TILE_LOAD:
            is_factor = user.op is ops.TILE_DOT and tile in Dot.of(user.args).factors
            return tile.buffer not in self._written and (is_factor or not is_turned(tile))
        is_broadcast = user.op.rule is not Rule.TILE and user.shape != tile.shape
        return tile.op.effect is Effect.NONE and tile.op.rule is not Rule.TILE and not is_broadcast

    def _share_cells(self, block: Block, needed_until: dict[Value, int]) -> None:
        """What is read from a cell, or is about to be written to it, uses its panel if nothing comes between."""
        times = {statement: time for time, statement in enumerate(block)}
        busy_until: defaultdict[Cell, int] = defaultdict(int)
        writes = {s.args[0]: s for s in block if isinstance(s, Instr) and s.op is ops.WRITE and s.shape}
        for time, tile in enumerate(block):
            if not isinstance(tile, Instr) or not tile.shape or tile in self.nowhere:
                continue
            last, write = needed_until.get(tile, time), writes.get(tile)
            if tile.op is ops.READ:
                cell, start = tile.cell, time
            elif write and write.shape == tile.shape and tile.op not in _MOVES:
                cell, start = write.cell, times[write]
                between = block[time + 1 : start]
                if busy_until[cell] > time or cell in reference_counts(between) or any(map(exited_regions, between)):
                    continue
            else:
                continue
            # The last use may itself write the cell, since it reads each element before it replaces it.
            later = block[start + 1 : last + (not isinstance(block[last], Instr))]
            if cell not in written_cells(later):
                self.in_cell[tile] = cell
                busy_until[cell] = max(busy_until[cell], last, start)
