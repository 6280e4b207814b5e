"""`T.checkpoint`: frees what a function's ops saved for the backward pass, and computes it again there.

The function runs once, and is taped as usual, while its ops are noted. It is those that run again, on snapshots of the
tensors from outside. So they draw the same numbers, their writes go to copies, and `T.jit` can replay all of it.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np

import kernelpy as kp
from kernelpy.interop.traces import contiguous
from tensor import _backward
from tensor._core import fusion, tape
from tensor._core.graph import Node
from tensor._core.modes import Setting, modes
from tensor._core.oplog import Op, logged, logged_with_numbers
from tensor._core.tensor import Tensor
from tensor._core.values import Value, unchanged
from tensor._transforms import gradients, trees
from tensor._transforms.jit import entries
from tensor._transforms.jit.entries import Entry, NumberSlot, Slot
from tensor._transforms.jit.log import CONSTANTS, NUMBERS
from tensor._transforms.jit.promises import Promise
from tensor._transforms.stand_ins import Start, stand_ins, starts_of

P = ParamSpec("P")
R = TypeVar("R")

# These depend on the graph behind their operands, which a snapshot lacks.
_BACKWARD_PASSES = {inspect.unwrap(_backward._of_leaves), inspect.unwrap(gradients._differentiated)}


def checkpoint(f: Callable[P, R], /, *args: P.args, **keywords: P.kwargs) -> R:
    """`f(*args, **keywords)`, keeping only its inputs. The backward pass computes the rest again, as it was."""
    if not callable(f):
        raise TypeError(f"checkpoint takes a function first, not {type(f).__name__}")
    if not modes.tracks_gradients:
        return f(*args, **keywords)
    with Setting("log", recorder := _Recorder(modes.log)):
        result = f(*args, **keywords)
    trees.flatten(result, leaves := list[Any]())
    recorder.close(leaves)
    return result


class _Ops:
    """The ops of a segment, with slots for their tensors. To `T.jit`, it is a constant that equals another like it."""

    def __init__(self) -> None:
        self.last, self.key = Entry(), list[Hashable]()
        self.inputs: list[int] = []  # the numbers of the tensors from outside
        self.roots: list[int] = []  # and of the results whose graph is to be recomputed

    def __call__(self, inputs: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        entries.run(self.last, tensors := dict(zip(self.inputs, inputs, strict=True)), numbers, self.roots)
        return [tensors[number] for number in self.roots]

    def __hash__(self) -> int:
        return len(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Ops) and (self.key, self.roots) == (other.key, other.roots)


class _Recorder:
    """Stands as the log of a thread, and passes each op on to any outer one.

    What it cannot note, such as a read by the host, ends a *segment*. Each segment is recomputed by itself.
    """

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        self.leaves: list[Tensor] = [] if outer is None else outer.leaves
        self._begin()

    def _begin(self) -> None:
        self._ops = _Ops()
        self._tensors: list[weakref.ref[Tensor]] = []
        self._numbers_by_id: dict[int, int] = {}
        self._inputs: list[Tensor] = []
        self._snapshots: list[Tensor] = []
        self._scalars: list[Any] = []

    def call(self, op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with Setting("log", self._outer):
            if op.is_view and not self._is_result(args[0]):  # one more input, whose index may change under `T.jit`
                return self._run(op, args, keywords)
            if op.function in _BACKWARD_PASSES or not _can_note((args, list(keywords.values()))):
                self._close_living()
                return self._run(op, args, keywords)
            entry = Entry(self._ops.last)
            entry.function, entry.modes = op.function, (modes.tracks_gradients, modes.fuses, modes.device)
            positional = [self._scalar(x) if op.takes_numbers and type(x) in NUMBERS else x for x in args]
            entry.arguments = entries.substituted((positional, list(keywords.items())), self._operand, Tensor)
            result = self._run(op, args, keywords)
        entry.result, self._ops.last = entries.substituted(result, self._result, Tensor), entry
        self._ops.key += entry.function, entry.modes, _comparable(entry.arguments)
        return result

    def _run(self, op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return op.function(*args, **keywords) if self._outer is None else self._outer.call(op, args, keywords)

    def _number(self, x: object) -> int | None:
        number = self._numbers_by_id.get(id(x))
        return number if number is not None and self._tensors[number]() is x else None

    def _is_result(self, x: object) -> bool:
        return (number := self._number(x)) is not None and number not in self._ops.inputs

    def _add(self, x: Tensor) -> int:
        self._numbers_by_id[id(x)] = number = len(self._tensors)
        self._tensors.append(weakref.ref(x))
        return number

    def _scalar(self, x: Any) -> NumberSlot:
        self._scalars.append(x)
        return NumberSlot(len(self._scalars) - 1)

    def _operand(self, x: Tensor) -> Slot:
        """Shared memory can change unseen, so each use of it has a snapshot of its own."""
        if (number := self._number(x)) is None or _is_shared(x):
            self._snapshots.append(_snapshot(x))
            self._inputs.append(x)
            self._ops.inputs.append(number := self._add(x))
        return Slot(number)

    def _result(self, x: Tensor) -> Slot:
        number = self._number(x)
        return Slot(self._add(x), contiguous(x.shape, x.dtype, x.device)) if number is None else Slot(number)

    def flush(self) -> None:
        with Setting("log", self._outer):
            self._close_living()
        if self._outer is not None:
            self._outer.flush()

    def _close_living(self) -> None:
        self.close([reference() for reference in self._tensors])

    def close(self, results: Sequence[Any]) -> None:
        """Ends the segment, and frees what the graphs of these results have saved in it."""
        ops, inputs, snapshots, scalars = self._ops, self._inputs, self._snapshots, self._scalars
        roots = {self._numbers_by_id[id(x)]: x for x in results if self._is_result(x)}
        # An input that was updated in place is a result too. Shared memory has no one graph in the second run.
        roots |= {n: x for n, x in zip(ops.inputs, inputs, strict=True) if not _is_shared(x)}
        ops.roots = list(roots)
        self._begin()
        if roots:
            _forget(ops, list(roots.values()), inputs, snapshots, *scalars)


def _is_shared(x: Tensor) -> bool:
    return type(x) is not Promise and x._value.memory.is_foreign


def _can_note(x: object) -> bool:
    """Whether it will be the same when the op runs again, unlike a bare array."""
    if isinstance(x, tuple | list):
        return all(map(_can_note, x))
    if isinstance(x, slice):
        return not any(isinstance(bound, Tensor) for bound in (x.start, x.stop, x.step))
    kinds = Tensor | float | complex | np.generic | kp.Device | np.dtype
    return type(x) in CONSTANTS or isinstance(x, kinds) or callable(x)


def _comparable(x: Any) -> Any:
    """1 equals 1.0 and True, and 0.0 equals -0.0, but an op may tell them apart."""
    if isinstance(x, tuple | list):
        return x if type(x) is Slot else (type(x), *map(_comparable, x))
    return repr(x) if isinstance(x, int | float | complex | np.generic) else x


@logged
def _snapshot(x: Tensor) -> Tensor:
    """It is taped, so that its node tells when the segment first used a tensor with a gradient."""
    with Setting("tracks_gradients", True):
        return tape.derive(Tensor(fusion.snapshot(x._value), is_alias=True), (x, unchanged))


@logged_with_numbers
def _forget(ops: _Ops, roots: list[Tensor], inputs: list[Tensor], snapshots: list[Tensor], *numbers: Any) -> None:
    if not (nodes := _saving_nodes(roots, snapshots)) or (starts := starts_of(inputs, snapshots)) is None:
        return
    segment = _Segment(ops, starts, numbers, len(nodes))
    for position, node in enumerate(nodes):
        node.tensors = [(None, edge) for _, edge in node.tensors]  # type: ignore[misc]
        node.recompute = partial(segment.saved_by, position)


def _saving_nodes(roots: Sequence[Tensor], snapshots: Sequence[Tensor]) -> list[Node]:
    """Those of a segment that have saved tensors, oldest first."""
    since = min((x._edge.node.time for x in snapshots if x._edge), default=None)
    found, frontier = set[Node](), [x._edge for x in roots]
    while frontier and since is not None:
        if (edge := frontier.pop()) and edge.node.time >= since and edge.node not in found:
            found.add(edge.node)
            frontier += edge.node.inputs
    return sorted((node for node in found if node.tensors), key=lambda node: node.time)


class _Segment:
    """Runs the ops again when the backward pass first needs what they saved."""

    def __init__(self, ops: _Ops, starts: Sequence[Start], numbers: Sequence[Any], count: int) -> None:
        self._ops, self._numbers, self._count = ops, numbers, count
        self._inputs = starts
        self._twins: dict[int, Node] | None = None  # the nodes of the second run

    def saved_by(self, position: int) -> list[Value]:
        if self._twins is None:
            self._twins = self._run()
        twin = self._twins.pop(position)
        values = twin.recompute() if twin.recompute else [value for value, _ in twin.tensors]
        twin.free()
        return values

    def _run(self) -> dict[int, Node]:
        if not self._inputs:  # the ops may have written the copies
            raise RuntimeError("an earlier backward pass stopped while it recomputed this checkpoint")
        inputs, self._inputs = stand_ins(self._inputs), []
        snapshots = list(map(_snapshot, inputs))
        nodes = _saving_nodes(self._ops(inputs, self._numbers), snapshots)
        if len(nodes) != self._count:
            raise RuntimeError("the ops of a checkpoint saved other tensors when they ran again; has a global changed?")
        return dict(enumerate(nodes))
