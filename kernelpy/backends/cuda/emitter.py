"""Writes a kernel as CUDA C."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelpy.analysis.effects import buffers, has_effect, memory_bytes, written_arrays
from kernelpy.backends.cuda import instruction_set
from kernelpy.backends.cuda.architectures import HOPPER, Architecture
from kernelpy.backends.cuda.instruction_set import stored_name, type_name
from kernelpy.backends.cuda.pacing import PACED_BYTES, PACED_THREADS, is_paced, unroll_passes
from kernelpy.backends.cuda.prelude import Prelude
from kernelpy.backends.cuda.signed_zeros import keep_signed_zeros
from kernelpy.backends.cuda.tensor_cores.lowering import Lowered, Pipeline, lower_for_tensor_cores
from kernelpy.backends.cuda.tensor_cores.maps import TENSOR_MAP
from kernelpy.backends.cuda.tensor_cores.selection import Obstacles
from kernelpy.backends.device import Translation
from kernelpy.backends.gpu.printer import Printer, Reserved, fill, listed_words
from kernelpy.backends.reports import Site, reported
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Native, Position, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.tables import Lookup
from kernelpy.ir.types import PACK_BYTES, DType, PackType, bool_, f32, f64, i32, i64, pack, u32, u64, void
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Stopping, Target
from kernelpy.passes.tiles.rules import has_tiles

_WARP = 32
_MAX_STATIC_SHARED_BYTES = 40 << 10  # of 48 KiB, leaving room for alignment

TARGET = Target(
    lambda op, operand, result, fast: instruction_set.op_template(op, operand, result, fast) is not None,
    Stopping.THREAD,
    is_gpu=True,
    shuffle_width=_WARP,
    shared_bytes=48 << 10,
    core_shared_bytes=220 << 10,
    mixes_access_widths=True,
)
_CONSTRAINTS = {i32: "r", u32: "r", i64: "l", u64: "l", f32: "f", f64: "d"}  # the kinds of register
_HEADERS = "prelude.cuh", "atomics.cuh"
_PRELUDE = Prelude("constexpr unsigned {} = {};", *map(Path(__file__).with_name, _HEADERS))
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq threadIdx blockIdx blockDim gridDim warpSize assert offsetof linux unix
    va_start va_end va_arg va_copy va_list bool i8 u8 i16 u16 i32 u32 i64 u64 f8e4m3 f8e5m2 f16 bf16 f32 f64
"""


class _Reserved(Reserved):
    def __contains__(self, name: object) -> bool:
        # NVRTC's built-in header has macros of these shapes; a number at the end makes a name safe.
        assert isinstance(name, str)
        may_be_macro = name.startswith(("cuda", "CU", "NV", "NULL")) or (name.isupper() and "_" in name)
        return super().__contains__(name) or (may_be_macro and not re.search(r"(?<!_SM)_\d+$", name))


_RESERVED = _Reserved(_KEYWORDS, instruction_set.WORDS)


@dataclass(frozen=True)
class Printed:
    text: str
    entry: str
    program: Program
    sites: Sequence[Site]


@dataclass(frozen=True)
class CudaSource:
    printed: Printed
    slots: tuple[int, ...]  # of the kernel's parameters, after the `kp_Launch`
    dynamic_shared_bytes: int
    pipeline: Pipeline | None
    obstacles: Obstacles = field(default_factory=dict)


def source(translation: Translation) -> str:
    return emit(translation, HOPPER).printed.text


def options(fast_math: bool) -> tuple[str, ...]:
    """NVRTC's options. Arithmetic keeps subnormals either way."""
    exact, loose = ("false", "true") if fast_math else ("true", "false")
    return "-std=c++17", "-ftz=false", f"-fmad={loose}", f"-prec-div={exact}", f"-prec-sqrt={exact}"


def after_failure(text: str, log: str) -> str | None:
    """The text for a retry. ptxas fails on some kernels that use `setmaxnreg`, though they need few registers."""
    kept = re.sub(r".*setmaxnreg.*\n", "", text)
    return kept if "Register allocation failed" in log and kept != text else None


def emit(translation: Translation, architecture: Architecture) -> CudaSource:
    """Only the text of a kernel on the tensor cores depends on the architecture."""
    program, pipeline, obstacles = Lowered(translation.optimised, None, {})
    if has_tiles(program):
        program, pipeline, obstacles = lower_for_tensor_cores(program, architecture)
    program = unroll_passes(keep_signed_zeros(lower(program, TARGET, translation.library)))
    source = replace(_CudaPrinter(program, pipeline).module(), obstacles=obstacles)
    if architecture.is_hopper and is_paced(program):
        spare = PACED_BYTES - memory_bytes(program.body, Space.SHARED)
        source = replace(source, dynamic_shared_bytes=max(source.dynamic_shared_bytes, spare))
    return source


