"""A shader: a program in the part of the IR that a shading language has, and the resources that it uses.

- Values are bools, numbers of 32 or 64 bits, and packs of those numbers. Positions are u32.
- A cast changes the width of an integer or its sign, not both. A shift count or a lane is a u32 within range.
- An element of an array is a number or a pack. An access takes a u32 index, and a second to reach into a pack.
- There are no checks, reports, fences or exits, and every constant is finite.

Binding 0 is a uniform: a header of `HEADER`, then the argument block. Binding 1 is the log, if the
kernel reports anything. The arrays that it uses follow, each with one binding or with several windows.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelpy.analysis.effects import params_used
from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.reports import Site
from kernelpy.ir.nodes import Block, Buffer, Param, Program, Space, Value
from kernelpy.ir.ops import ADD, MUL, SUB, Effect, Op, Rule
from kernelpy.ir.types import u32

HEADER = struct.Struct("<II8x")  # the kernel's number, the launch's serial number, and a zero
KERNEL, SERIAL, ZERO = HEADER_FIELDS = [Param(u32, -1, name=name) for name in ("kernel", "serial", "zero")]
LOG = Buffer(u32, "log", Space.GLOBAL, (), ())
LOG_BINDING, FIRST_ARRAY_BINDING = 1, 2

CALL = Op("call", Rule.VOID, effect=Effect.REPORT)  # of the routine that its `Native` names
COMPOSE = Op("compose", Rule.CONVERT)  # a pack of its operands
# Between a word that holds two f16 and a pack of two f32. Only for a dialect that `converts_f16`.
WIDEN_HALVES = Op("widen_halves", Rule.CONVERT)
NARROW_HALVES = Op("narrow_halves", Rule.CONVERT)
# On two f32 that hold values of f16, rounded to f16. Only for a dialect that `computes_f16`.
HALF_OPS = {op: Op(f"half_{op}", Rule.SAME) for op in (ADD, SUB, MUL)}
# (index, expected, new). WGSL's compare-and-exchange may fail spuriously. The other two read its outcome.
TRY_EXCHANGE = Op("try_exchange", Rule.READ, effect=Effect.ATOMIC)
FOUND = Op("found", Rule.SAME)
EXCHANGED = Op("exchanged", Rule.TEST)


@dataclass(frozen=True)
class Dialect:
    """What an adapter adds to standard WebGPU, or takes from it."""

    has_float_atomics: bool = False
    is_lavapipe: bool = False  # old versions of it cut long loops short
    shuffle_width: int = 1  # the size of its subgroups, if that is certain
    shared_bytes: int = 16 << 10
    proves_uniformity: bool = True  # whether its compiler refuses a barrier that some threads might skip
    has_int64: bool = False
    converts_f16: bool = False  # exactly. WGSL lets it flush subnormals, round either way, and lose infinities.
    computes_f16: bool = False  # it also has WGSL's `f16`, which is as exact


class Binding(NamedTuple):
    array: Buffer  # the kernel's argument
    is_writable: bool
    words: Buffer  # what the shader accesses in its place


class Routine(NamedTuple):
    parameters: Sequence[Value]
    program: Program


@dataclass(frozen=True)
class Shader:
    program: Program  # as `passes.lower` left it
    main: Program
    routines: Sequence[Routine]
    bindings: Sequence[Binding]
    atomic_arrays: Container[Buffer]  # whose loads and stores are atomic too
    sites: Sequence[Site]
    has_log: bool
    shared_bytes: int
    has_split_int64: bool  # whether `main` holds each 64-bit integer of `program` in two words


class Module(NamedTuple):
    """What wgpu compiles."""

    code: str | bytes
    entry: str


def arguments_read(block: Block) -> list[Param]:
    """In the order in which they lie in the uniform."""
    return sorted(params_used(block), key=offset_of)


def offset_of(argument: Param) -> int:
    return 4 * HEADER_FIELDS.index(argument) if argument.slot < 0 else HEADER.size + SLOT_BYTES * argument.slot
