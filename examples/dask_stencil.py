"""Diffuses heat over a Dask array, with a kernel on each chunk, on a cluster of processes."""

import argparse

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import kernelpy as kp


@kp.kernel
def diffuse(heat, out):
    i, j = kp.global_id(0), kp.global_id(1)
    last_row, last_column = heat.shape[0] - 1, heat.shape[1] - 1
    vertical = heat[max(i - 1, 0), j] + heat[min(i + 1, last_row), j]
    horizontal = heat[i, max(j - 1, 0)] + heat[i, min(j + 1, last_column)]
    out[i, j] = 0.5 * heat[i, j] + 0.125 * (vertical + horizontal)


def run_steps(chunk, kernel, steps, device):
    heat, spare = kp.asarray(chunk, device=device), kp.empty(chunk.shape, chunk.dtype, device)
    for _ in range(steps):
        kernel[chunk.shape](heat, spare)
        heat, spare = spare, heat
    return heat.numpy()


def diffused(heat, steps, device="cpu"):
    """Each step spoils one more element at a chunk's edge, so chunks overlap by as many as there are steps."""
    options = {"kernel": diffuse, "steps": steps, "device": device}
    return heat.map_overlap(run_steps, depth=steps, boundary="none", meta=np.empty((0, 0), heat.dtype), **options)


def local_cluster(workers):
    """The workers share this machine's cores, so each kernel takes one."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"KERNELPY_NUM_THREADS": "1"}}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or its status page takes port 8787 anyway
    return LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with local_cluster(options.workers) as cluster, Client(cluster):
        heat = da.random.default_rng(0).random((options.size,) * 2, np.float32, chunks=-(-options.size // 4))
        after = diffused(heat, options.steps, options.device)
        means, spreads = da.compute([heat.mean(), after.mean()], [heat.std(), after.std()])
    print("The mean went from {:.4f} to {:.4f}, and the spread from {:.4f} to {:.4f}.".format(*means, *spreads))


if __name__ == "__main__":
    main()
