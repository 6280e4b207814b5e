"""The smallest useful kernel, run on NumPy arrays on every device present."""

import numpy as np

import kernelpy as kp
from kernelpy import kernel


@kernel
def saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


if __name__ == "__main__":
    x = np.arange(5, dtype=np.float32)
    y = np.ones_like(x)
    for device in kp.devices():
        out = np.zeros_like(x)
        saxpy[len(x)](2.0, x, y, out, device=device)
        print(f"{device.name:<10} {out}")
