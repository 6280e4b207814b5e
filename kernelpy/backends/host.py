"""The memory of the devices that work on host memory, and so take NumPy arrays without a copy."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernelpy import limits
from kernelpy.backends.device import Bytes, Device, Storage
from kernelpy.backends.hooks import refuse_wait_in_capture
from kernelpy.backends.memory_pool import Block, Pool

_CACHE_LINE = 64
LIMITS = {"workgroup_threads": 1024, "shared_bytes": limits.SHARED_BYTES.most, "local_bytes": limits.LOCAL_BYTES.most}


def aligned_block(nbytes: int) -> Block:
    """New memory that starts on a cache line, and its address."""
    if nbytes > sys.maxsize // 2:
        raise MemoryError(f"cannot allocate {nbytes} bytes")
    raw = np.empty(nbytes + _CACHE_LINE, np.uint8)
    aligned = raw[-raw.ctypes.data % _CACHE_LINE :]
    return aligned, aligned.ctypes.data


class HostDevice(Device):
    """A launch on it has finished when it returns."""

    _in_host_memory = True

    def __init__(self, name: str, adapter: str, driver: str, limits: Mapping[str, int], *, is_software: bool) -> None:
        super().__init__(name, adapter, driver, limits, is_software=is_software)
        self.capabilities = replace(self.capabilities, adds_doubles=True)
        self._usage = self._blocks = Pool(aligned_block, largest=sys.maxsize)

    def _idle_in_pool(self) -> int:
        self._blocks.collect()
        return self._blocks.idle_bytes

    def synchronize(self) -> None:
        refuse_wait_in_capture()

    def _trim(self, most_idle: int) -> None:
        self._blocks.trim(most_idle)

    _allocate = property(operator.attrgetter("_blocks.allocate"))

    def _write(self, storage: Storage, data: Bytes) -> None:
        storage.memory[: len(data)] = data

    def _read(self, storage: Storage, start: int, stop: int) -> Bytes:
        return np.array(storage.memory[start:stop])

    def _zero(self, storage: Storage) -> None:
        storage.memory[: storage.nbytes] = 0
