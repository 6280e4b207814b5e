"""Ways to get at a kernel's IR."""

import math

from kernelpy.analysis.effects import elements_moved
from kernelpy.backends.cuda.emitter import TARGET
from kernelpy.backends.reference.races import RaceChecker
from kernelpy.ir import ops
from kernelpy.ir.traversal import instructions
from kernelpy.passes.pipeline import lower
from kernelpy.testing.launch_case import LaunchCase
from kernelpy.testing.parity import bind


def translation(kernel, *arguments, grid=1, for_gpu=False):
    _, read = kernel._read_arguments(grid, kernel._workgroup, arguments, in_host_memory=not for_gpu)
    return kernel._specialise(read).translation


def lowered(kernel, *arguments, grid=1):
    """As for CUDA."""
    translated = translation(kernel, *arguments, grid=grid, for_gpu=True)
    return lower(translated.optimised, TARGET, translated.library)


def pack_bytes(program):
    """The sizes of the packs of each array argument, by its name and "load" or "store"."""
    sizes = {}
    for instr in instructions(program.body):
        if instr.op in (ops.LOAD_PACK, ops.STORE_PACK) and instr.buffer in program.arrays:
            key = f"{instr.op.name.removesuffix('_pack')} {instr.buffer.name}"
            sizes[key] = elements_moved(instr, is_flat=True) * instr.buffer.dtype.itemsize
    return sizes


def count(program, op):
    return sum(instr.op is op for instr in instructions(program.body))


def interpreted(rewrite, kernel, grid, *arguments):
    """The arguments as `rewrite(optimised program)` leaves them, if it has no race; and as the kernel itself does."""
    case = LaunchCase(bind(kernel, grid, arguments, None))
    case.run_checker(math.inf)
    program = rewrite(case.specialisation.translation.optimised)
    _, results = case.interpret(lambda _, *launch: RaceChecker(program, *launch))
    return results, case.results
