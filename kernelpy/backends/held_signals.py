"""Puts off Python's signal handlers. A signal mask could not: another thread would take the signal for the main one."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType

Handler = Callable[[int, FrameType | None], object]


class HeldSignals:
    """A signal that comes between `hold` and `release` is handled once, at the release. Ctrl-C still raises at once."""

    def __init__(self) -> None:
        self._is_holding = False
        self._replaced: dict[int, tuple[Handler, Handler]] = {}  # each handler, and what stands in for it
        self._pending: dict[int, Callable[[], object]] = {}

    def hold(self) -> None:
        if self._is_holding:
            return
        self._is_holding = True
        with suppress(ValueError):  # this is not the main thread, so no handler interrupts it
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                    self._replaced[number] = handler, (stand_in := partial(self._receive, handler))
                    signal.signal(number, stand_in)

    def release(self) -> None:
        if not self._is_holding:
            return
        replaced, pending = self._replaced, self._pending
        self._replaced, self._pending, self._is_holding = {}, {}, False
        with ExitStack() as calls:  # one that raises does not lose the others
            for call in pending.values():
                calls.callback(call)
            for number, (handler, stand_in) in replaced.items():
                if signal.getsignal(number) is stand_in:
                    signal.signal(number, handler)

    def _receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._is_holding:
            self._pending[number] = partial(handler, number, frame)
        else:
            handler(number, frame)
