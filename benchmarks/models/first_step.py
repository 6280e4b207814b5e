"""Times a model's first training step, in a new process with empty caches."""

import math
import pkgutil
import statistics
import time

import kernelpy as kp
from benchmarks.fresh_process import run_python
from benchmarks.models.steps import our_step
from benchmarks.timing import Times

BUDGET_SECONDS = 10
_ROUNDS = 3
_NO_DRIVER_CACHE = {"CUDA_CACHE_DISABLE": "1"}  # NVRTC would find its earlier results there


def against_budget(name: str, model: str) -> Times:
    """`model` is a name in this package, such as "gpt:GPT2"."""
    return Times(statistics.median(_seconds(name, model) for _ in range(_ROUNDS)), BUDGET_SECONDS)


def _seconds(name: str, model: str) -> float:
    return float(run_python("-c", f"import {__name__} as m; m.time_here({name!r}, {model!r})", **_NO_DRIVER_CACHE))


def time_here(name: str, path: str) -> None:
    model = pkgutil.resolve_name(f"{__package__}.{path}")
    step = our_step(name, model, model.batch())
    kp.device(name).synchronize()
    start = time.perf_counter()
    loss = step().item()
    print(time.perf_counter() - start)
    if not math.isfinite(loss):
        raise AssertionError(f"the first loss is {loss}")
