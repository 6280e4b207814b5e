"""Finds the words that are only taken apart and put together again. NVRTC does not, and waits for a load to do it.

u32(u16(w)) | u32(u16(w >> 16)) << 16                          ->   w
p = load_pack(x, i); u32(bits(p[2])) | u32(bits(p[3])) << 16   ->   p = load_pack(x, i), as words; p[1]
"""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import i32, pack, u32


class _Bits(NamedTuple):
    """Some bits of a word or of a pack."""

    source: Value
    start: int
    length: int


def rejoin_words(program: Program) -> Program:
    found = {x: _low_bits(x) for x in instructions(program.body) if x.op is ops.OR and x.dtype is u32}
    words = {x: bits for x, bits in found.items() if bits and bits.length == u32.bits and bits.start % u32.bits == 0}
    return _Rejoin(program, words).run() if words else program


class _Rejoin(Rewriter):
    def __init__(self, program: Program, words: dict[Instr, _Bits]) -> None:
        super().__init__(program)
        self.words, self.sources = words, {bits.source for bits in words.values()}
        self.as_words: dict[Value, Value] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.words:
            source, start, _ = self.words[instr]
            if source not in self.as_words:
                return self.value(source)
            return self.b.emit(ops.UNPACK, self.as_words[source], const(i32, start // u32.bits), dtype=u32)
        if instr.op is ops.LOAD_PACK and instr in self.sources:  # the old load goes, if nothing else uses it
            dtype = pack(u32, instr.dtype.itemsize // u32.itemsize)
            self.as_words[instr] = self.b.instruction(instr.op, args, dtype, instr.target)
            self.as_words[instr].name = instr.name
        return super().instr(instr, args)


def _low_bits(word: Value) -> _Bits | None:
    """What a u32 holds, if it has zeros above that. It looks for fields that were joined from the lowest up."""
    if not isinstance(word, Instr):
        return None
    if word.op is ops.CAST and word.args[0].dtype.kind == "u" and word.args[0].dtype.bits < u32.bits:
        return _field(word.args[0])
    if word.op is not ops.OR or not (high := _shifted(word.args[1], ops.SHL_WRAPPING))[1]:
        return None
    above = _low_bits(high[0])
    below = above and _low_bits(word.args[0])
    if not above or not below or above[:2] != (below.source, below.start + below.length) or high[1] != below.length:
        return None
    return below._replace(length=below.length + above.length)


def _field(narrow: Value) -> _Bits | None:
    while isinstance(narrow, Instr) and narrow.op is ops.BITCAST:
        narrow = narrow.args[0]
    if not isinstance(narrow, Instr) or not narrow.args:
        return None
    length, whole = narrow.dtype.bits, narrow.args[0]
    if narrow.op is ops.CAST and whole.dtype is u32 and narrow.dtype.is_integer:
        source, start = _shifted(whole, ops.SHR_WRAPPING)
        return _Bits(source, start, length)
    is_loaded = isinstance(whole, Instr) and whole.op is ops.LOAD_PACK
    if narrow.op is ops.UNPACK and is_loaded and isinstance(narrow.args[1], Const):
        return _Bits(whole, narrow.args[1].value * length, length)
    return None


def _shifted(word: Value, shift: ops.Op) -> tuple[Value, int]:
    if isinstance(word, Instr) and word.op is shift and isinstance(word.args[1], Const):
        return word.args[0], word.args[1].value % u32.bits
    return word, 0
