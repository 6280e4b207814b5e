"""Keeps a gradient accurate when it is the sum of very many terms.

In one f32, a term below 2**-24 of the total adds nothing. So the additions to such a gradient go to a temporary
of partial sums, which has one of two forms:

- The gradient's shape, in f64. The CPU uses this.
- The gradient's shape and dtype, with two more axes: a *total* and a *pending* word, and a power of two of columns.
  A thread adds to the pending word of its column, and the columns keep a GPU's threads from queuing at one address.
  After one addition in 64, it also moves that word to the total, and puts back what the total had no room for. So
  only short sums are rounded, and no thread waits for another.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Id, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import u32
from kernelpy.passes.vjp.memory import linear_id

WORDS = 2  # the total, and what is pending
_PENDING_TERMS = 64
# The fractions of the golden ratio and of sqrt(2). Their multiples spread evenly over any regular set of threads.
_THREAD_STEP, _ADDITION_STEP = 0x9E3779B9, 0x6A09E667

Index = tuple[Value, ...]


def add_to_partial_sums(program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> Program:
    """Redirects the atomic additions to each gradient in `sums`. Threads share no element of one in `private`."""
    return _Redirect(program, sums, private).run() if sums else program


class _Redirect(Rewriter):
    def __init__(self, program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> None:
        super().__init__(program)
        self.sums, self.private = sums, private
        self.thread = linear_id(self.b, program, Id.GLOBAL)
        self.phase = self.b.declare("phase", self.b.emit(ops.MUL, self.b.cast(self.thread, u32), _THREAD_STEP))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.ATOMIC_ADD or instr.buffer not in self.sums:
            return super().instr(instr, args)
        b, sums, index = self.b, self.sums[instr.buffer], args[:-1]
        amount = b.cast(args[-1], sums.dtype)
        has_columns, is_private = len(sums.shape) > len(index), instr.buffer in self.private
        if has_columns:
            column = b.emit(ops.AND, self.thread, b.emit(ops.SUB, sums.shape[-1], 1))
            words = [(*index, const(column.dtype, word), column) for word in range(WORDS)]
            (self.add_alone if is_private else self.add_atomically)(sums, words, amount)
        elif is_private:
            b.emit(ops.STORE, *index, b.emit(ops.ADD, b.emit(ops.LOAD, *index, target=sums), amount), target=sums)
        else:
            b.emit(ops.ATOMIC_ADD, *index, amount, target=sums)
        return instr

    def add_alone(self, sums: Buffer, words: Sequence[Index], amount: Value) -> None:
        total, error = (self.b.emit(ops.LOAD, *word, target=sums) for word in words)
        for word, value in zip(words, add_compensated(self.b, total, error, amount), strict=True):
            self.b.emit(ops.STORE, *word, value, target=sums)

    def add_atomically(self, sums: Buffer, words: Sequence[Index], amount: Value) -> None:
        b, (total, pending), zero = self.b, words, const(sums.dtype, 0)
        b.emit(ops.ATOMIC_ADD, *pending, amount, target=sums)
        phase = b.emit(ops.ADD, b.read(self.phase), _ADDITION_STEP)
        b.write(self.phase, phase)
        with b.when(b.emit(ops.LT, phase, 2**32 // _PENDING_TERMS)):
            moved = b.emit(ops.ATOMIC_EXCHANGE, *pending, zero, target=sums)
            old = b.emit(ops.ATOMIC_ADD, *total, moved, target=sums)
            b.emit(ops.ATOMIC_ADD, *pending, add_compensated(b, old, zero, moved)[1], target=sums)


def add_compensated(b: Builder, total: Value, error: Value, amount: Value) -> tuple[Value, Value]:
    """A step of Kahan's summation, in which `error` keeps what `total` had no room for. Returns both anew."""

    def rounded(op: ops.Op, x: Value, y: Value) -> Value:
        return b.emit(ops.FENCE, b.emit(op, x, y))

    with b.fast_math(False):
        term = rounded(ops.ADD, b.emit(ops.FENCE, amount), error)
        new = rounded(ops.ADD, total, term)
        lost = rounded(ops.SUB, term, rounded(ops.SUB, new, total))
        return new, b.emit(ops.SELECT, b.emit(ops.LE, b.emit(ops.ABS, new), new.dtype.max), lost, 0)
