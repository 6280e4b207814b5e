"""The result of an op that has been noted and has not run."""

from __future__ import annotations

import operator
import weakref
from typing import Any

import kernelpy as kp
from tensor._core.tensor import Tensor
from tensor._core.values import Shape

_CONTENTS = "_base", "_base_edge", "_grad", "_own_edge", "_recording", "_value"


class Promise(Tensor):
    """It knows its shape, dtype and device. Asking for anything else runs the log, which turns it into a `Tensor`."""

    __slots__ = ()

    shape: Shape = property(operator.attrgetter("_like.shape"))  # type: ignore[assignment]
    dtype: kp.DType = property(operator.attrgetter("_like.dtype"))  # type: ignore[assignment]
    device: kp.Device = property(operator.attrgetter("_like.device"))  # type: ignore[assignment]
    size: int = property(operator.attrgetter("_like.size"))  # type: ignore[assignment]

    @property
    def ndim(self) -> int:
        return len(self._like.shape)

    def _set_grad(self, grad: Tensor | None) -> None:
        _ = self._value  # or it would lose the gradient when it became a tensor
        Tensor._set_grad(self, grad)

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTENTS:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}", name=name, obj=self)
        if (log := self._log) is not None:
            log.flush()
        if type(self) is Promise:
            raise RuntimeError("this tensor was never computed, because the call under T.jit that made it failed")
        return getattr(self, name)


def fulfil(promise: Tensor, tensor: Tensor) -> None:
    """`promise` takes the place of `tensor`, which is new."""
    promise._base, promise._base_edge, promise._grad = tensor._base, tensor._base_edge, tensor._grad
    promise._own_edge, promise._recording, promise._value = tensor._own_edge, tensor._recording, tensor._value
    if tensor._base is not None:
        promise._rebase = tensor._rebase
    if (owner := tensor._value.memory.owner) is not None and owner() is tensor:
        tensor._value.memory.owner = weakref.ref(promise)
    if (edge := tensor._own_edge) is not None and edge.node.leaf is not None and edge.node.leaf() is tensor:
        edge.node.leaf = weakref.ref(promise)
    promise.__class__, promise._log = Tensor, None
