"""Records a sequence of ops as a program, and makes tensors of what each replay gives."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.interop.traces import Program, ProgramMemory
from tensor._backward import ancestors
from tensor._core import fusion, tape
from tensor._core.graph import Edge, Node, Postponed
from tensor._core.modes import Setting, enable_grad, unrecorded
from tensor._core.oplog import turns
from tensor._core.tensor import Tensor
from tensor._core.values import Memory, stored
from tensor._ops.views import make_view_of
from tensor._transforms.jit import entries
from tensor._transforms.jit.entries import Entry

_CHANGED_GLOBAL = (
    "a step under T.jit has no gradient, since a variable that one of its kernels read has changed; "
    "pass that as an argument"
)


class _Output(NamedTuple):
    """A position counts through the inputs, and then through the outputs."""

    memory: int  # the position of the first tensor that has its memory
    base: int | None
    is_freed: bool  # whether a backward pass has freed its graph
    has_graph: bool


class RecordedSequence:
    """The ops run once, on stand-ins. It is a `CaptureError` if a replay could not leave things as they would."""

    def __init__(
        self,
        last: Entry,
        inputs: dict[int, Tensor],
        numbers: list[Any],
        wanted: list[int],
        recycled: list[int],
        is_last: bool,
        memory: ProgramMemory,
    ) -> None:
        self._last, self._input_numbers, self._wanted = last, list(inputs), wanted
        self.was_recomputed = False

        def record(*operands: Any) -> tuple[list[kp.Array], list[kp.Array]]:
            stand_ins = _stand_ins(list(inputs.values()), operands)
            edges, tensors = [x._own_edge for x in stand_ins], dict(zip(inputs, stand_ins, strict=True))
            with Setting("watched", []):
                entries.run(last, tensors, operands[len(inputs) :], wanted)
                outputs = _with_bases(stand_ins, [tensors[number] for number in wanted])
                self._outputs = _described(stand_ins, outputs)
                arrays = [x._array() for x in outputs]
            self._written = [at for at, x in enumerate(stand_ins) if x._value.memory.was_written]
            if any(map(operator.is_not, edges, (x._own_edge for x in stand_ins))):
                raise kp.CaptureError("the ops give an input a gradient")
            if any(output.has_graph for output in self._outputs) and (self._written or not is_last):
                raise kp.CaptureError("a backward pass is yet to come")
            return arrays, [tensors[number]._array() for number in recycled]

        self._program = Program(record, [x._value.array for x in inputs.values()] + numbers, memory)
        self._with_graphs = [at for at, x in enumerate(self._outputs) if x.has_graph]
        self._views = [(at, x.base) for at, x in enumerate(self._outputs, len(inputs)) if x.base is not None]

    def replay(self, inputs: dict[int, Tensor], numbers: list[Any], promises: list[Tensor]) -> None:
        given = tuple(inputs.values())
        for at in self._written:
            memory = given[at]._value.memory
            memory.was_written = True
            if memory.readers:
                fusion.prepare_to_write(memory)
        arrays = self._program.run([x._value.array for x in given] + numbers)
        tensors = [*given, *promises, *[object.__new__(Tensor) for _ in arrays[len(promises) :]]]
        for at, (array, output) in enumerate(zip(arrays, self._outputs, strict=True)):
            tensor = tensors[position := len(given) + at]
            Tensor.__init__(
                tensor, stored(array, tensors[output.memory]._value.memory if output.memory < position else None)
            )
            tensor.__class__, tensor._log = Tensor, None
            if output.is_freed:
                tensor._own_edge = Edge(Node((), None, None), 0, array._descriptor)
        if self._with_graphs:
            self._postpone_graph(tensors, numbers)
        for position, base in self._views:
            make_view_of(tensors[base], tensors[position])

    def _postpone_graph(self, tensors: list[Tensor], numbers: list[Any]) -> None:
        """A replay makes no graph, since few results of a step ever get a backward pass."""
        given, edges = tuple(tensors[: len(self._input_numbers)]), list[weakref.ref[Edge]]()
        results = tuple([tensors[len(given) + at] for at in self._with_graphs])
        with enable_grad():
            tape.record(results, given, Postponed(self._make_graph, numbers, edges), given)
        edges += [weakref.ref(x._own_edge) for x in results if x._own_edge]

    def _make_graph(self, numbers: list[Any], edges: list[weakref.ref[Edge]], postponed: Node) -> None:
        """Runs the ops again, and puts their graph where it would have been. Later calls will not replay."""
        self.was_recomputed = True
        with turns.lock, unrecorded():
            if type(postponed.backward) is not Postponed:  # another thread has done it
                return
            if not all(guard.holds() for entry in self._last.sequence() for guard in entry.guards):
                raise RuntimeError(_CHANGED_GLOBAL)
            (given,) = tape.unpacked(postponed)
            stand_ins = [Tensor(x._value, is_alias=True).requires_grad_(x.requires_grad) for x in given]
            tensors, wanted = dict(zip(self._input_numbers, stand_ins, strict=True)), self._wanted
            with Setting("effects", None):
                entries.run(self._last, tensors, numbers, wanted)
            outputs = _with_bases(stand_ins, [tensors[number] for number in wanted])
            roots = [edge for at in self._with_graphs if (edge := outputs[at]._edge)]
            nodes = sorted({node for root in roots for node in ancestors(root)}, key=operator.attrgetter("time"))
            for count, node in enumerate(nodes, 1):
                node.time = postponed.time - 1 + count / len(nodes)
            moves = [(x._own_edge, leaf._own_edge) for x, leaf in zip(stand_ins, given, strict=True)]
            for edge, to in [*moves, *zip(map(operator.call, edges), roots, strict=True)]:
                if edge and to:
                    edge.node, edge.number = to.node, to.number
            postponed.free()


def _stand_ins(inputs: list[Tensor], arrays: Sequence[Any]) -> list[Tensor]:
    memories: dict[Memory, Memory] = {}
    stand_ins = []
    for x, array in zip(inputs, arrays, strict=False):
        value = stored(array, memories.get(x._value.memory))
        memories[x._value.memory] = value.memory
        stand_ins.append(Tensor(value).requires_grad_(x._own_edge is not None))
    return stand_ins


def _with_bases(inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Even a base that the step has dropped decides what a write to its view does to gradients."""
    known = {*inputs, *outputs}
    return [*outputs, *dict.fromkeys(x._base for x in outputs if x._base is not None and x._base not in known)]


def _described(inputs: list[Tensor], outputs: list[Tensor]) -> list[_Output]:
    leaves = {edge.node for x in inputs if (edge := x._own_edge)}
    positions = {x: at for at, x in enumerate([*inputs, *outputs])}
    memories = {x._value.memory: at for x, at in reversed(positions.items())}
    described = []
    for x in outputs:
        edge, base = x._edge, None if x._base is None else positions[x._base]
        is_freed = edge is not None and edge.node.backward is None and edge.node.leaf is None
        reached = [] if edge is None or is_freed else _leaves_under(edge)
        if not leaves.issuperset(reached):
            raise kp.CaptureError("a result has a graph that could not be made again")
        described.append(_Output(memories[x._value.memory], base, is_freed, bool(reached)))
    return described


def _leaves_under(edge: Edge) -> list[Node]:
    try:
        return [node for node in ancestors(edge) if node.leaf is not None]
    except RuntimeError as error:
        raise kp.CaptureError("a result has a graph that is partly freed") from error
