"""Writes a kernel as WGSL.

Binding 0 is a uniform: a header of `HEADER`, then the argument block. Binding 1 is the log, if the
kernel reports anything. The arrays that it uses follow, each with one binding or with several windows.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kernelpy.analysis.effects import buffers, spans_a_barrier, written_arrays
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.backends.gpu.prelude import Prelude
from kernelpy.backends.gpu.printer import Printed, Printer, Reserved, fill
from kernelpy.backends.reports import Site
from kernelpy.backends.webgpu import memory, spellings
from kernelpy.backends.webgpu.keywords import KEYWORDS
from kernelpy.backends.webgpu.memory import Memory
from kernelpy.backends.webgpu.spellings import from_word, held_as, to_bits
from kernelpy.backends.webgpu.windows import WindowedMemory
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Position, Program, Space, Value, instructions
from kernelpy.ir.types import DType, PackType, bool_, pack, u32
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Stopping, Target

HEADER = struct.Struct("<II8x")  # the kernel's number, the launch's serial number, and a zero
FIRST_ARRAY_BINDING = 2

TARGET = Target(
    lambda op, operand, result, fast: spellings.spelling(op, operand, result, fast) is not None,
    Stopping.NOTHING,
    is_gpu=True,
    launches_spare_groups=True,
)
_PRELUDE = Prelude("const {} = {}u;", Path(__file__).with_name("prelude.wgsl"))
_RESERVED = Reserved(KEYWORDS, spellings.WORDS, memory.WORDS, "subgroupShuffle subgroupBallot")


@dataclass(frozen=True)
class Dialect:
    """What an adapter adds to standard WGSL, or takes from it."""

    has_float_atomics: bool = False
    is_lavapipe: bool = False  # whose loops need watching
    shuffle_width: int = 1  # the size of its subgroups, if that is certain


class Binding(NamedTuple):
    array: Buffer
    is_writable: bool


@dataclass(frozen=True)
class WgslSource:
    printed: Printed
    has_log: bool
    bindings: list[Binding]
    shared_bytes: int


def source(translation: Translation) -> str:
    return emit(translation, Dialect()).printed.text


def emit(translation: Translation, dialect: Dialect) -> WgslSource:
    target = _target(dialect.shuffle_width)
    return _WgslPrinter(lower(translation.optimised, target, translation.library), dialect, {}, 0).module()


def emit_windowed(plain: WgslSource, dialect: Dialect, windows: Mapping[Buffer, int], window_bytes: int) -> WgslSource:
    """The same kernel, with the same sites, for arrays that have so many windows each."""
    return _WgslPrinter(plain.printed.program, dialect, windows, window_bytes).module()


@cache
def _target(shuffle_width: int) -> Target:
    return replace(TARGET, shuffle_width=shuffle_width)


class _WgslPrinter(Printer):
    FOREVER = "loop"

    def __init__(self, program: Program, dialect: Dialect, windows: Mapping[Buffer, int], window_bytes: int) -> None:
        super().__init__(program, _RESERVED)
        self.dialect = dialect
        self.helpers: dict[str, str] = {}
        accesses: defaultdict[Buffer, list[Instr]] = defaultdict(list)
        for instr in instructions(program.body):
            if isinstance(instr.target, Buffer):
                accesses[instr.target].append(instr)
        self.memories: dict[Buffer, Memory] = {}
        self.windowed: dict[Buffer, WindowedMemory] = {}
        for buffer, instrs in accesses.items():
            packs = next(filter(None, map(_pack_moved, instrs)), None)
            name, form = self.name(buffer), (instrs, packs, dialect.has_float_atomics)
            self.memories[buffer] = Memory(buffer, name, *form)
            if windows.get(buffer, 1) > 1:
                parts = [Memory(buffer, f"kp_window{k}_{name}", *form) for k in range(windows[buffer])]
                self.windowed[buffer] = WindowedMemory(parts, window_bytes)
        # Ordering storage makes a barrier slow, and matters only to an array that is written and accessed across one.
        self.orders_storage = any(spans_a_barrier(program.body, array) for array in written_arrays(program.body))

    def module(self) -> WgslSource:
        program, arrays = self.program, buffers(self.program.body, Space.GLOBAL)
        fields = self.read_arguments(arrays)
        for local in map(self.memories.__getitem__, buffers(program.body, Space.LOCAL)):
            self.line(f"var {local.name}: array<{local.element_type}, {local.words}>;")
        self.block(program.body)
        for accessor in (self.memories | self.windowed).values():
            self.helpers |= accessor.helpers
        functions = "\n\n".join([*self.helpers.values(), self.entry_point()])
        functions = f"{_PRELUDE.needed_by(functions)}\n\n{functions}".lstrip()

        has_log = "kp_log" in functions
        declarations = [
            f"struct kp_Arguments {{\n{fields}}}",
            "@group(0) @binding(0) var<uniform> kp_args: kp_Arguments;",
        ]
        declarations += ["@group(0) @binding(1) var<storage, read_write> kp_log: array<atomic<u32>>;"] * has_log
        bound = [m for a in arrays for m in (self.windowed[a].windows if a in self.windowed else [self.memories[a]])]
        for number, m in enumerate(bound, FIRST_ARRAY_BINDING):
            variable = f"var<storage, {'read_write' if m.is_writable else 'read'}> {m.name}"
            declarations.append(f"@group(0) @binding({number}) {variable}: array<{m.element_type}>;")
        bindings = [Binding(m.buffer, m.is_writable) for m in bound]
        shared = [self.memories[array] for array in buffers(program.body, Space.SHARED)]
        declarations += [f"var<workgroup> {m.name}: array<{m.element_type}, {m.length}>;" for m in shared]
        text = "\n".join(declarations) + f"\n\n{functions}\n"
        return WgslSource(self.printed(text), has_log, bindings, sum(m.words * m.word.itemsize for m in shared))

    def read_arguments(self, arrays: list[Buffer]) -> str:
        """Gives each argument that is used a name in the body, and returns the fields of the uniform."""
        fields = {}
        for param in self.params:
            dtype, name = param.dtype, self.name(param)
            fields[param.slot] = name, dtype if dtype.bits >= 32 else u32
            self.line(f"let {name} = {fill('{0}' if dtype.bits >= 32 else from_word(dtype), f'kp_args.kp_{name}')};")
        for array in arrays:
            name = self.name(array)
            fields[array.slot] = name, u32
            self.line(f"let kp_start_{name} = kp_args.kp_{name} / {array.dtype.itemsize}u;")
        # Each field is padded up to the next, so that it lies on its slot.
        starts = [8, *(HEADER.size + SLOT_BYTES * slot for slot in sorted(fields))]
        members = ["zero: u32", *(f"kp_{fields[slot][0]}: {fields[slot][1]}" for slot in sorted(fields))]
        sizes = [after - start for start, after in zip(starts, [*starts[1:], starts[-1] + SLOT_BYTES], strict=True)]
        lines = [
            "kernel: u32",
            "serial: u32",
            *(f"@size({n}) {member}" for n, member in zip(sizes, members, strict=True)),
        ]
        return "".join(f"    {line},\n" for line in lines)

    def entry_point(self) -> str:
        head = [
            f"@compute @workgroup_size({self.program.hardware_threads})",
            f"fn {self.entry}(",
            "    @builtin(local_invocation_index) kp_thread: u32,",
            "    @builtin(workgroup_id) kp_id: vec3<u32>,",
            "    @builtin(num_workgroups) kp_count: vec3<u32>,",
            ") {",
            "    let kp_group = kp_id.x + kp_id.y * kp_count.x;",
        ]
        has_loops = any(
            line.lstrip().startswith(("loop {", "for ("))
            for text in (*self.lines, *self.helpers.values())
            for line in text.split("\n")
        )
        if not (self.dialect.is_lavapipe and has_loops):
            return "\n".join([*head, *self.lines, "}"])
        body = ["fn kp_body(kp_thread: u32, kp_group: u32) {", *self.lines, "}", ""]
        # Lavapipe runs the lanes that pad a workgroup, which read zeros and so may stay in a loop for ever.
        is_real = f"    if (kp_thread < {self.program.hardware_threads}u + kp_args.zero) {{"
        calls = ["        kp_body(kp_thread, kp_group);", "        kp_notice_truncation();", "    }"]
        return "\n".join([*body, *head, is_real, *calls, "}"])

    def value(self, value: Value) -> str:
        if isinstance(value, Position):
            builtin = "kp_thread" if value.id is Id.LOCAL else "kp_group"
            return builtin if value.dtype is u32 else f"{value.dtype}({builtin})"
        return super().value(value)

    def constant(self, value: Const) -> str:
        return spellings.constant(value)

    def declaration(self, name: str, dtype: DType, *, mutable: bool) -> str:
        return f"var {name}: {held_as(dtype)}" if mutable else f"let {name}"

    def report(self, site: Site, number: int, values: list[str]) -> str:
        kind, count = "fault" if site.message.error else "print", len(values)
        name = f"kp_{kind}{count}"
        self.helpers[name] = (
            "\n    ".join(
                [
                    f"fn {name}({', '.join(['site: u32', *(f'value{k}: vec2<u32>' for k in range(count))])}) {{",
                    f"let at = kp_claim_{kind}({2 + 2 * count}u);",
                    "if (at == 0u) { return; }",
                    "kp_put(at, vec2(kp_args.kernel, site));",
                    *(f"kp_put(at + {2 + 2 * k}u, value{k});" for k in range(count)),
                ]
            )
            + "\n}"
        )
        words = [
            f"{'kp_split' if dtype.bits == 64 else 'vec2'}({fill(to_bits(dtype), value)})"
            for dtype, value in zip(site.dtypes, values, strict=True)
        ]
        return f"{name}({', '.join([f'{number}u', *words])})"

    def operation(self, instr: Instr, args: list[str]) -> str:
        op, dtype = instr.op, instr.dtype
        if isinstance(instr.target, Buffer):
            accessor = self.windowed.get(instr.target) or self.memories[instr.target]
            return accessor.access(op, self.index(instr.target, instr.args[0]), args[1:])
        if op is ops.UNPACK:
            packed, position = instr.args
            assert isinstance(packed.dtype, PackType)
            assert isinstance(position, Const)
            return memory.unpack(packed.dtype, args[0], position.value)
        if op is ops.FAULTED:
            return "kp_faulted()"
        if op is ops.BARRIER:
            return "storageBarrier(); " * self.orders_storage + "workgroupBarrier()"
        if op is ops.SHARED_BARRIER:
            return "workgroupBarrier()"
        if op is ops.SUBGROUP_SHUFFLE:
            lane = fill(f"{{0}} % {self.dialect.shuffle_width}u", self.word(instr.args[1]))
            return fill(_shuffle(dtype), args[0], lane)
        if op is ops.SUBGROUP_BALLOT:
            return f"subgroupBallot({args[0]}).x"
        if op is ops.GROUP_FIRST:
            return f"{self.first_helper(dtype)}(kp_thread, {args[0]})"
        if op in (ops.SHL_WRAPPING, ops.SHR_WRAPPING):
            count, mask = instr.args[1], dtype.bits - 1
            args[1] = f"{count.value & mask}u" if isinstance(count, Const) else f"{self.word(count)} & {mask}u"
        elif dtype.is_float and op in (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA):
            # Drivers fold `x * 0` to 0 and `x / 0` to x, whatever x is.
            args = [
                spellings.constant(x, opaque=True) if isinstance(x, Const) and x.value == 0 else text
                for x, text in zip(instr.args, args, strict=True)
            ]
        elif op in (ops.LT, ops.LE) and instr.args[0].dtype.is_float:
            # Drivers turn `a if a < b else b` into a `min` that drops NaN, unless they lose sight of an operand.
            hidden = int(isinstance(instr.args[0], Const))
            args[hidden] = fill(spellings.fence(instr.args[0].dtype), args[hidden])
        template = spellings.spelling(op, instr.args[-1].dtype, dtype, instr.fast)
        assert template is not None
        return fill(template, *args)

    def index(self, buffer: Buffer, offset: Value) -> str:
        if buffer.space is Space.GLOBAL:
            return f"kp_start_{self.name(buffer)} + {self.word(offset)}"
        # WGSL refuses a constant index that is out of range, even where no thread gets to it.
        return "0u" if isinstance(offset, Const) and not 0 <= offset.value < buffer.size else self.word(offset)

    def word(self, value: Value) -> str:
        """The low 32 bits of an integer, as a u32."""
        if isinstance(value, Const):
            return f"{value.value % 2**32}u"
        template = spellings.spelling(ops.CAST, value.dtype, u32)
        assert template is not None
        return fill(template, self.value(value))

    def first_helper(self, dtype: DType) -> str:
        name, type = f"kp_first_{held_as(dtype)}", held_as(dtype)
        self.helpers[name] = "\n".join(
            [
                f"var<workgroup> {name}_slot: {type};",
                f"fn {name}(thread: u32, x: {type}) -> {type} {{",
                f"    if (thread == 0u) {{ {name}_slot = x; }}",
                f"    return workgroupUniformLoad(&{name}_slot);",
                "}",
            ]
        )
        return name


def _pack_moved(access: Instr) -> PackType | None:
    if access.op is ops.STORE_PACK:
        return pack(access.buffer.dtype, len(access.args) - 1)
    return access.dtype if isinstance(access.dtype, PackType) else None


def _shuffle(dtype: DType) -> str:
    """A template of a value and a lane. Only 32-bit numbers can be shuffled on every adapter."""
    if dtype is bool_:
        return "subgroupShuffle(u32({0}), {1}) != 0u"
    if dtype.bits < 64:
        return "subgroupShuffle({0}, {1})"
    bits = f"kp_join(subgroupShuffle(kp_split({to_bits(dtype)}), {{1}}))"
    return bits if dtype.kind == "u" else f"bitcast<{dtype}>({bits})"
