"""Writes a shader as WGSL."""

from __future__ import annotations

from kernelpy.analysis.effects import buffers
from kernelpy.backends.device import SLOT_BYTES, Translation
from kernelpy.backends.gpu.printer import Printer, Reserved, fill, listed_words
from kernelpy.backends.webgpu import instruction_set
from kernelpy.backends.webgpu.instruction_set import type_name
from kernelpy.backends.webgpu.keywords import KEYWORDS
from kernelpy.backends.webgpu.shader import shader_ir
from kernelpy.backends.webgpu.shader.lowering import to_shader
from kernelpy.backends.webgpu.shader.shader_ir import Dialect, Module, Routine, Shader
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Const, Id, Instr, Native, Position, Program, Space, Value
from kernelpy.ir.tables import Lookup
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType

_RESERVED = Reserved(KEYWORDS, instruction_set.WORDS)
_FIXED_NAMES: dict[object, str] = {shader_ir.LOG: "kp_log"} | {x: f"kp_args.{x.name}" for x in shader_ir.HEADER_FIELDS}


def source(translation: Translation) -> str:
    return str(emit(to_shader(translation, Dialect())).code)


def emit(shader: Shader) -> Module:
    printer = _WgslPrinter(shader, shader.main)
    entry_point = printer.entry_point()
    routines = [_WgslPrinter(shader, routine.program).routine(routine) for routine in shader.routines]
    has_f16 = any(instr.op in shader_ir.HALF_OPS.values() for instr in instructions(shader.main.body))
    parts = [*["enable f16;"] * has_f16, printer.declarations(), *routines, *printer.helpers.values(), entry_point]
    return Module("\n\n".join(parts) + "\n", printer.entry)


class _WgslPrinter(Printer):
    FOREVER = "loop"

    def __init__(self, shader: Shader, program: Program) -> None:
        super().__init__(program, _RESERVED)
        self.shader = shader
        self.arguments = [param for param in self.params if param not in _FIXED_NAMES]
        self.helpers: dict[str, str] = {}

    def declarations(self) -> str:
        lines = ["struct kp_Arguments {", *(f"    {member}," for member in self.members()), "}"]
        lines.append("@group(0) @binding(0) var<uniform> kp_args: kp_Arguments;")
        bound = [(shader_ir.LOG_BINDING, shader_ir.LOG, True)] * self.shader.has_log
        bound += [
            (n, b.words, b.is_writable) for n, b in enumerate(self.shader.bindings, shader_ir.FIRST_ARRAY_BINDING)
        ]
        for number, array, is_writable in bound:
            access = "read_write" if is_writable else "read"
            lines.append(f"@group(0) @binding({number}) var<storage, {access}> {self.variable(array)};")
        lines += [f"var<workgroup> {self.variable(array)};" for array in buffers(self.program.body, Space.SHARED)]
        return "\n".join(lines)

    def members(self) -> list[str]:
        """The fields of the uniform. Each is padded up to the next, so that it lies on its slot."""
        starts = list(map(shader_ir.offset_of, [shader_ir.ZERO, *self.arguments]))
        fields = ["zero: u32", *(f"kp_{self.name(param)}: {param.dtype}" for param in self.arguments)]
        places = zip(fields, starts, [*starts[1:], starts[-1] + SLOT_BYTES], strict=True)
        return ["kernel: u32", "serial: u32", *(f"@size({end - start}) {field}" for field, start, end in places)]

    def variable(self, array: Buffer) -> str:
        element = f"atomic<{array.dtype}>" if array in self.shader.atomic_arrays else type_name(array.dtype)
        return f"{self.name(array)}: array<{element}{f', {array.size}' * (array.space is not Space.GLOBAL)}>"

    def entry_point(self) -> str:
        self.line("let kp_group = kp_id.x + kp_id.y * kp_count.x;")
        for name in map(self.name, self.arguments):
            self.line(f"let {name} = kp_args.kp_{name};")
        for array in buffers(self.program.body, Space.LOCAL):
            self.line(f"var {self.variable(array)};")
        self.block(self.program.body)
        head = [
            f"@compute @workgroup_size({self.program.hardware_threads})",
            f"fn {self.entry}(",
            "    @builtin(local_invocation_index) kp_thread: u32,",
            "    @builtin(workgroup_id) kp_id: vec3<u32>,",
            "    @builtin(num_workgroups) kp_count: vec3<u32>,",
            ") {",
        ]
        return "\n".join([*head, *self.lines, "}"])

    def routine(self, routine: Routine) -> str:
        parameters = ", ".join(f"{self.name(parameter)}: {parameter.dtype}" for parameter in routine.parameters)
        self.block(self.program.body)
        return "\n".join([f"fn {self.program.name}({parameters}) {{", *self.lines, "}"])

    def name(self, thing: Value | Cell | Buffer) -> str:
        if isinstance(thing, Position):
            return "kp_thread" if thing.id is Id.LOCAL else "kp_group"
        return _FIXED_NAMES.get(thing) or super().name(thing)

    def constant(self, value: Const) -> str:
        return instruction_set.constant(value)

    def declaration(self, name: str, dtype: DType, *, mutable: bool) -> str:
        return f"var {name}: {type_name(dtype)}" if mutable else f"let {name}"

    def operation(self, instr: Instr, args: list[str]) -> str:
        op, target = instr.op, instr.target
        if isinstance(target, Buffer):
            if target in self.shader.atomic_arrays:
                return f"{instruction_set.ATOMICS[op]}({', '.join([f'&{self.name(target)}[{args[0]}]', *args[1:]])})"
            assignment = f" = {args.pop()}" if op is ops.STORE else ""
            return self.name(target) + "".join(f"[{index}]" for index in args) + assignment
        if isinstance(target, Native):
            return f"{target.template}({', '.join(args)})"
        if op is shader_ir.COMPOSE:
            return f"{type_name(instr.dtype)}({', '.join(args)})"
        if isinstance(op, Lookup):
            self.helpers[op.name] = f"const kp_{op.name} = array<u32, {len(op.words)}>({listed_words(op)});"
            return f"kp_{op.name}[min({args[0]}, {op.last}u)]"
        if op is ops.GROUP_FIRST:
            return f"{self.first_helper(instr.dtype)}(kp_thread, {args[0]})"
        return fill(instruction_set.op_template(op, instr.dtype), *args)

    def first_helper(self, dtype: DType) -> str:
        name = f"kp_first_{dtype}"
        self.helpers[name] = "\n".join(
            [
                f"var<workgroup> {name}_slot: {dtype};",
                f"fn {name}(thread: u32, x: {dtype}) -> {dtype} {{",
                f"    if (thread == 0u) {{ {name}_slot = x; }}",
                f"    return workgroupUniformLoad(&{name}_slot);",
                "}",
            ]
        )
        return name
