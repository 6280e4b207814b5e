"""Writes a shader as SPIR-V 1.3."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelpy.analysis.effects import buffers
from kernelpy.backends.device import Translation
from kernelpy.backends.vulkan.assembler import ENTRY, Assembler
from kernelpy.backends.vulkan.functions import Function
from kernelpy.backends.vulkan.instruction_set import opcode
from kernelpy.backends.vulkan.numbers import BuiltIn, Capability, Code, Decoration, Glsl, Scope, Semantics, Storage
from kernelpy.backends.vulkan.resources import Resources, fixed_array_type
from kernelpy.backends.webgpu.shader import shader_ir
from kernelpy.backends.webgpu.shader.lowering import to_shader
from kernelpy.backends.webgpu.shader.shader_ir import Dialect, Module, Shader
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Native, Position, Program, Space, Value, const, constants
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.tables import Lookup
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType, bool_, pack, u32, void

_STORAGE = {Space.GLOBAL: Storage.StorageBuffer, Space.SHARED: Storage.Workgroup, Space.LOCAL: Storage.Function}


def source(translation: Translation) -> str | bytes:
    return emit(to_shader(translation, Dialect())).code


def suits_wgpu(shader: Shader) -> bool:
    """wgpu 29 loses the result of `OpAtomicCompareExchange`, and then refuses the module or aborts."""
    return all(instr.op is not shader_ir.TRY_EXCHANGE for instr in instructions(shader.main.body))


def emit(shader: Shader) -> Module:
    module = Assembler()
    resources, routines = Resources(module, shader), {}
    for parameters, program in shader.routines:
        routines[program.name] = _Writer(module, shader, resources, {}, program, parameters).write()
    main = _Writer(module, shader, resources, routines, shader.main)
    inputs = main.read_position()
    return Module(module.binary(main.write(), inputs, shader.main.hardware_threads), ENTRY)


class _Writer(Function):
    def __init__(
        self,
        module: Assembler,
        shader: Shader,
        resources: Resources,
        routines: Mapping[str, int],
        program: Program,
        parameters: Sequence[Value] = (),
    ) -> None:
        super().__init__(module, program.name, parameters)
        self.shader, self.resources, self.routines, self.program = shader, resources, routines, program
        self.arrays = dict(resources.arrays)
        self.positions: dict[Id, int] = {}
        self.first_slots: dict[DType, int] = {}
        # A thread goes on after a failed check, and Vulkan confines only its accesses to storage buffers.
        self.clamps = any(site.message.error for site in shader.sites)

    def read_position(self) -> list[int]:
        """Loads the thread's position, and returns the input variables that the entry point must list."""
        module, triple = self.module, pack(u32, 3)
        types = {BuiltIn.LocalInvocationIndex: u32, BuiltIn.WorkgroupId: triple, BuiltIn.NumWorkgroups: triple}
        inputs, loaded = [], []
        for builtin, dtype in types.items():
            inputs.append(module.variable(builtin.name, Storage.Input, module.type(dtype)))
            module.decorate(inputs[-1], Decoration.BuiltIn, builtin)
            loaded.append(self.compute(Code.Load, dtype, inputs[-1]))
        thread, group, count = loaded
        x, y, width = (self.compute(Code.CompositeExtract, u32, *part) for part in ((group, 0), (group, 1), (count, 0)))
        number = self.compute(Code.IAdd, u32, x, self.compute(Code.IMul, u32, y, width))
        self.positions = {Id.LOCAL: thread, Id.GROUP: number}
        return inputs

    def write(self) -> int:
        for argument in shader_ir.arguments_read(self.program.body):
            member = self.module.word(self.resources.members[argument])
            place = self.address(Storage.Uniform, argument.dtype, self.resources.uniform, member)
            self.ids[argument] = self.module.name(self.compute(Code.Load, argument.dtype, place), argument.name)
        for array in buffers(self.program.body, Space.LOCAL):
            self.arrays[array] = self.variable(array.name, fixed_array_type(self.module, array))
        self.block(self.program.body)
        return self.finish()

    def value(self, value: Value) -> int:
        return self.positions[value.id] if isinstance(value, Position) else super().value(value)

    def operation(self, instr: Instr, args: list[int]) -> int | None:
        op, dtype, target = instr.op, instr.dtype, instr.target
        if isinstance(target, Buffer):
            return self.access(instr, args)
        if isinstance(target, Native):
            return self.compute(Code.FunctionCall, void, self.routines[target.template], *args)
        if op.effect is Effect.COLLECTIVE:
            return self.collective(instr, args)
        first = instr.args[0]
        if op is ops.UNPACK:
            return self.compute(Code.CompositeExtract, dtype, args[0], *constants(instr.args[1:]))
        if isinstance(op, Lookup):
            inside = self.compute(Glsl.UMin, u32, args[0], self.module.word(op.last))
            return self.compute(Code.Load, u32, self.address(Storage.Private, u32, self.module.table(op), inside))
        if op is shader_ir.FOUND:
            return args[0]
        if op is shader_ir.EXCHANGED:  # SPIR-V's compare-and-exchange never fails spuriously
            assert isinstance(first, Instr)
            return self.compute(Code.IEqual, bool_, args[0], self.value(first.args[1]))
        if op is ops.CAST and first.dtype is bool_:
            return self.compute(Code.Select, dtype, args[0], self.value(const(dtype, 1)), self.value(const(dtype, 0)))
        if op in (ops.CLZ, ops.CTZ):
            return self.count_zeros(op, dtype, args[0])
        return self.compute(opcode(op, first.dtype, dtype), dtype, *args)

    def count_zeros(self, op: Op, dtype: DType, number: int) -> int:
        """`FindUMsb` and `FindILsb` give all ones for 0, which this turns into 32."""
        bits = number if dtype is u32 else self.compute(Code.Bitcast, u32, number)
        if op is ops.CLZ:
            count = self.compute(Code.ISub, u32, self.module.word(31), self.compute(Glsl.FindUMsb, u32, bits))
        else:
            count = self.compute(Glsl.UMin, u32, self.compute(Glsl.FindILsb, u32, bits), self.module.word(32))
        return count if dtype is u32 else self.compute(Code.Bitcast, dtype, count)

    def access(self, instr: Instr, args: list[int]) -> int | None:
        module, op, array = self.module, instr.op, instr.buffer
        count = 0 if op is ops.LOAD else 2 if op is shader_ir.TRY_EXCHANGE else 1
        indices, values = args[: len(args) - count], args[len(args) - count :]
        dtype = instr.args[-1].dtype if values else instr.dtype
        if array.space is Space.GLOBAL:
            indices.insert(0, module.word(0))
        elif self.clamps and not isinstance(instr.args[0], Const):
            indices[0] = self.compute(Glsl.UMin, u32, indices[0], module.word(array.size - 1))
        place = self.address(_STORAGE[array.space], dtype, self.arrays[array], *indices)
        if array in self.shader.atomic_arrays:
            return self.atomic(op, dtype, array.space, place, values)
        if op is ops.LOAD:
            return self.compute(Code.Load, dtype, place)
        self.do(Code.Store, place, *values)
        return None

    def atomic(self, op: Op, dtype: DType, space: Space, place: int, values: list[int]) -> int | None:
        module = self.module
        if dtype.bits == 64:
            module.capabilities.add(Capability.Int64Atomics)
        elif dtype.is_float:
            module.capabilities.add(Capability.AtomicFloat32AddEXT)
        scope = module.word(Scope.Device if space is Space.GLOBAL else Scope.Workgroup)
        relaxed = module.word(Semantics.Relaxed)
        if op is ops.STORE:
            self.do(Code.AtomicStore, place, scope, relaxed, *values)
            return None
        if op is shader_ir.TRY_EXCHANGE:
            return self.compute(Code.AtomicCompareExchange, dtype, place, scope, relaxed, relaxed, *reversed(values))
        code = Code.AtomicLoad if op is ops.LOAD else opcode(op, dtype, dtype)
        return self.compute(code, dtype, place, scope, relaxed, *values)

    def collective(self, instr: Instr, args: list[int]) -> int | None:
        module, op = self.module, instr.op
        if op is ops.GROUP_FIRST:
            return self.first(instr.dtype, args[0])
        if op is ops.SUBGROUP_SHUFFLE:
            module.capabilities.add(Capability.GroupNonUniformShuffle)
            return self.compute(Code.GroupNonUniformShuffle, instr.dtype, module.word(Scope.Subgroup), *args)
        if op is ops.SUBGROUP_BALLOT:
            module.capabilities.add(Capability.GroupNonUniformBallot)
            votes = self.compute(Code.GroupNonUniformBallot, pack(u32, 4), module.word(Scope.Subgroup), *args)
            return self.compute(Code.CompositeExtract, u32, votes, 0)
        if op is ops.BARRIER:
            self.barrier(Scope.Device, Semantics.UniformMemory)
        self.barrier()
        return None

    def barrier(self, scope: Scope = Scope.Workgroup, memory: Semantics = Semantics.WorkgroupMemory) -> None:
        self.do(
            Code.ControlBarrier, *map(self.module.word, (Scope.Workgroup, scope, Semantics.AcquireRelease | memory))
        )

    def first(self, dtype: DType, value: int) -> int:
        if dtype not in self.first_slots:
            self.first_slots[dtype] = self.module.variable("kp_first", Storage.Workgroup, self.module.type(dtype))
        with self.when(self.compute(Code.IEqual, bool_, self.positions[Id.LOCAL], self.module.word(0))):
            self.do(Code.Store, self.first_slots[dtype], value)
        self.barrier()
        result = self.compute(Code.Load, dtype, self.first_slots[dtype])
        self.barrier()
        return result
