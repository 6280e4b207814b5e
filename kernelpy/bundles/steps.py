"""Turns the steps of a graph into those of a manifest, and collects their shaders."""

from __future__ import annotations

import re
import string
import struct
from collections.abc import Hashable
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.analysis.certain_stores import certain_stores
from kernelpy.backends.device import SLOT_BYTES, Device, Launch, Step
from kernelpy.backends.reports import Site
from kernelpy.backends.webgpu import emitter
from kernelpy.backends.webgpu.browser import BROWSER, LIMITS, WIDEST_DISPATCH, Portable
from kernelpy.backends.webgpu.shader.shader_ir import Shader
from kernelpy.bundles.buffers import Buffers, Fill, GpuBuffer, Json
from kernelpy.ir.nodes import Buffer, Param
from kernelpy.passes.linear_grid import group_counter
from kernelpy.runtime.arrays.views import View

_WINDOW_BYTES = LIMITS["binding_bytes"]


class Shaders:
    def __init__(self, buffers: Buffers) -> None:
        self.described: list[Json] = []
        self.files: dict[str, bytes] = {}
        self._buffers = buffers
        self._numbers: dict[Hashable, int] = {}

    def step(self, device: Device, step: Step) -> Json:
        if isinstance(step, Launch):
            return self._dispatch(device, step)
        return {"op": "clear", "buffer": self._buffers.of(device, step.storage).number}

    def _dispatch(self, device: Device, launch: Launch) -> Json:
        portable, block = launch.run, bytearray(launch.block)
        assert isinstance(portable, Portable)
        program = portable.shader.program
        storages = dict(zip(program.arrays, launch.storages, strict=True))
        by_slot = {array.slot: storage for array, storage in storages.items()}
        for array in portable.read:  # these come first, since a launch may read an element before it stores it
            self._buffers.use(device, by_slot[array.slot], _view_in(launch.block, array))
        for array in portable.only_written:
            elements = partial(certain_stores, portable.program, array, launch.grid, partial(_argument, launch.block))
            self._buffers.use(device, by_slot[array.slot], Fill(_view_in(launch.block, array), elements))
        firsts: dict[GpuBuffer, tuple[Buffer, int]] = {}  # the array that binds each, and its offset
        hosts: dict[Buffer, Buffer] = {}
        for array in (binding.array for binding in portable.shader.bindings):
            buffer, place = self._buffers.of(device, storages.pop(array)), SLOT_BYTES * array.slot
            offset = buffer.offset_of(*struct.unpack_from("<q", block, place))
            host, start = firsts.setdefault(buffer, (array, offset))
            if host is not array:
                hosts[array], offset = host, (offset - start) // array.dtype.itemsize
            struct.pack_into("<q", block, place, offset)
        for unused in storages:  # an address would make each export differ
            struct.pack_into("<q", block, SLOT_BYTES * unused.slot, 0)

        starts = {buffer: range(0, buffer.nbytes, _WINDOW_BYTES) for buffer in firsts}
        windows = {array: len(starts[buffer]) for buffer, (array, _) in firsts.items()}
        key = portable, *hosts.items(), *windows.items()
        if key not in self._numbers:
            self._numbers[key] = self._add(portable.bound(hosts, windows))
        groups = group_counter(program)(launch.grid)
        BROWSER._require(f"the number of workgroups for {program.name}", groups, "workgroups")
        rows = -(-groups // WIDEST_DISPATCH)
        return {
            "op": "dispatch",
            "shader": self._numbers[key],
            "workgroups": [-(-groups // rows), rows, 1],
            "arguments": struct.unpack(f"<{len(block) // 4}I", block),
            "bindings": [
                {"buffer": buffer.number, "offset": start, "bytes": min(buffer.nbytes - start, _WINDOW_BYTES)}
                for buffer in firsts
                for start in starts[buffer]
            ],
        }

    def _add(self, shader: Shader) -> int:
        number, name, (code, entry) = len(self.described), shader.program.name, emitter.emit(shader)
        file = f"shaders/{number}-{re.sub('[^A-Za-z0-9]+', '_', name).strip('_')[:40]}.wgsl"
        self.files[file] = str(code).encode()
        self.described.append(
            {
                "name": name,
                "file": file,
                "entry": entry,
                "log": shader.has_log,
                "bindings": ["read_write" if binding.is_writable else "read" for binding in shader.bindings],
                "sites": list(map(_site, shader.sites)),
            }
        )
        return number


def _argument(block: bytes, param: Param) -> NDArray[Any]:
    return np.frombuffer(block, param.dtype.dtype, 1, SLOT_BYTES * param.slot)


def _view_in(block: bytes, array: Buffer) -> View:
    rank, itemsize = len(array.shape), array.dtype.itemsize
    address, *slots = struct.unpack_from(f"<{1 + 2 * rank}q", block, SLOT_BYTES * array.slot)
    return View(address, tuple(slots[:rank]), tuple(itemsize * stride for stride in slots[rank:]), itemsize)


def _site(site: Site) -> Json:
    texts = [""]
    for literal, hole, _, _ in string.Formatter().parse(site.message.template):
        texts[-1] += literal
        texts += [""] * (hole is not None)
    error, where = site.message.error, site.where
    return {
        "error": error and error.__name__,
        "texts": texts,
        "dtypes": [dtype.name for dtype in site.dtypes],
        # A bundle is published, so it has no folders of the machine that made it.
        "where": where and f"{PurePath(where.file).name}, line {where.line}: {where.text.strip()}",
    }
