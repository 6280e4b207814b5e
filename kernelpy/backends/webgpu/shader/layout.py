"""How one array is declared and accessed.

A shader fixes in an array's type what C decides at each access: whether elements are atomic, and whether
they come in vectors. Narrow elements are packed into words, which threads update with atomics so
that neighbours do not disturb each other. Element `i` of a u8 array is `words[i >> 2] >> (i & 3) * 8`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from kernelpy.backends.webgpu.shader import atomics
from kernelpy.backends.webgpu.shader.bits import divide, from_bits, reinterpret, to_bits
from kernelpy.backends.webgpu.shader.shader_ir import COMPOSE
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Space, Value, const, fixed_buffer
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import DType, PackType, pack, u32


class Layout:
    """An `index` below is a u32 that counts the array's own elements from the start of `legalise_types`."""

    def __init__(self, b: Builder, array: Buffer, accesses: Sequence[Instr], has_float_atomics: bool) -> None:
        self.b, self.array, self.dtype = b, array, array.dtype
        self.pack = max(filter(None, map(_pack_moved, accesses)), key=lambda moved: moved.itemsize, default=None)
        updates = {instr.op for instr in accesses if instr.op.effect is Effect.ATOMIC}
        is_written = bool(updates) or any(instr.op.effect is Effect.STORE for instr in accesses)
        # wgpu refuses one buffer that is bound both for reading only and for writing.
        self.is_writable = is_written or bool(array.type and array.type.shares_storage)
        self.per_word = 32 // self.dtype.bits if self.dtype.bits < 32 and array.space is not Space.LOCAL else 1
        # An array that is written in packs of several words has each of its words written by one thread.
        stores_fields = self.per_word > 1 and any(instr.op is ops.STORE for instr in accesses)
        self.is_atomic = bool(updates) or (stores_fields and (self.pack is None or self.pack.itemsize == u32.itemsize))
        only_adds = updates - {ops.ATOMIC_EXCHANGE} == {ops.ATOMIC_ADD}  # an atomic float can also be exchanged
        adds_floats = has_float_atomics and self.dtype.bits == 32 and array.space is Space.GLOBAL and only_adds
        self.word: DType = u32 if self.dtype.bits < 32 else self.dtype
        if updates and self.dtype.is_float and self.per_word == 1 and not adds_floats:
            self.word = self.dtype.unsigned
        self.per_vector = self.pack.itemsize // self.word.itemsize if self.pack else 1
        self.element = pack(self.word, self.per_vector) if self.per_vector > 1 else self.word

    def declare(self, name: str) -> Buffer:
        """An array of words that holds this one, or a window of it."""
        if self.array.space is Space.GLOBAL:
            return Buffer(self.element, name, Space.GLOBAL, (), ())
        length = -(-self.array.size // (self.per_word * self.per_vector))
        return fixed_buffer(self.element, name, self.array.space, [length], u32)

    def zero(self, access: Instr) -> Value:
        """A value of the type that an access gives."""
        if access.op is not ops.LOAD_PACK:
            return const(self.dtype, 0)
        return const(u32, 0) if _loads_a_word(access) else self._vector([const(self.word, 0)] * self.per_vector)

    def access(self, words: Buffer, access: Instr, index: Value, values: Sequence[Value]) -> Value:
        b, op = self.b, access.op
        if _loads_a_word(access):  # the array may also move in wider packs
            return self._load(words, self._place(divide(b, index, self.per_word)))
        if op in (ops.LOAD_PACK, ops.STORE_PACK):
            row = divide(b, index, self.per_word * self.per_vector)
            if op is ops.LOAD_PACK:
                return b.emit(ops.LOAD, row, target=words)
            return b.emit(ops.STORE, row, self._packed(values), target=words)
        if op.effect is Effect.ATOMIC and self.per_word == 1:
            return atomics.update(b, words, op, index, values)
        place = self._place(divide(b, index, self.per_word))
        if self.per_word > 1:
            shift = b.emit(ops.MUL, b.emit(ops.AND, index, self.per_word - 1), self.dtype.bits)
            if op is ops.ATOMIC_CAS:
                return atomics.swap_field(b, words, place[0], shift, *values)
            if op is ops.STORE:
                return self._store_field(words, place, shift, values[0])
            return from_bits(b, b.emit(ops.SHR_WRAPPING, self._load(words, place), shift), self.dtype)
        if op is ops.STORE:
            return b.emit(ops.STORE, *place, self._to_word(values[0]), target=words)
        word = self._load(words, place)
        return word if self.word is self.dtype else from_bits(b, word, self.dtype)

    def _place(self, word: Value) -> list[Value]:
        if self.per_vector == 1:
            return [word]
        return [divide(self.b, word, self.per_vector), self.b.emit(ops.AND, word, self.per_vector - 1)]

    def _load(self, words: Buffer, place: Sequence[Value]) -> Value:
        return self.b.emit(ops.LOAD, *place, dtype=self.word, target=words)

    def _to_word(self, value: Value) -> Value:
        return to_bits(self.b, value) if self.dtype.bits < 32 else reinterpret(self.b, value, self.word)

    def _store_field(self, words: Buffer, place: Sequence[Value], shift: Value, value: Value) -> Value:
        b = self.b
        others = b.emit(ops.NOT, b.emit(ops.SHL_WRAPPING, 2**self.dtype.bits - 1, shift))
        field = b.emit(ops.SHL_WRAPPING, to_bits(b, value), shift)
        if self.is_atomic:
            b.emit(ops.ATOMIC_AND, *place, others, target=words)
            return b.emit(ops.ATOMIC_OR, *place, field, target=words)
        word = b.emit(ops.OR, b.emit(ops.AND, self._load(words, place), others), field)
        return b.emit(ops.STORE, *place, word, target=words)

    def _packed(self, values: Sequence[Value]) -> Value:
        b, fields = self.b, []
        for position, value in enumerate(values):
            word, shift = self._to_word(value), position % self.per_word * self.dtype.bits
            fields.append(b.emit(ops.SHL_WRAPPING, word, shift) if shift else word)
        starts = range(0, len(fields), self.per_word)
        return self._vector([reduce(partial(b.emit, ops.OR), fields[at : at + self.per_word]) for at in starts])

    def _vector(self, words: Sequence[Value]) -> Value:
        return self.b.emit(COMPOSE, *words, dtype=self.element) if self.per_vector > 1 else words[0]


def unpack(b: Builder, words: Value, dtype: DType, position: int) -> Value:
    """One element of a pack of `dtype`, from the words that were loaded for it."""
    if dtype.bits >= 32:
        return b.emit(ops.UNPACK, words, const(u32, position), dtype=dtype) if words.dtype is not dtype else words
    at, shift = divmod(position * dtype.bits, 32)
    word = unpack(b, words, u32, at)
    return from_bits(b, divide(b, word, 1 << shift), dtype)


def _loads_a_word(access: Instr) -> bool:
    return access.op is ops.LOAD_PACK and access.dtype.itemsize == u32.itemsize


def _pack_moved(access: Instr) -> PackType | None:
    if access.op is ops.STORE_PACK:
        return pack(access.buffer.dtype, len(access.args) - 1)
    return access.dtype if isinstance(access.dtype, PackType) else None
