"""What one pass over memory computes, whichever kernel runs it.

An array is `(rows, length, inner)`, flattened, and is transformed along its middle axis. The length is a product of
*radices*, with a pass of Stockham's algorithm for each. A pass is made of *columns*, which are transforms of `radix`
elements. If `span` is the product of the earlier radices, and `stride` is `length // radix`, then column `j` of a row:

    reads        x[j + t * stride]                    for each t below radix
    multiplies   by exp(-2j * pi * t * k / (span * radix)), where k = j % span
    transforms
    writes       y[(j - k) * radix + k + t * span]

The stages within a column follow the same formula. Everything else happens as the first pass reads or the last one
writes: padding and cutting, scaling, conjugating for an inverse, and the steps of Bluestein's algorithm.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.fourier.tables import FINE_STEPS


class Layout(NamedTuple):
    """Every kernel is compiled for one of these."""

    dtype: kp.DType  # complex
    has_inner: bool
    reads_rows: bool  # the elements of a column are neighbours in the source, and otherwise the columns are
    writes_rows: bool


class Steps(NamedTuple):
    """What a pass does beside its transforms, in order."""

    pads: Any
    reads_half: Any  # of a Hermitian sequence
    chirps_input: Any
    twiddles: Any
    convolves: Any  # multiplies by a spectrum, and goes on as the first pass of the inverse
    chirps_output: Any
    writes_half: Any
    cuts: Any


class Numbers(NamedTuple):
    """The integers are unsigned."""

    columns: Any
    inner: Any
    radix: Any
    stride: Any
    span: Any
    source_length: Any
    inputs: Any  # of a row; the others are 0
    target_length: Any  # the other outputs are dropped
    n: Any  # the length that the caller asked for
    input_sign: Any  # of imaginary parts
    output_sign: Any
    scale: Any


class Tables(NamedTuple):
    """Those that a pass does not read are None."""

    twiddles: Any
    chirp: Any
    spectrum: Any
    roots: Any = None  # for the stages; each kind of kernel has its own


class Column(NamedTuple):
    """In a kernel: one column of a pass. Only its accesses have branches, so a GPU keeps many loads in flight."""

    layout: Layout
    steps: Steps
    numbers: Numbers
    tables: Tables
    row: Any
    inner: Any
    j: Any
    k: Any

    def input_position(self, t: Any) -> Any:
        return t if self.layout.reads_rows else self.j + t * self.numbers.stride

    def output_position(self, t: Any) -> Any:
        if self.layout.writes_rows:
            return self.j * self.numbers.radix + t
        k, span = (0, 1) if self.steps.convolves else (self.k, self.numbers.span)
        return (self.j - k) * self.numbers.radix + k + t * span

    def offset(self, length: Any, position: Any) -> Any:
        offset = self.row * length + position
        return offset * self.numbers.inner + self.inner if self.layout.has_inner else offset

    def is_read(self, t: Any) -> Any:
        return not self.steps.pads or self.input_position(t) < self.numbers.inputs

    def is_written(self, t: Any) -> Any:
        return not self.steps.cuts or self.output_position(t) < self.numbers.target_length

    def read(self, source: Any, t: Any, is_read: Any = True) -> Any:
        at = self.offset(self.numbers.source_length, self.input_position(t))
        z = self.layout.dtype(source[at] if is_read else 0)
        return complex(z.real, z.imag * self.numbers.input_sign) if source.dtype.is_complex else z

    def write(self, target: Any, t: Any, z: Any, is_written: Any = True) -> None:
        at, scale = self.offset(self.numbers.target_length, self.output_position(t)), self.numbers.scale
        scaled = complex(z.real * scale, z.imag * (scale * self.numbers.output_sign))
        if is_written:
            target[at] = scaled if target.dtype.is_complex else scaled.real

    def prepared(self, t: Any, z: Any) -> Any:
        """Input `t`, as the transform takes it."""
        position = self.input_position(t)
        if self.steps.reads_half:  # each other element also stands for its conjugate, and only real parts are kept
            z = complex(z.real, 0) if self.is_own_mirror(position) else z + z
        if self.steps.chirps_input:
            z *= self.chirp(position)
        if self.steps.twiddles:
            fine = self.tables.twiddles[t * FINE_STEPS + self.k % FINE_STEPS]
            coarse = self.tables.twiddles[(FINE_STEPS + self.k // FINE_STEPS) * self.numbers.radix + t]
            z *= coarse + coarse * fine
        return z

    def filtered(self, t: Any, z: Any) -> Any:
        """Between the two transforms of a convolution. The second is an inverse, by conjugating on both sides."""
        return (z * self.tables.spectrum[self.input_position(t)]).conjugate()

    def finished(self, t: Any, z: Any) -> Any:
        """Output `t` of the transform, as it is written."""
        position = self.output_position(t)
        if self.steps.chirps_output:
            z = z.conjugate() * self.chirp(position)
        if self.steps.writes_half and self.is_own_mirror(position):
            z = complex(z.real, 0)
        return z

    def chirp(self, position: Any) -> Any:
        """Past the end, any will do."""
        return self.tables.chirp[min(position, self.numbers.n - 1)]

    def is_own_mirror(self, position: Any) -> Any:
        """Whether a Hermitian sequence is real here."""
        return (position == 0) | (2 * position == self.numbers.n)


def column_at(number: Any, layout: Layout, steps: Steps, numbers: Numbers, tables: Tables) -> Column:
    """A thread beyond the last column gets that one."""
    number = min(number, numbers.columns - 1)
    number, inner = divmod(number, numbers.inner) if layout.has_inner else (number, 0)
    row, j = (number, 0) if layout.reads_rows else divmod(number, numbers.stride)
    return Column(layout, steps, numbers, tables, row, inner, j, 0 if layout.reads_rows else j % numbers.span)


class Schedule(NamedTuple):
    kernel: kp.Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # after the source and the target
    may_work_in_place: bool
