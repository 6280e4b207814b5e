"""A launch as data: the guards that a call must pass, and how to fill its argument block.

This is most of the plan for `fill[n](x)`, where `x` is a contiguous NumPy vector of f32:

    n, x = Input(0), Input(1)
    length = Item(NumPyField(x, "shape"), 0)
    guards = [
        Compare("is", Call(type, (n,)), Known(int)),
        Compare("<=", 1, n),
        Compare("is", Call(type, (x,)), Known(np.ndarray)),
        Compare("is", NumPyField(x, "dtype"), Known(np.dtype("f4"))),
        Compare("==", NumPyField(x, "ndim"), 1),
    ]
    slots = [Slot("q", n), Slot("q", NumPyField(x, "data")), Slot("q", length), Slot("q", 1)]

Guards are tested in order, and each may rely on those before it: machine code reads a field of `x` without asking
again whether `x` is an array. Equal values are computed once, where they are first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from kernelpy.backends.device import Device, Executable
from kernelpy.lang import guards


class Input(NamedTuple):
    """One of the objects in a bound call, which has the grid, every argument, then `device=` and `workgroup=`."""

    position: int


class Known:
    """An object that is the same in every call."""

    def __init__(self, value: object) -> None:
        self.value = value


class Field(NamedTuple):
    """One of the `__slots__` of a `kp.Array` or of its descriptor."""

    owner: Value
    name: str


class NumPyField(NamedTuple):
    """`data` is an address, and `flags` has bits. `shape` and `strides` appear only in an `Item`."""

    array: Value
    name: Literal["dtype", "ndim", "flags", "data", "shape", "strides"]


class Item(NamedTuple):
    of: Value  # a tuple
    position: int


class Call(NamedTuple):
    """A call of a Python function on objects. An exception that it raises reaches the kernel's caller."""

    function: Callable[..., Any] | str  # or the name of a method of the first argument
    arguments: tuple[Value, ...] = ()


class Arithmetic(NamedTuple):
    """On integers that never wrap. `op` is "&" or one of `symbolic.OPERATORS`."""

    op: str
    left: Value
    right: Value


Value = int | Input | Known | Field | NumPyField | Item | Call | Arithmetic


class Compare(NamedTuple):
    """The first two operators are for objects, and the others for integers."""

    op: Literal["is", "is not", "==", "!=", "<="]
    left: Value
    right: Value


class AnyOf(NamedTuple):
    """As with Python's `or`, an alternative is tested only if those before it fail."""

    alternatives: tuple[Compare, ...]


class FloatInRange(NamedTuple):
    """The float is 0, or its magnitude is more than `above` and no more than `at_most`."""

    value: Value
    above: float
    at_most: float


class Unchanged(NamedTuple):
    """Something that the kernel read from outside, such as a global, still has the value that it was compiled with."""

    observed: guards.Guard


Guard = Compare | AnyOf | FloatInRange | Unchanged


class Slot(NamedTuple):
    format: str  # as `struct` has it: "q" or "Q" for an integer, "d" or "f4x" for a float, and such as "16s" for bytes
    value: Value


class LaunchPlan(NamedTuple):
    inputs: int  # how many
    guards: Sequence[Guard]
    notifications: Sequence[Call]  # tell the owners of arrays that they will be written, once all guards have passed
    slots: Sequence[Slot]
    grid: Sequence[Value]
    storages: Sequence[Value]
    device: Device
    run: Executable
    has_foreign_arrays: bool
    is_delegated: bool = False  # then `run` is a `Delegate`, `storages` has arrays, and its launches count themselves
