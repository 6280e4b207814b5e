"""The gradients of layer norm and RMS norm, from one read of `x` and of the result's gradient.

The rows are dealt out in *strips*, one for each workgroup. It finds each row's statistics again, and sums its own terms
of the gradients of the weight and the bias. A second launch adds the strips' sums in order, so the result repeats.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib import schedules
from kernelpy.lib.along_axes.formulas import error_and_scale, several_sums
from kernelpy.lib.along_axes.normalising import row_vector, usable_eps
from kernelpy.lib.along_axes.reduce_kernel import over_segment
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, contiguous_strides, dtype_of
from kernelpy.lib.reducers import Function, working_dtype
from kernelpy.lib.schedules import ThreadGroup, ceil_div, next_power_of_two, unsigned

_HELD_ELEMENTS, _SUBGROUP_ELEMENTS = 16, 24  # of a row, in the registers of one GPU thread
_MAX_THREADS = 512
_RESIDENT_ELEMENTS, _RESIDENT_WORKGROUPS = 8192, 8  # the most that one multiprocessor works on at a time
_GPU_CORES = 128  # if the driver does not tell
_CPU_STRIPS, _CPU_STRIP_ROWS = 64, 256
_ADDERS = 32, 8  # threads down a column of the strips' sums, and columns


def layer_norm_gradients(
    x: Any, d_out: Any, weight: Any = None, eps: float = 1e-5, *, add: Any = None, device: DeviceOption = None
) -> tuple[Any, ...]:
    """The gradients of the `x`, `weight` and `bias` of `layer_norm`, given that of its result.

    The first includes `add`, such as the gradient that reaches `x` by a residual connection. The others have the dtype
    of `weight`, or else of `x`. A row whose `d_out` is 0 adds nothing to any of them, even if it holds NaN.
    """
    return _gradients("layer_norm_gradients", True, x, d_out, weight, eps, add, device)


def rms_norm_gradients(
    x: Any, d_out: Any, weight: Any = None, eps: float | None = None, *, add: Any = None, device: DeviceOption = None
) -> tuple[Any, ...]:
    """As `layer_norm_gradients`, for the `x` and `weight` of `rms_norm`."""
    return _gradients("rms_norm_gradients", False, x, d_out, weight, eps, add, device)


def _gradients(
    name: str, is_centred: bool, x: Any, d_out: Any, weight: Any, eps: float | None, add: Any, device: DeviceOption
) -> tuple[Any, ...]:
    place = Place.of(device, x, d_out, weight, add)
    x = place.to_device(x)
    dtype, weight = dtype_of(x), row_vector(place, "weight", weight, x)
    if not dtype.is_float or not x.ndim:
        raise TypeError(f"{name} takes rows of floats, but x is {dtype} with the shape {x.shape}")
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    rows = [_as_rows(place, role, each, x.shape, shape) for role, each in (("x", x), ("d_out", d_out), ("add", add))]
    kernel, grid, strips, adders = _plan(place, shape, dtype, is_centred, weight is not None, add is not None)
    d_x = place.empty(x.shape, dtype)
    sums = kp.empty((strips, 1 + is_centred, shape[1]), working_dtype(dtype), place.device)
    if x.size:
        given = (rows[0] if each is None else each for each in (*rows, weight))
        kernel[grid](*given, usable_eps(eps, x), d_x.reshape(shape), sums, device=place.device)
    totals = [place.empty(shape[1:], dtype if weight is None else dtype_of(weight)) for _ in range(1 + is_centred)]
    _adding_kernel(adders)[adders[0], shape[1]](sums, *totals, device=place.device)
    return tuple(map(place.to_caller, (d_x, *totals)))


def _as_rows(place: Place, role: str, given: Any, wanted: Shape, shape: Shape) -> Operand | None:
    if given is None:
        return None
    if (x := place.to_device(given)).shape != wanted:
        raise ValueError(f"{role} has the shape {x.shape}, but x has {wanted}")
    is_dense = not x.size or x.strides == contiguous_strides(x.shape, x.dtype.itemsize)
    return (x if is_dense else contiguous_copy(place, x)).reshape(shape)


class _Plan(NamedTuple):
    kernel: kp.Kernel
    grid: Shape
    strips: int
    adders: tuple[int, int]


@lru_cache(1024)
def _plan(place: Place, shape: Shape, dtype: kp.DType, *options: bool) -> _Plan:
    (count, length), capabilities = shape, place.capabilities
    lanes, working = capabilities.subgroup_size, working_dtype(dtype)
    if not capabilities.hides_latency:
        strips = min(count, max(_CPU_STRIPS, count // _CPU_STRIP_ROWS))
        return _Plan(_from_cache(ThreadGroup(lanes, 1, 1, 1), working, *options), (strips, lanes), strips, (1, lanes))
    group = _gpu_group(capabilities, max(1, length), dtype)
    resident = max(1, min(_RESIDENT_ELEMENTS // (group.tile * group.per_workgroup), _RESIDENT_WORKGROUPS))
    strips = min(ceil_div(count, group.per_workgroup), (capabilities.cores or _GPU_CORES) * resident)
    kernel = (_in_registers if length <= group.tile else _from_cache)(group, working, *options)
    return _Plan(kernel, (strips * group.per_workgroup, group.threads), strips, _ADDERS)


def _gpu_group(capabilities: kp.Capabilities, length: int, dtype: kp.DType) -> ThreadGroup:
    """One subgroup has a whole row if it can, or several short ones, since it then needs no barriers."""
    lanes, size = capabilities.subgroup_size, dtype.itemsize
    width = schedules.vector_width((1, length), (length * size, size), size)
    threads = min(lanes, next_power_of_two(ceil_div(length, _SUBGROUP_ELEMENTS)))
    if (vectors := ceil_div(length, threads * width)) * width <= _SUBGROUP_ELEMENTS:
        return ThreadGroup(threads, width, vectors, per_workgroup=lanes // threads)
    threads = min(ceil_div(length, _HELD_ELEMENTS * lanes) * lanes, _MAX_THREADS, capabilities.workgroup_threads)
    return ThreadGroup(threads, width, _HELD_ELEMENTS // width, per_workgroup=1)


def _row_gradient(group: ThreadGroup, row: Any, over_row: Function, eps: Any, is_centred: bool) -> Function:
    """In a kernel: a function of an element's `x, d_out, weight`, which gives its gradient and its normalised value.

    `over_row(terms)` sums the terms, which are a function of the same three, over the row. All five are summed at once,
    since the mean of the first few elements is near enough to the row's for the variance not to cancel.
    """
    length, lanes = len(row), min(group.threads, kp.subgroup_size())
    if is_centred:
        sample = eps.dtype(row[unsigned(min(kp.subgroup_lane() % lanes, length - 1))])
        centre = _over_lanes(sample * (1 / lanes), 1, lanes)
        *sums, offset, along, size = over_row(lambda x, g, w: _centred_terms(x - centre, g, g * w))
        (error, scale), offset = error_and_scale(sums, length, eps), offset / length
        along = along / length - error * offset
    else:
        squares, along, size = over_row(lambda x, g, w: (x * x, g * w * x, abs(g)))
        scale, along = kp.rsqrt(squares / length + eps), along / length
    is_used, along = size != 0, along * scale

    def of_element(x: Any, g: Any, w: Any) -> tuple[Any, Any]:
        standard = ((x - centre - error) if is_centred else x) * scale
        gradient = ((g * w - offset if is_centred else g * w) - standard * along) * scale
        return kp.where(is_used, gradient, 0), kp.where(is_used, standard, 0)

    return of_element


def _centred_terms(deviation: Any, g: Any, weighted: Any) -> tuple[Any, ...]:
    return deviation, deviation * deviation, weighted, weighted * deviation, abs(g)


@cache
def _in_registers(group: ThreadGroup, working: kp.DType, is_centred: bool, has_weight: bool, adds: bool) -> kp.Kernel:
    """The sums stay in registers until the end of the strip.

    A vector past the end of the row reads the first one instead. A load under a branch would be waited for there.
    """
    vectors, width, is_shared = range(group.vectors), group.width, group.per_workgroup > 1

    def norm_gradients(x: Any, d_out: Any, add: Any, weight: Any, eps: Any, d_x: Any, sums: Any) -> None:
        length, zeros = x.shape[1], (working(0),) * (group.vectors * width)
        numbers = tuple(group.thread() + n * group.threads for n in vectors)
        are_inside = tuple(number * width < length for number in numbers)
        starts = tuple(kp.where(are_inside[n], numbers[n], 0) * width for n in vectors)
        columns = tuple(unsigned(start + k) for start in starts for k in range(width))

        def load(row: Any) -> Any:
            return tuple(working(row[column]) for column in columns)

        def store(row: Any, values: Any, is_wanted: Any) -> None:
            for n in kp.unroll(vectors):
                if is_wanted and are_inside[n]:
                    for slot in kp.unroll(range(n * width, (n + 1) * width)):
                        row[columns[slot]] = values[slot]

        def finish_row(row: Any, is_real: Any) -> Any:
            """Gives the normalised values, and their gradients."""
            grads, added = load(d_out[row]), load(add[row]) if adds else ()
            grads = tuple(kp.where(is_real, g, 0) for g in grads) if is_shared else grads
            elements = tuple(zip(load(x[row]), grads, weights, strict=True))

            def over_row(terms: Function) -> Any:
                own = (_added(tuple(terms(*each) for each in elements[n * width :][:width])) for n in vectors)
                real = (tuple(kp.where(are_inside[n], term, 0) for term in part) for n, part in enumerate(own))
                return _over_group(group, _added(tuple(real)))

            of_element = _row_gradient(group, x[row], over_row, working(eps), is_centred)
            gradients, standard = zip(*(of_element(*each) for each in elements), strict=True)
            store(d_x[row], _added((gradients, added)) if adds else gradients, is_real)
            return standard, grads

        weights = load(weight) if has_weight else (working(1),) * len(zeros)
        d_weight = d_bias = zeros
        for first in range(kp.group_id(0) * group.per_workgroup, len(x), kp.grid_size(0)):
            row = first + kp.local_id(0)
            standard, grads = finish_row(min(row, len(x) - 1), row < len(x)) if is_shared else finish_row(first, True)
            d_weight = tuple(kp.fma(*each) for each in zip(grads, standard, d_weight, strict=True))
            d_bias = _added((d_bias, grads))
        for k, own in enumerate((d_weight, d_bias)[: 1 + is_centred]):
            totals = tuple(_over_lanes(total, group.threads, kp.subgroup_size()) for total in own)
            store(sums[kp.group_id(0), k], totals, kp.local_id(0) == 0)

    return group.kernel(norm_gradients)


def _added(tuples: Any) -> tuple[Any, ...]:
    """In a kernel: their sum, element by element."""
    return tuple(sum(parts[1:], parts[0]) for parts in zip(*tuples, strict=True))


def _over_lanes(x: Any, first: int, stop: int) -> Any:
    """In a kernel: the sum over the lanes whose numbers differ only in the bits from `first` up to `stop`."""
    if (first, stop) == (1, kp.subgroup_size()):
        return kp.subgroup_sum(x)
    for level in kp.unroll(range(first.bit_length() - 1, stop.bit_length() - 1)):
        x += kp.subgroup_shuffle(x, kp.subgroup_lane() ^ (1 << level))
    return x


def _over_group(group: ThreadGroup, terms: tuple[Any, ...]) -> tuple[Any, ...]:
    """In a kernel: the sum of each over the threads of a row, with at most one exchange between subgroups."""
    subgroups, lanes = group.threads // kp.subgroup_size(), min(group.threads, kp.subgroup_size())
    terms = tuple(_over_lanes(term, 1, lanes) for term in terms)
    if subgroups <= 1:
        return terms
    parts = kp.shared((len(terms), subgroups), terms[0].dtype)
    kp.barrier()
    if kp.subgroup_lane() == 0:
        for k, term in enumerate(terms):
            parts[k, group.thread() // kp.subgroup_size()] = term
    kp.barrier()
    return tuple(sum(parts[k, subgroup] for subgroup in range(subgroups)) for k in range(len(terms)))


@cache
def _from_cache(group: ThreadGroup, working: kp.DType, is_centred: bool, has_weight: bool, adds: bool) -> kp.Kernel:
    """Reads each row twice, and adds to the sums in memory."""
    summing = several_sums(working, 5 if is_centred else 3)

    def norm_gradients(x: Any, d_out: Any, add: Any, weight: Any, eps: Any, d_x: Any, sums: Any) -> None:
        strip, length = kp.global_id(0), x.shape[1]
        iterations = ceil_div(length, group.tile)

        def clear(j: Any, _: int) -> None:
            for k in kp.unroll(range(1 + is_centred)):
                sums[strip, k, unsigned(j)] = 0

        def finish_row(row: Any) -> None:
            def read(j: Any) -> tuple[Any, ...]:
                return working(x[row, j]), working(d_out[row, j]), working(weight[j] if has_weight else 1)

            def over_row(terms: Function) -> Any:
                return over_segment(group, summing, lambda j, _: terms(*read(unsigned(j))), 0, length, iterations)

            of_element = _row_gradient(group, x[row], over_row, working(eps), is_centred)

            def write(position: Any, _: int) -> None:
                value, g, w = read(j := unsigned(position))
                gradient, standard = of_element(value, g, w)
                d_x[row, j] = gradient + add[row, j] if adds else gradient
                for k, term in enumerate((g * standard, g)[: 1 + is_centred]):
                    total = sums[strip, k, j]  # no other thread has this element, so it needs no atomic `+=`
                    sums[strip, k, j] = total + term

            group.each_in_segment(write, 0, length, iterations)

        group.each_in_segment(clear, 0, length, iterations)
        height = ceil_div(len(x), len(sums))
        for row in range(strip * height, min((strip + 1) * height, len(x))):
            finish_row(row)

    return group.kernel(norm_gradients)


@cache
def _adding_kernel(adders: tuple[int, int]) -> kp.Kernel:
    @kp.kernel(workgroup=adders, checked=False)
    def add_strips(sums: Any, *totals: Any) -> None:
        part, lane, column = kp.local_id(0), kp.local_id(1), kp.global_id(1)
        parts, own = kp.shared((len(totals), *adders), sums.dtype), (sums.dtype(0),) * len(totals)
        if column < sums.shape[2]:
            for strip in range(part, len(sums), adders[0]):
                own = tuple(total + sums[strip, k, column] for k, total in enumerate(own))
        for k, total in enumerate(own):
            parts[k, part, lane] = total
        kp.barrier()
        if part == 0 and column < sums.shape[2]:
            for k, out in enumerate(totals):
                out[column] = sum(parts[k, each, lane] for each in range(adders[0]))

    return add_strips
