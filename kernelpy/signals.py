"""Puts off Python's signal handlers, since one that launches a kernel cannot use half of an import or a compilation.

A signal mask could not do this: another thread would take the signal for the main one.
"""

from __future__ import annotations

import importlib
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, ModuleType

_SIGNALS: list[int] = [*signal.valid_signals()]


@contextmanager
def signals_held() -> Iterator[None]:
    """A signal that comes within the block is handled once, at its end. Ctrl-C still raises at once."""
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    pending: dict[int, FrameType | None] = {}
    holder: int | None = os.getpid()  # a child that another thread forks will never reach the end

    def receive(number: int, frame: FrameType | None) -> None:
        if holder == os.getpid():
            pending[number] = frame
        else:
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # this is not the main thread, so no handler interrupts it
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                    handlers[number] = handler
                    signal.signal(number, receive)
        yield
    finally:
        holder = None
        with ExitStack() as calls:  # one that raises does not lose the others
            for number, frame in pending.items():
                calls.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is receive:
                    signal.signal(number, handler)


def import_whole(name: str) -> ModuleType:
    """For a module that is loaded on first use."""
    with signals_held():
        return importlib.import_module(name)
