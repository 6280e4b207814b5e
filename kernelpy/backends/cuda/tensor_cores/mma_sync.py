"""The product of one warp, which loads its factors into registers a few steps of the depth at a time.

For each of its places, a thread then has two words. For TF32 and f64 the instruction gives lane t of a four the steps
t and t + 4. Any order will do if both factors have it, so the lane takes 2t and 2t + 1, as it does in every tile.
"""

from __future__ import annotations

import itertools

from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.instructions import PTX_TYPES, depth_unit
from kernelpy.backends.cuda.tensor_cores.operands import Product, SharedFactor
from kernelpy.backends.cuda.tensor_cores.registers import WARP, WARP_ROWS, interleaved, separated
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import MatrixInstruction, Value
from kernelpy.ir.types import f32, f64, i32, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment

_TOTAL_TYPES = {f32: "f32", f64: "f64", i32: "s32"}


def multiply(b: Builder, product: Product, totals: Fragment, thread: Index, capability: int) -> Fragment:
    instruction, a, totals = product.instruction, product.a, [list(row) for row in totals]
    unit, lane = depth_unit(instruction.a), thread % WARP

    def rounded(words: Fragment) -> Fragment:
        return [[_tf32(b, word, capability) for word in row] for row in words] if instruction.a is f32 else words

    for step in product.steps[::unit]:
        if isinstance(a, SharedFactor):  # a warp that has only padding repeats the last rows
            tops = (thread // WARP * WARP_ROWS + block * product.period for block in range(product.blocks))
            left = [row for top in tops for row in _load(a, top.min(a.places - WARP_ROWS), step, lane, is_left=True)]
        else:
            left = [row[2 * step // unit :][:2] for row in a]
        left = rounded(left)
        for number, column in enumerate(product.columns[::WARP_ROWS]):
            for half, right in enumerate(rounded(_load(product.b, lane * 0 + column, step, lane, is_left=False))):
                if column + 8 * half < product.width:
                    _add(b, instruction, left, right, totals, 4 * number + 2 * half)
    return totals


def _add(
    b: Builder, instruction: MatrixInstruction, left: Fragment, right: list[Value], totals: Fragment, at: int
) -> None:
    """Adds to two columns of each of the thread's rows."""
    rows, words = instruction.rows // 8, 2 * instruction.depth // depth_unit(instruction.a)
    total, count = _TOTAL_TYPES[instruction.total], 2 * rows
    types = f"{total}.{PTX_TYPES[instruction.a]}.{PTX_TYPES[instruction.b]}.{total}"
    a, sums = ptx.vector(count, rows * words), ptx.vector(0, count)
    name = f"mma.sync.aligned.m{instruction.rows}n8k{instruction.depth}.row.col.{types}"
    text = f"{name} {sums}, {a}, {ptx.vector(count + rows * words, words)}, {sums};"
    for word, top in itertools.product(range(0, 2, words), range(0, len(left), rows)):
        factors = *interleaved([row[word : word + words] for row in left[top : top + rows]], 1), *right[word:][:words]
        old = [element for row in totals[top : top + rows] for element in row[at : at + 2]]
        for row, pair in zip(totals[top:], separated(ptx.update(b, old, text, *factors), rows, 2), strict=False):
            row[at : at + 2] = pair


def _load(factor: SharedFactor, place: Index, step: int, lane: Index, *, is_left: bool) -> Fragment:
    """The words of this thread's two places among sixteen."""
    stage, dtype = factor.stage, factor.stage.layout.dtype
    if dtype.itemsize >= 4:
        places, own = [place + lane // 4 + k for k in (0, 8)], lane % 4 * 2 + step
        if factor.runs_along_depth:
            return [stage.load(each, own, 2) for each in places]
        return [[stage.load(own + k, each, 1)[0] for k in (0, 1)] for each in places]
    # Each eight lanes name the rows of one block. The blocks come in the order in which the instruction takes them.
    lower, later = (lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2)
    row, column = factor.at(place + lower * 8, later * (depth_unit(dtype) // 2) + step)
    name = f"ldmatrix.sync.aligned.m8n8.x4{'' if factor.runs_along_depth else '.trans'}.shared.b16"
    words = ptx.produce(lane.b, u32, 4, f"{name} {ptx.vector(0, 4)}, [%4];", stage.address(row + lane % 8, column))
    return separated(words, 2, 1 if is_left else 2)


def _tf32(b: Builder, number: Value, capability: int) -> Value:
    """Rounded to nearest even. The instruction would cut the low bits off, which makes every product too small."""
    if capability >= 90:
        return ptx.compute(b, u32, "cvt.rn.tf32.f32 %0, %1;", number)
    bits = Index(b, b.emit(ops.BITCAST, number, dtype=u32))
    with b.fast_math(False):
        return b.emit(ops.SELECT, b.emit(ops.ISNAN, number), 0x7FFFFFFF, (bits + (bits // 0x2000 & 1) + 0xFFF).value)
