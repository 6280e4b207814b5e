"""Threads that cooperate: each workgroup adds up 256 elements as a tree in shared memory."""

import numpy as np

import kernelpy as kp
from kernelpy import kernel


@kernel(workgroup=256)
def block_sums(x, out):
    part = kp.shared(256, x.dtype)
    i, t = kp.global_id(), kp.local_id()
    # The grid is rounded up to whole workgroups, so the last one may reach past the end.
    part[t] = x[i] if i < len(x) else 0
    step = 128
    while step > 0:
        kp.barrier()
        if t < step:
            part[t] += part[t + step]
        step //= 2
    if t == 0:
        out[kp.group_id()] = part[0]


if __name__ == "__main__":
    numbers = np.arange(1, 1001, dtype=np.int32)
    for device in kp.devices():
        sums = kp.empty(4, kp.i32, device)
        block_sums[len(numbers)](kp.asarray(numbers, device=device), sums)
        print(f"{device.name:<10} {sums.numpy()} add up to {sums.numpy().sum()}")
