"""Merges a GPU thread's accesses to neighbouring elements into 16-byte ones, like LLVM's load-store vectoriser.

    x[4 * t], x[4 * t + 1], x[4 * t + 2], x[4 * t + 3]   ->   p = load_pack(x, 4 * t); p[0], p[1], p[2], p[3]

The accesses must be in one block, cover a whole pack whose alignment is certain, and have no barrier or aliasing access
between them. Loads merge at the first and stores at the last. Either may move across a bounds check: no allocation
ends within a pack, and what a failed launch wrote is unspecified.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kernelpy.analysis.alignment import Alignment
from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, Instr, Program, Space, Value, base_and_offset, const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import PACK_BYTES, i32, pack, u32
from kernelpy.passes.target import Target


class _PackAddress(NamedTuple):
    """A pack that is loaded or stored. Its last index starts at `base + start`."""

    op: Op
    buffer: Buffer
    leading: tuple[Value, ...]
    base: Value | None
    start: int


Chain = dict[int, Instr]  # the access to each element of a pack, in program order


def merge_accesses(program: Program, target: Target, *, also_words: bool = False) -> Program:
    """Unless the target mixes widths, an array is written either only in packs, or has none.

    With `also_words`, the narrow elements of an argument that make no pack move a word at a time, on any target.
    """
    return _merge(program, target, of_complex=False, also_words=also_words)


def merge_parts(program: Program, target: Target) -> Program:
    """Moves the two parts of a complex number as one pack, wherever no wider pack has taken them."""
    has_complex = any(array.is_complex for array in accesses_by_buffer(program.body))
    return _merge(program, target, of_complex=True) if has_complex else program


def _merge(program: Program, target: Target, *, of_complex: bool, also_words: bool = False) -> Program:
    alignment, instrs = Alignment(program), list(instructions(program.body))

    def chains_of(nbytes: int, accesses: set[Instr]) -> list[Chain]:
        blocks = all_blocks(program.body)
        return [chain for block in blocks for chain in _complete_chains(block, alignment, nbytes, accesses)]

    packed = {instr.target for instr in instrs if instr.op in (ops.LOAD_PACK, ops.STORE_PACK)}
    excluded = () if of_complex and target.mixes_access_widths else packed
    single = {x for x in instrs if x.op in (ops.LOAD, ops.STORE) and x.target not in excluded}
    single = {x for x in single if x.buffer.is_complex is of_complex}
    chains = chains_of(PACK_BYTES, single)
    if not target.mixes_access_widths:
        merged = _accesses(chains)
        mixed = {x.target for x in instrs if x.op.effect in (Effect.STORE, Effect.ATOMIC) and x not in merged}
        chains = [chain for chain in chains if chain[0].buffer not in mixed]
    if also_words:
        narrow = {array for array in program.arrays if array.dtype.itemsize < u32.itemsize}
        chains += chains_of(u32.itemsize, {x for x in single - _accesses(chains) if x.target in narrow})
    return _Vectorise(program, chains).run() if chains else program


def _accesses(chains: list[Chain]) -> set[Instr]:
    return {access for chain in chains for access in chain.values()}


def _complete_chains(block: Block, alignment: Alignment, nbytes: int, accesses: set[Instr]) -> Iterator[Chain]:
    pending: defaultdict[Buffer, dict[_PackAddress, Chain]] = defaultdict(dict)
    for statement in block:
        if not isinstance(statement, Instr) or not _can_move_across(statement.op):
            pending.clear()
        elif isinstance(statement.target, Buffer):
            buffer, address, element = statement.target, None, 0
            if statement in accesses:
                address, element = _locate(statement, alignment, nbytes)
            if statement.op is ops.LOAD:
                chains = {other: chain for other, chain in pending[buffer].items() if other.op is ops.LOAD}
            else:
                chains = {
                    other: chain
                    for other, chain in pending[buffer].items()
                    if other == address and element not in chain
                }
            pending[buffer] = chains
            if address is not None:
                chains.setdefault(address, {}).setdefault(element, statement)
                if len(chains[address]) == _pack_length(buffer, nbytes):
                    yield chains.pop(address)


def _pack_length(buffer: Buffer, nbytes: int) -> int:
    return 2 if buffer.is_complex else nbytes // buffer.dtype.itemsize


def _can_move_across(op: Op) -> bool:
    return op.effect in (Effect.NONE, Effect.CELL) or op in (ops.LOAD, ops.STORE, ops.CHECK)


def _locate(access: Instr, alignment: Alignment, nbytes: int) -> tuple[_PackAddress | None, int]:
    """The pack that an access falls in, if that is certain, and its position there."""
    buffer = access.buffer
    if not _has_aligned_rows(buffer):
        return None, 0
    *leading, last = access.indices
    count = _pack_length(buffer, nbytes)
    base, offset = (None, last.value) if isinstance(last, Const) else _split(last)
    if base is not None and alignment.of(base) < count:
        return None, 0
    return _PackAddress(access.op, buffer, tuple(leading), base, offset - offset % count), offset % count


def _split(index: Value) -> tuple[Value, int]:
    """Into a base and a constant offset. A change of sign on the way changes no bit."""
    base, offset = base_and_offset(_without_cast(index))
    return _without_cast(base), offset


def _without_cast(value: Value) -> Value:
    if isinstance(value, Instr) and value.op is ops.CAST and value.args[0].dtype.is_integer:
        return value.args[0] if value.args[0].dtype.bits == value.dtype.bits else value
    return value


def _has_aligned_rows(buffer: Buffer) -> bool:
    if buffer.is_complex:
        return buffer.space is not Space.LOCAL
    if buffer.space is Space.SHARED:
        length = buffer.shape[-1]
        return isinstance(length, Const) and length.value * buffer.dtype.itemsize % PACK_BYTES == 0
    return buffer.has_aligned_rows


class _Vectorise(Rewriter):
    def __init__(self, program: Program, chains: list[Chain]) -> None:
        super().__init__(program)
        self.chain_of = {access: (chain, element) for chain in chains for element, access in chain.items()}
        self.packs: dict[Instr, Value] = {}  # by the load of their first element

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.chain_of:
            return super().instr(instr, args)
        b, buffer, (chain, element) = self.b, instr.buffer, self.chain_of[instr]
        *leading, last = args[: len(buffer.shape)]
        in_order = list(chain.values())
        if instr.op is ops.STORE:
            if instr is not in_order[-1]:
                return instr  # nothing uses a store's value
            values = [self.value(chain[position].args[-1]) for position in range(len(chain))]
            return b.emit(ops.STORE_PACK, *leading, b.emit(ops.SUB, last, element), *values, target=buffer)
        if instr is in_order[0]:
            start, dtype = b.emit(ops.SUB, last, element), pack(buffer.dtype, len(chain))
            self.packs[chain[0]] = b.emit(ops.LOAD_PACK, *leading, start, dtype=dtype, target=buffer)
            self.packs[chain[0]].name = f"{buffer.name}_pack"
        return b.emit(ops.UNPACK, self.packs[chain[0]], const(i32, element), dtype=buffer.dtype)
