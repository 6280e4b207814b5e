"""Ways to run atomics on global and on shared memory."""

from contextlib import contextmanager

import pytest

import kernelpy as kp
from tests.support.devices import require

in_both_memories = pytest.mark.parametrize("is_shared", [False, True], ids=["global", "shared"])


def mostly_slow(dtypes, quick):
    """A loop on compare-and-swap takes a software adapter long to compile."""
    return [pytest.param(dtype, marks=() if dtype in quick else pytest.mark.slow) for dtype in dtypes]


@contextmanager
def atomics_of(device, dtype):
    """WGSL has 64-bit atomics only in part, and a device must say so."""
    require(device, dtype)
    try:
        yield
    except kp.DeviceError as error:
        assert device.family == "webgpu" and dtype.itemsize == 8
        assert "atomic" in str(error)


@kp.kernel(workgroup=200)
def on_cells(work: kp.Const, shared_shape: kp.Const, cells, values, old):
    """One workgroup does `work` on `cells`, or on a shared copy of them."""
    t = kp.local_id()
    if shared_shape is None:
        work(t, cells, values, old)
    else:
        copy, columns = kp.shared(shared_shape, cells.dtype), shared_shape[1]
        for k in range(t, cells.size, 200):
            copy[divmod(k, columns)] = cells[divmod(k, columns)]
        kp.barrier()
        work(t, copy, values, old)
        kp.barrier()
        for k in range(t, cells.size, 200):
            cells[divmod(k, columns)] = copy[divmod(k, columns)]
