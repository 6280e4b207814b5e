"""Instructions that are calls into `tiles.cuh`."""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Native, Value
from kernelpy.ir.types import DType
from kernelpy.passes.tiles.indices import Index


def step(b: Builder, template: str, *args: Value | Index, buffers: tuple[Buffer, ...] = ()) -> None:
    b.emit(ops.NATIVE_STEP, *(x.value if isinstance(x, Index) else x for x in args), target=Native(template, buffers))


def value_of(b: Builder, dtype: DType, template: str, *args: Value) -> Value:
    return b.emit(ops.NATIVE_VALUE, *args, dtype=dtype, target=Native(template))
