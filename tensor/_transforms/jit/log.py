"""The log of one call under plain `T.jit`.

An op that has come at this point before is only noted, and gives promises. At the first op that is new, the log
catches up by running what it has noted, and then runs each op as it comes, and adds it to the tree. A *flush* ends the
sequence, when the call returns or when something needs the elements of a tensor. It replays what is still to run.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Hashable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import backlog, open_hooks, uninterrupted
from tensor._core import fusion
from tensor._core.dtypes import COMPLEXES, SIGNED, UNSIGNED
from tensor._core.modes import Setting, modes
from tensor._core.oplog import Effects, Op, turns
from tensor._core.tensor import Tensor
from tensor._core.values import Memory
from tensor._transforms.jit import entries
from tensor._transforms.jit.abandoning import abandon_results
from tensor._transforms.jit.entries import Entry, NumberSlot, Slot
from tensor._transforms.jit.promises import Promise, fulfil
from tensor._transforms.jit.tree import Tree

_MAX_TENSORS = 20_000  # in one sequence
_MAX_NEW_BYTES = 256 << 20  # of the inputs that were made during the call, which the log keeps alive
CONSTANTS = {bool, int, str, range, NoneType, EllipsisType, kp.DType}
NUMBERS = {int, float, complex, *(x.dtype.type for x in (*SIGNED, *UNSIGNED, kp.f16, kp.f32, kp.f64, *COMPLEXES))}
_INT_LIMITS = sorted({limit for dtype in (*SIGNED, *UNSIGNED) for limit in (dtype.min, dtype.max + 1)})
_FLOAT_LIMITS = [2.0**-149, kp.f8e4m3.max, kp.f8e5m2.max, kp.f16.max, kp.bf16.max, kp.f32.max]
_SEQUENCES = tuple, list
_new = object.__new__

backlog.when_abandoned.append(abandon_results)


class _UnloggableError(Exception):
    pass


class Log:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.has_new_ops, self.ops, self.replayed_ops = False, 0, 0
        self._start = modes.clock = modes.clock + 1
        self._begin()

    def _begin(self) -> None:
        self._last = self._tree.root
        self._is_behind = True  # whether the sequence so far has yet to run
        self._count = 0  # of the tensors that it has numbered
        self._inputs: dict[Tensor, int] = {}
        self._by_number: dict[int, Tensor] = {}  # the same, the other way round
        self._results: dict[int, weakref.ref[Tensor]] = {}
        self._numbers_by_id: dict[int, int] = {}  # of the results that are not promises
        self._memories: dict[Memory, Tensor] = {}  # the first input in each
        self._scalars: list[Any] = []
        self._guarded: list[Entry] = []
        self._new_bytes = 0
        self.leaves: list[Tensor] = []  # those whose `.grad` may be a promise

    def call(self, op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if op.is_view and self._is_plain_input(args[0]):
            return _unlogged(op, args, keywords)  # so that a changing index gives a new input, and no new sequence
        self.ops += 1
        with turns.lock:
            if modes.step is not None and (not open_hooks or backlog.has_backlog()):
                key: list[Any] = [op.function, modes.tracks_gradients, modes.fuses, modes.device]
                try:
                    self._describe(args, key, op.takes_numbers)
                    if keywords:
                        self._describe((*keywords, *keywords.values()), key)
                    entry = self._last.children.get(whole := tuple(key))
                    is_new = entry is None or (entry.guards and not _hold(entry))
                    if entry is not None and not is_new and entry.can_wait and self._is_behind:
                        self._last, result = entry, entry.result
                        if entry.guards:
                            self._guarded.append(entry)
                        if type(result) is Slot:
                            return self._promised(result)
                        return None if result is None else self._all_promised(result)
                except (_UnloggableError, TypeError):  # a constant may be unhashable
                    is_new = False
                except BaseException:  # the op is half noted, and the step may catch this and go on
                    self.flush()
                    raise
                if is_new:
                    try:
                        return self._add(op, args, keywords, whole)
                    except BaseException:
                        self.flush()
                        raise
            self._end_sequence(False)
        if modes.step is None:  # the call is over, and an exception kept it from dropping its log
            modes.log = None
        try:
            return backlog.call_deferring(_unlogged, op, args, keywords)
        finally:
            backlog.finish_launches()  # another library may have its tensors

    def _is_plain_input(self, x: Any) -> bool:
        if type(x) is Promise or not isinstance(x, Tensor) or self._result(x) is not None:
            return False
        return not _has_gradient(x) or (not modes.tracks_gradients and x._base is None and x.is_leaf)

    def _result(self, x: Tensor) -> int | None:
        """The number of a tensor that an op of this sequence has computed."""
        number = self._numbers_by_id.get(id(x))
        return number if number is not None and self._results[number]() is x else None

    def _describe(self, items: Sequence[Any], key: list[Any], takes_numbers: bool = False) -> None:
        """Adds to `key` all that an op may depend on. A tensor is its number, and a constant follows its type."""
        for x in items:
            if (kind := type(x)) is Promise and x._log is self:
                key.append(x._number)
            elif takes_numbers and kind in NUMBERS:
                key.append((kind, _range_of(x)) if kind is int or kind is float or kind is complex else (kind,))
                self._scalars.append(x)
            elif isinstance(x, Tensor):
                if (number := self._inputs.get(x) if self._is_behind else self._number(x)) is None:
                    self._add_input(x, key)
                else:
                    key.append(number)
            elif kind in CONSTANTS:
                key += kind, x
            elif isinstance(x, _SEQUENCES):
                key += kind, len(x)
                self._describe(x, key)
            elif kind is slice:
                key.append(kind)
                self._describe((x.start, x.stop, x.step), key)
            elif isinstance(x, float | complex | np.generic):
                key += kind, repr(x)  # 0.0 equals -0.0, and NaN equals nothing
            elif callable(x) or isinstance(x, kp.Device | np.dtype):
                key += kind, x
            else:
                raise _UnloggableError

    def _number(self, x: Tensor) -> int | None:
        return self._inputs[x] if x in self._inputs else self._result(x)

    def _add_input(self, x: Tensor, key: list[Any]) -> None:
        value, edge = x._value, x._own_edge
        memory = value.memory
        if edge is not None and (edge.node.leaf is None or edge.node.leaf() is not x):
            raise _UnloggableError  # its gradient goes on to a graph that the log lacks
        if memory.is_foreign or (x._base is not None and _has_gradient(x)):
            raise _UnloggableError
        if memory.born >= self._start:
            self._new_bytes += memory.nbytes
            if self._count and (self._count > _MAX_TENSORS or self._new_bytes > _MAX_NEW_BYTES):
                raise _UnloggableError
        if value.array is None or memory.recording is not None:
            with Setting("log", None):
                fusion.evaluate(value)
        self._inputs[x], self._by_number[self._count] = self._count, x
        self._count += 1
        key += value.descriptor, edge is None, x._base_edge is None
        if (first := self._memories.setdefault(memory, x)) is not x:
            key.append((self._inputs[first],))

    def _promised(self, slot: Slot) -> Tensor | None:
        number, like = slot
        if like is None:  # the op gives a tensor that it was given, or a leaf
            return self._results[number]() if number in self._results else self._by_number[number]
        promise = _new(Promise)
        promise._like, promise._log, promise._number = like, self, number
        self._results[number], self._count = weakref.ref(promise), number + 1
        return promise

    def _all_promised(self, result: Any) -> Any:
        return type(result)([self._promised(x) if type(x) is Slot else self._all_promised(x) for x in result])

    # Ops that are new

    def _add(self, op: Op, args: tuple[Any, ...], keywords: dict[str, Any], key: tuple[Any, ...]) -> Any:
        entry, effects, self.has_new_ops = Entry(self._last), Effects(), True
        entry.function, entry.modes = op.function, key[1:4]
        entry.inputs, entry.numbers = len(self._inputs), len(self._scalars)
        scalars = iter(range(self._last.numbers, entry.numbers))
        positional = [NumberSlot(next(scalars)) if op.takes_numbers and type(x) in NUMBERS else x for x in args]
        given: list[Tensor] = []

        def slot_of(x: Tensor) -> Slot:
            given.append(x)
            return Slot(x._number) if type(x) is Promise else self._slot(x)

        entry.arguments = entries.substituted((positional, list(keywords.items())), slot_of, Tensor)
        if self._is_behind:
            self._tree.memory.make_room()
            uninterrupted(self._run, False, False)
        outside = [x for x in (x if x._base is None else x._base for x in given) if self._is_from_outside(x)]
        before = [(x._own_edge, x._value.descriptor) for x in outside]
        with Setting("effects", effects):
            result = backlog.call_deferring(_unlogged, op, args, keywords)
        # Python could see at once that an input has got a gradient, or has moved.
        entry.can_wait = effects.is_pure and before == [(x._own_edge, x._value.descriptor) for x in outside]
        entry.result, entry.guards = entries.substituted(result, self._slot, Tensor), effects.guards
        entry.draws |= effects.draws
        self._tree.add(entry, key)
        self._last = entry
        self._guarded += [entry] * bool(entry.guards)
        if not entry.can_wait or self._count > _MAX_TENSORS:
            self.flush()
        return result

    def _slot(self, x: Tensor) -> Slot:
        if (number := self._number(x)) is not None:
            return Slot(number)
        number, self._count = self._count, self._count + 1
        self._numbers_by_id[id(x)], self._results[number] = number, weakref.ref(x)
        return Slot(number, x._value.descriptor)

    def _is_from_outside(self, x: Tensor) -> bool:
        return x._value.memory in self._memories and self._result(x) is None

    # Running what was noted

    def flush(self, *, is_last: bool = False) -> None:
        with turns.lock:
            if open_hooks:
                backlog.finish_launches_unless_interrupted()
            self._end_sequence(is_last)

    def _end_sequence(self, is_last: bool) -> None:
        if self._last.parent is not None and self._is_behind:
            uninterrupted(self._finish, is_last)
        elif self._count or self._scalars or self.leaves or self._last.parent or not self._is_behind:
            for entry in self._guarded:
                entry.can_wait &= _hold(entry)  # the step changes a global after a launch that reads it
            self._begin()

    def _finish(self, is_last: bool) -> None:
        try:
            self._run(True, is_last)
        finally:
            self._begin()

    def _run(self, replays: bool, is_last: bool) -> None:
        last, self._is_behind = self._last, False
        inputs, scalars = self._by_number, self._scalars[: last.numbers]
        if len(inputs) > last.inputs:  # those of an op that is not in the sequence
            inputs = dict([*inputs.items()][: last.inputs])
        alive = {number: x for number, reference in self._results.items() if (x := reference()) is not None}

        def made(number: int, tensor: Tensor) -> Tensor:
            if number not in alive:
                return tensor
            fulfil(promise := alive[number], tensor)
            self._numbers_by_id[id(promise)] = number
            return promise

        try:
            for entry in self._guarded:
                if not _hold(entry):
                    entry.can_wait = False
                    raise RuntimeError(_CHANGED_GLOBAL)
            with Setting("log", None), turns.random_lock if last.draws else turns.lock:
                if replays and kp.uncaptured(self._tree.replay, last, inputs, scalars, alive, self.leaves, is_last):
                    self.replayed_ops += last.depth
                else:
                    with Setting("effects", None):
                        kp.uncaptured(entries.run, last, dict(inputs), scalars, (), made)
        except BaseException:
            for promise in alive.values():
                promise._log = None
            for leaf in self.leaves:
                if type(leaf._grad) is Promise:
                    leaf._grad = None
            raise


_CHANGED_GLOBAL = (
    "a step under T.jit changed a variable after launching a kernel that reads it, and before that launch had run; "
    "pass the value as an argument of the kernel"
)


def _unlogged(op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with Setting("log", None):
        return op.function(*args, **keywords)


def _hold(entry: Entry) -> bool:
    return all(guard.holds() for guard in entry.guards)


def _has_gradient(x: Tensor) -> bool:
    """Whether it requires one, or is a view that has yet to learn that it does."""
    return x._own_edge is not None or (x._base is not None and x._base_edge is None and x._base._own_edge is not None)


def _range_of(number: Any) -> Hashable:
    """A launch refuses a Python number that its type cannot hold. It must do so at once, and not in a replay."""
    if type(number) is complex:
        return _range_of(number.real), _range_of(number.imag)
    return bisect.bisect(_INT_LIMITS, number) if type(number) is int else bisect.bisect(_FLOAT_LIMITS, abs(number) or 1)
