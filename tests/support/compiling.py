"""Ways to get at a kernel's IR."""

from kernelpy.ir.traversal import instructions


def translation(kernel, *arguments, grid=1, for_gpu=False):
    _, read = kernel._read_arguments(grid, kernel._workgroup, arguments, in_host_memory=not for_gpu)
    return kernel._specialise(read).translation


def count(program, op):
    return sum(instr.op is op for instr in instructions(program.body))
