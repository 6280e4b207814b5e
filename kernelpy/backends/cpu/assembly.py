"""Writes LLVM IR as text, which is many times faster than building it from objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelpy.ir.names import Names

_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}
_BYTES = {"i1": 1, "half": 2, "float": 4, "double": 8, "ptr": 8}


class Type(NamedTuple):
    element: str
    width: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.width} x {self.element}>" if self.width else self.element

    def of(self, element: str) -> Type:
        """The type with the same number of lanes and another element."""
        return Type(element, self.width)

    @property
    def scalar(self) -> Type:
        return Type(self.element)

    @property
    def suffix(self) -> str:
        """How it appears in the name of an intrinsic."""
        return (f"v{self.width}" if self.width else "") + _MANGLED.get(self.element, self.element)

    @property
    def element_bytes(self) -> int:
        return _BYTES.get(self.element) or int(self.element[1:]) // 8

    def constant(self, text: object) -> Operand:
        return Operand(self, f"splat ({self.element} {text})" if self.width else str(text))


class Operand(NamedTuple):
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


VOID, I1, I8, I32, I64, PTR = (Type(name) for name in ("void", "i1", "i8", "i32", "i64", "ptr"))
_LIKELY = '!prof !{!"branch_weights", i32 2000, i32 1}'
_NOT_UNROLLED = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # of functions and declarations, by name

    def __str__(self) -> str:
        # Without these, LLVM splits 512-bit vectors on some processors that have them.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*reversed(self.definitions.values()), attributes, ""])


@dataclass(eq=False)
class Part:
    """Lines that are entered only at the top. `outlining` makes a function of them."""

    label: str
    end: str = ""  # the label that follows
    lines: list[str | Part] = field(default_factory=list)
    slots: dict[str, Type | str] = field(default_factory=dict)  # with what each holds


class Function:
    """Appends instructions to the current block. Mutable state lives in stack slots, which LLVM promotes."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.names = Names()
        self.block = self.names.fresh("entry")
        self.hint = ""  # names the next results
        self.types: dict[str, Type] = {}  # of every value
        self.parameters: dict[str, str] = {}  # the text that defines each
        self.entry: dict[str, str] = {}  # likewise
        self.body = self._part = Part(self.block)
        self._is_open = True
        self._keeps_loops = False

    def _new_value(self, type: Type, name: str) -> Operand:
        value = Operand(type, "%" + self.names.fresh(name))
        self.types[value.text] = type
        return value

    def parameter(self, type: Type, name: str, attributes: str = "") -> Operand:
        operand = self._new_value(type, name)
        self.parameters[operand.text] = f"{type} {attributes}{' ' * bool(attributes)}{operand.text}"
        return operand

    def define(self, header: str, name: str, attributes: str = "") -> None:
        parameters = ", ".join(self.parameters.values())
        first = f"define {header} @{name}({parameters}) {attributes}{' ' * bool(attributes)}#0 {{"
        lines = [first, "entry:", *self.entry.values(), *map(str, self.body.lines), "}", ""]
        self.module.definitions[name] = "\n".join(lines)

    def do(self, instruction: str) -> Operand:
        self._part.lines.append("  " + instruction)
        return Operand(VOID, "")

    def emit(self, type: Type, instruction: str) -> Operand:
        result = self._new_value(type, self.hint)
        self._part.lines.append(f"  {result.text} = {instruction}")
        return result

    def at_entry(self, type: Type, instruction: str, name: str) -> Operand:
        """Emits at the top of the function, where the result is in scope everywhere."""
        result = self._new_value(type, name)
        self.entry[result.text] = f"  {result.text} = {instruction}"
        return result

    def binary(self, opcode: str, a: Operand, b: Operand | int) -> Operand:
        other = a.type.constant(b) if isinstance(b, int) else b
        return self.emit(a.type.of("i1") if "cmp" in opcode else a.type, f"{opcode} {a}, {other.text}")

    def convert(self, opcode: str, x: Operand, element: str) -> Operand:
        type = x.type.of(element)
        return x if type == x.type else self.emit(type, f"{opcode} {x} to {type}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def both(self, a: Operand | None, b: Operand | None) -> Operand | None:
        """`a and b`, where None is true."""
        return b if a is None or a == b else a if b is None else self.binary("and", a, b)

    def invert(self, x: Operand) -> Operand:
        return self.binary("xor", x, -1)

    def call(self, result: Type, name: str, *args: Operand, flags: str = "") -> Operand:
        if name not in self.module.definitions:
            self.module.definitions[name] = f"declare {result} @{name}({', '.join(str(arg.type) for arg in args)})"
        instruction = f"call {flags}{result} @{name}({', '.join(map(str, args))})"
        return self.do(instruction) if result == VOID else self.emit(result, instruction)

    def intrinsic(self, name: str, *args: Operand, flags: str = "") -> Operand:
        """Calls an intrinsic whose result has the type of its first operand."""
        return self.call(args[0].type, f"llvm.{name}.{args[0].type.suffix}", *args, flags=flags)

    def keep_alive(self, x: Operand) -> None:
        """Makes LLVM have `x` computed by this point."""
        self.module.definitions.setdefault("llvm.fake.use", "declare void @llvm.fake.use(...)")
        self.do(f"call void (...) @llvm.fake.use({x})")

    def expose(self, address: Operand) -> None:
        """Makes LLVM assume that later calls read and write through `address`, even if it is `noalias`."""
        self.do(f'call void asm sideeffect "", "r"({address}) nounwind')

    def unravel(self, number: Operand, lengths: Sequence[Operand]) -> list[Operand]:
        """The indices of an element, from its number in C order."""
        indices = []
        for length in reversed(lengths[1:]):
            indices.append(self.binary("urem", number, length))
            number = self.binary("udiv", number, length)
        return [number, *reversed(indices)][: len(lengths)]

    # Vectors

    def splat(self, x: Operand, width: int) -> Operand:
        type = Type(x.type.element, width)
        if not x.text.startswith("%"):
            return type.constant(x.text)
        return self.shuffle(self.emit(type, f"insertelement {type} poison, {x}, i32 0"), [0] * width)

    def shuffle(self, vector: Operand, lanes: Sequence[int | None], second: Operand | None = None) -> Operand:
        """The lanes of `second` are numbered after those of `vector`. None is a lane that nothing will use."""
        if second is None and list(lanes) == list(range(vector.type.width)):
            return vector
        numbers = ["poison" if lane is None else lane for lane in lanes]
        order = sequence("i32", numbers) if any(numbers) else f"<{len(lanes)} x i32> zeroinitializer"
        second = second or Operand(vector.type, "poison")
        return self.emit(Type(vector.type.element, len(lanes)), f"shufflevector {vector}, {second}, {order}")

    def concatenate(self, vectors: Sequence[Operand]) -> Operand:
        """One vector from a power of two of them."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = self.concatenate(vectors[: len(vectors) // 2]), self.concatenate(vectors[len(vectors) // 2 :])
        return self.shuffle(low, range(2 * low.type.width), high)

    def extract(self, vector: Operand, lane: Operand) -> Operand:
        return self.emit(vector.type.scalar, f"extractelement {vector}, {lane}")

    def insert(self, vector: Operand, x: Operand, lane: Operand) -> Operand:
        return self.emit(vector.type, f"insertelement {vector}, {x}, {lane}")

    def mask_bits(self, mask: Operand) -> Operand:
        return self.emit(Type(f"i{mask.type.width}"), f"bitcast {mask} to i{mask.type.width}")

    def unrecognisable(self, mask: Operand) -> Operand:
        bits = self.mask_bits(mask)
        word = self.emit(I64, f'call i64 asm "", "=r,0"({self.convert("zext", bits, "i64")}) nounwind memory(none)')
        return self.emit(mask.type, f"bitcast {self.convert('trunc', word, bits.type.element)} to {mask.type}")

    def any(self, mask: Operand) -> Operand:
        return self.binary("icmp ne", self.mask_bits(mask), 0)

    def all(self, mask: Operand) -> Operand:
        return self.binary("icmp eq", self.mask_bits(mask), -1)

    # Memory

    def slot(self, type: Type | str, name: str = "") -> Operand:
        slot = self.at_entry(PTR, f"alloca {type}, align 64", name)
        self._part.slots[slot.text] = type
        return slot

    def offset(self, address: Operand, type: Type, index: Operand) -> Operand:
        return self.emit(index.type.of("ptr"), f"getelementptr {type}, {address}, {index}")

    def load(self, type: Type, address: Operand) -> Operand:
        if type.width == 1 and type.element != "i1":  # LLVM 22 aborts if it was stored as a scalar
            return self.emit(type, f"insertelement {type} poison, {self.load(type.scalar, address)}, i32 0")
        return self.emit(type, f"load {type}, {address}, align {type.element_bytes}")

    def store(self, x: Operand, address: Operand) -> Operand:
        return self.do(f"store {x}, {address}, align {x.type.element_bytes}")

    def masked(self, access: str, type: Type, address: Operand, mask: Operand, new: Operand | None = None) -> Operand:
        """A masked "load", "store", "gather" or "scatter"."""
        name, alignment = f"llvm.masked.{access}.{type.suffix}.{address.type.suffix}", I32.constant(type.element_bytes)
        if new is None:
            return self.call(type, name, address, alignment, mask, Operand(type, "zeroinitializer"))
        return self.call(VOID, name, new, address, alignment, mask)

    # Control flow

    def label(self, name: str) -> str:
        return self.names.fresh(name)

    def start(self, label: str) -> None:
        """Starts a block, into which the current one falls if it has not ended."""
        self.jump(label)
        self._part.lines.append(f"{label}:")
        self.block, self._is_open = label, True

    def end(self, terminator: str) -> None:
        if self._is_open:
            self.do(terminator)
        self._is_open = False

    def jump(self, label: str) -> None:
        self.end(f"br label %{label}")

    def branch(self, condition: Operand, then: str, otherwise: str, *, likely: bool = False) -> None:
        self.end(f"br {condition}, label %{then}, label %{otherwise}" + f", {_LIKELY}" * likely)

    def go_back(self, top: str, condition: Operand | None = None, end: str = "") -> None:
        """Ends an iteration of a loop. It goes to `end` if a condition fails."""
        jump = f"br {condition}, label %{top}, label %{end}" if condition else f"br label %{top}"
        if self._keeps_loops:
            self.module.definitions[_NOT_UNROLLED] = _NOT_UNROLLED
        self.end(jump + ", !llvm.loop !0" * self._keeps_loops)

    @contextmanager
    def not_unrolled(self) -> Iterator[None]:
        """Code whose loops are not worth the time that LLVM would take to unroll them."""
        before, self._keeps_loops = self._keeps_loops, True
        yield
        self._keeps_loops = before

    def leave_unless(self, condition: Operand, label: str) -> None:
        onward = self.label("go_on")
        self.branch(condition, onward, label)
        self.start(onward)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Gathers what is emitted into a `Part`."""
        outer, part = self._part, Part(self.label("part"), self.label("end_part"))
        self.start(self.label("call"))
        outer.lines.append(part)
        self._part = part
        self.start(part.label)
        yield
        self.jump(part.end)
        self._part = outer
        self.start(part.end)

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        end = self.label("end_if")
        self.leave_unless(condition, end)
        yield
        self.start(end)

    @contextmanager
    def unless(self, usual: Operand) -> Iterator[None]:
        """A block that is rarely run."""
        rare, end = self.label("rare"), self.label("usual")
        self.branch(usual, end, rare, likely=True)
        self.start(rare)
        yield
        self.start(end)

    def either(self, usual: Operand | None, fast: Callable[[], Operand], slow: Callable[[], Operand]) -> Operand:
        """The result of `fast` if `usual` holds or is None, and otherwise of `slow`."""
        return self.either_of_lists(usual, lambda: [fast()], lambda: [slow()])[0]

    def either_of_lists(
        self, usual: Operand | None, fast: Callable[[], list[Operand]], slow: Callable[[], list[Operand]]
    ) -> list[Operand]:
        if usual is None:
            return fast()
        labels, end, arms = (self.label("fast"), self.label("slow")), self.label("merge"), []
        self.branch(usual, *labels, likely=True)
        for label, arm in zip(labels, (fast, slow), strict=True):
            self.start(label)
            results = arm()
            arms.append([f"[{result.text}, %{self.block}]" for result in results])
            self.jump(end)
        self.start(end)
        return [
            result if result.type == VOID else self.emit(result.type, f"phi {result.type} {a}, {b}")
            for result, a, b in zip(results, *arms, strict=True)
        ]

    @contextmanager
    def stepping(self, start: Operand, stop: Operand, step: int, name: str) -> Iterator[Operand]:
        """A loop that may be empty."""
        with self.when(self.binary("icmp slt", start, stop)), self.repeat(start, stop, name, step) as index:
            yield index

    @contextmanager
    def repeat(self, start: Operand, stop: Operand, name: str, step: int = 1) -> Iterator[Operand]:
        """A loop from `start` to `stop` that runs at least once, so its values are in scope after it."""
        counter, top, end = self.slot(start.type, name), self.label(f"each_{name}"), self.label(f"end_{name}")
        self.store(start, counter)
        self.start(top)
        index = self.load(start.type, counter)
        yield index
        following = self.binary("add nuw nsw", index, step)
        self.store(following, counter)
        self.go_back(top, self.binary("icmp slt", following, stop), end)
        self.start(end)


def sequence(element: str, numbers: Sequence[int | str]) -> Operand:
    return Operand(Type(element, len(numbers)), f"<{', '.join(f'{element} {number}' for number in numbers)}>")
