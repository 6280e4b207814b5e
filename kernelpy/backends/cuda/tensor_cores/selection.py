"""Picks an instruction for each product, and gives the product factors that it takes.

tile_dot a, b   ->   tile_dot mma.sync.m16k16.f16.f16, cast(a), cast(b)      unless fast maths allows those for fp8
tile_dot a, b   ->   for k in ...: total = tile_dot a[:, k], b[k], total     for loads that would fill shared memory
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelpy.backends.cuda.tensor_cores.instructions import depth_unit
from kernelpy.backends.cuda.tensor_cores.registers import WARP_ROWS, WARPGROUP_ROWS, registers_for, warpgroups_for
from kernelpy.backends.cuda.tensor_cores.warps import needs_checks_to_end
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, MatrixInstruction, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Access, Dot, MaskedGather
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f16, f32
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.products import factor_loads, held_tiles
from kernelpy.passes.tiles.window import Window

Obstacles = dict[Instr, str]  # why each product misses the tensor cores

_MAX_TOTAL_REGISTERS = {1: 128, 2: 128, 3: 96}  # by the warpgroups, which share the registers of a multiprocessor
_MAX_TILE_REGISTERS = 512  # a tile that is computed and used one element at a time may need more than there are
_SPLIT_ROW_BYTES = 128
_NARROW = 32  # columns


def find_instruction(dot: Dot, table: Sequence[MatrixInstruction]) -> MatrixInstruction | None:
    """The best for its types, or for a type that holds them exactly."""
    if dot.a.dtype is f32 and not dot.is_tf32:
        return None
    types = [(dot.a.dtype, dot.b.dtype), *[(f16, f16)] * (dot.a.dtype.is_float and dot.a.dtype.bits == 8)]
    rows = [row for pair in types for row in table if (row.a, row.b) == pair]
    # Threads would wait for each narrow wgmma before they computed the next factor.
    is_narrow = dot.columns <= _NARROW and dot.a.dtype.is_half and not _is_loaded(dot.a)
    return next((row for row in rows if not (is_narrow and row.is_asynchronous)), None)


def _is_loaded(factor: Value) -> bool:
    return (isinstance(factor, Instr) and factor.op.effect is Effect.LOAD) or MaskedGather.of(factor) is not None


def choose(program: Program, table: Sequence[MatrixInstruction]) -> tuple[dict[Instr, MatrixInstruction], Obstacles]:
    products = {instr: Dot.of(instr.args) for instr in instructions(program.body) if instr.op is ops.TILE_DOT}
    warpgroups = warpgroups_for(max((dot.rows for dot in products.values()), default=1))
    largest = max(
        (registers_for(x.shape, x.dtype, warpgroups) for x in held_tiles(program) if x not in products), default=0
    )
    must_stop = needs_checks_to_end(program)
    chosen, obstacles = {}, {}
    for product, dot in products.items():
        padded = round_up(dot.rows, warpgroups * WARPGROUP_ROWS), round_up(dot.columns, WARP_ROWS)
        registers, most = registers_for(padded, product.dtype, warpgroups), _MAX_TOTAL_REGISTERS[warpgroups]
        if (instruction := find_instruction(dot, table)) is None:
            types = " and ".join(map(str, dict.fromkeys(factor.dtype for factor in dot.factors)))
            obstacles[product] = f"they do not multiply {types}" + ", unless tf32=True" * (dot.a.dtype is f32)
        elif must_stop:
            obstacles[product] = "a failed check of a tile may be all that ends a while loop"
        elif 1 in (dot.rows, dot.columns, dot.k):
            obstacles[product] = "a factor is a single row or column"
        elif registers > most:
            obstacles[product] = f"its result would take {registers} registers, and the limit is {most}"
        elif largest > _MAX_TILE_REGISTERS:
            obstacles[product] = f"another tile would take {largest} registers, and the limit is {_MAX_TILE_REGISTERS}"
        else:
            chosen[product] = instruction
    return chosen, obstacles


def select_instructions(program: Program, chosen: Mapping[Instr, MatrixInstruction], shared_bytes: int) -> Program:
    return remove_dead_code(_Select(program, chosen, shared_bytes).run())


class _Select(Rewriter):
    def __init__(self, program: Program, chosen: Mapping[Instr, MatrixInstruction], shared_bytes: int) -> None:
        super().__init__(program)
        self.chosen, self.shared_bytes = chosen, shared_bytes
        self.loads = factor_loads(program)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if (instruction := self.chosen.get(instr)) is None:
            return super().instr(instr, args)
        dot, size = Dot.of(args), instruction.a.itemsize
        is_too_deep = 2 * (dot.rows + dot.columns) * dot.k * size > self.shared_bytes  # for two stages
        steps = [n for n in range(0, _SPLIT_ROW_BYTES // size + 1, depth_unit(instruction.a)) if n and dot.k % n == 0]
        if is_too_deep and steps and self.loads.issuperset(Dot.of(instr.args).factors):
            return self.in_steps(dot, instruction, steps[-1])
        return self.product(dot, instruction)

    def product(self, dot: Dot, instruction: MatrixInstruction) -> Value:
        dot = replace(dot, a=self.b.cast(dot.a, instruction.a), b=self.b.cast(dot.b, instruction.b))
        return self.b.instruction(ops.TILE_DOT, dot.args(), instruction.total, instruction)

    def in_steps(self, dot: Dot, instruction: MatrixInstruction, step: int) -> Value:
        b, (left, right) = self.b, dot.factors
        assert isinstance(left, Instr) and isinstance(right, Instr)
        depth = Window.of(b, left, left.args).reach(1).max(Window.of(b, right, right.args).reach(0))
        total = b.declare("total", dot.addend, dot.shape)
        with b.counting(depth.ceil_div(step).value, "step") as loop:
            start = Index(b, loop.index) * step
            zero = start * 0
            parts = self.part(left, zero, start, (dot.rows, step)), self.part(right, start, zero, (step, dot.columns))
            b.write(
                total, self.product(replace(dot, k=step, a=parts[0], b=parts[1], addend=b.read(total)), instruction)
            )
        return b.read(total)

    def part(self, load: Instr, row: Index, column: Index, shape: tuple[int, int]) -> Value:
        sides = Window.of(self.b, load, load.args).part(row, column, shape).sides
        access = replace(Access.of(load.args), rows=shape[0], columns=shape[1], sides=sides)
        return self.b.instruction(ops.TILE_LOAD, access.args(), load.dtype, load.buffer)
