"""Holds Ctrl-C back for a moment, so that work which the program has already asked for is not left half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts each handler to an enum, which takes microseconds
import _thread
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

R = TypeVar("R")

_PATIENCE_SECONDS = 0.5
# The handlers of a time limit and of a job's end raise too.
_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGALRM", "SIGTERM") if hasattr(_signal, name)]


def uninterrupted(function: Callable[..., R], *args: Any) -> R:
    """A signal is handled once the function returns, or half a second has passed, or the signal comes again."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*args)
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    held: dict[int, threading.Timer] = {}
    is_over = False

    def hold(number: int, frame: FrameType | None) -> None:
        if not is_over and number not in held:
            held[number] = timer = threading.Timer(_PATIENCE_SECONDS, _thread.interrupt_main, [number])
            return timer.start()
        if number in held:
            held.pop(number).cancel()
        handlers[number](number, frame)

    def restore() -> None:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is hold:  # or the function has set its own
                _signal.signal(number, handler)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return function(*args)
    finally:
        is_over = True
        try:
            restore()
        except BaseException:
            restore()
            raise
        finally:
            if held:
                _hand_over(hold, list(held))


def _hand_over(handler: Callable[[int, None], None], numbers: list[int]) -> None:
    try:
        handler(numbers.pop(), None)
    finally:
        if numbers:
            _hand_over(handler, numbers)
