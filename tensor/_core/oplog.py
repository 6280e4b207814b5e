"""Marks the ops that plain `T.jit` can note in its log, to run or replay them later.

Such an op depends on its arguments alone, and what it gives depends only on their shapes, dtypes and constants. Any
other code that reaches the elements of a tensor first makes the log catch up, so an unmarked op is slow, never wrong.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from kernelpy.interop.launches import backlog, before_replay
from tensor._core.modes import modes, without_autocast

P = ParamSpec("P")
R = TypeVar("R")


class _Turns:
    """Threads take turns to note ops, to run them and to add to a `.grad`; and apart from that, to draw."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.lock, self.random_lock = threading.RLock(), threading.RLock()  # taken in this order


turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns.renew)


class Op(NamedTuple):
    function: Callable[..., Any]
    # Whether the numbers among its positional arguments may change from call to call. It only passes them to launches.
    takes_numbers: bool = False
    is_view: bool = False  # of its first argument


class Effects:
    """What an op reports of itself when a log first runs it."""

    def __init__(self) -> None:
        self.is_pure, self.draws = True, False
        self.guards: list[Any] = []  # on the globals that its kernels read


def logged(function: Callable[P, R], *, takes_numbers: bool = False, is_view: bool = False) -> Callable[P, R]:
    op = Op(function, takes_numbers, is_view)

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        if modes.autocast is not None:  # the op would depend on it; see `_ops/autocasting.py`
            with without_autocast:
                return call(*args, **keywords)
        if modes.log is None:
            return function(*args, **keywords)
        return modes.log.call(op, args, keywords)  # type: ignore[no-any-return]

    return call


def logged_with_numbers(function: Callable[P, R]) -> Callable[P, R]:
    return logged(function, takes_numbers=True)


def logged_view(function: Callable[P, R]) -> Callable[P, R]:
    return logged(function, is_view=True)


def catch_up() -> None:
    """Runs the ops that this thread has only noted."""
    if modes.log is not None:
        modes.log.flush()


before_replay.append(catch_up)


def report_impure() -> None:
    """The op that is running does something that a replay would not, such as calling the user's code."""
    if modes.recording is None:
        backlog.stop_deferring()
    if modes.effects is not None:
        modes.effects.is_pure = False


def report_draw() -> None:
    if modes.effects is not None:
        modes.effects.draws = True


def report_kernel(kernel: Any) -> None:
    """The op that is running has launched a kernel of the user's."""
    if modes.effects is not None:
        modes.effects.guards += kernel._current_guards()
