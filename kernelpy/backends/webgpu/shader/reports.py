"""Turns each report into a call of a routine that writes its record to the log. `gpu/log.py` has the format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from kernelpy.backends.gpu.log import LAYOUT
from kernelpy.backends.reports import Site
from kernelpy.backends.webgpu.shader.bits import split_words, to_bits
from kernelpy.backends.webgpu.shader.shader_ir import CALL, KERNEL, LOG, SERIAL, Routine
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Instr, Native, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import u32

_HAS_FAULT, _FAULTED_LAUNCH, _PRINTED, _FAULT, _LINES, _LINE_WORDS = (
    const(u32, LAYOUT[f"KP_{name}"])
    for name in ("HAS_FAULT", "FAULTED_LAUNCH", "PRINTED", "FAULT", "LINES", "LINE_WORDS")
)


class Reports(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.sites: dict[Site, int] = {}
        self.routines: dict[tuple[object, ...], Routine] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b = self.b
        if instr.op is ops.FAULTED:
            return b.emit(ops.EQ, b.emit(ops.LOAD, _FAULTED_LAUNCH, target=LOG), SERIAL)
        if instr.op is not ops.REPORT:
            return super().instr(instr, args)
        site = self.sites.setdefault(Site.of(self.program.name, instr), len(self.sites))
        values = [split_words(b, to_bits(b, arg)) for arg in args]
        kind, lengths = "fault" if instr.message.error else "print", [len(words) for words in values]
        key = kind, *lengths
        if key not in self.routines:
            self.routines[key] = _recorder(f"kp_{kind}{len(self.routines)}", lengths, is_fault=kind == "fault")
        routine = Native(self.routines[key].program.name, (LOG,))
        return b.emit(CALL, const(u32, site), *chain(*values), target=routine)


def _recorder(name: str, lengths: Sequence[int], *, is_fault: bool) -> Routine:
    """A routine that writes one record. Its parameters are the site, and then `lengths[n]` words for value `n`."""
    b, site = Builder(), Value(u32, name="site")
    values = [[Value(u32, name="value") for _ in range(length)] for length in lengths]
    with _claim_fault(b) if is_fault else _claim_line(b, 2 + 2 * len(values)) as start:
        for position, words in enumerate([[KERNEL, site], *values]):
            for at, word in enumerate(words, 2 * position):
                b.emit(ops.STORE, b.emit(ops.ADD, start, at), word, target=LOG)
    return Routine([site, *chain(*values)], Program(name, b.block))


@contextmanager
def _claim_fault(b: Builder) -> Iterator[Value]:
    """Gives the place of the record, in a branch that only the first thread to fail takes."""
    b.emit(ops.STORE, _FAULTED_LAUNCH, SERIAL, target=LOG)
    with b.when(b.emit(ops.EQ, b.emit(ops.LOAD, _HAS_FAULT, target=LOG), 0)):
        with b.when(b.emit(ops.EQ, b.emit(ops.ATOMIC_EXCHANGE, _HAS_FAULT, 1, target=LOG), 0)):
            yield _FAULT


@contextmanager
def _claim_line(b: Builder, words: int) -> Iterator[Value]:
    """Gives the place of the record, in a branch that is taken if it fits."""
    with b.when(b.emit(ops.LE, b.emit(ops.LOAD, _PRINTED, target=LOG), _LINE_WORDS)):
        at = b.emit(ops.ATOMIC_ADD, _PRINTED, words, target=LOG)
        with b.when(b.emit(ops.LE, b.emit(ops.ADD, at, words), _LINE_WORDS)):
            yield b.emit(ops.ADD, _LINES, at)
