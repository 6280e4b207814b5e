"""One recording of a step, and all that a replay must do around its launches."""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.interop.traces import call_traced
from tensor._core import fusion, kernels
from tensor._core.modes import Setting, unrecorded
from tensor._core.recording import Recording
from tensor._core.tensor import Tensor
from tensor._core.values import Memory, Value, stored
from tensor._transforms import trees


def is_copied(argument: object) -> bool:
    """Whether an argument is data for each replay, and not part of what was recorded."""
    return isinstance(argument, Tensor) and not argument.requires_grad


class Exported(NamedTuple):
    graph: kp.Graph
    inputs: list[kp.Array]
    results: Any  # with an array in place of each tensor
    touched: set[Memory]
    grads_read: set[Tensor]  # those whose `.grad` it uses as it finds it
    grads_replaced: set[Tensor]
    mismatch: str | None  # why a second call would differ from the first


class SharedMemory:
    """What the recordings of one step have in common, so that each new shape takes little more memory."""

    def __init__(self) -> None:
        self.pool = kp.GraphPool()
        self.grads: dict[Tensor, Tensor] = {}
        self.is_in_use = False

    def lasting(self, tensor: Tensor, grad: Tensor, recording: Recording) -> Tensor:
        """A `.grad` that the step has made, in memory that the temporaries of no other recording have."""
        if not self.is_in_use:
            self.pool.reserve(grad._array())
            self.grads[tensor] = grad
            return grad
        kept = self.grads.get(tensor)
        is_alike = kept is not None and (kept.shape, kept.dtype, kept.device) == (grad.shape, grad.dtype, grad.device)
        if kept is None or not is_alike or weakref.ref(kept._value.memory) in recording.read:
            with unrecorded():
                kept = self.grads[tensor] = Tensor(_empty_like(grad))
        fusion.write(kept._value, grad._value)
        return kept


