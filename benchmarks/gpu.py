"""The rows that time kernels on device arrays.

Vulkan and CUDA share no events, so both sides of every row are timed by the host's clock, over a
batch long enough to hide the one wait at its end.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks import kernels
from benchmarks.data import POISON, check, poisoned, random
from benchmarks.machine import UnavailableError, require_device, require_module
from benchmarks.timing import Timer, Times, compare, wall_clock

LARGE_BATCH = 100
_TINY_BATCH = 1000
_TRITON_BLOCK = 1024


def cuda_add(n: int) -> Times:
    torch = require_torch()
    host_x, host_y = random(n), random(n)
    ours = our_add(require_device("cuda"), host_x, host_y, LARGE_BATCH)
    x, y = torch.from_numpy(host_x).cuda(), torch.from_numpy(host_y).cuda()
    out = torch.full_like(x, POISON)
    peer = torch_timer(torch, lambda: torch.add(x, y, out=out), LARGE_BATCH)
    check(out.cpu().numpy(), host_x + host_y)
    return compare(ours, peer)


def webgpu_add(n: int) -> Times:
    device, torch = require_torchs_card("webgpu"), require_torch()
    ours = our_add(device, random(n), random(n), LARGE_BATCH)
    # An add moves three elements for a copy's two, so the copy is longer, to move the same bytes.
    source = torch.rand(n * 3 // 2, device="cuda")
    copy = torch.full_like(source, POISON)
    peer = torch_timer(torch, lambda: copy.copy_(source), LARGE_BATCH)
    if not torch.equal(copy, source):
        raise AssertionError("PyTorch's copy differs from its source")
    return compare(ours, peer)


def cuda_launch(n: int) -> Times:
    torch, triton_add = require_torch(), require_module("benchmarks.triton_kernels").add
    host_x, host_y = random(n), random(n)
    ours = our_add(require_device("cuda"), host_x, host_y, _TINY_BATCH)
    x, y = torch.from_numpy(host_x).cuda(), torch.from_numpy(host_y).cuda()
    out, grid = torch.full_like(x, POISON), (-(-n // _TRITON_BLOCK),)
    peer = torch_timer(torch, lambda: triton_add[grid](x, y, out, n, _TRITON_BLOCK), _TINY_BATCH)
    check(out.cpu().numpy(), host_x + host_y)
    return compare(ours, peer)


def webgpu_launch(n: int) -> Times:
    device, x, y = require_device("webgpu"), random(n), random(n)
    ours = our_add(device, x, y, _TINY_BATCH)
    by_hand = require_module("benchmarks.wgpu_add").HandWrittenAdd(device.info["adapter"], x, y, poisoned(n))
    by_hand.launch()
    check(by_hand.result(), x + y)
    return compare(ours, wall_clock(by_hand.launch, _TINY_BATCH, by_hand.result))


def our_add(device: kp.Device, host_x: NDArray[np.float32], host_y: NDArray[np.float32], batch: int) -> Timer:
    n, add = len(host_x), kernels.add
    x, y, out = (kp.asarray(array, device=device) for array in (host_x, host_y, poisoned(n)))
    add[n](x, y, out)
    check(out.numpy(), host_x + host_y)
    return wall_clock(lambda: add[n](x, y, out), batch, device.synchronize)


def torch_timer(torch: ModuleType, call: Callable[[], object], batch: int) -> Timer:
    """Also makes the first call, whose result is there to be checked."""
    call()
    torch.cuda.synchronize()
    return wall_clock(call, batch, torch.cuda.synchronize)


def require_torch() -> ModuleType:
    torch = require_module("torch")
    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch sees no CUDA device")
    return torch


def require_torchs_card(name: str) -> kp.Device:
    device = require_device(name)
    if name == "webgpu" and "nvidia" not in device.info["adapter"].lower():
        raise UnavailableError(f"WebGPU runs on {device.info['adapter']}, which is not PyTorch's card")
    return device
