"""Answers questions about the elements that tiles touch, with the analyses of kernels that have none.

They are asked of a copy of the program in which each access is a loop over the elements of its tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependences import Dependences
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Space, Value, const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.window import Window
from kernelpy.passes.vjp.fan_in import FanIn


class Footprints:
    def __init__(self, program: Program, assumptions: Assumptions | None) -> None:
        rewriter = _ByElement(program)
        by_element, self._accesses = rewriter.run(), rewriter.accesses
        self._dependences = Dependences(by_element, assumptions)
        self._fan_in = FanIn(by_element, self._dependences)

    def are_private(self, accesses: Sequence[Instr]) -> bool:
        """Whether no element is touched by two threads."""
        return self._dependences.are_private(self._of(accesses))

    def are_accessed_once(self, accesses: Sequence[Instr]) -> bool:
        return self._dependences.are_accessed_once(self._of(accesses))

    def overwrite_nothing(self, writes: Sequence[Instr]) -> bool:
        """Whether no store can follow another write to its element."""
        return self._dependences.are_accessed_once(self._of(writes), ops.ATOMIC_ADD)

    def most_threads(self, accesses: Sequence[Instr]) -> float:
        """The largest grid on which they surely touch each element only a few times."""
        return self._fan_in.most_threads(self._of(accesses))

    def _of(self, accesses: Sequence[Instr]) -> list[Instr]:
        return [self._accesses[access] for access in accesses]


class _ByElement(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.accesses: dict[Instr, Instr] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if isinstance(instr.target, Buffer) and instr.op.effect is not Effect.LOAD:
            with ExitStack() as loops:
                indices = self.indices(instr, args, loops)
                op = ops.STORE if instr.op.effect is Effect.STORE else ops.ATOMIC_ADD
                write = self.b.emit(op, *indices, const(instr.buffer.dtype, 0), target=instr.buffer)
            assert isinstance(write, Instr)
            self.accesses[instr] = write
        return (
            super().instr(instr, args)
            if not isinstance(instr.target, Buffer) or instr.op.effect is Effect.LOAD
            else instr
        )

    def indices(self, access: Instr, args: tuple[Value, ...], loops: ExitStack) -> Sequence[Value]:
        b, dtype = self.b, self.program.grid[0].dtype

        def each(count: int) -> Value:
            return loops.enter_context(b.counting(const(dtype, count), "at")).index if count > 1 else const(dtype, 0)

        if access.op.rule is not Rule.TILE:
            indices = args[: len(access.buffer.shape)]
            if any(index.shape for index in indices):
                for length in access.shape:
                    each(length)
            unknown = Buffer(dtype, "unknown", Space.GLOBAL, (), ())
            return [b.emit(ops.LOAD, target=unknown) if index.shape else index for index in indices]
        return Window.of(b, access, args).indices(*(Index(b, each(length)) for length in access.shape))
