"""wgpu frees its objects in `__del__`, where Python would print a Ctrl-C and carry on. This raises it again."""

from __future__ import annotations

import _thread
import sys
import threading
from functools import cache
from typing import Any

_DELAY_SECONDS = 0.001  # or it would strike within the hook


@cache
def keep_interrupts() -> None:
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and not sys.is_finalizing():
            threading.Timer(_DELAY_SECONDS, _thread.interrupt_main).start()
        else:
            previous(unraisable)

    sys.unraisablehook = hook
