"""Turns a transform along one axis into launches.

A length whose prime factors are small takes a pass for each of its radices. Any other takes Bluestein's algorithm,
which is a convolution with a *chirp*, by two transforms of a greater length that is fast:

    y[k] = chirp[k] * sum(x[j] * chirp[j] * conj(chirp[k - j])),  where chirp[k] = exp(-1j * pi * k**2 / n)
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.fourier import any_length, factors, one_length, tables
from kernelpy.lib.fourier.passes import Layout, Numbers, Schedule, Steps, Tables
from kernelpy.lib.operands import Operand, Place, Shape, index_dtype

GPU_COMPILES_FROM = 1 << 16  # elements; fewer take about as long as a launch, whatever the kernel
# A CPU splits few rows of these lengths into more columns, at the cost of a pass.
_CPU_SPLITS_FOR_LANES = 256
_CPU_SPLITS_FOR_CORES = 2048


class Transform(NamedTuple):
    """Of a flat array that stands for `(rows, length, inner)`, along the middle axis."""

    rows: int
    length: int
    inner: int
    n: int  # the length is padded or cut to this
    dtype: kp.DType  # complex
    is_inverse: bool = False
    reads_half: bool = False  # of a Hermitian sequence, so the result is real
    writes_half: bool = False
    scale: float = 1

    @property
    def inputs(self) -> int:
        return self.n // 2 + 1 if self.reads_half else self.n

    @property
    def outputs(self) -> int:
        return self.n // 2 + 1 if self.writes_half else self.n


class Launch(NamedTuple):
    kernel: kp.Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # after the source and the target
    size: int  # of its result
    dtype: kp.DType
    may_work_in_place: bool


def run(place: Place, given: Operand, launches: tuple[Launch, ...]) -> Operand:
    x = given
    for number, (kernel, grid, arguments, size, dtype, may_work_in_place) in enumerate(launches, 1):
        source = x
        if x is given or not may_work_in_place:
            # NumPy would give a temporary's pages back, and fault them in again at the next call.
            x = place.empty((size,), dtype) if number == len(launches) else kp.empty(size, dtype, place.device)
        kernel[grid](source, x, *arguments, device=place.device)
    return x


def plan(transform: Transform, place: Place) -> tuple[Launch, ...]:
    """The tables outlive a capture, so they are made outside it."""
    return kp.uncaptured(_plan, transform, place)  # type: ignore[no-any-return]


def _plan(transform: Transform, place: Place) -> tuple[Launch, ...]:
    n, dtype, chirp, spectrum = transform.n, transform.dtype, None, None
    if not factors.is_smooth(n, factors.largest_prime(place.capabilities)):
        chirp, spectrum = tables.chirp_and_spectrum(n, transform.inputs, transform.outputs, dtype, place.device)
    length = n if spectrum is None else len(spectrum)
    schedule, radices = _choose(transform, length, place.capabilities)
    launches = []
    for each in _passes(radices, length != n):
        layout, steps, numbers = _describe(transform, length, each)
        needed = Tables(
            tables.twiddles(each.radix, each.span, dtype, place.device) if steps.twiddles else None,
            chirp if steps.chirps_input or steps.chirps_output else None,
            spectrum if steps.convolves else None,
        )
        kernel, grid, arguments, may_work_in_place = schedule(place, layout, steps, numbers, needed)
        result = dtype.real if each.is_last and transform.reads_half else dtype
        # The last pass writes each column where it read it.
        is_in_place = each.is_last and result is dtype and numbers.source_length == numbers.target_length
        size = transform.rows * int(numbers.target_length) * transform.inner
        launches.append(Launch(kernel, grid, arguments, size, result, may_work_in_place and is_in_place))
    return tuple(launches)


def _choose(transform: Transform, length: int, capabilities: kp.Capabilities) -> tuple[Callable[..., Schedule], Shape]:
    """The kind of kernel, and the radices of its passes."""
    count, dtype = transform.rows * transform.inner, transform.dtype
    if capabilities.hides_latency and count * length >= GPU_COMPILES_FROM:
        is_one_row = transform.inner == 1 and length <= one_length.largest_row(capabilities, dtype)
        largest = length if is_one_row else one_length.largest_radix(capabilities, dtype)
        return one_length.schedule, factors.balanced(length, largest)
    group = any_length.Workgroup.of(capabilities, dtype)
    leaves_lanes_idle = 2 * count < group.columns and length >= _CPU_SPLITS_FOR_LANES
    leaves_cores_idle = 2 * count <= group.columns * (capabilities.cores or 1) and length >= _CPU_SPLITS_FOR_CORES
    must_split = not capabilities.hides_latency and (leaves_lanes_idle or leaves_cores_idle)
    return partial(any_length.schedule, group), factors.balanced(length, min(group.largest_radix, length - must_split))


class _Pass(NamedTuple):
    radix: int
    span: int
    is_first: bool
    is_last: bool
    convolves: bool


def _passes(radices: Shape, is_bluestein: bool) -> list[_Pass]:
    """The inverse transform of a convolution has the radices in reverse, so that one pass does the middle two."""
    found, middle = factors.with_spans(radices), None
    if is_bluestein:
        found, middle = found + factors.with_spans(radices[::-1])[1:], len(radices) - 1
    return [_Pass(*each, at == 0, at == len(found) - 1, at == middle) for at, each in enumerate(found)]


def _describe(transform: Transform, length: int, each: _Pass) -> tuple[Layout, Steps, Numbers]:
    rows, _, inner, n, dtype = transform[:5]
    radix, span, is_first, is_last, convolves = each
    source_length, inputs = (transform.length, min(transform.length, transform.inputs)) if is_first else (length,) * 2
    target_length, is_bluestein = transform.outputs if is_last else length, length != n
    layout = Layout(dtype, inner > 1, inner == 1 and radix == length, inner == 1 and (span == 1 or convolves))
    steps = Steps(
        pads=inputs < length,
        reads_half=is_first and transform.reads_half,
        chirps_input=is_first and is_bluestein,
        twiddles=span > 1,
        convolves=convolves,
        chirps_output=is_last and is_bluestein,
        writes_half=is_last and transform.writes_half,
        cuts=target_length < length,
    )
    index, real = index_dtype(rows * max(length, transform.length) * inner).unsigned.dtype.type, dtype.real.dtype.type
    stride, sign = length // radix, -1 if transform.is_inverse else 1
    integers = rows * stride * inner, inner, radix, stride, span, source_length, inputs, target_length, n
    floats = sign if is_first else 1, *((sign, transform.scale) if is_last else (1, 1))
    return layout, steps, Numbers(*map(index, integers), *map(real, floats))
