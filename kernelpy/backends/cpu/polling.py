"""Makes long loops poll, so that a signal, or a check that fails in another thread, can stop them.

A loop subtracts the work that it does from a *budget*, and polls when that runs out. Most loops do so at each
iteration, with one subtraction and a branch. An innermost `for` is strip-mined instead, which leaves its body alone:

    while i < stop:
        limit = stop
        budget -= (stop - i) * work
        if budget < 0:
            poll()
            limit = min(stop, i + most)
        for i in range(i, limit): ...
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.analysis.effects import exited_regions
from kernelpy.analysis.ranges import Ranges
from kernelpy.backends.cpu.assembly import I32, I64, VOID, Function, Operand
from kernelpy.backends.cpu.interrupts import POLL, SAVES_REGISTERS, Status
from kernelpy.ir.nodes import Block, Break, Breakable, For, If, Instr, Program, Statement
from kernelpy.ir.traversal import blocks, walk

# Work is counted in additions, as an op's cost is.
WORK_BETWEEN_POLLS = 1 << 22  # from tens of microseconds in wide vectors, to tens of milliseconds in cache misses
_MAX_SHORT_LOOP = 1 << 16  # for one thread


class LongLoops:
    """The loops that poll: those that ranges do not prove short. All amounts of work are for one thread."""

    def __init__(self, program: Program) -> None:
        self._ranges = Ranges(program)
        self.work_per_iteration: dict[Statement, int] = {}  # not counting the long loops inside it
        self.work_outside = self._work(program.body)

    def __contains__(self, loop: Statement) -> bool:
        return loop in self.work_per_iteration

    def _work(self, block: Block) -> int:
        total = 1
        for statement in block:
            if isinstance(statement, Instr):
                self._ranges.define(statement)
                total += statement.op.cost
            elif isinstance(statement, If):
                total += sum(map(self._work, blocks(statement)))
            elif isinstance(statement, Breakable):
                total += self._work_of_loop(statement)
        return total

    def _work_of_loop(self, loop: Breakable) -> int:
        work = self._work(loop.body)
        if isinstance(loop, For):  # whose step is 1 by now
            iterations = max(0, self._ranges.interval(loop.stop)[1] - self._ranges.interval(loop.start)[0])
            if iterations * work <= _MAX_SHORT_LOOP:
                return iterations * work
        self.work_per_iteration[loop] = work
        return work  # a loop that leaves early has not paid for its last iteration


def can_strip_mine(loop: For) -> bool:
    """Whether it is an innermost loop, and can reach its second iteration."""
    always_leaves = any(isinstance(statement, Break) for statement in loop.body)
    return not always_leaves and not any(isinstance(statement, Breakable) for statement in walk(loop.body))


def exit_test(loop: Breakable) -> If | None:
    """The exit test of a `while`. The budget is charged after it, or LLVM could not rotate the loop."""
    return next((s for s in loop.body[:-1] if isinstance(s, If) and loop in exited_regions(s)), None)


class PollBudget:
    """The budget of one system thread. It is at `address`, which LLVM turns into a register."""

    def __init__(
        self, f: Function, address: Operand, arguments: Operand, status: Operand, plainly_updated: Sequence[Operand]
    ) -> None:
        self._f, self._address, self._arguments, self._status = f, address, arguments, status
        self._plainly_updated = plainly_updated

    def call_python(self, name: str, *args: Operand) -> None:
        """A signal handler may then run, and update the same arrays. So none of their elements stays in a register."""
        for array in self._plainly_updated:
            self._f.expose(array)
        self._f.call(VOID, name, *args)

    def charge(self, work: int) -> None:
        """Pays for one iteration."""
        with self._f.unless(self._take(I64.constant(work))):
            self._poll()

    def strip(self, index: Operand, stop: Operand, work: int) -> Operand:
        """Pays for some iterations of this much work, from an `index` below `stop`. Returns where they end."""
        f = self._f
        remaining = f.convert("zext", f.binary("sub", stop, index), "i64")

        def part() -> Operand:
            self._poll()
            count = f.intrinsic("umin", remaining, I64.constant(max(1, WORK_BETWEEN_POLLS // work)))
            self._take(f.binary("mul", count, work))
            return f.binary("add", index, f.convert("trunc", count, index.type.element))

        bounded = f.intrinsic("umin", remaining, I64.constant(2**32))  # so that the product cannot wrap
        return f.either(self._take(f.binary("mul", bounded, min(work, WORK_BETWEEN_POLLS))), lambda: stop, part)

    def _take(self, work: Operand) -> Operand:
        """Subtracts `work`, and returns whether the budget covered it."""
        left = self._f.binary("sub", self._f.load(I64, self._address), work)
        self._f.store(left, self._address)
        return self._f.binary("icmp sge", left, 0)

    def _poll(self) -> None:
        """Refills the budget, and leaves the kernel if the launch is to stop."""
        f = self._f
        f.store(I64.constant(WORK_BETWEEN_POLLS), self._address)
        f.module.definitions[POLL] = f"declare void @{POLL}(ptr, ptr) cold nounwind {SAVES_REGISTERS}"
        self.call_python(POLL, self._arguments, self._status)
        status = f.emit(I32, f"load atomic i32, {self._status} monotonic, align 4")
        with f.unless(f.binary("icmp eq", status, Status.DONE.value)):
            f.end("ret void")
