"""A step under plain `T.jit`, which runs its Python at every call."""

from __future__ import annotations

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


class Step:
    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._tree = f, Tree()
        self.recordings = 0
        self.usual_device: kp.Device | None = None  # where its NumPy arguments turned out to be needed

    def call(self, arguments: Arguments) -> Any:
        if modes.step is not None:
            return self._f(*arguments.args, **arguments.keywords)
        catch_up()
        modes.log = log = Log(self._tree)
        try:
            try:
                with Setting("step", Call(self, arguments)):
                    return self._f(*arguments.args, **arguments.keywords)
            finally:
                self.recordings += log.has_new_ops
                log.flush(is_last=True)
                modes.log = None
        except BaseException:
            # Ctrl-C may have struck before the flush. If it does so again, the next op or read flushes the log.
            log.flush(is_last=True)
            modes.log = None
            raise


class Call:
    """One call of a step, as `modes.step` shows it to ops."""

    def __init__(self, step: Step, arguments: Arguments) -> None:
        self._step, self._start = step, modes.clock
        self._uploads = arguments.uploads() if arguments.device is None else []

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
            was_written = x._value.memory.was_written
            Tensor.__init__(x, stored(kp.asarray(x.numpy(), device=device)))
            x._value.memory.was_written = was_written
        return True
