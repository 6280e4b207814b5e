"""Makes constants of the small strides and loop lengths of a launch.

points[i, k] for k in range(points.shape[1])   ->   points[3 * i + k] for k in range(3)
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.backends.cpu.scheduling.example import Example
from kernelpy.ir import ops
from kernelpy.ir.nodes import For, Instr, Param, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, loops, operands, reachable


def specialise(program: Program, example: Example) -> Program:
    pure = [instr for instr in instructions(program.body) if instr.op.effect is Effect.NONE]
    sources: dict[Value, tuple[Value, ...]] = {instr: instr.args for instr in pure}
    bounds: list[Value] = [bound for loop in loops(program.body) if isinstance(loop, For) for bound in operands(loop)]
    strides = [stride for array in program.arrays for stride in array.strides]
    compared = [
        arg for instr in pure if instr.op is ops.EQ for arg in instr.args
    ]  # as the last length of a vec3's array is
    wanted = (value for value in (*reachable(bounds, sources), *strides, *compared) if isinstance(value, Param))
    return _Specialise(program, {p: n for p in wanted if (n := example.exact(p)) is not None}).run()


class _Specialise(Rewriter):
    def __init__(self, program: Program, numbers: dict[Param, int]) -> None:
        super().__init__(program)
        self.values |= {param: const(param.dtype, n) for param, n in numbers.items()}
        self.arrays = {
            array: replace(
                array, shape=tuple(map(self.value, array.shape)), strides=tuple(map(self.value, array.strides))
            )
            for array in program.arrays
        }

    def run(self) -> Program:
        return replace(super().run(), arrays=tuple(self.arrays.values()))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target in self.arrays:
            return self.b.instruction(instr.op, args, instr.dtype, self.arrays[instr.buffer])
        return super().instr(instr, args)
