"""The local arrays of a vector of threads, which hold each element for all the lanes side by side.

An index that the lanes share is then one vector access. With any other, a short array is searched element by element,
and a long one is gathered unless the lanes turn out to agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kernelpy.backends.cpu.assembly import I32, Operand, Type
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine

_MAX_SEARCHED = 32

Scattered = Callable[[Operand], Operand]  # makes the access at a vector of offsets


def is_searched(size: int, element_bytes: int, machine: Machine) -> bool:
    """A comparison and a blend for each element are cheaper than an access for each lane of a register."""
    return size <= min(_MAX_SEARCHED, machine.vector_bits // (8 * element_bytes))


class LocalArray:
    def __init__(self, lanes: LaneArithmetic, machine: Machine, address: Operand, type: Type, size: int) -> None:
        self.f, self.lanes, self.address, self.type, self.size = lanes.f, lanes, address, type, size
        self.is_searched = is_searched(size, type.element_bytes, machine)
        self.masks_for_free = machine.masks_for_free

    def load(self, index: Lanes, mask: Operand | None, gather: Scattered) -> Operand:
        f = self.f
        if index.is_uniform or not self.is_searched:
            return self._if_lanes_agree(index, mask, lambda element: f.load(self.type, element), gather)
        found = Operand(self.type, "zeroinitializer")
        for element, is_chosen in self._elements(index):
            found = f.select(is_chosen, f.load(self.type, element), found)
        return found

    def store(self, index: Lanes, new: Operand, mask: Operand | None, scatter: Scattered) -> None:
        f = self.f

        def blend(element: Operand, chosen: Operand | None = mask) -> Operand:
            # No other thread uses it, and LLVM can keep plain accesses in registers.
            if chosen is None:
                return f.store(new, element)
            old = f.load(self.type, element)
            if not self.masks_for_free:
                f.keep_alive(old)  # or LLVM would make it a masked store
            return f.store(f.select(chosen, new, old), element)

        if index.is_uniform or not self.is_searched:
            self._if_lanes_agree(index, mask, blend, scatter)
        else:
            for element, is_chosen in self._elements(index):
                blend(element, f.both(mask, is_chosen))

    def _element(self, index: Operand) -> Operand:
        return self.f.offset(self.address, self.type, index)

    def _elements(self, index: Lanes) -> Iterator[tuple[Operand, Operand]]:
        narrow = f"i{8 * min(self.type.element_bytes, 4)}"
        indices = self.f.convert("trunc", self.lanes.vector(index), narrow)
        for number in range(self.size):
            yield self._element(I32.constant(number)), self.f.binary("icmp eq", indices, number)

    def _if_lanes_agree(
        self, index: Lanes, mask: Operand | None, whole: Callable[[Operand], Operand], scattered: Scattered
    ) -> Operand:
        f, width = self.f, self.type.width
        if index.is_uniform:
            return whole(self._element(index.scalar))
        indices = self.lanes.vector(index)
        first = f.extract(indices, self.lanes.first_lane(mask))
        differs = f.both(mask, f.binary("icmp ne", indices, f.splat(first, width)))
        assert differs is not None
        lanes = self.lanes.vector(Lanes(None, first.type.constant(0), 1))
        return f.either(
            f.invert(f.any(differs)),
            lambda: whole(self._element(first)),
            lambda: scattered(f.binary("add", f.binary("mul", indices, width), lanes)),
        )
