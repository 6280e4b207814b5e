"""Has the threads of a workgroup take turns, each running until its next barrier or group operation.

A thread that waits needs a stack of its own. So once the first one waits, each of the others gets a system thread.
Only one of them runs at a time.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelpy.backends.reference.collectives import apply_collective
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr
from kernelpy.ir.numerics import Array


class _Cancelled(BaseException):
    """Another thread has failed."""


class Workgroup:
    def __init__(self, size: int, run_thread: Callable[[Workgroup, int], None]) -> None:
        self.shared: dict[Any, Array] = {}
        self.switches = 0  # how often a thread has waited
        self._size, self._run_thread = size, run_thread
        self._waiting: list[
            tuple[Instr, Sequence[Array]] | None
        ] = []  # in this round; None for a thread that has ended
        self._results: Sequence[Array] = ()
        self._turns: list[threading.Semaphore] = []
        self._others: list[threading.Thread] = []
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            for number in range(self._size):
                self._run_thread(self, number)
                if self._turns:
                    self._wait(0, None)
                    break
                self._waiting.append(None)
        except BaseException as error:
            self._error = self._error or error
        failure, self._error = self._error, _Cancelled()  # which ends those that still wait
        for thread, turn in zip(self._others, self._turns[1:], strict=False):
            turn.release()
            if not isinstance(failure, KeyboardInterrupt):  # then one may be waiting at a debugger's prompt
                thread.join()
        if failure:
            raise failure

    def check_cancelled(self) -> None:
        if self._error:
            raise _Cancelled

    def meet(self, number: int, instr: Instr, operands: Sequence[Array]) -> Array:
        """Waits for the others, and gives this thread's result."""
        if not self._turns:
            if self._waiting:
                raise _skipped(instr)
            self._turns = [threading.Semaphore(0) for _ in range(self._size)]
        self.switches += 1
        self._wait(number, (instr, operands))
        return self._results[number]

    def _wait(self, number: int, request: tuple[Instr, Sequence[Array]] | None) -> None:
        self._pass_on(number, request)
        self._turns[number].acquire()
        self.check_cancelled()

    def _pass_on(self, number: int, request: tuple[Instr, Sequence[Array]] | None) -> None:
        self._waiting.append(request)
        if (following := (number + 1) % self._size) == 0:
            self._finish_round()
        if following > len(self._others):
            thread = threading.Thread(target=self._run_other, args=(following, sys.gettrace()), daemon=True)
            self._others.append(thread)
            thread.start()
        else:
            self._turns[following].release()

    def _run_other(self, number: int, trace: Any) -> None:
        if sys.gettrace() is None and getattr(trace, "__self__", None):  # so that the breakpoints of pdb hold here too
            sys.settrace(trace)
        try:
            self._run_thread(self, number)
            self._pass_on(number, None)
        except BaseException as error:
            self._error = self._error or error
            self._turns[0].release()

    def _finish_round(self) -> None:
        requests, self._waiting = [request for request in self._waiting if request], []
        if not requests:
            return
        instr, first = requests[0]
        if len(requests) < self._size or any((x.op, x.where) != (instr.op, instr.where) for x, _ in requests):
            raise _skipped(instr)
        if not first:
            self._results = [np.zeros(())] * self._size
            return
        columns = [np.stack(column) for column in zip(*(operands for _, operands in requests), strict=True)]
        width = ops.SUBGROUP_SIZE if instr.op in ops.IN_SUBGROUP else self._size
        parts = ([column[np.newaxis, at : at + width] for column in columns] for at in range(0, self._size, width))
        self._results = [*np.concatenate([apply_collective(instr.op, *part)[0] for part in parts])]


def _skipped(instr: Instr) -> CompileError:
    hint = "Every thread of the workgroup must reach it."
    return CompileError(f"some threads of the workgroup skip this kp.{instr.op}()", hint, instr.where)
