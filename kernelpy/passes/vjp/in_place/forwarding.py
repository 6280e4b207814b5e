"""Store-to-load forwarding, for a thread that writes a few elements whose indices no loop changes.

    x[i] = v; y = x[j]   ->   x[i] = v; y = v if j == i else x[j]

Each load that remains counts only where nothing has been stored, so it can be read from the old values. The stored
values are now variables, which the backward pass replays and checkpoints like any others.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.analysis.dependences import differ_in_a_constant
from kernelpy.analysis.effects import invariants
from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import loops
from kernelpy.ir.types import bool_
from kernelpy.passes.vjp.in_place.arrays import Sources

_MAX_ELEMENTS = 64  # of one array

Element = tuple[int, tuple[Value, ...]]  # the slot of an array, and indices


class _Entry(NamedTuple):
    """Of the entries for one element, only the latest is valid."""

    store: Instr
    is_valid: Cell
    at: tuple[Cell, ...]
    value: Cell


def can_forward(program: Program, sources: Sources) -> bool:
    writes = {write for seen in sources.values() for write in seen}
    changing = {value for loop in loops(program.body) for value in invariants(loop)[1]}
    is_fixed = all(write.op is ops.STORE and changing.isdisjoint(write.indices) for write in writes)
    return is_fixed and len(set(map(_element, writes))) <= _MAX_ELEMENTS


def _element(access: Instr) -> Element:
    return access.buffer.slot, access.indices


class ForwardStores(Rewriter):
    def __init__(self, program: Program, sources: Sources) -> None:
        super().__init__(program)
        self.sources = sources
        self.stores = dict.fromkeys(write for seen in sources.values() for write in seen)
        self.entries = {element: self._declare(x) for element, x in {_element(x): x for x in self.stores}.items()}

    def _declare(self, store: Instr) -> _Entry:
        b, name = self.b, store.buffer.name
        index = tuple(b.declare(f"{name}_at", const(each.dtype, 0)) for each in store.indices)
        is_valid = b.declare(f"{name}_is_stored", const(bool_, False))
        return _Entry(store, is_valid, index, b.declare(f"{name}_stored", const(store.buffer.dtype, 0)))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, result = self.b, super().instr(instr, args)
        if instr in self.stores:
            own = self.entries[_element(instr)]
            for (slot, _), other in self.entries.items():
                if slot == instr.buffer.slot and other is not own and not differ_in_a_constant(other.store, instr):
                    is_replaced = self._holds(other, instr)
                    b.write(other.is_valid, b.emit(ops.AND, b.read(other.is_valid), b.emit(ops.NOT, is_replaced)))
            for cell, value in zip((own.is_valid, *own.at, own.value), (const(bool_, True), *args), strict=True):
                b.write(cell, value)
        for element in dict.fromkeys(map(_element, self.sources.get(instr, ()))):
            entry = self.entries[element]
            result = b.emit(ops.SELECT, self._holds(entry, instr), b.read(entry.value), result)
        return result

    def _holds(self, entry: _Entry, access: Instr) -> Value:
        b, triples = self.b, zip(entry.store.indices, entry.at, access.indices, strict=True)
        is_same = [
            b.emit(ops.EQ, b.cast(b.read(cell), new.dtype), self.value(new))
            for old, cell, new in triples
            if old is not new
        ]
        return b.all_of([b.read(entry.is_valid), *is_same])
