"""Predicts how far apart the elements are that neighbouring lanes access.

It sees through clamps and wrap-around, so it says what usually happens. That guides choices, and proves nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from kernelpy.analysis.effects import writes_that_only_the_loop_reads
from kernelpy.analysis.uniformity import Divergence, is_private
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Id, Instr, Program, Value, low_bit_mask
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import walk

_LIKE_THE_FIRST_OPERAND = (ops.CAST, ops.WRAP, ops.MOD, ops.ABS)
_LONG_RUN = 32  # lanes that share a quotient, as in the row `i // width`


def _constant(value: Value) -> int | None:
    return value.value if isinstance(value, Const) else None


class Slopes:
    """`value in slopes` holds if it varies between lanes."""

    def __init__(
        self,
        program: Program,
        sources: Container[Value],
        number: Callable[[Value], int | None] = _constant,
        *,
        of_threads: bool = True,
    ) -> None:
        """Each of `sources` grows by 1 from lane to lane. `number` gives a factor's value, if that is known."""
        self._sources, self._number, self._is_flat = sources, number, program.flat
        self.divergence = Divergence(
            program,
            lambda value: value in sources or (of_threads and is_private(value)),
            unmasked=set(writes_that_only_the_loop_reads(program.body)),
        )
        self._slopes: dict[Value, int | None] = {}
        for statement in walk(program.body):
            if isinstance(statement, For) and statement.step not in self:
                self._slopes[statement.index] = self.of(statement.start)
            elif isinstance(statement, Instr) and statement in self and statement.dtype.is_integer:
                self._slopes[statement] = self._of_result(statement)

    @staticmethod
    def across_threads(program: Program, axis: int) -> Slopes:
        ids = (Id.GLOBAL, Id.LOCAL) if program.workgroup else (Id.GLOBAL,)
        return Slopes(program, {program.positions(id)[axis] for id in ids})

    def __contains__(self, value: Value) -> bool:
        return value in self.divergence

    def of(self, value: Value) -> int | None:
        """What is added from one lane to the next, or None if that is irregular."""
        return 1 if value in self._sources else self._slopes.get(value) if value in self else 0

    def stride(self, access: Instr) -> int | None:
        """The same for an access, in elements."""
        if self._is_flat:
            return self.of(access.args[0])
        terms = [self._scaled(*pair) for pair in zip(access.indices, access.buffer.strides, strict=True)]
        return None if None in terms else sum(filter(None, terms))

    def _scaled(self, value: Value, factor: Value) -> int | None:
        slope = self.of(value)
        if not slope:
            return slope
        number = self._number(factor)
        return None if number is None else slope * number

    def _of_result(self, instr: Instr) -> int | None:
        op, args = instr.op, instr.args
        slopes = [self.of(arg) for arg in (args[1:] if op is ops.SELECT else args)]
        if op.effect is not Effect.NONE or not args[-1].dtype.is_integer or None in slopes:
            return None
        first, last = slopes[0] or 0, slopes[-1] or 0
        if op in (ops.ADD, ops.SUB):
            return first + last if op is ops.ADD else first - last
        if op is ops.NEG:
            return -first
        if op is ops.MUL and not (first and last):
            return self._scaled(*args) if first else self._scaled(*args[::-1])
        if op is ops.SHL_WRAPPING and isinstance(args[1], Const):
            return first << int(args[1].value % instr.dtype.bits)
        if op in (ops.FLOORDIV, ops.QUOT, ops.SHR_WRAPPING) and not last:
            divisor = self._number(args[1])
            divisor = 1 << divisor % instr.dtype.bits if divisor is not None and op is ops.SHR_WRAPPING else divisor
            return 0 if divisor is None or abs(divisor) >= _LONG_RUN * abs(first) else None
        if op in _LIKE_THE_FIRST_OPERAND or (op is ops.AND and low_bit_mask(args[1])):
            return first or None
        return (first or last or None) if op in (ops.MIN, ops.MAX, ops.SELECT) else None
