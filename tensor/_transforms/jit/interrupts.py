"""Holds Ctrl-C back for a moment, so that the ops which a step has already called get their results."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts each handler to an enum, which takes microseconds
import _thread
import threading
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 0.5


def uninterrupted(function: Callable[..., None], *args: Any) -> None:
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
        return function(*args)
    held: list[threading.Timer] = []

    def hold(*signal: Any) -> None:
        if held:
            held.pop().cancel()
            handler(*signal)
        else:
            held.append(threading.Timer(_PATIENCE_SECONDS, _thread.interrupt_main))
            held[0].start()

    try:
        _signal.signal(_signal.SIGINT, hold)
        return function(*args)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            held[0].cancel()
            _thread.interrupt_main()
