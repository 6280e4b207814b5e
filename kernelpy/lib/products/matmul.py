"""Matrix products: checks the operands, and plans the launches once for each geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.elementwise.broadcasting import broadcast_strides
from kernelpy.lib.folds import working_dtype
from kernelpy.lib.operands import DeviceOption, Operand, Place, as_dtype
from kernelpy.lib.products import multiplying, sweeps, tilings, unpacking
from kernelpy.lib.products.matrices import Form, Geometry, batch_of, has_awkward_rows, realigned
from kernelpy.lib.products.multiplying import Epilogue, Method
from kernelpy.lib.products.quantized import Quantized, by_panel
from kernelpy.lib.products.tilings import MAX_VECTORS, Job

_NUMBERS = (np.generic, bool, int, float)


def matmul(
    a: Any,
    b: Any,
    *,
    epilogue: Epilogue | None = None,
    operands: Sequence[Any] = (),
    dtype: Any = None,
    tf32: bool = False,
    device: DeviceOption = None,
) -> Any:
    """`a @ b` as in NumPy, for floats of one dtype. Halves accumulate in f32; `tf32` is as in `tile.dot`.

    Each element is rounded to that dtype, goes through `epilogue(element, *operands)`, and is stored as `dtype`.
    `b` may be `Quantized`.
    """
    if isinstance(b, Quantized):
        place = Place.of(device, a, b.data, *operands)
        a, layout, b = place.take(a), (b.shape, b.bits, b.axis), by_panel(place.take(b.data))
        plan = _quantized_plan(place, a.shape, a.dtype, *layout, bool(tf32), epilogue)
    elif isinstance(a, Quantized):
        raise TypeError("only the right factor of matmul can be quantised; transpose the product")
    else:
        place = Place.of(device, a, b, *operands)
        a, b = place.take(a), place.take(b)
        plan = _plan(place, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, bool(tf32), epilogue)
    if len(operands):
        if epilogue is None:
            raise TypeError("matmul takes operands only for an epilogue; pass epilogue= too")
        operands = [
            x if isinstance(x, _NUMBERS) else plan.out.of(_broadcast(place.take(x), plan.shape)) for x in operands
        ]
    result = place.empty(plan.shape, plan.dtype if dtype is None else as_dtype(dtype))
    if plan.is_direct:
        plan.multiply(a, b, result, plan.share, *operands, device=place.device)
    elif plan.multiply is not None:
        _multiply(place, plan, a, b, plan.out.of(result), operands)
    return place.give(result)


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    dtype: kp.DType
    out: Form
    left: Form = Form()
    right: Form = Form()
    is_swapped: bool = False  # it computes the transpose, so that any few vectors are on the left
    realigns: tuple[bool, ...] = ()
    parts: int = 1  # of the depth
    share: int = 0  # the depth of each
    multiply: Any = None  # kernels with their grids
    add_parts: Any = None
    is_direct: bool = False  # one launch, on the arrays as they are


def _multiply(place: Place, plan: _Plan, a: Operand, b: Operand, out: Operand, operands: Sequence[Any]) -> None:
    left, right = (plan.left.of(b), plan.right.of(a)) if plan.is_swapped else (plan.left.of(a), plan.right.of(b))
    if any(plan.realigns):
        left, right = realigned(place, (left, right), plan.realigns)
    if plan.parts == 1:
        plan.multiply(left, right, out, plan.share, *operands, device=place.device)
    else:
        totals = kp.empty((plan.parts, *out.shape), working_dtype(plan.dtype), place.device)
        plan.multiply(left, right, totals, plan.share, device=place.device)
        plan.add_parts(totals, out, *operands, device=place.device)


@lru_cache(1024)
def _plan(
    place: Place,
    a_shape: tuple[int, ...],
    a_strides: tuple[int, ...],
    a_dtype: Any,
    b_shape: tuple[int, ...],
    b_strides: tuple[int, ...],
    b_dtype: Any,
    tf32: bool,
    epilogue: Epilogue | None,
) -> _Plan:
    dtype, b_dtype = as_dtype(a_dtype), as_dtype(b_dtype)
    if b_dtype is not dtype or not dtype.is_float:
        raise TypeError(f"matmul takes floats of one dtype, but got {dtype} and {b_dtype}; cast them")
    if tf32 and dtype is not kp.f32:
        raise TypeError(f"tf32 is for products of f32, but this is one of {dtype}")
    shape, as_matrices = _shapes(a_shape, b_shape)
    if 0 in shape:
        return _Plan(shape, dtype, Form())
    factors = [Geometry(a_shape, a_strides).as_matrices(0), Geometry(b_shape, b_strides).as_matrices(1)]
    batch, (m, n) = math.prod(as_matrices[:-2]), as_matrices[-2:]
    is_swapped = n < m and n <= MAX_VECTORS
    order = -1 if is_swapped else 1
    out = Form(None if shape == as_matrices else as_matrices, is_swapped)
    forms = [
        Form(None if len(given) > 1 else x.shape, x.is_turned)
        for given, x in zip((a_shape, b_shape), factors, strict=True)
    ]
    (left, right), (m, n) = forms[::order], (m, n)[::order]
    turns = left.is_turned != is_swapped, right.is_turned != is_swapped

    job = Job(place, batch, m, n, a_shape[-1], dtype, tf32 and m > MAX_VECTORS)
    realigns = tuple(job.wants_aligned_rows and has_awkward_rows(x.stored, dtype) for x in factors[::order])
    is_sweep = m <= MAX_VECTORS and not place.is_cpu
    method: Method = sweeps.best(job, *turns) if is_sweep else tilings.best(job, *turns)
    return _with_kernels(_Plan(shape, dtype, out, left, right, is_swapped, realigns), job, method, epilogue)


@lru_cache(1024)
def _quantized_plan(
    place: Place,
    a_shape: tuple[int, ...],
    a_dtype: Any,
    b_shape: tuple[int, int],
    bits: int,
    axis: int,
    tf32: bool,
    epilogue: Epilogue | None,
) -> _Plan:
    if not (dtype := as_dtype(a_dtype)).is_float:
        raise TypeError(f"a quantised matrix multiplies floats, not {dtype}; cast them")
    if tf32:
        raise TypeError("tf32 is for products of f32, but this one has a quantised factor")
    shape, as_matrices = _shapes(a_shape, b_shape)
    if 0 in shape:
        return _Plan(shape, dtype, Form())
    out, left = (Form(as_matrices), Form((1, *a_shape))) if len(a_shape) == 1 else (Form(), Form())
    job = Job(place, math.prod(as_matrices[:-2]), as_matrices[-2], shape[-1], a_shape[-1], dtype, False)
    return _with_kernels(_Plan(shape, dtype, out, left), job, unpacking.best(job, bits, axis), epilogue)


def _with_kernels(plan: _Plan, job: Job, method: Method, epilogue: Epilogue | None) -> _Plan:
    parts, share = multiplying.split(job, method)
    down, across = method.blocks(job.m, job.n)
    grid = parts * job.batch, down, across * math.prod(method.workgroup or ())
    return plan._replace(
        parts=parts,
        share=share,
        multiply=multiplying.multiplier(method, parts > 1, None if parts > 1 else epilogue)[grid],
        add_parts=multiplying.adder(job.dtype, epilogue)[job.batch, job.m, job.n] if parts > 1 else None,
        is_direct=plan.out == plan.left == plan.right == Form() and parts == 1 and not any(plan.realigns),
    )


def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The result's, and what that would be if vectors were matrices."""
    if not (a and b) or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"matmul cannot multiply the shapes {a} and {b}")
    batch, rows, columns = batch_of("matmul", a, b), a[-2:-1], b[-1:] * (len(b) > 1)
    return (*batch, *rows, *columns), (*batch, *(rows or (1,)), *(columns or (1,)))


def _broadcast(x: Operand, shape: tuple[int, ...]) -> Operand:
    if x.shape == shape:
        return x
    strides = broadcast_strides(x.shape, x.strides, shape)
    return x.as_strided(shape, strides) if isinstance(x, kp.Array) else np.broadcast_to(x, shape)
