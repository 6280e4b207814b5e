"""Declares what a shader's functions share: the uniform, and the arrays in storage and in shared memory."""

from __future__ import annotations

from kernelpy.analysis.effects import buffers
from kernelpy.backends.vulkan.assembler import Assembler
from kernelpy.backends.vulkan.numbers import Code, Decoration, Storage
from kernelpy.backends.webgpu.shader import shader_ir
from kernelpy.backends.webgpu.shader.shader_ir import Shader
from kernelpy.ir.nodes import Buffer, Space


class Resources:
    def __init__(self, module: Assembler, shader: Shader) -> None:
        self._module = module
        arguments = dict.fromkeys([*shader_ir.HEADER_FIELDS, *shader_ir.arguments_read(shader.main.body)])
        self.members = {argument: position for position, argument in enumerate(arguments)}
        fields = [(argument.name, module.type(argument.dtype), shader_ir.offset_of(argument)) for argument in arguments]
        self.uniform = self._bind(0, "kp_args", Storage.Uniform, module.block("kp_Arguments", fields))
        self.arrays: dict[Buffer, int] = {}
        if shader.has_log:
            self._bind_array(shader_ir.LOG_BINDING, shader_ir.LOG, is_writable=True)
        for number, binding in enumerate(shader.bindings, shader_ir.FIRST_ARRAY_BINDING):
            self._bind_array(number, binding.words, is_writable=binding.is_writable)
        for array in buffers(shader.main.body, Space.SHARED):
            self.arrays[array] = module.variable(array.name, Storage.Workgroup, fixed_array_type(module, array))

    def _bind(self, number: int, name: str, storage: Storage, type: int) -> int:
        variable = self._module.variable(name, storage, type)
        self._module.decorate(variable, Decoration.DescriptorSet, 0)
        self._module.decorate(variable, Decoration.Binding, number)
        return variable

    def _bind_array(self, number: int, array: Buffer, *, is_writable: bool) -> None:
        module = self._module
        elements = module.new_type(Code.TypeRuntimeArray, module.type(array.dtype))
        module.decorate(elements, Decoration.ArrayStride, array.dtype.itemsize)
        block = module.block(f"{array.name}_block", [("elements", elements, 0)])
        variable = self.arrays[array] = self._bind(number, array.name, Storage.StorageBuffer, block)
        if not is_writable:
            module.decorate(variable, Decoration.NonWritable)


def fixed_array_type(module: Assembler, array: Buffer) -> int:
    return module.shared_type(Code.TypeArray, module.type(array.dtype), module.word(array.size))
