"""How the warps of a workgroup combine their totals."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir import ops
from kernelpy.ir.nodes import Space
from kernelpy.ir.traversal import with_controls
from tests.support.compiling import lowered
from tests.support.values import assert_same, small_numbers


def centre_twice(x):
    i = kp.global_id()
    for _ in kp.unroll(range(2)):
        x[i] -= kp.group_sum(x[i])


@pytest.mark.parametrize(("threads", "is_by_one_thread"), [(256, False), (1024, True)])
def test_only_one_thread_combines_the_totals_of_many_warps(threads, is_by_one_thread):
    program = lowered(kp.kernel(workgroup=threads)(centre_twice), np.ones(threads, np.int32), grid=threads)
    reads = (pair for pair in with_controls(program.body) if pair[0].op is ops.LOAD_PACK)
    assert {bool(branches) for read, branches in reads if read.buffer.space is Space.SHARED} == {is_by_one_thread}


def test_one_total_does_not_overwrite_the_last(device):
    threads = 1024 if device.family == "cuda" else 256
    x = small_numbers(threads, np.int32)
    once = x - x.sum(dtype=np.int32)
    kp.kernel(workgroup=threads)(centre_twice)[threads](x, device=device)
    assert_same(x, once - once.sum(dtype=np.int32))
