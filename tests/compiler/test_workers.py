"""A worker process generates the same code from pickled IR as this process does."""

import pickle

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends import workers
from kernelpy.backends.compiling import Job
from kernelpy.backends.cuda import emitter as cuda
from kernelpy.backends.cuda.architectures import HOPPER
from kernelpy.backends.webgpu import emitter as wgsl
from kernelpy.ir import pickling
from tests.support.tile_kernels import matmul


@kp.kernel(workgroup=64)
def histogram(x, counts, total):
    value = x[kp.global_id()]
    assert value >= 0, "negative"
    counts[int(kp.exp(value)) % len(counts)] += 1
    total[kp.group_id()] = kp.group_sum(value)


def translation_of(kernel, *args, grid):
    kernel.source("cuda", *args, grid=grid)
    (*_, (newest, *_)) = kernel._specialisations.values()
    return newest.translation


def test_a_worker_generates_the_same_code():
    a, x = kp.empty((256, 256), kp.bf16), np.empty(256, np.float32)
    product = translation_of(matmul, a, a, kp.empty(a.shape), 128, 64, grid=(2, 2))
    threads = translation_of(histogram, x, np.empty(8, np.int32), x[:4].copy(), grid=256)
    worker = workers._Worker()
    try:
        worker.receive()

        def remotely(*call):
            worker.send(job := Job("test", 0, *call))
            worker.receive()
            assert job.is_done
            return job.result()

        assert remotely(wgsl.source, threads) == wgsl.source(threads)
        assert remotely(cuda.source, threads) == cuda.source(threads)
        theirs, ours = remotely(cuda.emit, product, HOPPER), cuda.emit(product, HOPPER)
    finally:
        worker.stop()
    assert (theirs.printed.text, theirs.printed.sites) == (ours.printed.text, ours.printed.sites)
    assert theirs.pipeline.maps[0].descriptor.dtype is ours.pipeline.maps[0].descriptor.dtype


def test_nothing_is_sent_that_would_import_the_users_code():
    with pytest.raises(pickle.PicklingError, match="translation_of"):
        pickling.dumps(Job("test", 0, translation_of))
