"""Moves a *record* of neighbouring elements for each lane, without a gather or a scatter.

Where the lanes are a small constant stride apart, whole vectors move, and are shuffled. Elsewhere each lane's record is
one short vector. No access touches memory beyond the first and the last element that some lane uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from kernelpy.backends.cpu.assembly import I1, I32, I64, VOID, Operand, Type, sequence
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.shuffles import deinterleave, interleave, pick

MAX_STRIDE = 16


class Records:
    def __init__(self, lanes: LaneArithmetic, machine: Machine, array: Operand, element: Type) -> None:
        self.f, self.lanes, self.machine = lanes.f, lanes, machine
        self.array, self.element = array, element
        self.n = min(lanes.width, machine.vector_bits // (8 * element.element_bytes))  # the lanes in one register
        self.register = Type(element.element, self.n)

    def load_strided(self, offset: Lanes, count: int) -> list[Operand]:
        """Each field for all the lanes, which must all be on."""
        groups = [self._load_group(start, offset.stride, count) for start in self._starts(offset)]
        return [self.f.concatenate(field) for field in zip(*groups, strict=True)]

    def store_strided(self, offset: Lanes, fields: Sequence[Operand]) -> Operand:
        for start, group in zip(self._starts(offset), self._groups(fields), strict=True):
            self._store_group(start, offset.stride, group)
        return Operand(VOID, "")

    def store_some(self, offset: Lanes, fields: Sequence[Operand], mask: Operand) -> Operand:
        """Records without gaps between them, for the lanes that are on."""
        f, n, count = self.f, self.n, len(fields)
        for number, (start, group) in enumerate(zip(self._starts(offset), self._groups(fields), strict=True)):
            for part, vector in enumerate(interleave(f, group)):
                are_on = f.shuffle(mask, [number * n + at // count for at in range(part * n, (part + 1) * n)])
                f.masked("store", self.register, self._at(start, part * n), f.unrecognisable(are_on), vector)
        return Operand(VOID, "")

    def load_scattered(self, offsets: Operand, count: int, mask: Operand | None) -> list[Operand]:
        f = self.f
        if mask is not None:  # the others repeat a lane that is on
            offsets = f.select(
                mask, offsets, f.splat(f.extract(offsets, self.lanes.first_lane(mask)), offsets.type.width)
            )
        places = [self._at(self.array, offset) for offset in self._scalars(offsets)]
        groups = [self._load_each(places[start : start + self.n], count) for start in range(0, len(places), self.n)]
        return [f.concatenate(field) for field in zip(*groups, strict=True)]

    def load_seldom(self, offsets: Operand, count: int) -> list[Operand]:
        """The same for all the lanes, element by element, which is slow to run and quick to compile."""
        f, field_type = self.f, Type(self.element.element, self.lanes.width)
        fields = f.slot(f"[{count} x {field_type}]", "fields")
        with (
            f.not_unrolled(),
            self.lanes.each_lane([Lanes(offsets)], None) as (lane, (offset,)),
            f.repeat(I64.constant(0), I64.constant(count), "field") as field,
        ):
            element = f.load(self.element, self._at(self._at(self.array, offset), field))
            f.store(element, self._at(f.offset(fields, field_type, field), lane))
        return [f.load(field_type, f.offset(fields, field_type, I32.constant(field))) for field in range(count)]

    def store_scattered(self, offsets: Operand, fields: Sequence[Operand], mask: Operand | None) -> Operand:
        f = self.f
        places = [self._at(self.array, offset) for offset in self._scalars(offsets)]
        if mask is not None:
            unused = f.slot(Type(self.element.element, len(fields)), "unused")
            bits = f.convert("zext", f.mask_bits(mask), "i64")
            are_on = (f.convert("trunc", f.binary("lshr", bits, lane), I1.element) for lane in range(len(places)))
            places = [f.select(is_on, place, unused) for is_on, place in zip(are_on, places, strict=True)]
        for number, group in enumerate(self._groups(fields)):
            self._store_each(places[number * self.n : (number + 1) * self.n], group)
        return Operand(VOID, "")

    def _starts(self, offset: Lanes) -> list[Operand]:
        """The address of the first lane of each register."""
        first = self.f.offset(self.array, self.element, offset.scalar)
        return [self._at(first, lane * offset.stride) for lane in range(0, self.lanes.width, self.n)]

    def _groups(self, fields: Sequence[Operand]) -> Iterator[list[Operand]]:
        for start in range(0, self.lanes.width, self.n):
            yield [self.f.shuffle(field, range(start, start + self.n)) for field in fields]

    def _scalars(self, vector: Operand) -> list[Operand]:
        return [self.f.extract(vector, I32.constant(lane)) for lane in range(vector.type.width)]

    def _at(self, address: Operand, offset: Operand | int) -> Operand:
        return self.f.offset(address, self.element, I32.constant(offset) if isinstance(offset, int) else offset)

    def _load_group(self, start: Operand, stride: int, count: int) -> list[Operand]:
        f, n = self.f, self.n
        if stride == count:
            return deinterleave(f, [f.load(self.register, self._at(start, part * n)) for part in range(count)])
        if abs(stride) >= n or n == 1:
            return self._load_each([self._at(start, lane * stride) for lane in range(n)], count)
        lowest, span = min(0, (n - 1) * stride), (n - 1) * abs(stride) + count
        firsts = [min(first, span - n) for first in range(0, span, n)]  # the last overlaps the one before
        vectors = [f.load(self.register, self._at(start, lowest + first)) for first in firsts]
        places = ([lane * stride + field - lowest for lane in range(n)] for field in range(count))
        return [pick(f, vectors, [at + at // n * n - firsts[at // n] for at in field]) for field in places]

    def _store_group(self, start: Operand, stride: int, fields: Sequence[Operand]) -> None:
        f, n, count = self.f, self.n, len(fields)
        if stride == count:
            for part, vector in enumerate(interleave(f, fields)):
                f.store(vector, self._at(start, part * n))
        elif count < stride <= n // 2 and self.machine.masks_for_free:
            for first in range(0, (n - 1) * stride + count, n):
                places = (divmod(at, stride) for at in range(first, first + n))
                wanted = [field * n + lane if field < count and lane < n else None for lane, field in places]
                mask = sequence("i1", [int(at is not None) for at in wanted])
                f.masked(
                    "store", self.register, self._at(start, first), f.unrecognisable(mask), pick(f, fields, wanted)
                )
        else:
            self._store_each([self._at(start, lane * stride) for lane in range(n)], fields)

    def _load_each(self, places: Sequence[Operand], count: int) -> list[Operand]:
        f, n, size = self.f, self.n, 1 << (count - 1).bit_length()
        if size > n:
            return self._load_each(places, n) + self._load_each([self._at(place, n) for place in places], count - n)
        padding = [*range(count), *[None] * (size - count)]
        records = [f.shuffle(f.load(Type(self.element.element, count), place), padding) for place in places]
        return deinterleave(f, _chunked(f.concatenate, records, n // size))[:count]

    def _store_each(self, places: Sequence[Operand], fields: Sequence[Operand]) -> None:
        f, n, count = self.f, self.n, len(fields)
        size = 1 << (count - 1).bit_length()
        if size > n:
            self._store_each(places, fields[:n])
            return self._store_each([self._at(place, n) for place in places], fields[n:])
        vectors = interleave(f, [*fields, *[Operand(self.register, "poison")] * (size - count)])
        for lane, place in enumerate(places):
            vector, first = divmod(lane * size, n)
            record = f.shuffle(vectors[vector], range(first, first + count))
            f.store(f.extract(record, I32.constant(0)) if count == 1 else record, place)


def _chunked(join: Callable[[Sequence[Operand]], Operand], parts: Sequence[Operand], count: int) -> list[Operand]:
    return [join(parts[start : start + count]) for start in range(0, len(parts), count)]
