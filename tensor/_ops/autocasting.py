"""Mixed precision. Within `T.autocast`, an op that has one of the marks here casts its operands, as in PyTorch on CUDA.

A mark goes above `@logged`, so a log sees the casts as ops of their own. The code of a marked or a logged op runs
outside autocast, and so does the backward pass.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeGuard, TypeVar

import kernelpy as kp
from tensor._core import captures, tape
from tensor._core.dtypes import as_dtype
from tensor._core.modes import Setting, modes, without_autocast
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor
from tensor._core.values import unchanged
from tensor._ops.mapping import cast, mapped

P = ParamSpec("P")
R = TypeVar("R")

_CASTABLE = kp.f16, kp.bf16, kp.f32


class _Casts:
    """The dtype of a block, and the casts that it may use again: those of weights, and that of the last activation."""

    def __init__(self, dtype: kp.DType) -> None:
        self.dtype = dtype
        self._kept: dict[int | None, tuple[weakref.ref[Tensor], Tensor]] = {}

    def lowered(self, x: Tensor) -> Tensor:
        if x.dtype is self.dtype or captures.users_graph() is not None:
            return cast(x, self.dtype)
        place = id(x) if _is_weight(x) else None
        source, previous = self._kept.get(place, (None, None))
        taped, untaped = _cast_unless_current(x, self.dtype, previous if source and source() is x else None)
        self._kept[place] = weakref.ref(x), untaped
        return taped


def _is_weight(x: Tensor) -> bool:
    """It asks nothing of a promise, which would have to be computed."""
    return getattr(x, "_log", None) is None and x._own_edge is not None and x._own_edge.node.leaf is not None


@logged
def _cast_unless_current(x: Tensor, dtype: kp.DType, previous: Tensor | None) -> tuple[Tensor, Tensor]:
    """The cast with its gradient, and without. A write to `x` empties its readers, which outdates `previous`."""
    memory = x._value.memory
    if previous is None or memory.is_foreign or not any(each() is previous._value for each in memory.readers):
        previous = mapped("astype", unchanged, (x,), dtype)
    taped, untaped = (Tensor(previous._value, is_alias=True) for _ in range(2))
    return tape.derive(taped, (x, unchanged)), untaped


class _Block(Setting):
    """Each entry has casts of its own, which are freed as it ends."""

    def __init__(self, dtype: kp.DType | None) -> None:
        self._name, self._dtype = "autocast", dtype

    @property
    def _value(self) -> _Casts | None:  # type: ignore[override]
        return None if self._dtype is None else _Casts(self._dtype)


def autocast(dtype: Any = kp.bf16, enabled: bool = True) -> Any:
    """A block, or a decorator, within which products run in `dtype`, and ops that need range or precision in f32."""
    if isinstance(dtype, str | kp.Device):
        raise TypeError(f"autocast holds on every device, so it takes a dtype such as T.bfloat16, not {str(dtype)!r}")
    if (dtype := as_dtype(dtype)) not in (kp.f16, kp.bf16) and enabled:
        raise ValueError(f"autocast is to float16 or bfloat16, not {dtype}; enabled=False turns it off")
    return _Block(dtype if enabled else None)


def get_autocast_dtype() -> kp.DType | None:
    """The dtype of the `autocast` that is in force, or None."""
    return None if modes.autocast is None else modes.autocast.dtype


def with_own_casts(f: Callable[P, R]) -> Callable[P, R]:
    """For a function that is recorded. It must make its own casts, and leave none behind."""

    @functools.wraps(f, updated=())
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        if modes.autocast is None:
            return f(*args, **keywords)
        with _Block(modes.autocast.dtype):
            return f(*args, **keywords)

    return call


def lowered(x: R) -> R:
    """`x` in the dtype of autocast, if that is on and applies to it."""
    return modes.autocast.lowered(x) if modes.autocast is not None and is_castable(x) else x


def is_castable(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dtype in _CASTABLE


def _mark(op: Callable[P, R], convert: Callable[[Tensor, set[kp.DType]], Tensor]) -> Callable[P, R]:
    """`convert` gets each operand that autocast applies to, and the dtypes of all those."""

    @functools.wraps(op)
    def call(*args: Any, **keywords: Any) -> R:
        if modes.autocast is None:
            return op(*args, **keywords)
        given = [*args, *keywords.values()]
        dtypes = {x.dtype for x in given if is_castable(x)}
        converted: Any = [convert(x, dtypes) if is_castable(x) else x for x in given]
        with without_autocast:
            return op(*converted[: len(args)], **dict(zip(keywords, converted[len(args) :], strict=True)))

    return call


def autocast_low(op: Callable[P, R]) -> Callable[P, R]:
    """Marks a product, which runs in the low precision."""
    return _mark(op, lambda x, _: lowered(x))


def autocast_f32(op: Callable[P, R]) -> Callable[P, R]:
    """Marks an op that runs in f32."""
    return _mark(op, lambda x, _: cast(x, kp.f32))


def autocast_widest(op: Callable[P, R]) -> Callable[P, R]:
    """Marks an op that needs one dtype. It runs in f32 if its operands differ."""
    return _mark(op, lambda x, dtypes: cast(x, kp.f32) if len(dtypes) > 1 else x)
