"""The rows for fused chains and eager ops on tensors."""

from types import ModuleType
from typing import Any

import numpy as np

import tensor as T
from benchmarks.data import check, random
from benchmarks.gpu import LARGE_BATCH, require_torch, require_torchs_card
from benchmarks.machine import require_device, require_module
from benchmarks.timing import Times, compare, wall_clock

_TOLERANCE = 1e-5
_TINY_BATCH = 1000


def chain(library: ModuleType, x: Any, y: Any) -> Any:
    """Six elementwise ops."""
    return library.tanh(x * 1.5 + y) * x - library.exp(y)


def fused_chain(name: str, n: int) -> Times:
    """Against eager PyTorch on the CPU, and `torch.compile` on a GPU. Both sides allocate their result."""
    torch, device, hosts = *torch_beside(name), (random(n), random(n))
    ours = [T.asarray(host, device=device) for host in hosts]
    theirs = [torch.from_numpy(host).to(torch_device(name)) for host in hosts]
    their_chain, batch = (chain, 1) if name == "cpu" else (torch.compile(chain, dynamic=False), LARGE_BATCH)
    check(chain(T, *ours).numpy(), their_chain(torch, *theirs).cpu().numpy(), _TOLERANCE)
    return compare(
        wall_clock(lambda: T.evaluate(chain(T, *ours)), batch, device.synchronize),
        wall_clock(lambda: their_chain(torch, *theirs), batch, torch_wait(torch, name)),
    )


def eager_op(name: str, n: int) -> Times:
    """The host's time for one op on tiny tensors, from the call to its launch."""
    torch, device, host = *torch_beside(name), random(2, n)
    x, y = (T.asarray(row, device=device) for row in host)
    their_x, their_y = torch.from_numpy(host).to(torch_device(name))
    check((x + y).numpy(), np.add(*host))
    with T.fusion(False):
        return compare(
            wall_clock(lambda: x + y, _TINY_BATCH, device.synchronize),
            wall_clock(lambda: their_x + their_y, _TINY_BATCH, torch_wait(torch, name)),
        )


def torch_beside(name: str) -> tuple[ModuleType, Any]:
    """PyTorch, and our device on the same hardware."""
    if name == "cpu":
        return require_module("torch"), require_device(name)
    return require_torch(), require_torchs_card(name)


def torch_device(name: str) -> str:
    return "cpu" if name == "cpu" else "cuda"


def torch_wait(torch: ModuleType, name: str) -> Any:
    return (lambda: None) if name == "cpu" else torch.cuda.synchronize
