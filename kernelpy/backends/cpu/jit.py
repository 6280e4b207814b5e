"""Compiles LLVM IR to machine code and loads it into this process, and gives all the memory back afterwards."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from kernelpy.backends.cache import cached, seems_cached
from kernelpy.backends.cpu.machine import Machine

VERSION = f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, llvmlite {llvmlite.__version__}"
SLP = "!kernelpy.slp = !{}"  # a module with this line asks for LLVM's vectoriser of straight-line code
AS_WRITTEN = "!kernelpy.as_written = !{}"  # and one with this line would gain nothing from being optimised
_LIBRARIES_PER_LINKER = 32  # a linker keeps a record of every library that it has ever loaded

_library_numbers = itertools.count()
_loaded: dict[int, tuple[Any, Any]] = {}  # each library's code and linker, which must be freed in that order
_dropped: list[int] = []


class Library(dict[str, int]):
    """Maps each export to its address, which is valid for as long as this object lives."""


@cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu=machine.model, features=machine.features, opt=2, jit=True)


@lru_cache(maxsize=1)
def _linker(machine: Machine, generation: int) -> Any:
    # ORC raises on a bad object or a missing symbol, where MCJIT would crash.
    return llvm.create_lljit_compiler(_target_machine(machine))


@contextmanager
def optimised(text: str, machine: Machine) -> Iterator[Any]:
    """The module, in a context of its own, since a context never frees a constant or a type."""
    target = _target_machine(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        _run_passes(module, target, 0 if AS_WRITTEN in text else 2, has_slp=SLP in text)
        yield module


def _run_passes(module: Any, target: Any, level: int, *, has_slp: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.loop_interleaving = False  # the vectors are ours
    options.slp_vectorization = has_slp
    with llvm.create_pass_builder(target, options) as builder:
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        NewPassManager._dispose(passes)  # `close` would leak it: it finds an empty method of this name first
        passes.detach()


def object_code(text: str, machine: Machine) -> bytes:
    def build() -> bytes:
        with optimised(text, machine) as module:
            return bytes(_target_machine(machine).emit_object(module))

    return cached(f"{VERSION} {machine}", text, build)


def is_cheap(text: str, machine: Machine) -> bool:
    """Whether `object_code` will only read it from disk."""
    return seems_cached(f"{VERSION} {machine}", text)


def assembly(text: str, machine: Machine) -> str:
    """With LLVM's comments, which mark each spill."""
    _target_machine(machine).set_asm_verbosity(True)
    with optimised(text, machine) as module:
        return str(_target_machine(machine).emit_assembly(module))


def of_cpython(names: Iterable[str]) -> dict[str, int]:
    """Imports for `load`. Not every platform lets a linker find the interpreter's functions by itself."""
    return {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in names}


def load(
    code: str | bytes,
    machine: Machine,
    imports: Mapping[str, int],
    exports: Sequence[str],
    *,
    is_permanent: bool = False,
) -> Library:
    """Takes IR or its object code. A permanent library is never unloaded, so threads may keep bare addresses in it."""
    _unload_dropped()
    image = object_code(code, machine) if isinstance(code, str) else code
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    number = next(_library_numbers)
    linker = _linker(machine, number // _LIBRARIES_PER_LINKER)
    linked = builder.link(linker, f"kernel{number}")
    library = Library({name: linked[name] for name in exports})
    _loaded[number] = linked, linker
    if not is_permanent:
        weakref.finalize(library, _dropped.append, number)
    return library


def _unload_dropped() -> None:
    """The garbage collector does not do this, because it runs in any thread, even while another forks."""
    while _dropped:
        number = _dropped.pop()
        _loaded[number][0].close()
        del _loaded[number]
