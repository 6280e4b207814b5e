"""Counts the work of one translation, which unrolling, inlining and nested loops can multiply without end."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpy import limits

_ITEMS_PER_OPERATION = 8  # looking at an item of a tuple is that much quicker than translating an operator


@dataclass
class _Readings:
    """A loop is read again until its types settle. This counts the readings of the innermost loop inside one."""

    statements_before: int
    operations_before: int
    earlier: int = 0
    current: int = 1


class Budget:
    def __init__(self) -> None:
        self.statements = 0
        self.operations = 0
        self.nesting = 0
        self.reread_operations = 0
        self._loops: list[_Readings] = []

    def enter(self, *, is_statement: bool) -> None:
        """Counts a node of the syntax tree, which is open until `leave`."""
        self.nesting += 1
        self.statements += is_statement
        limits.NESTING.check(self.nesting)
        limits.STATEMENTS.check(self.statements)
        self.spend(1)

    def leave(self) -> None:
        self.nesting -= 1

    def spend(self, operations: int) -> None:
        self.operations += operations
        limits.OPERATIONS.check(self.operations)

    def spend_on_items(self, count: int) -> None:
        self.spend(count // _ITEMS_PER_OPERATION)

    def spend_on_contents(self, *things: object) -> None:
        """Counts their items at every depth: a tuple of tuples may be vast, though it took no time to make."""
        items, pending = 0, list(things)
        while pending:
            thing = pending.pop()
            if isinstance(thing, tuple | list | str):
                items += len(thing)
                limits.ITEMS.check(items)
                pending.extend(() if isinstance(thing, str) else thing)
        self.spend_on_items(items)

    def saved(self) -> tuple[int, int, int]:
        return self.statements, self.operations, len(self._loops)

    def restore(self, saved: tuple[int, int, int]) -> None:
        """The work since then counts as a reading that is thrown away."""
        self.reread_operations += self.operations - saved[1]
        self.statements, self.operations, open_loops = saved
        del self._loops[open_loops:]
        limits.REREAD_OPERATIONS.check(self.reread_operations)

    def open_loop(self) -> None:
        self._loops.append(_Readings(self.statements, self.operations))

    def close_loop(self) -> None:
        loop = self._loops.pop()
        limits.READINGS.check(loop.earlier + loop.current)
        if self._loops:
            self._loops[-1].current = max(self._loops[-1].current, loop.earlier + loop.current)

    def read_loop_again(self) -> None:
        """The reading that is thrown away does not count towards the size of the kernel."""
        loop = self._loops[-1]
        loop.earlier, loop.current = loop.earlier + loop.current, 1
        self.reread_operations += self.operations - loop.operations_before
        self.statements, self.operations = loop.statements_before, loop.operations_before
        limits.READINGS.check(loop.earlier + 1)
        limits.REREAD_OPERATIONS.check(self.reread_operations)
