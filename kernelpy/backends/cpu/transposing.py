"""Copies between the lanes' rows of an array and a local array, where each element is one vector for all the lanes.

LLVM takes long over the shuffles and the loops of a copy, so all the copies of one kind share a function.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.backends.cpu.assembly import I8, I32, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.shuffles import transpose

_MAX_BLOCK = 16
_LEAST_PREFETCHED = 32  # bytes in a block; shorter ones would ask for each cache line too often
_AHEAD = I64.constant(512)  # bytes
FOR_READING_SOON = 0, 3, 1  # the arguments of a prefetch: to read, into the nearest cache, data


def block_length(width: int, itemsize: int, machine: Machine) -> int:
    """The elements of a row that move at once."""
    return min(width, _MAX_BLOCK, machine.vector_bits // (8 * itemsize))


class Transposition(NamedTuple):
    vector: Type  # an element of the local array
    machine: Machine
    is_store: bool  # whether it copies to the rows

    @property
    def lanes_in_a_register(self) -> int:
        return min(self.vector.width, self.machine.vector_bits // (8 * self.vector.element_bytes))

    @property
    def block(self) -> int:
        return block_length(self.vector.width, self.vector.element_bytes, self.machine)

    def copy(self, f: Function, rows: Operand, local: Operand, count: Operand) -> None:
        """`rows` is a vector of addresses."""
        name, listed = f"{'store' if self.is_store else 'load'}_rows.{self.vector.suffix}", f.slot(rows.type, "rows")
        if name not in f.module.definitions:
            self._define(f.module, name)
        f.store(rows, listed)
        f.call(VOID, name, listed, local, count)

    def _define(self, module: Module, name: str) -> None:
        f, zero, width = Function(module), I64.constant(0), I64.constant(self.vector.width)
        rows, local = f.parameter(PTR, "rows", "noalias"), f.parameter(PTR, "local", "noalias")
        count = f.parameter(I64, "count")
        last = f.binary("sub", count, self.block)
        with f.not_unrolled():
            with f.unless(f.binary("icmp sge", last, 0)):
                with f.stepping(zero, count, 1, "element") as at, f.repeat(zero, width, "lane") as lane:
                    self._move_element(f, self._in_row(f, rows, lane, at), self._in_local(f, local, lane, at))
                f.end("ret void")
            with (
                f.repeat(zero, width, "register", self.lanes_in_a_register) as lane,
                f.repeat(zero, count, "block", self.block) as start,
            ):
                self._move_block(f, rows, local, lane, f.intrinsic("smin", start, last))  # the last may overlap
        f.end("ret void")
        f.define("internal void", name, "noinline")

    def _in_row(self, f: Function, rows: Operand, lane: Operand, at: Operand) -> Operand:
        return f.offset(f.load(PTR, f.offset(rows, PTR, lane)), self.vector.scalar, at)

    def _in_local(self, f: Function, local: Operand, lane: Operand, at: Operand) -> Operand:
        return f.offset(f.offset(local, self.vector, at), self.vector.scalar, lane)

    def _move_element(self, f: Function, in_row: Operand, in_local: Operand) -> None:
        source, destination = (in_local, in_row) if self.is_store else (in_row, in_local)
        f.store(f.load(self.vector.scalar, source), destination)

    def _move_block(self, f: Function, rows: Operand, local: Operand, first: Operand, at: Operand) -> None:
        n, size, element = self.lanes_in_a_register, self.block, self.vector.element
        places = [self._in_row(f, rows, f.binary("add", first, lane), at) for lane in range(n)]
        if size * self.vector.element_bytes >= _LEAST_PREFETCHED:
            for place in places:  # the processor loses track of rows when one instruction walks those of several arrays
                f.call(VOID, "llvm.prefetch.p0", f.offset(place, I8, _AHEAD), *map(I32.constant, FOR_READING_SOON))
        corner = self._in_local(f, local, first, at)
        columns = [f.offset(corner, self.vector, I64.constant(column)) for column in range(size)]
        if self.is_store:
            vectors = transpose(f, [f.load(Type(element, n), column) for column in columns])
            for lane, place in enumerate(places):
                start = lane - lane % size
                f.store(f.shuffle(vectors[lane % size], range(start, start + size)), place)
        else:
            blocks = [f.load(Type(element, size), place) for place in places]
            vectors = transpose(f, [f.concatenate(blocks[row::size]) for row in range(size)])
            for vector, column in zip(vectors, columns, strict=True):
                f.store(vector, column)
