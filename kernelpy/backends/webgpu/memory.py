"""How each array is declared and accessed in WGSL.

WGSL fixes in an array's type what C decides at each access: whether elements are atomic, and whether
they come in vectors. Narrow elements are packed into words, which threads update with atomics so
that neighbours do not disturb each other.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.gpu.printer import fill
from kernelpy.backends.webgpu.spellings import from_word, held_as, to_bits
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Space
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.types import DType, PackType, u32

_ATOMICS = {
    ops.ATOMIC_ADD: "atomicAdd",
    ops.ATOMIC_MIN: "atomicMin",
    ops.ATOMIC_MAX: "atomicMax",
    ops.ATOMIC_AND: "atomicAnd",
    ops.ATOMIC_OR: "atomicOr",
    ops.ATOMIC_XOR: "atomicXor",
    ops.ATOMIC_EXCHANGE: "atomicExchange",
}
WORDS = " ".join([*_ATOMICS.values(), "atomicCompareExchangeWeak"])


def pack_type_name(pack: PackType) -> str:
    word, count = (u32, pack.itemsize // 4) if pack.element.bits < 32 else (pack.element, pack.count)
    return f"vec{count}<{word}>" if count > 1 else word.name


def unpack(pack: PackType, text: str, position: int) -> str:
    dtype = pack.element
    if dtype.bits >= 32:
        return f"{text}[{position}]"
    word, shift = divmod(position * dtype.bits, 32)
    return fill(from_word(dtype), (f"{text}[{word}]" if pack.itemsize > 4 else text) + f" >> {shift}u" * bool(shift))


class Memory:
    """One array. An `index` below is a u32 expression that counts elements from the start of its binding."""

    def __init__(
        self, buffer: Buffer, name: str, accesses: Sequence[Instr], pack: PackType | None, has_float_atomics: bool
    ) -> None:
        self.buffer, self.name, self.dtype, self.pack = buffer, name, buffer.dtype, pack
        self.helpers: dict[str, str] = {}
        atomics = {instr.op for instr in accesses if instr.op.effect is Effect.ATOMIC}
        is_written = bool(atomics) or any(instr.op.effect is Effect.STORE for instr in accesses)
        # wgpu refuses one buffer that is bound both for reading only and for writing.
        self.is_writable = is_written or bool(buffer.type and buffer.type.shares_storage)
        self.is_narrow = self.dtype.bits < 32 and buffer.space is not Space.LOCAL
        # A written array with packs has each of its words written by one thread.
        self.is_atomic = bool(atomics) or (self.is_narrow and is_written and pack is None)
        adds_floats = (
            has_float_atomics and self.dtype.bits == 32 and buffer.space is Space.GLOBAL and atomics == {ops.ATOMIC_ADD}
        )
        self.word: DType = u32 if self.is_narrow else held_as(self.dtype)
        if atomics and self.dtype.is_float and not adds_floats:
            self.word = self.dtype.unsigned

    @property
    def element_type(self) -> str:
        return pack_type_name(self.pack) if self.pack else f"atomic<{self.word}>" if self.is_atomic else self.word.name

    @property
    def words(self) -> int:
        """The size of a shared or local array."""
        return -(-self.buffer.size * self.dtype.bits // 32) if self.is_narrow else self.buffer.size

    @property
    def length(self) -> int:
        """How many of `element_type` a shared array holds."""
        return self.buffer.size // self.pack.count if self.pack else self.words

    def access(self, op: Op, index: str, values: Sequence[str]) -> str:
        if op in (ops.LOAD_PACK, ops.STORE_PACK):
            assert self.pack is not None
            place = f"{self.name}[{fill(f'{{0}} / {self.pack.count}u', index)}]"
            return place if op is ops.LOAD_PACK else f"{place} = {self._packed(values)}"
        if self.is_narrow:
            return f"{self._narrow_helper(op)}({', '.join([index, *values])})"
        if op.effect is Effect.ATOMIC and (op is ops.ATOMIC_CAS or self.word is not self.dtype):
            return f"{self._exchange_helper(op)}({', '.join([index, *values])})"
        place = self._place(index)
        if op is ops.LOAD:
            return self._from_word(f"atomicLoad(&{place})") if self.is_atomic else place
        if op is ops.STORE:
            return f"atomicStore(&{place}, {self._to_word(values[0])})" if self.is_atomic else f"{place} = {values[0]}"
        return f"{_ATOMICS[op]}(&{place}, {values[0]})"

    def _place(self, word: str) -> str:
        per_vector = self.pack.itemsize // self.word.itemsize if self.pack else 1
        index = fill(f"{{0}} / {per_vector}u][{{0}} % {per_vector}u", word) if per_vector > 1 else word
        return f"{self.name}[{index}]"

    def _to_word(self, value: str) -> str:
        return value if self.word is self.dtype else f"bitcast<{self.word}>({value})"

    def _from_word(self, word: str) -> str:
        return word if self.word is self.dtype else f"bitcast<{self.dtype}>({word})"

    def _packed(self, values: Sequence[str]) -> str:
        assert self.pack is not None
        if self.is_narrow:
            bits, per_word = self.dtype.bits, 32 // self.dtype.bits
            fields = [
                fill(f"({{0}} << {k % per_word * bits}u)", fill(to_bits(self.dtype), v)) for k, v in enumerate(values)
            ]
            values = [" | ".join(fields[start : start + per_word]) for start in range(0, len(fields), per_word)]
        return f"{pack_type_name(self.pack)}({', '.join(values)})"

    def _define(self, op: Op, operands: Sequence[str], body: Sequence[str]) -> str:
        name, type = f"kp_{op}_{self.name}", held_as(self.dtype)
        parameters = ", ".join(["kp_index: u32", *(f"{operand}: {type}" for operand in operands)])
        head = f"fn {name}({parameters}) {'' if op is ops.STORE else f'-> {type} '}{{"
        self.helpers[name] = "\n    ".join([head, *body]) + "\n}"
        return name

    def _narrow_helper(self, op: Op) -> str:
        per_word = 32 // self.dtype.bits
        place = self._place(f"kp_index / {per_word}u")
        shift = f"let kp_shift = kp_index % {per_word}u * {self.dtype.bits}u;"
        if op is ops.LOAD:
            word = f"atomicLoad(&{place})" if self.is_atomic else place
            return self._define(op, [], [shift, f"return {fill(from_word(self.dtype), f'{word} >> kp_shift')};"])
        others = f"~({2**self.dtype.bits - 1:#x}u << kp_shift)"
        field = fill("{0} << kp_shift", fill(to_bits(self.dtype), "kp_value"))
        if self.is_atomic:
            return self._define(
                op, ["kp_value"], [shift, f"atomicAnd(&{place}, {others});", f"atomicOr(&{place}, {field});"]
            )
        return self._define(op, ["kp_value"], [shift, f"{place} = ({place} & {others}) | ({field});"])

    def _exchange_helper(self, op: Op) -> str:
        """An atomic from compare-and-exchange, which WGSL allows to fail for no reason."""
        place, value = self._place("kp_index"), self._to_word("kp_value")
        if op is ops.ATOMIC_EXCHANGE:
            return self._define(op, ["kp_value"], [f"return {self._from_word(f'atomicExchange(&{place}, {value})')};"])
        if op is ops.ATOMIC_CAS:
            operands, first, new = ["kp_expected", "kp_value"], self._to_word("kp_expected"), value
            is_over = "kp_try.exchanged || kp_try.old_value != kp_old"
        else:
            operands, first, new = ["kp_value"], f"atomicLoad(&{place})", self._combined_bits(op)
            is_over = "kp_try.exchanged"
        body = [
            f"var kp_old = {first};",
            "loop {",
            f"    let kp_try = atomicCompareExchangeWeak(&{place}, kp_old, {new});",
            f"    let kp_is_over = {is_over};",
            "    kp_old = kp_try.old_value;",
            "    if (kp_is_over) { break; }",
            "}",
            f"return {self._from_word('kp_old')};",
        ]
        return self._define(op, operands, body)

    def _combined_bits(self, op: Op) -> str:
        """The new bits of a float element. Extrema compare bits, so that no driver can mishandle NaN or -0."""
        if op is ops.ATOMIC_ADD:
            return self._to_word(f"{self._from_word('kp_old')} + kp_value")
        word, bits = self.word, self.word.bits
        sign, infinity = (
            f"{word}({n:#x}{'lu' if bits == 64 else 'u'})"
            for n in (1 << (bits - 1), self.dtype(float("inf")).view(word.dtype))
        )
        name = f"kp_{op.combine}_bits{bits}"
        self.helpers[name] = "\n".join(
            [
                f"fn {name}(a: {word}, b: {word}) -> {word} {{",
                f"    if ((a & ~{sign}) > {infinity}) {{ return a; }}",
                f"    if ((b & ~{sign}) > {infinity}) {{ return b; }}",
                f"    let a_is_lower = (a > b) == ((a | b) >= {sign});",
                f"    return select({'b, a' if op is ops.ATOMIC_MIN else 'a, b'}, a_is_lower);",
                "}",
            ]
        )
        return f"{name}(kp_old, {self._to_word('kp_value')})"
