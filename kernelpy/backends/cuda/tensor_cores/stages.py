"""One stage of a shared tile, and a thread's way round a ring of them.

A stage is cut into *panels* of up to 128 bytes of each row, which lie one after another. Within a panel, the 16-byte
pieces of a row are permuted by the row's number, so that a column of pieces lies in different banks. TMA
writes this swizzle, and wgmma reads it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.allocation import BARRIER_BYTES, Ring
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import SharedLayout, Value, const
from kernelpy.ir.types import PACK_BYTES, u32
from kernelpy.passes.tiles.indices import Index

MAX_PANEL_BYTES = 128  # a row of all the banks

Number = TypeVar("Number", Index, NDArray[Any])


def panel_bytes(layout: SharedLayout) -> int:
    return math.gcd(layout.shape[1] * layout.dtype.itemsize, MAX_PANEL_BYTES)


def swizzled_offset(layout: SharedLayout, row: Number, column: Number) -> Number:
    """In bytes, from the start of a stage."""
    width, byte = panel_bytes(layout), column * layout.dtype.itemsize
    swizzle = row // (MAX_PANEL_BYTES // width) % (width // PACK_BYTES) * PACK_BYTES
    offset: Number = row * width + (byte % width ^ swizzle) + byte // width * (layout.shape[0] * width)
    return offset


class Stage(NamedTuple):
    layout: SharedLayout
    start: Index

    def unswizzled(self, row: Index, column: Index) -> Index:
        """The address that an element would have, which is how the hardware names the corner of a block."""
        width, byte = panel_bytes(self.layout), column.unsigned * self.layout.dtype.itemsize
        return self.start + (row.unsigned * width + (byte // width * (self.layout.shape[0] * width) + byte % width))

    def address(self, row: Index, column: Index) -> Index:
        return self.start + swizzled_offset(self.layout, row.unsigned, column.unsigned)

    def load(self, row: Index, column: Index, count: int) -> list[Value]:
        return self.load_at(self.address(row, column), count)

    def load_at(self, address: Index, count: int) -> list[Value]:
        """One element or two, from an aligned place."""
        b, dtype = self.start.b, self.layout.dtype
        words, suffix = self._access(count)
        text = f"ld.shared{suffix} {ptx.vector(0, words)}, [%{words}];"
        loaded = ptx.produce(b, ptx.word_type(dtype), words, text, address)
        return [element for word in loaded for element in ptx.split(b, word, dtype, count)]

    def store(self, row: Index, column: Index, words: Sequence[Value], count: int) -> None:
        """`count` elements, which are packed if they are narrow."""
        if self.layout.is_tf32:
            words = [ptx.compute(self.start.b, u32, "cvt.rn.tf32.f32 %0, %1;", word) for word in words]
        text = f"st.shared{self._access(count)[1]} [%0], {ptx.vector(1, len(words))};"
        ptx.run(self.start.b, text, self.address(row, column), *words)

    def _access(self, count: int) -> tuple[int, str]:
        bits = self.layout.dtype.bits
        return (1, f".b{bits * count}") if bits < 32 or count == 1 else (count, f".v{count}.b{bits}")


class Cursor:
    """Goes round a ring. Its barriers complete a phase at each turn."""

    def __init__(self, b: Builder, base: Index, name: str, ring: Ring) -> None:
        self.b, self.base, self.ring = b, base, ring
        self.number, self.phase = (b.declare(f"{name}_{part}", const(u32, 0)) for part in ("stage", "phase"))

    def advance(self, layout: SharedLayout) -> Slot:
        b, ring = self.b, self.ring
        number, phase = (Index(b, b.read(cell)) for cell in (self.number, self.phase))
        number = number if ring.stages > 1 else number * 0
        wraps = number.equals(ring.stages - 1)
        b.write(self.number, b.emit(ops.SELECT, wraps, 0, (number + 1).value))
        b.write(self.phase, b.emit(ops.XOR, phase.value, b.cast(wraps, u32)))
        full = self.base + number * (2 * BARRIER_BYTES) + (ring.barriers or 0)
        stage = Stage(layout, self.base + number * ring.stage_bytes + ring.start)
        return Slot(stage, full, full + BARRIER_BYTES, phase)

    def wait_until_filled(self, capability: int) -> None:
        """For every stage that this cursor has passed."""
        if self.ring.barriers is None:
            return
        b, (number, phase) = self.b, (Index(self.b, self.b.read(cell)) for cell in (self.number, self.phase))
        with b.counting(const(u32, self.ring.stages), "stage") as loop:
            ptx.keep_rolled(b)
            stage = Index(b, loop.index)
            is_ahead = Index(b, b.cast(number < stage + 1, u32))  # and was last filled in the phase before
            wait_for(self.base + stage * (2 * BARRIER_BYTES) + self.ring.barriers, phase ^ is_ahead, capability)


class Slot(NamedTuple):
    stage: Stage
    full: Index  # the addresses of its barriers
    empty: Index
    phase: Index


def open_barriers(b: Builder, base: Index, ring: Ring, producers: int, consumers: int) -> None:
    """A barrier completes a phase each time that so many have arrived."""
    for number, arrivals in enumerate([producers, consumers] * ring.stages if ring.barriers is not None else ()):
        ptx.run(
            b, f"mbarrier.init.shared.b64 [%0], {arrivals};", base + ((ring.barriers or 0) + number * BARRIER_BYTES)
        )


def arrive(barrier: Index) -> None:
    ptx.run(barrier.b, "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }", barrier)


def wait_for(barrier: Index, phase: Index, capability: int) -> None:
    """Waits until the phase of this parity is complete. The one before the first counts as complete."""
    test = f"mbarrier.{'try' if capability >= 90 else 'test'}_wait.parity.shared.b64 done, [%0], %1;"
    ptx.run(barrier.b, f"{{ .reg .pred done; again: {test} @!done bra again; }}", barrier, phase)
