"""A step under plain `T.jit`, which runs its Python at every call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import kernelpy as kp
from tensor._core.modes import Setting, chosen_device, modes
from tensor._core.oplog import catch_up, report_impure
from tensor._core.tensor import Tensor
from tensor._core.values import stored
from tensor._transforms.jit.arguments import Arguments
from tensor._transforms.jit.log import Log
from tensor._transforms.jit.tree import Tree

_PATIENCE = 16  # calls
_LONGEST_REST = 256


class Step:
    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._tree = f, Tree()
        self._lock = threading.RLock()  # threads that call it take turns
        self.recordings = 0
        self.usual_device: kp.Device | None = None  # where its NumPy arguments turned out to be needed
        self._misses = 0  # calls in a row that mostly ran their ops
        self._rest, self._resting = _PATIENCE, 0  # the length of the next rest, and what is left of this one

    def call(self, arguments: Arguments) -> Any:
        outer = modes.step
        if is_outermost := outer is None and (modes.log is None or type(modes.log) is Log):  # and not in a checkpoint
            catch_up()
        with self._lock:
            if is_outermost and not self._resting:
                return self._call_with_log(arguments)
            self._resting -= is_outermost
            with Setting("step", Call(self, arguments, outer)):
                return self._f(*arguments.args, **arguments.keywords)

    def _call_with_log(self, arguments: Arguments) -> Any:
        modes.log = log = Log(self._tree)
        try:
            try:
                with Setting("step", Call(self, arguments, None)):
                    return self._f(*arguments.args, **arguments.keywords)
            finally:
                log.flush(is_last=True)
                modes.log = None
                self._review(log)
        except BaseException:
            # Ctrl-C may have struck before the flush. If it does so again, the next op or read flushes the log.
            log.flush(is_last=True)
            modes.log = None
            raise

    def _review(self, log: Log) -> None:
        """A log only slows a step that cannot be replayed, so such a step *rests* without one, for longer each time."""
        self.recordings += log.has_new_ops
        if 2 * log.replayed_ops >= log.ops:
            self._misses, self._rest = 0, _PATIENCE
        elif (misses := self._misses + 1) < _PATIENCE:
            self._misses = misses
        else:
            self._misses, self._resting, self._rest = 0, self._rest, min(2 * self._rest, _LONGEST_REST)


class Call:
    """One call of a step, as `modes.step` shows it to ops."""

    def __init__(self, step: Step, arguments: Arguments, outer: Call | None) -> None:
        self._step, self._start = step, modes.clock
        uploads = arguments.uploads()
        self.has_arrays: bool = bool(uploads) or (outer is not None and outer.has_arrays)
        self._uploads = uploads if arguments.device is None else []

    def gather(self, tensors: Sequence[Tensor]) -> bool:
        """Says whether it has brought the operands of an op to one device.

        Where no device was named, NumPy arguments and what has been made of them follow the first tensor they meet.
        """
        guess = chosen_device(self._step.usual_device)
        others = {x.device for x in tensors} - {guess}
        here = [x for x in tensors if x.device is guess]
        is_new = all(x._value.memory.born >= self._start or any(x is each for each in self._uploads) for x in here)
        if not self._uploads or len(others) > 1 or not is_new or any(x.requires_grad for x in here):
            return False
        report_impure()
        self._step.usual_device = device = others.pop()
        for x in [*here, *self._uploads]:
            old = x._value.memory
            Tensor.__init__(x, stored(kp.asarray(x.numpy(), device=device)))
            x._value.memory.was_written, x._value.memory.stands_for_numpy = old.was_written, old.stands_for_numpy
        return True
