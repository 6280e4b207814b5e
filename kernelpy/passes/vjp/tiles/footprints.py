"""Answers questions about the elements that tiles touch, with the analyses of kernels that have none.

They are asked of a copy of the program in which each access is a loop over the elements of its tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependences import Dependences
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, For, Id, Instr, Loop, Param, Program, Space, Value, const, is_const
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import void
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.window import Window
from kernelpy.passes.vjp.fan_in import FanIn, most_iterations
from kernelpy.passes.vjp.plan import Plan, Stage

_FEW = 1024  # iterations
_SPARE = 8  # a thread may have several tiles


class Sharing(NamedTuple):
    """How often some accesses touch one element."""

    is_once: bool
    is_private: bool  # to one thread
    most_threads: float  # of the forward kernel, with which it is surely only a few times


ONCE = Sharing(True, True, math.inf)


class Footprints:
    def __init__(self, stage: Stage, plan: Plan, assumptions: Assumptions) -> None:
        program, rewriter = stage.program, _ByElement(stage.program)
        # A position times a tile's length must be seen not to wrap.
        b, longest = rewriter.b, max((n for instr in instructions(program.body) for n in instr.shape), default=1)
        limit = program.grid[0].dtype.max // (_SPARE * longest)
        axes = zip(program.positions(Id.GLOBAL), stage.grid, strict=True)
        with b.provided([b.emit(ops.LT, at, limit) for at, n in axes if assumptions.happens_to_be_at_most(n, limit)]):
            rewriter.block(program.body)
        by_element, self._accesses = replace(program, body=b.block), rewriter.accesses
        self._grid, self._plan, self._assumptions = stage.grid, plan, assumptions
        self._is_on_forward_grid = program.grid == plan.forward.grid
        # Only the forward kernel's grid is among the integers of a launch.
        self._dependences = Dependences(by_element, assumptions if self._is_on_forward_grid else None)
        self._fan_in = FanIn(by_element, self._dependences, rewriter.over_tiles, self.iterations)

    def overwrite_nothing(self, writes: Sequence[Instr]) -> bool:
        """Whether no store can follow another write to its element."""
        return self._dependences.are_accessed_once(self._of(writes), ops.ATOMIC_ADD)

    def sharing(self, accesses: Sequence[Instr]) -> Sharing:
        if self._dependences.are_accessed_once(by_element := self._of(accesses)):
            return ONCE
        most = self._fan_in.most_threads(by_element)
        if not self._is_on_forward_grid and most < math.inf:
            # After an interchange, the threads along the last axis own different tiles.
            others = symbolic.product(self._grid[:-1])
            most = math.inf if self._assumptions.happens_to_be_at_most(others, int(most)) else 0
        return Sharing(False, self._dependences.are_private(by_element), most)

    def iterations(self, loop: For | Loop) -> float:
        """A loop along an array has a bound that a launch can test."""
        if not self._is_on_forward_grid:  # an owner's loop over runs, which only adds up one sum in parts
            return 1
        if isinstance(loop, For) and is_const(loop.start, 0) and isinstance(loop.step, Const) and loop.step.value > 0:
            is_length = isinstance(loop.stop, Param) and loop.stop.is_size and loop.stop.slot < self._plan.forward.slots
            if is_length and self._assumptions.happens_to_be_at_most(
                self._plan.length(loop.stop), _FEW * loop.step.value
            ):
                return _FEW
        return most_iterations(loop)

    def _of(self, accesses: Sequence[Instr]) -> list[Instr]:
        return [self._accesses[access] for access in accesses]


class _ByElement(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.accesses: dict[Instr, Instr] = {}
        self.copies: dict[Buffer, Buffer] = {}
        self.over_tiles: set[For] = set()

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if isinstance(instr.target, Buffer):
            with ExitStack() as loops:
                op = ops.STORE if instr.op.effect is Effect.STORE else ops.ATOMIC_ADD
                indices = self.indices(instr, args, loops)
                # To a copy, so that an array that is only read is still seen to be constant.
                stand_in = Instr(
                    void,
                    op,
                    (*indices, const(instr.buffer.dtype, 0)),
                    self.copies.setdefault(instr.buffer, replace(instr.buffer)),
                )
                self.accesses[instr] = self.b.add(stand_in)
        has_value = not isinstance(instr.target, Buffer) or instr.op.effect is Effect.LOAD
        return super().instr(instr, args) if has_value else instr

    def indices(self, access: Instr, args: tuple[Value, ...], loops: ExitStack) -> Sequence[Value]:
        b, dtype = self.b, self.program.grid[0].dtype

        def each(count: int) -> Value:
            if count == 1:
                return const(dtype, 0)
            loop = loops.enter_context(b.counting(const(dtype, count), "at"))
            if access.op.rule is Rule.TILE:
                self.over_tiles.add(loop)
            return loop.index

        if access.op.rule is not Rule.TILE:
            indices = args[: len(access.buffer.shape)]
            if any(index.shape for index in indices):
                for length in access.shape:
                    each(length)
            unknown = Buffer(dtype, "unknown", Space.GLOBAL, (), ())
            return [b.emit(ops.LOAD, target=unknown) if index.shape else index for index in indices]
        return Window.of(b, access, args).indices(*(Index(b, each(length)) for length in access.shape))