class _CudaPrinter(Printer):
    FOREVER = "while (true)"

    def __init__(self, program: Program, pipeline: Pipeline | None) -> None:
        super().__init__(program, _RESERVED)
        self.pipeline = pipeline
        self.sites: dict[Site, int] = {}
        self.tables: dict[str, str] = {}

    def module(self) -> CudaSource:
        program = self.program
        parameters = {param.slot: f"{_parameter_type(param.dtype)} {self.name(param)}" for param in self.params}
        parameters |= self.declare_pointers()
        dynamic_bytes = self.declare_arrays()
        self.block(program.body)
        slots = tuple(sorted(parameters))
        pipeline, listed = self.pipeline, ["kp_Launch kp_launch", *map(parameters.__getitem__, slots)]
        # With fewer workgroups on a core, each may take more registers. With 1, a warpgroup can trade them.
        groups = 1 if pipeline else PACED_THREADS // program.hardware_threads if is_paced(program) else 0
        bounds = f"{program.hardware_threads}{f', {groups}' * bool(groups)}"
        size = pipeline.schedule.cluster if pipeline and pipeline.schedule else 1
        cluster = f" __cluster_dims__({size})" * (size > 1)
        flags = [*options(program.fast_math), *([f"-arch={pipeline.architecture.name}"] if pipeline else [])]
        kernel = "\n".join(
            [
                f"// Compile with {' '.join(flags)}",
                *self.tables.values(),
                f'extern "C" __global__ void __launch_bounds__({bounds}){cluster} {self.entry}(',
                ",\n".join(f"    {text}" for text in listed),
                ") {",
                *self.lines,
                "}\n",
            ]
        )
        printed = Printed(f"{_PRELUDE.needed_by(kernel)}\n\n{kernel}", self.entry, program, list(self.sites))
        return CudaSource(printed, slots, dynamic_bytes, pipeline)

    def declare_pointers(self) -> dict[int, str]:
        """The parameter of each global array, by slot. It is `__restrict__` wherever that is sound.

        NVRTC turns `c ? x[i] : y[j]` into one load through a choice of pointers. If either is `__restrict__` and never
        written, it makes that load non-coherent (ld.global.nc), which may then move past a store to the other. So a
        kernel that loads from an array that it writes must have no such pointer.
        """
        body, parameters = self.program.body, {}
        written = written_arrays(body)
        loads_written = any(array in written for array in buffers(body, Space.GLOBAL, Effect.LOAD))
        # `__restrict__` would also let an access to a written array move across a barrier or an atomic.
        cooperates = has_effect(body, Effect.COLLECTIVE, Effect.ATOMIC)
        for array in buffers(body, Space.GLOBAL):
            is_restrict = not (cooperates if array in written else loads_written)
            type = f"{'const ' * (array not in written)}{stored_name(array.dtype)}*{' __restrict__' * is_restrict}"
            parameters[array.slot] = f"{type} {self.name(array)}"
            if is_restrict and loads_written:
                self.line(f"kp_escape({self.name(array)});")
        return parameters

    def declare_arrays(self) -> int:
        """Declares the shared and local arrays, and returns the dynamic shared memory that they need."""
        body, offset = self.program.body, 0
        is_dynamic = memory_bytes(body, Space.SHARED) > _MAX_STATIC_SHARED_BYTES
        if is_dynamic:
            self.line(f"extern __shared__ __align__({PACK_BYTES}) u8 kp_shared[];")
        for array in buffers(body, Space.SHARED) + buffers(body, Space.LOCAL):
            type, name, is_shared = stored_name(array.dtype), self.name(array), array.space is Space.SHARED
            if is_shared and is_dynamic:
                self.line(f"{type}* const {name} = ({type}*)(kp_shared + {offset});")
                offset += math.ceil(array.size * array.dtype.itemsize / PACK_BYTES) * PACK_BYTES
            else:
                self.line(f"{f'__shared__ __align__({PACK_BYTES}) ' * is_shared}{type} {name}[{array.size}];")
        return offset

    def value(self, value: Value) -> str:
        if isinstance(value, Position):
            builtin = "threadIdx.x" if value.id is Id.LOCAL else "blockIdx.x"
            return builtin if value.dtype is u32 else f"{value.dtype}({builtin})"
        return super().value(value)

    def constant(self, value: Const) -> str:
        return instruction_set.constant(value)

    def declaration(self, name: str, dtype: DType, *, mutable: bool) -> str:
        return f"{'const ' * (not mutable)}{type_name(dtype)} {name}"

    def instr(self, instr: Instr) -> None:
        if instr.op is ops.EXIT:
            self.line("return;")
        elif instr.op is ops.CHECK:
            self.line(f"if ({fill('!{0}', self.value(instr.args[0]))}) {{ {self.report(instr)}; return; }}")
        elif isinstance(instr.target, Native):
            self.assembly(instr, instr.target)
        elif instr.op is ops.REPORT:
            self.line(f"{self.report(instr)};")
        else:
            super().instr(instr)

    def assembly(self, instr: Instr, native: Native) -> None:
        name, dtype, count = self.name(instr), instr.dtype, len(instr.args) - native.updates
        inputs = [self.assembly_operand(arg) for arg in instr.args[:count]]
        inputs += [
            f'"r"((u32)__cvta_generic_to_shared({self.name(x)}))' if x.space is Space.SHARED else f'"l"({self.name(x)})'
            for x in native.buffers
        ]
        outputs = []
        if isinstance(dtype, PackType):
            first = f" = {{{', '.join(map(self.value, instr.args[count:]))}}}" * bool(native.updates)
            self.line(f"struct {{ {type_name(dtype.element)} at[{dtype.count}]; }} {name}{first};")
            constraint = "=+"[bool(native.updates)] + _CONSTRAINTS[dtype.element]
            outputs = [f'"{constraint}"({name}.at[{k}])' for k in range(dtype.count)]
        elif dtype is not void:
            self.line(f"{type_name(dtype)} {name};")
            outputs = [f'"={_CONSTRAINTS[dtype]}"({name})']
        parts = f'"{native.template}" : {", ".join(outputs)} : {", ".join(inputs)}'
        self.line(f"asm({parts});" if instr.op is ops.ASM else f'asm volatile({parts} : "memory");')

    def assembly_operand(self, value: Value) -> str:
        if value.dtype is TENSOR_MAP:
            return f'"l"(&{self.name(value)})'
        return f'"{_CONSTRAINTS[value.dtype]}"({self.value(value)})'

    def report(self, instr: Instr) -> str:
        site = Site.of(self.program.name, instr)
        number, values = self.sites.setdefault(site, len(self.sites)), map(self.value, reported(instr))
        return f"{'kp_fault' if site.message.error else 'kp_print'}({', '.join(['kp_launch', str(number), *values])})"

    def look_up(self, op: Lookup, index: str) -> str:
        """It is not `__constant__`, which would serve a warp one address at a time."""
        self.tables[op.name] = f"static __device__ const u32 kp_{op.name}[] = {{{listed_words(op)}}};"
        return f"kp_{op.name}[min(u32({index}), {op.last}u)]"

    def operation(self, instr: Instr, args: list[str]) -> str:
        if isinstance(instr.op, Lookup):
            return self.look_up(instr.op, *args)
        op, dtype = instr.op, instr.dtype
        if isinstance(instr.target, Buffer):
            return self.access(instr, f"{self.name(instr.target)}[{args[0]}]", args[1:])
        if op is ops.UNPACK:
            return _loaded(("kp_byte({}, {})" if dtype.itemsize == 1 else "{}.at[{}]").format(*args), dtype)
        if op in (ops.BARRIER, ops.SHARED_BARRIER):
            return "__syncthreads()"
        if op is ops.FAULTED:
            return "kp_faulted(kp_launch)"
        if op is ops.SUBGROUP_SHUFFLE:
            return f"{dtype}(__shfl_sync(~0u, {args[0]}, {args[1]}))"
        if op is ops.SUBGROUP_BALLOT:
            return f"__ballot_sync(~0u, {args[0]})"
        unfused = self.program.fast_math and not instr.fast
        template = instruction_set.op_template(op, instr.args[-1].dtype, dtype, instr.fast, unfused=unfused)
        assert template is not None
        return fill(template, *args)

    def access(self, instr: Instr, element: str, values: list[str]) -> str:
        op, dtype = instr.op, instr.buffer.dtype
        if op is ops.LOAD:
            return _loaded(element, dtype)
        if op is ops.STORE:
            return f"{element} = {values[0]}"
        if op is ops.LOAD_PACK:
            return f"*(const {type_name(instr.dtype)}*)&{element}"
        if op is ops.STORE_PACK:
            return f"*({type_name(pack(dtype, len(values)))}*)&{element} = {{{', '.join(values)}}}"
        return fill(instruction_set.atomic(op, dtype), f"&{element}", *values)


def _parameter_type(dtype: DType) -> str:
    return "const __grid_constant__ kp_TensorMap" if dtype is TENSOR_MAP else type_name(dtype)


def _loaded(element: str, dtype: DType) -> str:
    return f"{element} != 0" if dtype is bool_ else element
