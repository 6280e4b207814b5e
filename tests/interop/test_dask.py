"""The Dask example, on a real cluster of processes."""

import os

import numpy as np
import pytest

from tests.support.devices import only_on

distributed = pytest.importorskip("dask.distributed")


@only_on("cpu")
@pytest.mark.slow
def test_a_stencil_over_chunks_matches_numpy_on_the_whole(device):
    import dask.array as da

    import dask_stencil

    heat = expected = np.random.default_rng(0).integers(0, 100, (45, 70)).astype(np.float32)
    for _ in range(3):  # exact, in eighths
        wide = np.pad(expected, 1, "edge")
        expected = expected / 2 + (wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]) / 8
    with dask_stencil.local_cluster(2) as cluster, distributed.Client(cluster) as client:
        actual = dask_stencil.diffused(da.from_array(heat, chunks=(16, 25)), 3, device).compute()
        workers = client.run(lambda: (os.getpid(), device.launches)).values()
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert len({os.getpid(), *(pid for pid, _ in workers)}) == 3
    assert sum(launches for _, launches in workers) == 9 * 3
