"""Keeps a gradient accurate when it is the sum of very many terms.

In one f32, a term below 2**-24 of the total adds nothing. So the additions to such a gradient go to a temporary
of partial sums, which has one of two forms:

- The gradient's shape, in f64. The CPU and the interpreter use this.
- The gradient's shape and dtype, with two more axes: a *total* and a *pending* word, and a power of two of columns.
  A thread adds to the pending word of its column, and the columns keep a GPU's threads from queuing at one address.
  If that word has grown so large that the addition lost digits, the thread moves it to the total, and then adds back
  what both additions lost. No thread waits for another.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Buffer, Id, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import f32, f64, i32
from kernelpy.passes.vjp.memory import linear_id

WORDS = 2  # the total, and what is pending
_TOLERANCE = {f32: 2.0**-19, f64: 2.0**-48}  # the share of a term that may be lost
_MAX_MOVES = 4  # other threads may refill the pending word after each

Index = tuple[Value, ...]


def add_to_partial_sums(program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> Program:
    """Redirects the atomic additions to each gradient in `sums`. Threads share no element of one in `private`."""
    return _Redirect(program, sums, private).run() if sums else program


class _Redirect(Rewriter):
    def __init__(self, program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> None:
        super().__init__(program)
        self.sums, self.private = sums, private
        self.thread = linear_id(self.b, program, Id.GLOBAL)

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

    def add_atomically(self, sums: Buffer, words: Sequence[Index], term: Value) -> None:
        b, (total, pending), zero = self.b, words, const(sums.dtype, 0)

        def add(word: Index, value: Value) -> Value:
            """Returns what was lost to rounding."""
            return add_compensated(b, b.emit(ops.ATOMIC_ADD, *word, value, target=sums), zero, value)[1]

        amount = b.declare("amount", term)
        with b.counting(const(i32, _MAX_MOVES + 1), "moves") as loop:
            error = add(pending, b.read(amount))
            size = b.emit(ops.ADD, b.emit(ops.ABS, term), b.emit(ops.ABS, b.read(amount)))
            is_small = b.emit(ops.LE, b.emit(ops.ABS, error), b.emit(ops.MUL, size, _TOLERANCE[sums.dtype]))
            with b.when(b.emit(ops.OR, is_small, b.emit(ops.EQ, loop.index, _MAX_MOVES))):
                b.add(Break(loop))
            moved = b.emit(ops.ATOMIC_EXCHANGE, *pending, zero, target=sums)
            b.write(amount, b.emit(ops.ADD, error, add(total, moved)))


def add_compensated(b: Builder, total: Value, error: Value, amount: Value) -> tuple[Value, Value]:
    """A step of Kahan's summation, in which `error` keeps what `total` had no room for. Returns both anew."""

    def rounded(op: ops.Op, x: Value, y: Value) -> Value:
        return b.emit(ops.FENCE, b.emit(op, x, y))

    with b.fast_math(False):
        term = rounded(ops.ADD, b.emit(ops.FENCE, amount), error)
        new = rounded(ops.ADD, total, term)
        lost = rounded(ops.SUB, term, rounded(ops.SUB, new, total))
        return new, b.emit(ops.SELECT, b.emit(ops.LE, b.emit(ops.ABS, new), new.dtype.max), lost, 0)
