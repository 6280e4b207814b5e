"""The rows for batches of small matrices through `T.linalg`, beside NumPy on the CPU and PyTorch on CUDA."""

from functools import partial

import numpy as np

import tensor as T
from benchmarks.data import check
from benchmarks.machine import require_device, require_module
from benchmarks.row import Row
from benchmarks.targets import Faster
from benchmarks.timing import Times, compare, wall_clock

_COUNT = 100_000
_MOST_FOR_EIGH = 12_500  # PyTorch's fails on the whole batch, for which cuSOLVER wants tens of gigabytes
_CASES = [(3, "float32"), (5, "float32"), (8, "float32"), (3, "float64"), (8, "float64")]
_COMPARED = {"solve": lambda x: x, "eigh": lambda x: x[0], "svd": lambda x: x[1]}  # what no choice of signs changes


def batch(name: str, device: str, size: int, dtype: str) -> Times:
    random, where = np.random.default_rng(0), require_device(device)
    a = random.normal(size=(_COUNT, size, size))
    b = random.normal(size=(_COUNT, size, 1))
    # These systems are well conditioned, but their rows come in any order.
    systems = np.take_along_axis(a + 2 * size * np.eye(size), b.argsort(1), 1)
    operands = [x.astype(dtype) for x in {"solve": (systems, b), "eigh": (a + a.mT,), "svd": (a,)}[name]]
    ours = partial(getattr(T.linalg, name), *(T.asarray(x, device=device) for x in operands))
    in_numpy = partial(getattr(np.linalg, name), *operands)
    check(_COMPARED[name](ours()).numpy(), _COMPARED[name](in_numpy()), 1e-4)
    if device == "cpu":
        return compare(wall_clock(ours), wall_clock(in_numpy))
    torch = require_module("torch")
    theirs = [torch.as_tensor(x, device=device).split(_MOST_FOR_EIGH if name == "eigh" else _COUNT) for x in operands]

    def peer() -> object:
        return list(map(getattr(torch.linalg, name), *theirs))

    return compare(wall_clock(ours, 1, where.synchronize), wall_clock(peer, 1, torch.cuda.synchronize))


def small_matrix_rows() -> list[Row]:
    return [
        Row(
            f"{device}-small-{name}".removeprefix("cpu-"),
            device,
            peer,
            Faster(target),
            {f"{size}x{size} f{dtype[-2:]}": partial(batch, name, device, size, dtype) for size, dtype in _CASES},
        )
        for device, peer, target in (("cpu", "NumPy", 5), ("cuda", "PyTorch", 1))
        for name in _COMPARED
    ]
