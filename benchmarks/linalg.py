"""The rows for factorisations of one large matrix, beside NumPy on the CPU and PyTorch on CUDA."""

from functools import partial
from typing import Any

import numpy as np

import tensor as T
from benchmarks.data import check
from benchmarks.machine import require_device, require_module
from benchmarks.row import Row
from benchmarks.targets import Faster
from benchmarks.timing import Times, compare, wall_clock

_TOLERANCES = {"float32": 1e-3, "float64": 1e-11}


def factor(name: str, device: str, dtype: str, n: int) -> Times:
    our_wait, hosts = require_device(device).synchronize, _operands(name, dtype, n)
    ours = partial(getattr(T.linalg, name), *(T.asarray(x, device=device) for x in hosts))
    _check(name, hosts, ours(), _TOLERANCES[dtype])
    if device == "cpu":
        return compare(wall_clock(ours), wall_clock(partial(getattr(np.linalg, name), *hosts)))
    torch = require_module("torch")
    peer = partial(getattr(torch.linalg, name), *(torch.tensor(x, device=device) for x in hosts))
    peer()
    return compare(wall_clock(ours, wait=our_wait), wall_clock(peer, wait=torch.cuda.synchronize))


def _operands(name: str, dtype: str, n: int) -> list[Any]:
    a, b = np.split(np.random.default_rng().standard_normal((n + 1, n), dtype), [n])
    if name in ("cholesky", "eigh"):
        return [a @ a.T / n + np.eye(n, dtype=dtype)]
    return [a, b[0]] if name == "solve" else [a]


def _check(name: str, hosts: list[Any], result: Any, tolerance: float) -> None:
    """The factors must give the matrix back, and a solution the right side."""
    a = hosts[0]
    match name, [x.numpy() for x in (result if isinstance(result, tuple) else [result])]:
        case "solve", [x]:
            check(a @ x / np.linalg.norm(x), hosts[1] / np.linalg.norm(x), tolerance)
        case "cholesky", [lower]:
            check(np.tril(lower) @ lower.T, a, tolerance)
        case "qr", [q, r]:
            check(q.T @ a, np.triu(r), tolerance)
        case "eigh", [values, vectors]:
            check(vectors * values @ vectors.T, a, tolerance)
        case _, [u, s, vh]:
            check(u.T @ a @ vh.T, np.diag(s), tolerance)


def linalg_rows() -> list[Row]:
    rows = []
    for device, peer in ("cpu", "NumPy"), ("cuda", "PyTorch"):
        for names, sizes, target in ("solve cholesky qr", (2048, 1777), 0.5), ("svd eigh", (512, 443), 0.25):
            for name in names.split():
                shapes = [("float32", sizes[0]), *(("float64", n) for n in sizes)]
                cases = {f"{n}x{n} f{dtype[-2:]}": partial(factor, name, device, dtype, n) for dtype, n in shapes}
                rows.append(Row(f"{device}-{name}".removeprefix("cpu-"), device, peer, Faster(target), cases))
    return rows
