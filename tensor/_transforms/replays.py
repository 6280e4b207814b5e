"""One recording of a step, and all that a replay must do around its launches."""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from tensor._core import fusion
from tensor._core.modes import Setting
from tensor._core.recording import Recording
from tensor._core.tensor import Tensor
from tensor._core.values import Memory, Value, stored
from tensor._transforms import trees
from tensor._transforms.guards import Guards
from tensor._transforms.reach import has_state, state_of
from tensor.nn._module import watch


def is_copied(argument: object) -> bool:
    """Whether an argument is data for each replay, and not part of what was recorded."""
    return isinstance(argument, Tensor) and not argument.requires_grad


class Exported(NamedTuple):
    graph: kp.Graph
    inputs: list[kp.Array]
    results: Any  # with an array in place of each tensor
    touched: set[Memory]
    cleared: list[kp.Array]  # gradients whose old contents it never reads
    grads_read: set[Tensor]  # those whose `.grad` it uses as it finds it
    grads_replaced: set[Tensor]
    mismatch: str | None  # why a second call would differ from the first


class Replay:
    def __init__(
        self,
        f: Callable[..., Any],
        structure: Any,
        arguments: Sequence[Any],
        device: kp.Device,
        *,
        for_export: bool = False,
    ) -> None:
        """Records a call, and runs none of it until `finish`."""
        self._slots = [stored(kp.empty(x.shape, x.dtype, x.device)) for x in arguments if is_copied(x)]
        self._others = [x for x in arguments if not is_copied(x)]  # so that no other object takes the id of one
        self._load(arguments)
        state = state_of(f, self._others)
        with kp.capture(device, reuse_memory=True, for_export=for_export) as self._graph:
            recording = Recording(self._graph)
            try:
                with Setting("recording", recording):
                    for holder in filter(has_state, state.holders):
                        watch(holder)
                    self._keep(self._call(f, structure, arguments), recording)
            except BaseException:
                _abandon(recording)
                raise
        self._constants, self._preparations = recording.constants, list(recording.preparations.values())
        self._written = [weakref.ref(memory) for memory in {*recording.written, *self._grad_memories()}]
        self._written_slots = [at for at, slot in enumerate(self._slots) if slot.memory in recording.written]
        self._touched = weakref.WeakSet(filter(None, (memory() for memory in recording.read)))
        self._guards = Guards(state, recording)
        self._leaves_tensors = self._has_survivors(recording)
        try:
            self._refuse_aliases(arguments)
        except ValueError:
            _abandon(recording)
            raise
        if for_export:
            # A function that switches its model to training, or from it, does the same again.
            self._lasting_change = self.mismatch(ignoring={"training"})
            replaced = {x for x, before in recording.grads_before.items() if x._grad is not before}
            self._cleared = recording.cleared
            self._grad_uses = set(recording.grads_read), replaced
            _abandon(recording)

    def exported(self) -> Exported:
        """What was recorded `for_export`."""
        results = trees.rebuild(self._result_structure, (result for _, result in self._results))
        slots = [fusion.evaluate(slot) for slot in self._slots]
        return Exported(
            self._graph, slots, results, set(self._touched), self._cleared, *self._grad_uses, self._lasting_change
        )

    def _call(self, f: Callable[..., Any], structure: Any, arguments: Sequence[Any]) -> Any:
        slots = iter(self._slots)
        given = [Tensor(next(slots)) if is_copied(x) else x for x in arguments]
        args, keywords = trees.rebuild(structure, iter(given))
        result = f(*args, **keywords)
        left: list[Any] = []
        if trees.flatten((args, keywords), left) != structure or any(map(operator.is_not, left, given)):
            raise kp.CaptureError(
                "T.jit cannot record a change to a list or a dict among the arguments, since the step gets a copy; "
                "update its tensors in place, or return the new ones"
            )
        return result

    def _keep(self, result: Any, recording: Recording) -> None:
        leaves: list[Any] = []
        self._result_structure = trees.flatten(result, leaves)
        # Bare arrays, so that a result's memory survives only if the function has kept it somewhere.
        self._results = [(True, x._array()) if isinstance(x, Tensor) else (False, x) for x in leaves]
        self._grads = [(tensor, tensor._grad) for tensor in recording.grads_before]
        for _, grad in self._grads:
            if grad is not None:
                grad._array()

    def _grad_memories(self) -> set[Memory]:
        return {grad._value.memory for _, grad in self._grads if grad is not None}

    def _has_survivors(self, recording: Recording) -> bool:
        """A tensor that the step made and kept is state, perhaps, and a replay would make it afresh."""
        if set(recording.made) <= self._grad_memories():
            return False
        gc.collect()
        return not set(recording.made) <= self._grad_memories()

    def mismatch(self, ignoring: Container[str] = ()) -> str | None:
        """Why the function might now do something else."""
        return "it keeps a tensor that it made" if self._leaves_tensors else self._guards.change(ignoring)

    def can_recur(self) -> bool:
        return not self._leaves_tensors and self._guards.can_hold()

    def run(self, arguments: Sequence[Any]) -> Any:
        self._refuse_aliases(arguments)
        self._load(arguments)
        for prepare in self._preparations:
            prepare()
        for written in self._written:
            if (memory := written()) is not None and memory.readers:
                fusion.prepare_to_write(memory)
        return self.finish(arguments)

    def _load(self, arguments: Sequence[Any]) -> None:
        for slot, value in zip(self._slots, _inputs(arguments), strict=True):
            fusion.write(slot, value)

    def finish(self, arguments: Sequence[Any]) -> Any:
        self._graph.replay()
        for at in self._written_slots:
            fusion.write(_inputs(arguments)[at], self._slots[at])
        for tensor, grad in self._grads:
            tensor._grad = grad
        return trees.rebuild(self._result_structure, (_copy(x) if is_array else x for is_array, x in self._results))

    def _refuse_aliases(self, arguments: Sequence[Any]) -> None:
        """The step works on copies of its arguments, which would not see each other's writes."""
        inputs = _inputs(arguments)
        for at, value in enumerate(inputs):
            memory, is_written = value.memory, at in self._written_slots
            is_repeated = is_written and sum(other.memory is memory for other in inputs) > 1
            if is_repeated or (memory in self._touched and (is_written or weakref.ref(memory) in self._written)):
                raise ValueError(
                    "T.jit cannot pass a tensor that the step writes and also reaches another way; clone it"
                )


def _abandon(recording: Recording) -> None:
    """None of its launches will run."""
    recording.token.is_abandoned = True
    for tensor, grad in recording.grads_before.items():
        tensor._grad = grad


def _inputs(arguments: Sequence[Any]) -> list[Value]:
    return [x._value for x in arguments if is_copied(x)]


def _copy(array: kp.Array) -> Tensor:
    copy = stored(kp.empty(array.shape, array.dtype, array.device))
    fusion.write(copy, stored(array))
    return Tensor(copy)
