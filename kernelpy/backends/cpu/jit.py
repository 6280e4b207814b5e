"""Compiles LLVM IR to machine code and loads it into this process."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from kernelpy.backends.cache import cached
from kernelpy.backends.cpu.machine import Machine

VERSION = f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, llvmlite {llvmlite.__version__}"
_library_numbers = itertools.count()


@cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu=machine.model, features=machine.features, opt=2, jit=True)


@cache
def _linker(machine: Machine) -> Any:
    # ORC raises on a bad object or a missing symbol, where MCJIT would crash.
    return llvm.create_lljit_compiler(_target_machine(machine))


def optimised(text: str, machine: Machine) -> Any:
    target = _target_machine(machine)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False  # the vectors are ours
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return module


def object_code(text: str, machine: Machine) -> bytes:
    return cached(f"{VERSION} {machine}", text, lambda: _target_machine(machine).emit_object(optimised(text, machine)))


def load(text: str, machine: Machine, imports: Mapping[str, int], exports: Sequence[str]) -> Any:
    """A library that maps each export to its address. Its code is freed when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(text, machine)).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(_linker(machine), f"kernel{next(_library_numbers)}")
