"""One training step in both libraries, from the same weights and batch: cross-entropy, and a fused AdamW."""

import gc
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import tensor as T
from benchmarks.data import check
from benchmarks.tensors import torch_beside, torch_device, torch_wait
from benchmarks.timing import Times, compare, wall_clock
from benchmarks.training import graphed

EAGER, COMPILED, GRAPHED = "PyTorch", "torch.compile", "a CUDA graph"

_RATE = 1e-4
_CHECKED_STEPS = 4
_BATCH = 5

Step = Callable[[], Any]


class Model(NamedTuple):
    size: str
    build: Callable[[ModuleType], Any]  # from `T.nn` or `torch.nn`; it gives a row of logits for each label
    batch: Callable[[], tuple[np.ndarray, np.ndarray]]  # inputs and labels
    dtype: str = "bfloat16"
    tune: Callable[[Any], Any] = lambda x: x  # what a user of PyTorch would do to its model and its inputs, for speed
    tolerance: float = 2e-2  # of losses that are rounded to bf16


def speed(name: str, model: Model, peer: str) -> Times:
    torch, device = torch_beside(name)
    ours, theirs = _steps(name, model, peer)
    _check_losses(model, ours, theirs)
    batch = 1 if name == "cpu" else _BATCH
    return compare(wall_clock(ours, batch, device.synchronize), wall_clock(theirs, batch, torch_wait(torch, name)))


def peak_memory(name: str, model: Model, peer: str) -> Times:
    """In bytes, from the first step on: all but the weights and the batch, so with the optimiser's state."""
    torch, device = torch_beside(name)
    ours, theirs = _steps(name, model, peer)
    gc.collect()  # or what earlier rows left would be freed while this one is measured
    our_base = device.memory_used
    device.reset_peak_memory()
    peak_of = _peak_on_the_cpu if name == "cpu" else _peak_on_cuda
    their_peak = peak_of(torch, lambda: _check_losses(model, ours, theirs))
    return Times(device.peak_memory - our_base, their_peak)


def _peak_on_cuda(torch: ModuleType, run: Step) -> int:
    base = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - base


def _peak_on_the_cpu(torch: ModuleType, run: Step) -> int:
    """There only PyTorch's profiler counts what it allocates and frees."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    return max(itertools.accumulate(nbytes for _, nbytes in changes))


def our_step(name: str, model: Model, batch: tuple[np.ndarray, np.ndarray], weights: Any = None) -> Step:
    """It needs no PyTorch. Without `weights`, they are random."""
    dtype = getattr(T, model.dtype)
    with T.default_device(name):
        module = model.build(T.nn)
        if weights is not None:
            module.load_state_dict({key: T.asarray(x.numpy()) for key, x in weights.items()})
        given = [T.asarray(x, dtype=dtype if x.dtype.kind == "f" else T.int32) for x in batch]
    optimiser = T.optim.AdamW(module.to(dtype).parameters(), lr=_RATE)
    step = T.jit(_training(lambda x, labels: T.nn.cross_entropy(module(x), labels), optimiser))
    T.evaluate(*given, *module.parameters())
    return lambda: step(*given)


def _steps(name: str, model: Model, peer: str) -> tuple[Step, Step]:
    torch, batch, there = torch_beside(name)[0], model.batch(), torch_device(name)
    module, dtype = model.build(torch.nn), getattr(torch, model.dtype)
    ours = our_step(name, model, batch, module.state_dict())
    module = model.tune(module.to(there, dtype))
    inputs, labels = (torch.from_numpy(x).to(there, dtype if x.dtype.kind == "f" else torch.int64) for x in batch)
    inputs = model.tune(inputs)

    def loss(x: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(module(x), labels)

    optimiser = torch.optim.AdamW(module.parameters(), lr=_RATE, fused=True, capturable=peer == GRAPHED)
    step = _training(torch.compile(loss, dynamic=False) if peer == COMPILED else loss, optimiser)
    if peer == GRAPHED:
        step = graphed(torch, step, optimiser, inputs, labels)
    return ours, lambda: step(inputs, labels)


def _training(loss: Callable[[Any, Any], Any], optimiser: Any) -> Callable[[Any, Any], Any]:
    def step(x: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        value = loss(x, labels)
        value.backward()
        optimiser.step()
        return value

    return step


def _check_losses(model: Model, ours: Step, theirs: Step) -> None:
    check(*(np.array([step().item() for _ in range(_CHECKED_STEPS)]) for step in (ours, theirs)), model.tolerance)