class Replay:
    def __init__(
        self,
        f: Callable[..., Any],
        structure: Any,
        arguments: Sequence[Any],
        device: kp.Device | None,
        shared: SharedMemory | None,
    ) -> None:
        """Records a call, and runs none of it. Without `shared`, it is for export, and cannot be run."""
        self._others = [x for x in arguments if not is_copied(x)]  # so that no other object takes the id of one
        pool = shared and shared.pool
        recording = None
        try:  # the end of the capture waits for the compiler, so it can fail too
            with kp.capture(device, reuse_memory=pool or True, for_export=not shared) as self._graph:
                recording = Recording(self._graph)
                with Setting("recording", recording), Setting("watched", []), Setting("log", None):
                    slots = self._record(f, structure, arguments, recording, shared)
                    self._note(recording)
                    self._refuse_aliases(_inputs(arguments))
        except BaseException:
            if recording is not None:
                _abandon(recording)
            raise
        recording.token.thread = None
        self._slots = list(map(stored, slots))
        if shared:
            shared.is_in_use = True
        else:
            self._lasting_change = self.mismatch()
            replaced = {x for x, before in recording.grads_before.items() if x._grad is not before}
            self._grad_uses = set(recording.grads_read), replaced
            _abandon(recording)

    def _record(
        self,
        f: Callable[..., Any],
        structure: Any,
        arguments: Sequence[Any],
        recording: Recording,
        shared: SharedMemory | None,
    ) -> list[kp.Array]:
        """Gives the slots as bare arrays, so that the memory of one survives only if the function has kept it."""
        slots = self._make_slots(arguments, for_export=not shared)
        for slot, value in zip(slots, _inputs(arguments), strict=True):
            slot.memory.stands_for_numpy = value.memory.stands_for_numpy
        self._keep(self._call(f, structure, arguments, slots), recording, shared)
        self._written_slots = [at for at, slot in enumerate(slots) if slot.memory in recording.written]
        return list(map(fusion.evaluate, slots))

    @staticmethod
    def _make_slots(arguments: Sequence[Any], for_export: bool) -> list[Value]:
        """Where each replay finds its inputs."""
        if not for_export:
            return list(map(_empty_like, _inputs(arguments)))
        with unrecorded():
            arrays = [_copy(fusion.evaluate(value))._array() for value in _inputs(arguments)]
        return list(map(stored, arrays))

    def _note(self, recording: Recording) -> None:
        self._constants, self._preparations = recording.constants, list(recording.preparations.values())
        self._written = [weakref.ref(memory) for memory in {*recording.written, *self._grad_memories()}]
        self._read, self._settings = recording.read, recording.settings
        self._required, self._grads_read = list(recording.required.values()), list(recording.grads_read.items())
        self.keeps_tensors = self._has_survivors(recording)

    def exported(self) -> Exported:
        """What was recorded `for_export`."""
        results = trees.rebuild(self._result_structure, (result for _, result in self._results))
        slots, touched = (
            [fusion.evaluate(slot) for slot in self._slots],
            set(filter(None, map(operator.call, self._read))),
        )
        return Exported(self._graph, slots, results, touched, *self._grad_uses, self._lasting_change)

    def _call(self, f: Callable[..., Any], structure: Any, arguments: Sequence[Any], slots: list[Value]) -> Any:
        unused = iter(slots)
        given = [Tensor(next(unused)) if is_copied(x) else x for x in arguments]
        args, keywords = trees.rebuild(structure, iter(given))
        result = f(*args, **keywords)
        left: list[Any] = []
        if trees.flatten((args, keywords), left) != structure or any(map(operator.is_not, left, given)):
            raise kp.CaptureError(
                "a frozen T.jit cannot record a change to a list or a dict among the arguments, since it gets a copy; "
                "update its tensors in place, or return the new ones"
            )
        return result

    def _keep(self, result: Any, recording: Recording, shared: SharedMemory | None) -> None:
        leaves: list[Any] = []
        self._result_structure = trees.flatten(result, leaves)
        # Bare arrays, so that a result's memory survives only if the function has kept it somewhere.
        self._results = [(True, x._array()) if isinstance(x, Tensor) else (False, x) for x in leaves]
        for tensor in recording.grads_before:
            if (grad := tensor._grad) is not None:
                grad._array()
                if shared and grad._value.memory.recording is recording.token:
                    tensor._grad = shared.lasting(tensor, grad, recording)
        self._grads = [(tensor, tensor._grad) for tensor in recording.grads_before]

    def _grad_memories(self) -> set[Memory]:
        return {grad._value.memory for _, grad in self._grads if grad is not None}

    def _has_survivors(self, recording: Recording) -> bool:
        """A tensor that the step made and kept is state, perhaps, and a replay would make it afresh."""
        expected = self._grad_memories()
        if set(recording.made) <= expected:
            return False
        gc.collect()
        return not set(recording.made) <= expected

    def mismatch(self) -> str | None:
        """Why its launches may no longer be right for the tensors that it used."""
        if self.keeps_tensors:
            return "it keeps a tensor that it made"
        for reference, was_required in self._required:
            if (tensor := reference()) is not None and (tensor._own_edge is None) is was_required:
                return "the requires_grad of a tensor changed"
        for tensor, grad in self._grads_read:
            if tensor._grad is not grad:
                return "a .grad was replaced"
        if any(now != then for now, then in self._settings):
            return "a setting of an optimiser changed, other than its rate"
        return None if self.can_recur() else "a tensor that it read was replaced"

    def can_recur(self) -> bool:
        for reference in self._read:
            if (memory := reference()) is None or memory.is_replaced:
                return False
        return not self.keeps_tensors

    def run(self, arguments: Sequence[Any]) -> Any:
        self._refuse_aliases(_inputs(arguments))
        for written in self._written:
            if (memory := written()) is not None and memory.readers:
                fusion.prepare_to_write(memory)
        return self.finish(arguments)

    def finish(self, arguments: Sequence[Any]) -> Any:
        """The first run starts here, since the readers of what it writes ran while it was recorded."""
        inputs = _inputs(arguments)
        for slot, value in zip(self._slots, inputs, strict=True):
            fusion.store(slot, value)
        for prepare in self._preparations:
            prepare()
        self._graph.replay()
        for at in self._written_slots:
            fusion.write(inputs[at], self._slots[at])
        for tensor, grad in self._grads:
            tensor._grad = grad
        return trees.rebuild(self._result_structure, (_copy(x) if is_array else x for is_array, x in self._results))

    def _refuse_aliases(self, inputs: Sequence[Value]) -> None:
        """The step works on copies of its arguments, which would not see each other's writes."""
        for at, value in enumerate(inputs):
            memory, is_written = weakref.ref(value.memory), at in self._written_slots
            is_repeated = is_written and sum(other.memory is value.memory for other in inputs) > 1
            if is_repeated or (memory in self._read and (is_written or memory in self._written)):
                raise ValueError("a frozen step cannot take a tensor that it writes and reaches another way; clone it")


def _abandon(recording: Recording) -> None:
    """None of its launches will run."""
    recording.token.is_abandoned = True
    for tensor, grad in recording.grads_before.items():
        tensor._grad = grad


def _inputs(arguments: Sequence[Any]) -> list[Value]:
    return [x._value for x in arguments if is_copied(x)]


def _empty_like(x: Tensor | Value) -> Value:
    return stored(kp.empty(x.shape, x.dtype, x.device))


def _copy(array: kp.Array) -> Tensor:
    return Tensor(stored(call_traced(kernels.compute, ((), array._descriptor), [array])))
