"""The rows for a training step of an MLP: 784-512-512-10, with ReLU, cross-entropy and a fused Adam."""

import gc
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

import tensor as T
from benchmarks.data import check, random
from benchmarks.tensors import torch_beside, torch_device, torch_wait
from benchmarks.timing import Times, compare, wall_clock

_CHECKED_STEPS = 5
_BATCHES = 64  # of random labels; with fewer, the model learns them, and subnormal gradients slow a CPU down
_STEADY_STEPS = 10, 1000

Step = Callable[[Any, Any], Any]


def plain_against_eager(name: str, batch: int) -> Times:
    """Both sides run the step's Python at every call."""
    return _timed(*_Pair(name, batch).checked(frozen=False, as_graph=False))


def frozen_against_eager(name: str, batch: int) -> Times:
    return _timed(*_Pair(name, batch).checked(frozen=True, as_graph=False))


def frozen_against_graph(name: str, batch: int) -> Times:
    """Neither side runs the step's Python. Both copy the batch in, and the loss out."""
    return _timed(*_Pair(name, batch).checked(frozen=True, as_graph=True))


def peak_memory(batch: int) -> Times:
    """In bytes, on CUDA, with the model and without the data. It fails if ours grows over a thousand steps."""
    pair = _Pair("cuda", batch)
    gc.collect()  # or what earlier rows left would be freed while this one is measured
    device, cuda = pair.device, pair.torch.cuda
    our_base, their_base = device.memory_used, cuda.memory_allocated()
    device.reset_peak_memory()
    cuda.reset_peak_memory_stats()
    (_, ours, theirs), used = pair.checked(frozen=False, as_graph=False), []
    for number in range(_CHECKED_STEPS + 1, _STEADY_STEPS[-1] + 1):
        ours(), theirs()
        used += [device.memory_used] * (number in _STEADY_STEPS)
    if used[0] != used[1]:
        raise AssertionError(f"memory went from {used[0]} to {used[1]} bytes between steps {_STEADY_STEPS}")
    return Times(device.peak_memory - our_base, cuda.max_memory_allocated() - their_base)


class _Pair:
    """The same data, and then the same model, in both libraries."""

    def __init__(self, name: str, batch: int) -> None:
        self.torch, self.device = torch_beside(name)
        self._name, self._there = name, torch_device(name)
        hosts = [(random(batch, 784) - 0.5, (10 * random(batch)).astype(np.int32)) for _ in range(_BATCHES)]
        self._our_data = [(T.asarray(x, device=self.device), T.asarray(y, device=self.device)) for x, y in hosts]
        self._their_data = [(self._in_torch(x), self._in_torch(y).long()) for x, y in hosts]
        if name != "cpu":  # cuBLAS takes its workspaces once for each thread, and they are not the model's
            square = self._in_torch(random(64, 64)).requires_grad_()
            self.torch.nn.functional.linear(square, square, square[0]).sum().backward()

    def _in_torch(self, host: np.ndarray) -> Any:
        return self.torch.from_numpy(host).to(self._there)

    def checked(self, frozen: bool, as_graph: bool) -> tuple["_Pair", Callable[[], Any], Callable[[], Any]]:
        torch, their_model = self.torch, _mlp(self.torch.nn).to(self._there)
        with T.default_device(self.device):
            our_model = _mlp(T.nn)
            our_model.load_state_dict({key: T.asarray(x.cpu().numpy()) for key, x in their_model.state_dict().items()})
        our_step = T.jit(_step(our_model, T.nn.cross_entropy, T.optim.Adam(our_model.parameters())), frozen=frozen)
        optimiser = torch.optim.Adam(their_model.parameters(), fused=True, capturable=as_graph)
        their_step = _step(their_model, torch.nn.functional.cross_entropy, optimiser)
        if as_graph:
            their_step = graphed(torch, their_step, optimiser, *(x.clone() for x in self._their_data[0]))
        ours, theirs = _in_turn(our_step, self._our_data), _in_turn(their_step, self._their_data)
        check(*(np.array([step().item() for _ in range(_CHECKED_STEPS)]) for step in (ours, theirs)), 1e-3)
        return self, ours, theirs

    def wait_for_torch(self) -> None:
        torch_wait(self.torch, self._name)()


def _timed(pair: _Pair, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Times:
    batch = 1 if pair.device == "cpu" else 20
    return compare(wall_clock(ours, batch, pair.device.synchronize), wall_clock(theirs, batch, pair.wait_for_torch))


def _mlp(nn: ModuleType) -> Any:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def _step(model: Any, criterion: Step, optimiser: Any) -> Step:
    def step(x: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        loss = criterion(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step


def graphed(torch: ModuleType, step: Step, optimiser: Any, x_slot: Any, label_slot: Any) -> Step:
    """The whole step as a CUDA graph that reads the slots. The warm-up that a capture needs is undone."""
    params, side, graph = optimiser.param_groups[0]["params"], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    starts = [param.detach().clone() for param in params]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(x_slot, label_slot)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step(x_slot, label_slot).detach()
    for param, start in zip(params, starts, strict=True):
        param.detach().copy_(start)
        for state in optimiser.state[param].values():
            state.zero_()

    def replay(x: Any, labels: Any) -> Any:
        x_slot.copy_(x)
        label_slot.copy_(labels)
        graph.replay()
        return loss.clone()

    return replay


def _in_turn(step: Step, batches: list[Any]) -> Callable[[], Any]:
    upcoming = itertools.cycle(batches)
    return lambda: step(*next(upcoming))
