"""Hopper's product, in which the four warps of a warpgroup read their factors straight from shared memory."""

from __future__ import annotations

from kernelpy.backends.cuda.tensor_cores import ptx, turns
from kernelpy.backends.cuda.tensor_cores.instructions import PTX_TYPES
from kernelpy.backends.cuda.tensor_cores.operands import Product, SharedFactor
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP_ROWS, interleaved, separated
from kernelpy.backends.cuda.tensor_cores.stages import panel_bytes
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Value, const
from kernelpy.ir.types import u32, u64
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment, flat

_SWIZZLES = {128: 1, 64: 2, 32: 3}  # their codes, by the bytes in a panel's row
_ADDRESS_MASK = (1 << 18) - 1


def start(b: Builder, product: Product, totals: Fragment | None, warpgroup: Index) -> Fragment:
    """Starts the product as one group. Without `totals`, it adds to nothing."""
    instruction, a, count = product.instruction, product.a, len(product.columns) // 2
    # An empty statement makes the compiler finish writing the registers before the fence.
    if not isinstance(a, SharedFactor):
        a = [ptx.update(b, [ptx.reinterpreted(b, word, u32) for word in row], "") for row in a]
    blocks = [
        ptx.update(b, interleaved(totals[2 * block : 2 * block + 2], 2), "")
        if totals
        else ptx.produce(b, instruction.total, count, "")
        for block in range(product.blocks)
    ]
    if product.takes_turn:
        turns.take(warpgroup)
    ptx.run(b, "wgmma.fence.sync.aligned;")
    for block in range(product.blocks):
        for step in product.steps[:: instruction.depth]:
            if isinstance(a, SharedFactor):  # a warpgroup that has only padding repeats the last rows
                top = (warpgroup * WARPGROUP_ROWS + block * product.period).min(a.places - WARPGROUP_ROWS)
                left = [_descriptor(a, top, step)]
            else:
                left = interleaved([row[2 * step // instruction.depth :][:2] for row in a[2 * block :][:2]], 1)
            right = _descriptor(product.b, Index(b, const(u32, product.columns.start)), step)
            text = _text(product, count, adds=totals is not None or step != product.steps.start)
            blocks[block] = ptx.update(b, blocks[block], text, *left, right)
    ptx.run(b, "wgmma.commit_group.sync.aligned;")
    return flat([separated(registers, 2, 2) for registers in blocks])


def wait(b: Builder, totals: Fragment, running: int) -> Fragment:
    """An empty statement keeps every use of the totals after the wait."""
    ptx.run(b, f"wgmma.wait_group.sync.aligned {running};")
    return [ptx.update(b, row, "") for row in totals]


def _text(product: Product, count: int, *, adds: bool) -> str:
    instruction, a = product.instruction, product.a
    shared = [factor for factor in (a, product.b) if isinstance(factor, SharedFactor)]
    factors = [f"%{count}", f"%{count + 1}"] if len(shared) == 2 else [ptx.vector(count, 4), f"%{count + 4}"]
    signs = ["1", "1"] * instruction.total.is_float
    transposes = [f"{not factor.runs_along_depth:d}" for factor in shared if instruction.a.is_half]
    types = f"{'f32' if instruction.total.is_float else 's32'}.{PTX_TYPES[instruction.a]}.{PTX_TYPES[instruction.b]}"
    name = f"wgmma.mma_async.sync.aligned.m64n{len(product.columns)}k{instruction.depth}.{types}"
    return f"{name} {', '.join([ptx.vector(0, count), *factors, f'{adds:d}', *signs, *transposes])};"


def _descriptor(factor: SharedFactor, place: Index, step: int) -> Value:
    """Its fields, in units of 16 bytes, are the start, the way to the next panel, and that to the next eight rows."""
    b, stage = place.b, factor.stage
    width, origin = panel_bytes(stage.layout), stage._replace(start=place * 0)
    to_panel = 1 if factor.runs_along_depth else stage.layout.shape[0] * width // 16
    # Each step then costs one addition.
    first = ((stage.start & _ADDRESS_MASK) + origin.unswizzled(*factor._replace(start=0).at(place, place * 0))) // 16
    zero = Index(b, const(u32, 0))
    along = stage._replace(start=zero).unswizzled(*factor.at(zero, zero + step)) // 16
    low = b.cast((first + (along + (to_panel << 16))).value, u64)
    return b.emit(ops.OR, low, 8 * width // 16 << 32 | _SWIZZLES[width] << 62)
