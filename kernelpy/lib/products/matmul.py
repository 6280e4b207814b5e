"""Matrix products: checks the operands, and plans the launches once for each geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy.lib.elementwise import mapping
from kernelpy.lib.elementwise.broadcasting import broadcast_strides
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, as_dtype, dtype_of
from kernelpy.lib.products import complex_matmul, gemm, gemv, quantized_matmul
from kernelpy.lib.products.gemm import MAX_VECTORS, Problem
from kernelpy.lib.products.matmul_kernels import (
    Epilogue,
    MainLoop,
    add_splits_kernel,
    matmul_kernel,
    plan_splits,
    product_dtype,
)
from kernelpy.lib.products.matrices import Geometry, MatrixView, batch_of, has_unaligned_rows, realigned
from kernelpy.lib.products.quantized import Quantized
from kernelpy.lib.reducers import unchanged, working_dtype

_NUMBERS = (np.generic, bool, int, float, complex)
_Described = tuple[Shape, Shape, Any]  # the shape, strides and dtype of an operand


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
    """`a @ b` as in NumPy, for one float or complex dtype. 16-bit floats accumulate in f32; `tf32` is as in `tile.dot`.

    Each element is rounded to that dtype, or is f32 for fp8. It goes through `epilogue(element, *operands)`, and is
    stored as `dtype`. If that is a tuple, the epilogue gives a tuple too, and so does the call. `b` may be `Quantized`.
    """
    dtypes = dtype if type(dtype) is tuple else (dtype,)
    if dtypes is dtype and (len(dtypes) < 2 or epilogue is None):
        raise TypeError(f"matmul takes a tuple of dtypes for an epilogue with several results, but got {dtype}")
    if len(operands) and epilogue is None:
        raise TypeError("matmul takes operands only for an epilogue; pass epilogue= too")
    finish = _Finish(epilogue, len(dtypes) - 1)
    if isinstance(b, Quantized):
        place = Place.of(device, a, b.data, *operands)
        a, layout = place.to_device(a), (b.shape, b.bits, b.axis, b.data.shape)
        plan = _quantized_plan(place, a.shape, a.dtype, layout, bool(tf32), finish)
        b = place.to_device(b.data).reshape(plan.words or b.data.shape)
    elif isinstance(a, Quantized):
        raise TypeError("only the right operand of matmul can be quantised; transpose the product")
    else:
        place = Place.of(device, a, b, *operands)
        a, b = place.to_device(a), place.to_device(b)
        if a.dtype.kind == "c":
            results = _finished(place, _complex_product(place, a, b, tf32), epilogue, operands, dtypes)
            return tuple(map(place.to_caller, results)) if dtypes is dtype else place.to_caller(results[0])
        plan = _plan(place, (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype), bool(tf32), finish)
    if len(operands):
        operands = [x if isinstance(x, _NUMBERS) else _broadcast(place, place.to_device(x), plan) for x in operands]
    results = [
        place.empty(plan.shape, product_dtype(plan.dtype) if each is None else as_dtype(each)) for each in dtypes
    ]
    if plan.stacked:
        a = a.reshape(plan.stacked)
    if plan.is_direct:
        plan.multiply(a, b, results[0], plan.split_k, *results[1:], *operands, device=place.device)
    elif plan.multiply is not None:
        out, *others = map(plan.out.of, results)
        _multiply(place, plan, a, b, out, [*others, *operands])
    return tuple(map(place.to_caller, results)) if dtypes is dtype else place.to_caller(results[0])


def _complex_product(place: Place, a: Operand, b: Operand, tf32: bool) -> Operand:
    if dtype_of(a) is not dtype_of(b):
        raise TypeError(f"matmul takes operands of one dtype, but got {dtype_of(a)} and {dtype_of(b)}; cast them")
    shape, as_matrices = _shapes(a.shape, b.shape)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    product = complex_matmul.multiply(place, a, b, as_matrices, partial(matmul, tf32=tf32, device=place.device))
    return product.reshape(shape)


def _finished(
    place: Place, product: Operand, epilogue: Epilogue | None, operands: Sequence[Any], dtypes: Sequence[Any]
) -> list[Operand]:
    """The real product has the parts of an element apart, so each result of the epilogue takes a launch."""
    if epilogue is None and dtypes[0] is None:
        return [product]
    functions = [_result_of(epilogue, n) for n in range(len(dtypes))] if dtypes[1:] else [epilogue or unchanged]
    results = [place.empty(product.shape, as_dtype(product.dtype if each is None else each)) for each in dtypes]
    for function, out in zip(functions, results, strict=True):
        mapping.map(function, product, *operands, out=out, device=place.device)
    return results


@lru_cache(1024)
def _result_of(epilogue: Epilogue, number: int) -> Epilogue:
    return lambda *elements: epilogue(*elements)[number]


class _Finish(NamedTuple):
    epilogue: Epilogue | None = None
    others: int = 0  # results, beside the first


class _Plan(NamedTuple):
    shape: Shape
    dtype: kp.DType
    out: MatrixView = MatrixView()
    left: MatrixView = MatrixView()
    right: MatrixView = MatrixView()
    is_swapped: bool = False  # it computes the transpose, so that any few vectors are on the left
    realigns: tuple[bool, ...] = ()
    words: Shape = ()  # the view of a quantised matrix's data
    splits: int = 1  # of K
    split_k: int = 0  # the length of each
    multiply: Any = None  # kernels with their grids
    add_splits: Any = None
    stacked: Shape = ()  # of a batch on the left that is taken as one matrix
    is_direct: bool = False  # one launch, on the arrays as they are


def _multiply(place: Place, plan: _Plan, a: Operand, b: Operand, out: Operand, operands: Sequence[Any]) -> None:
    left, right = (plan.left.of(b), plan.right.of(a)) if plan.is_swapped else (plan.left.of(a), plan.right.of(b))
    if any(plan.realigns):
        left, right = realigned(place, (left, right), plan.realigns)
    if plan.splits == 1:
        plan.multiply(left, right, out, plan.split_k, *operands, device=place.device)
    else:
        partials = kp.empty((plan.splits, *out.shape), working_dtype(plan.dtype), place.device)
        plan.multiply(left, right, partials, plan.split_k, device=place.device)
        plan.add_splits(partials, out, *operands, device=place.device)


@lru_cache(1024)
def _plan(place: Place, a: _Described, b: _Described, tf32: bool, finish: _Finish) -> _Plan:
    (a_shape, a_strides, a_dtype), (b_shape, b_strides, b_dtype) = a, b
    dtype, b_dtype = as_dtype(a_dtype), as_dtype(b_dtype)
    if b_dtype is not dtype or not dtype.is_float:
        raise TypeError(f"matmul takes floats of one dtype, but got {dtype} and {b_dtype}; cast them")
    if tf32 and dtype is not kp.f32:
        raise TypeError(f"tf32 is for products of f32, but this is one of {dtype}")
    shape, as_matrices = _shapes(a_shape, b_shape)
    if 0 in shape:
        return _Plan(shape, dtype)
    if len(a_shape) > 2 and len(b_shape) == 2 and (stacked := Geometry(a_shape, a_strides).stacked()):
        # Tiles then span the matrices of the batch, and each tile of `b` is read once for all of them.
        plan = _plan(place, (*stacked, a_dtype), b, tf32, finish)
        out = plan.out._replace(shape=plan.shape)
        return plan._replace(shape=shape, out=out, stacked=stacked.shape, is_direct=False)
    matrices = [Geometry(a_shape, a_strides).as_matrices(0), Geometry(b_shape, b_strides).as_matrices(1)]
    batch, (m, n) = math.prod(as_matrices[:-2]), as_matrices[-2:]
    is_swapped = n < m and n <= MAX_VECTORS
    order = -1 if is_swapped else 1
    out = MatrixView(None if shape == as_matrices else as_matrices, is_swapped)
    given = zip((a_shape, b_shape), matrices, strict=True)
    views = [MatrixView(None if len(own) > 1 else x.shape, x.is_transposed) for own, x in given]
    (left, right), (m, n) = views[::order], (m, n)[::order]
    transposes = left.is_transposed != is_swapped, right.is_transposed != is_swapped

    problem = Problem(place, batch, m, n, a_shape[-1], dtype, tf32 and m > MAX_VECTORS)
    realigns = tuple(problem.wants_aligned_rows and has_unaligned_rows(x.stored, dtype) for x in matrices[::order])
    is_gemv = m <= MAX_VECTORS and place.capabilities.tiles_in_registers  # where a thin tile would idle most threads
    main_loop: MainLoop = gemv.best(problem, *transposes) if is_gemv else gemm.best(problem, *transposes)
    return _with_kernels(_Plan(shape, dtype, out, left, right, is_swapped, realigns), problem, main_loop, finish)


@lru_cache(1024)
def _quantized_plan(place: Place, a_shape: Shape, a_dtype: Any, b: Any, tf32: bool, finish: _Finish) -> _Plan:
    b_shape, bits, axis, data_shape = b
    if not (dtype := as_dtype(a_dtype)).is_float:
        raise TypeError(f"a quantised matrix multiplies floats, not {dtype}; cast them")
    if tf32:
        raise TypeError("tf32 is for products of f32, but this one has a quantised operand")
    shape, as_matrices = _shapes(a_shape, b_shape)
    if 0 in shape:
        return _Plan(shape, dtype)
    out, left = map(MatrixView, (as_matrices, (1, *a_shape)) if len(a_shape) == 1 else (None, None))
    problem = Problem(place, math.prod(as_matrices[:-2]), as_matrices[-2], shape[-1], a_shape[-1], dtype, False)
    main_loop = quantized_matmul.best(problem, bits, axis)
    words = quantized_matmul.view_for(main_loop, data_shape)
    return _with_kernels(_Plan(shape, dtype, out, left, words=words), problem, main_loop, finish)


def _with_kernels(plan: _Plan, problem: Problem, main_loop: MainLoop, finish: _Finish) -> _Plan:
    splits, split_k = plan_splits(problem, main_loop)
    batch, m, n = problem.batch, problem.m, problem.n
    down, across = main_loop.blocks(m, n)
    grid = splits * batch, down, across * math.prod(main_loop.workgroup or ())
    return plan._replace(
        splits=splits,
        split_k=split_k,
        multiply=matmul_kernel(main_loop, splits > 1, *(_Finish() if splits > 1 else finish))[grid],
        add_splits=add_splits_kernel(problem.dtype, *finish)[batch, m, n] if splits > 1 else None,
        is_direct=plan.out == plan.left == plan.right == MatrixView() and splits == 1 and not any(plan.realigns),
    )


def _shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The result's shape, and what that would be if vectors were matrices."""
    if not (a and b) or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"matmul cannot multiply the shapes {a} and {b}")
    batch, rows, columns = batch_of("matmul", a, b), a[-2:-1], b[-1:] * (len(b) > 1)
    return (*batch, *rows, *columns), (*batch, *(rows or (1,)), *(columns or (1,)))


def _broadcast(place: Place, x: Operand, plan: _Plan) -> Operand:
    """An operand of the epilogue, viewed as the kernel views the result; or as a vector, if every row is the same."""
    strides = broadcast_strides(x.shape, x.strides, plan.shape)
    is_whole = plan.stacked or plan.out.shape is None  # or the last axis may be the rows'
    if is_whole and not plan.is_swapped and plan.shape[-1:] == (x.size,) and x.size == math.prod(x.shape[-1:]):
        return x if x.ndim == 1 else x.reshape(x.size)
    if x.shape != plan.shape:
        x = x.as_strided(plan.shape, strides) if isinstance(x, kp.Array) else np.broadcast_to(x, plan.shape)
    return plan.out.of(contiguous_copy(place, x) if plan.stacked and not Geometry(x.shape, strides).stacked() else x)
