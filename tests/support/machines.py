"""Processors to compile for, whichever this one is."""

from kernelpy.backends.cpu.exclusion import Updater
from kernelpy.backends.cpu.explaining import explain
from kernelpy.backends.cpu.kernel import CpuKernel
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.scheduling.choice import best_schedules

SSE2 = Machine("x86_64-unknown-linux-gnu", "x86-64")
AVX2 = Machine("x86_64-pc-windows-msvc", "x86-64-v3", "+avx2,+f16c,+fma")
AVX512 = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+f16c,+fma,+avx512f,+avx512bw")
ARM_LINUX = Machine("aarch64-unknown-linux-gnu", "generic")
ARM_MAC = Machine("arm64-apple-darwin", "apple-m1")


def _launch(kernel, grid, arguments, machine, workers):
    lengths, read = kernel._read_arguments(grid, kernel._workgroup, arguments, in_host_memory=True)
    specialisation = kernel._specialise(read)
    built = CpuKernel(specialisation.translation, machine, None, workers)
    if built.has_atomics:
        built = Updater(built).kernel_for(specialisation._storages(each.array for each in read.arrays))
    return built, specialisation.translation, specialisation._block(lengths, read, {}), lengths


def explained(kernel, grid, *arguments, machine=AVX512, workers=16):
    """What `kernel.explain` says on that processor."""
    return explain(*_launch(kernel, grid, arguments, machine, workers)).text("")


def candidates(kernel, grid, *arguments, machine=AVX512, workers=16):
    """The schedules that launches like this one would be timed with."""
    built, _, block, _ = _launch(kernel, grid, arguments, machine, workers)
    return best_schedules(built.program, built._example(block), machine, workers)
