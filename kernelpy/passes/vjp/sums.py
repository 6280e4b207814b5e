"""Keeps a gradient accurate when it is the sum of very many terms.

In one f32, a term below 2**-24 of the total adds nothing. So the additions to such a gradient go to a temporary
of partial sums, which has one of two forms:

- The gradient's shape, in f64. Every device whose atomics add f64 uses this.
- The gradient's shape and dtype, with two more axes: a *total* and a *pending* word, and a power of two of columns.
  A thread adds to the pending word of its column, and the columns keep a GPU's threads from queuing at one address.
  If that word has grown so large that the addition lost digits, the thread moves it to the total, and then adds back
  what both additions lost. No thread waits for another.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Buffer, Id, Instr, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f32, f64, i32
from kernelpy.passes.linear_grid import hardware_positions
from kernelpy.passes.vjp.memory import linear_id

WORDS = 2  # the total, and what is pending
_TOLERANCE = {f32: 2.0**-19, f64: 2.0**-48}  # the share of a term that may be lost
_MAX_MOVES = 4  # other threads may refill the pending word after each

Index = tuple[Value, ...]


def add_to_partial_sums(program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> Program:
    """Redirects the atomic additions to each gradient in `sums`. Threads share no element of one in `private`."""
    return _Redirect(program, sums, private).run() if sums else program


def add_partial_sums_atomically(program: Program) -> Program:
    """Spells out each `atomic_add_partial`, once a GPU has combined as many as it can."""
    has_any = any(instr.op is ops.ATOMIC_ADD_PARTIAL for instr in instructions(program.body))
    return _AddAtomically(program).run() if has_any else program


class _Redirect(Rewriter):
    def __init__(self, program: Program, sums: Mapping[Buffer, Buffer], private: Container[Buffer]) -> None:
        super().__init__(program)
        self.sums, self.private = sums, private

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.ATOMIC_ADD or instr.buffer not in self.sums:
            return super().instr(instr, args)
        b, sums, index = self.b, self.sums[instr.buffer], args[:-1]
        amount, zero = b.cast(args[-1], sums.dtype), const(self.program.grid[0].dtype, 0)
        has_columns, is_private = len(sums.shape) > len(index), instr.buffer in self.private
        if has_columns and is_private:
            words = [(*index, const(zero.dtype, word), zero) for word in range(WORDS)]
            total, error = (b.emit(ops.LOAD, *word, target=sums) for word in words)
            for word, value in zip(words, add_compensated(b, total, error, amount), strict=True):
                b.emit(ops.STORE, *word, value, target=sums)
        elif has_columns:
            b.emit(ops.ATOMIC_ADD_PARTIAL, *index, zero, zero, amount, target=sums)
        elif is_private:
            b.emit(ops.STORE, *index, b.emit(ops.ADD, b.emit(ops.LOAD, *index, target=sums), amount), target=sums)
        else:
            b.emit(ops.ATOMIC_ADD, *index, amount, target=sums)
        return instr


class _AddAtomically(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.ATOMIC_ADD_PARTIAL:
            return super().instr(instr, args)
        b, sums, (*index, _, _, term) = self.b, instr.buffer, args
        column = b.emit(ops.AND, b.cast(self.spread(), sums.shape[-1].dtype), b.emit(ops.SUB, sums.shape[-1], 1))
        total, pending = ((*index, const(column.dtype, word), column) for word in range(WORDS))
        zero = const(sums.dtype, 0)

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
        return instr  # nothing uses its value

    def spread(self) -> Value:
        """A number that differs among the threads that add to one element at the same time."""
        b, program = self.b, self.program
        if not program.hardware_threads:
            return b.emit(ops.FLOORDIV, linear_id(b, program, Id.GLOBAL), program.coarsening)
        return b.emit(ops.ADD, *hardware_positions(program.grid[0].dtype, program.hardware_threads))


def add_compensated(b: Builder, total: Value, error: Value, amount: Value) -> tuple[Value, Value]:
    """A step of Kahan's summation, in which `error` keeps what `total` had no room for. Returns both anew."""

    def rounded(op: ops.Op, x: Value, y: Value) -> Value:
        return b.emit(ops.FENCE, b.emit(op, x, y))

    with b.fast_math(False):
        term = rounded(ops.ADD, b.emit(ops.FENCE, amount), error)
        new = rounded(ops.ADD, total, term)
        lost = rounded(ops.SUB, term, rounded(ops.SUB, new, total))
        return new, b.emit(ops.SELECT, b.emit(ops.LE, b.emit(ops.ABS, new), new.dtype.max), lost, 0)
