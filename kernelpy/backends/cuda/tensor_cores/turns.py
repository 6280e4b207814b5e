"""The turns that warpgroups take at the tensor cores. Each waits at a named barrier for the one before it to arrive."""

from __future__ import annotations

from kernelpy.backends.cuda.tensor_cores import ptx
from kernelpy.backends.cuda.tensor_cores.registers import WARPGROUP
from kernelpy.passes.tiles.indices import Index

_FIRST_BARRIER = 2  # 0 is the whole workgroup's, and 1 all the consumers'


def take(warpgroup: Index) -> None:
    ptx.run(warpgroup.b, f"bar.sync %0, {2 * WARPGROUP};", warpgroup + _FIRST_BARRIER)


def pass_on(warpgroup: Index, count: int) -> None:
    ptx.run(warpgroup.b, f"bar.arrive %0, {2 * WARPGROUP};", (warpgroup + 1) % count + _FIRST_BARRIER)


def begin(warpgroup: Index, count: int) -> None:
    with warpgroup.b.when(warpgroup.equals(count - 1)):
        pass_on(warpgroup, count)
