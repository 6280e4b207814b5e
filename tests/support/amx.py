"""Intel's AMX written out in NumPy, so that any processor can run the code that is generated for it."""

import ctypes
import struct
import threading
from collections import defaultdict

import numpy as np

from kernelpy.backends.cpu import amx, emitter, explaining, interrupts
from kernelpy.backends.cpu.assembly import I64, VOID
from kernelpy.passes.tiles.panel_lowering import VectorUnit

_NAMES = ["sttilecfg", "ldtilecfg", "tilezero", "tileloadd64", "tileloaddt164", "tilestored64"]
_NAMES += [row.name for row in amx.INSTRUCTIONS]


def flushed(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.float32(0), x)


class Registers:
    """Those of one thread. Whatever the processor would fault on raises."""

    configuration = bytes(64)
    tiles = ()

    def sttilecfg(self, address, *_):
        ctypes.memmove(address, self.configuration, 64)

    def ldtilecfg(self, address, *_):
        self.configuration = ctypes.string_at(address, 64)
        palette, *lengths = struct.unpack("<B15x8H16x8B8x", self.configuration)
        widths, heights = lengths[:8], lengths[8:]
        assert palette <= 1 and max(widths) <= 64 and max(heights) <= 16
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights, widths, strict=True)] * palette

    def tilezero(self, tile, *_):
        self.tiles[tile][:] = 0

    def in_memory(self, tile, address, stride):
        height, width = shape = self.tiles[tile].shape
        memory = (ctypes.c_char * ((height - 1) * stride + width)).from_address(address)
        return np.ndarray(shape, np.uint8, memory, strides=(stride, 1))

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile][:] = self.in_memory(tile, address, stride)

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        self.in_memory(tile, address, stride)[:] = self.tiles[tile]

    def factors(self, a, b, dtypes):
        words = self.tiles[b].view(dtypes[1]).reshape(len(self.tiles[b]), -1, 4 // np.dtype(dtypes[1]).itemsize)
        return self.tiles[a].view(dtypes[0]), words.transpose(0, 2, 1).reshape(-1, words.shape[1])

    def tdpbf16ps(self, total, a, b):
        x, y = (flushed((bits.astype(np.uint32) << 16).view(np.float32)) for bits in self.factors(a, b, "HH"))
        totals = self.tiles[total].view(np.float32)
        totals[:] = flushed(flushed(totals) + flushed(flushed(x[:, :, None] * y).sum(1)))

    def execute(self, name, total, a, b):
        if hasattr(self, name):
            return getattr(self, name)(total, a, b)
        x, y = self.factors(a, b, [{"s": np.int8, "u": np.uint8}[sign] for sign in name[4:6]])
        self.tiles[total].view(np.int32)[:] += x.astype(np.int32) @ y.astype(np.int32)


class WrittenOutAmx:
    """While the patches last, new kernels on `cpu` are lowered as for a processor with AMX, and call this."""

    def __init__(self, monkeypatch):
        self.registers = defaultdict(Registers)  # a `threading.local` would last for one callback on a pool's thread
        self.executed, self.errors = set(), []
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._execute)
        imports, address = interrupts.imports, ctypes.cast(self._callback, ctypes.c_void_p).value
        monkeypatch.setattr(interrupts, "imports", lambda machine: imports(machine) | {"written_out": address})
        monkeypatch.setattr(amx, "_instruction", self._emit)
        monkeypatch.setattr(emitter, "target", emitter.target.__wrapped__)
        for module in (emitter, explaining):
            monkeypatch.setattr(module, "vector_unit", lambda _: VectorUnit(64, 32, list(amx.INSTRUCTIONS)))

    @staticmethod
    def _emit(f, name, *operands):
        numbers = [_NAMES.index(name), *operands, 0, 0][:4]
        words = (I64.constant(x) if isinstance(x, int) else f.convert("ptrtoint", x, "i64") for x in numbers)
        f.call(VOID, "written_out", *words)

    def _execute(self, number, *operands):
        self.executed.add(_NAMES[number])
        try:
            with np.errstate(all="ignore"):
                self.registers[threading.get_ident()].execute(_NAMES[number], *operands)
        except Exception as error:  # ctypes would only print it
            self.errors.append(error)
