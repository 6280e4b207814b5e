"""Makes plain sums of those that a running maximum rescales, as in an online softmax.

    for ...: new = max(top, s); total = total * exp(top - new) + exp(s - new); top = new

The loop first runs as written, with no gradient. A copy then uses the final maximum throughout, so that it is
`total += exp(s - top)`. The results have the values of the first, and the gradients of the second.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from kernelpy.analysis.effects import written_cells
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Cell, Instr, Message, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Reduction
from kernelpy.ir.traversal import all_blocks, instructions, repeated_instructions
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.vjp.activity import Node, find_active
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.terms import gradient_type
from kernelpy.passes.vjp.tiles.accesses import written_value
from kernelpy.passes.vjp.tiles.invariance import UNCHANGED, Invariance, number_in
from kernelpy.passes.vjp.tiles.results import SavedArray, marked_reads, store_result
from kernelpy.passes.vjp.tiles.shapes import reduced, spread

_DEPENDS_ON_IT = Message(
    "a row's sum is 0 though its maximum is not the first one, so the result depends on that; mask scores with -inf",
    ValueError,
)


def fix_running_maxima(program: Program, request: Request) -> Program:
    active = find_active(program, request)
    for block in all_blocks(program.body):
        for declare in (s for s in block if isinstance(s, Instr) and s.op is ops.DECLARE and s.cell.dtype.is_float):
            writing = [at for at, statement in enumerate(block) if declare.cell in written_cells([statement])]
            span = block[writing[0] : writing[-1] + 1] if writing else []
            if not active.isdisjoint(written_cells(span)) and _is_running_maximum(declare, span):
                invariance = Invariance(
                    program, declare.cell, span, request.outputs, _wiped(declare, block[: writing[0]], span)
                )
                if invariance.holds and _are_guards_sound(invariance):
                    twice = _Twice(program, declare, span, invariance, active).run()
                    return fix_running_maxima(remove_dead_code(twice), request)
    return program


def _is_running_maximum(declare: Instr, span: Block) -> bool:
    """Or minimum. It starts from a constant, and changes only in loops."""
    top, repeated = declare.cell, repeated_instructions(span)
    writes = [instr for instr in instructions(span) if instr.op is ops.WRITE and instr.target is top]
    maxima = [write.args[0] for write in writes]

    def is_update(new: Value) -> bool:
        if not (isinstance(new, Instr) and new.op in (ops.MAX, ops.MIN) and new.shape == top.shape):
            return False
        return any(isinstance(old, Instr) and (old.target is top or old in maxima) for old in new.args)

    is_one_way = all(map(is_update, maxima)) and len({new.op for new in maxima if isinstance(new, Instr)}) == 1
    return is_one_way and repeated.issuperset(writes) and number_in(declare.args[0]) is not None


def _wiped(declare: Instr, before: Block, span: Block) -> list[Cell]:
    """The sums that start from a constant other than 0, beside a maximum that starts from an infinity."""
    if math.isfinite(number_in(declare.args[0]) or 0):
        return []
    sums = written_cells(span) - written_cells(before) - {declare.cell}
    starts = (s for s in before if isinstance(s, Instr) and s.op is ops.DECLARE and s.cell.dtype.is_float)
    return [s.cell for s in starts if s.cell in sums and 0 < abs(number_in(s.args[0]) or 0) < math.inf]


def _are_guards_sound(invariance: Invariance) -> bool:
    """While the maximum is infinite, so must be all that its stand-in is subtracted from."""
    for instr in invariance.within:
        for guard in invariance.guards.intersection(instr.args):
            new = guard.args[2]
            assert isinstance(new, Instr)
            reductions = (arg for arg in new.args if isinstance(arg, Instr) and arg.op.combine is new.op)
            bounded = [*new.args, *(Reduction.of(reduction.args).tile for reduction in reductions)]
            if instr.op is not ops.SUB or instr.args[0] not in bounded:
                return False
    return True


class _Twice(Rewriter):
    def __init__(
        self, program: Program, declare: Instr, span: Block, invariance: Invariance, active: set[Node]
    ) -> None:
        super().__init__(program)
        self.active = active
        self.top, self.initial, self.span, self.invariance = declare.cell, declare.args[0], span, invariance
        self.final: Value | None = None  # while the second copy is emitted
        self.numbers: dict[Value, int] = {}  # the values that are 0 or 1 in it
        self.marks: dict[Instr, Instr] = {}  # of the span's saved results, which move to after the first copy

    def block(self, block: Block) -> None:
        if self.span[0] not in block:
            return super().block(block)
        start = block.index(self.span[0])
        rest = block[start + len(self.span) :]
        self.marks = marked_reads([*takewhile(lambda s: isinstance(s, Instr) and s.op is not ops.WRITE, rest)])
        super().block(block[:start])
        with self.after_first_copy():
            super().block(self.span)
        super().block(rest)

    @contextmanager
    def after_first_copy(self) -> Iterator[None]:
        b, first = self.b, _WithoutWrites(self.program, self.b)
        written = written_cells(self.span)
        own = {old: new for old, new in self.cells.items() if old in written}
        copies = {old: b.declare(new.name, b.read(new), new.shape) for old, new in own.items()}
        first.values, first.cells = dict(self.values), self.cells | copies
        first.block(self.span)
        results = {old: b.read(copy) for old, copy in copies.items()}
        for read, store in self.marks.items():
            if read.cell in results:
                store_result(b, self.program, store.buffer, results[read.cell])
        results = {old: b.emit(ops.DETACH, x) if x.dtype.is_float else x for old, x in results.items()}
        self.final = results[self.top]
        for cell in self.invariance.wiped:
            b.write(own[cell], 0)
        for guard in self.invariance.guards:
            test, other, _ = guard.args
            assert isinstance(test, Instr)
            is_special = b.emit(ops.EQ, self.final, number_in(test.args[1]) or 0)
            self.final = b.emit(ops.SELECT, is_special, number_in(other) or 0, self.final)
        yield
        self.final = None
        for old, result in results.items():
            has_gradient = result.dtype.is_float and old is not self.top
            b.write(own[old], b.emit(ops.WITH_SLOPE, result, b.read(own[old]), 1) if has_gradient else result)

    def check_divisor(self, divisor: Instr, is_zero: Value) -> None:
        """Where a sum of 0 is replaced, the maximum no longer cancels. It must be constant, or scale only zeros."""
        if self.top not in self.active:
            return
        b, later = self.b, set(instructions(self.program.body)) - self.invariance.within
        matters = b.emit(ops.NE, b.read(self.cells[self.top]), number_in(self.initial) or 0)
        if not any(instr.target is self.top and instr in self.active for instr in later):
            sums = (b.read(self.cells[cell]) for cell in self.invariance.divisors[divisor] if cell is not self.top)
            sizes = (b.emit(ops.ABS, spread(b, b.cast(x, gradient_type(x.dtype)), x.shape)) for x in sums)
            are_zero = [b.emit(ops.EQ, reduced(b, ops.TILE_MAX, size, self.top.shape), 0) for size in sizes]
            matters = b.emit(ops.AND, matters, b.emit(ops.NOT, b.all_of(are_zero)))
        b.emit(ops.CHECK, b.emit(ops.NOT, b.emit(ops.AND, is_zero, matters)), target=_DEPENDS_ON_IT)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        op = instr.op
        if isinstance(instr.target, SavedArray):  # a mark stays only on what the forward launch had too
            is_same = self.final is None and self.invariance.of(written_value(instr)) == UNCHANGED
            return super().instr(instr, args) if is_same and instr not in self.marks.values() else instr
        if instr in self.invariance.divisors:
            self.check_divisor(instr, args[0])
        if self.final is None:
            return super().instr(instr, args)
        if instr.target is self.top or instr in self.invariance.maxima or instr in self.invariance.guards:
            return self.final
        numbers = [self.numbers.get(arg) for arg in instr.args]
        if op is ops.MUL and 1 in numbers and (other := args[numbers[0] == 1]).shape == instr.shape:
            return other
        keeps_zero = (op is ops.MUL and 0 in numbers) or (op in (ops.DIV, ops.NEG) and numbers[0] == 0)
        if keeps_zero or (op is ops.SUB and _are_same(*args)):
            self.numbers[instr] = 0
        elif op in (ops.EXP, ops.EXP2) and numbers[0] == 0:
            self.numbers[instr] = 1
        return super().instr(instr, args)


class _WithoutWrites(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        return instr if instr.op.effect in (Effect.STORE, Effect.ATOMIC) else super().instr(instr, args)


def _are_same(x: Value, y: Value) -> bool:
    if isinstance(x, Instr) and isinstance(y, Instr) and x.op is y.op is ops.MUL:
        return x is y or all(map(_are_same, x.args, y.args))
    return x is y
