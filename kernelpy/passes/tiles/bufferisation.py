"""Decides where on a CPU each tile is: in a panel of its own, in that of a cell, or nowhere.

A tile that is nowhere is computed again, element by element, in the loop that uses it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from kernelpy.analysis.effects import exited_regions, reference_counts, use_counts, written_arrays, written_cells
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, Instr, Program, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access, Dot, MaskedGather
from kernelpy.ir.traversal import all_blocks, operands, walk

_AFFINE, _MAX_AFFINE_DEPTH = (ops.ADD, ops.SUB, ops.CAST, ops.WRAP), 5
_MOVES = (ops.TILE_TRANSPOSE, ops.TILE_GATHER)  # which cannot work in place
_MAX_CHAIN = 50  # of tiles that are nowhere, each of which takes a few of Python's frames


def is_turned(access: Instr) -> bool:
    """Whether the rows of a loaded or stored matrix run across those of its array."""
    return Access.of(access.args).is_transposed and 1 not in access.shape


def _is_free(tile: Value, depth: int = _MAX_AFFINE_DEPTH) -> bool:
    """Whether it costs less to compute than to load. As an index, a row that counts then makes a contiguous access."""
    if not isinstance(tile, Instr) or tile.op in (ops.TILE_FILL, ops.TILE_INDEX):
        return True
    is_affine = tile.op in _AFFINE and tile.shape[0] == 1 and tile.dtype.is_integer
    return is_affine and depth > 0 and all(_is_free(arg, depth - 1) for arg in tile.args if arg.shape)


class Bufferisation:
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
        users: defaultdict[Value, list[Instr]] = defaultdict(list)
        loops: dict[Instr, set[int]] = {}  # the positions of the statements that compute each
        chain: defaultdict[Value, int] = defaultdict(int)
        for time, statement in reversed(list(enumerate(block))):
            if isinstance(statement, Instr) and statement.shape:
                own, loops[statement] = users[statement], {time}
                times = {each for user in own for each in loops[user]}
                length = 1 + max((chain[user] for user in own), default=0)
                if _is_free(statement) or (
                    length <= _MAX_CHAIN
                    and self._is_for(statement, own, len(times))
                    and self._stays_the_same(statement, block[time + 1 : max(times) + 1])
                ):
                    self.nowhere.add(statement)
                    chain[statement], loops[statement] = length, times
                    time = needed_until.get(statement, time)
                for arg in statement.args:
                    users[arg].append(statement)
            for value in (value for inner in walk([statement]) for value in operands(inner)):
                needed_until[value] = max(time, needed_until.get(value, 0))
        return needed_until

    def _is_for(self, tile: Instr, users: list[Instr], loops: int) -> bool:
        """Whether its users may compute it. Several loops repeat only a comparison, whose panel would be slower."""
        if len(users) != self._uses[tile] or not users or not all(self._is_local(tile, user) for user in users):
            return False
        if len(users) > 1 and any(user.op is ops.TILE_DOT for user in users):
            return False
        return loops == 1 or (tile.op.rule is Rule.TEST and sum(arg.shape == tile.shape for arg in tile.args) == 1)

    def _stays_the_same(self, tile: Instr, until_used: Block) -> bool:
        """A load may wait for its last user, if at most that user writes the array, and in the very same places."""
        if tile.op is not ops.TILE_LOAD or tile.buffer not in self._written:
            return True
        *between, last = until_used
        if not isinstance(last, Instr) or last.op is not ops.TILE_STORE or tile.buffer in written_arrays(between):
            return False
        load, store = Access.of(tile.args), Access.of(last.args)
        return last.buffer is tile.buffer and replace(load, value=store.value, mask=store.mask) == store

    def _is_local(self, tile: Instr, user: Instr) -> bool:
        """Whether each element follows from the same element of others, and is wanted once."""
        if tile.op is ops.TILE_LOAD:
            is_factor = user.op is ops.TILE_DOT and tile in Dot.of(user.args).factors
            return is_factor or not is_turned(tile)
        if gather := MaskedGather.of(tile):  # it needs a panel, since a product may ask for elements in the padding
            masked = MaskedGather.of(user)
            return masked is not None and masked.load is tile and gather.load.buffer not in self._written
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
