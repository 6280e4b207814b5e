"""Gathers the words of a SPIR-V module, section by section, and declares each type and constant once."""

from __future__ import annotations

import itertools
import struct

from kernelpy.backends.vulkan import numbers
from kernelpy.backends.vulkan.numbers import Capability, Code, Decoration, Storage
from kernelpy.ir.nodes import Const, const
from kernelpy.ir.tables import Lookup
from kernelpy.ir.types import DType, PackType, bool_, u32, void

ENTRY = "main"
_MAX_NAME_LENGTH = 1000  # an instruction has at most 65,535 words

Words = list[int]


def encode(code: Code, *operands: int) -> Words:
    return [(len(operands) + 1) << 16 | code, *operands]


def _string(text: str) -> tuple[int, ...]:
    data = text[:_MAX_NAME_LENGTH].encode(errors="replace").replace(b"\0", b"?")
    return _words(data + b"\0")


def _words(data: bytes) -> tuple[int, ...]:
    count = -(-len(data) // 4)
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


class Assembler:
    def __init__(self) -> None:
        self.new_id = itertools.count(1).__next__
        self.glsl = self.new_id()
        self.capabilities = {Capability.Shader}
        self.functions: Words = []
        self._names: Words = []
        self._decorations: Words = []
        self._globals: Words = []
        self._declared: dict[tuple[int, ...], int] = {}
        self._types: dict[str, int] = {}

    def name(self, id: int, name: str) -> int:
        if name:
            self._names += encode(Code.Name, id, *_string(name))
        return id

    def decorate(self, id: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += encode(Code.Decorate, id, decoration, *operands)

    def new_type(self, code: Code, *operands: int) -> int:
        id = self.new_id()
        self._globals += encode(code, id, *operands)
        return id

    def shared_type(self, code: Code, *operands: int) -> int:
        key = code, *operands
        if key not in self._declared:
            self._declared[key] = self.new_type(code, *operands)
        return self._declared[key]

    def type(self, dtype: DType) -> int:
        if dtype.name not in self._types:
            self._types[dtype.name] = self.new_type(*self._describe(dtype))
        return self._types[dtype.name]

    def _describe(self, dtype: DType) -> tuple[Code, *tuple[int, ...]]:
        if isinstance(dtype, PackType):
            return Code.TypeVector, self.type(dtype.element), dtype.count
        if dtype is void or dtype is bool_:
            return (Code.TypeVoid if dtype is void else Code.TypeBool,)
        if dtype.bits == 64:
            self.capabilities.add(Capability.Float64 if dtype.is_float else Capability.Int64)
        return (Code.TypeFloat, dtype.bits) if dtype.is_float else (Code.TypeInt, dtype.bits, int(dtype.kind == "i"))

    def pointer(self, storage: Storage, type: int) -> int:
        return self.shared_type(Code.TypePointer, storage, type)

    def block(self, name: str, members: list[tuple[str, int, int]]) -> int:
        """The type of a buffer, from the name, type and offset of each member."""
        id = self.name(self.new_type(Code.TypeStruct, *(type for _, type, _ in members)), name)
        self.decorate(id, Decoration.Block)
        for position, (member, _, offset) in enumerate(members):
            self._names += encode(Code.MemberName, id, position, *_string(member))
            self._decorations += encode(Code.MemberDecorate, id, position, Decoration.Offset, offset)
        return id

    def constant(self, value: Const) -> int:
        if value.dtype is bool_:
            code, words = Code.ConstantTrue if value.value else Code.ConstantFalse, _words(b"")
        else:
            code, words = Code.Constant, _words(value.scalar.tobytes())
        type = self.type(value.dtype)
        key = code, type, *words
        if key not in self._declared:
            id = self._declared[key] = self.new_id()
            self._globals += encode(code, type, id, *words)
        return self._declared[key]

    def word(self, number: int) -> int:
        return self.constant(const(u32, int(number)))

    def variable(self, name: str, storage: Storage, type: int) -> int:
        pointer, id = self.pointer(storage, type), self.new_id()
        self._globals += encode(Code.Variable, pointer, id, storage)
        return self.name(id, name)

    def table(self, op: Lookup) -> int:
        """A variable that starts with the table's words. Only a variable takes a run-time index."""
        type = self.shared_type(Code.TypeArray, self.type(u32), self.word(len(op.words)))
        words = list(map(self.word, op.words))
        if (key := (Code.ConstantComposite, type, *words)) not in self._declared:
            pointer, contents, id = self.pointer(Storage.Private, type), self.new_id(), self.new_id()
            self._globals += encode(Code.ConstantComposite, type, contents, *words)
            self._globals += encode(Code.Variable, pointer, id, Storage.Private, contents)
            self._declared[key] = self.name(id, op.name)
        return self._declared[key]

    def binary(self, entry: int, inputs: list[int], threads: int) -> bytes:
        words = [numbers.MAGIC, numbers.VERSION_1_3, 0, self.new_id(), 0]
        for capability in sorted(self.capabilities):
            words += encode(Code.Capability, capability)
        if Capability.AtomicFloat32AddEXT in self.capabilities:
            words += encode(Code.Extension, *_string("SPV_EXT_shader_atomic_float_add"))
        words += encode(Code.ExtInstImport, self.glsl, *_string("GLSL.std.450"))
        words += encode(Code.MemoryModel, numbers.LOGICAL_ADDRESSING, numbers.GLSL450_MEMORY)
        words += encode(Code.EntryPoint, numbers.COMPUTE_MODEL, entry, *_string(ENTRY), *inputs)
        words += encode(Code.ExecutionMode, entry, numbers.LOCAL_SIZE_MODE, threads, 1, 1)
        words += self._names + self._decorations + self._globals + self.functions
        return struct.pack(f"<{len(words)}I", *words)
