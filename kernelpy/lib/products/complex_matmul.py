"""A product of complex matrices as one product of real ones, with the same four multiplications for each term.

Seen as floats, a complex matrix is twice as long on its contiguous axis. The larger operand is read in that form, in
place. If that doubles K, each element `c + di` of the other becomes a block, and the result is complex as it stands:

    [a b] @ [ c d] = [ac - bd, ad + bc]
            [-d c]

If it doubles M, the other doubles N. Each element of the result is then a block `[[ac, ad], [bc, bd]]` to combine.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import kernelpy as kp
from kernelpy.lib.elementwise.copying import contiguous_copy
from kernelpy.lib.elementwise.mapping import map
from kernelpy.lib.operands import Operand, Place, Shape, dtype_of
from kernelpy.lib.products.matrices import MatrixView
from kernelpy.lib.reducers import unchanged

RealProduct = Callable[[Operand, Operand], Operand]

_transposed = MatrixView(is_transposed=True).of


def multiply(place: Place, a: Operand, b: Operand, shape: Shape, real_product: RealProduct) -> Operand:
    """For matrices, or batches of them. The result has this shape, in C order."""
    size, dtype = math.prod(shape), dtype_of(a)
    if not (size and a.size):
        return map(unchanged, 0, out=place.empty(shape, dtype), device=place.device)  # type: ignore[no-any-return]
    if b.size > a.size + size:
        swapped = multiply(place, _transposed(b), _transposed(a), (*shape[:-2], shape[-1], shape[-2]), real_product)
        return _transposed(swapped) if 1 in shape[-2:] else contiguous_copy(place, _transposed(swapped))
    if a.size > size and _has_contiguous_rows(_transposed(a)) and not _has_contiguous_rows(a):
        blocks = _complex(real_product(_transposed(_floats(place, _transposed(a))), _floats(place, b)))
        out = place.empty(shape, dtype)
        return map(_combined, blocks[..., ::2, :], blocks[..., 1::2, :], out=out, device=place.device)  # type: ignore[no-any-return]
    blocks = place.empty((*b.shape[:-2], 2 * b.shape[-2], b.shape[-1]), dtype)
    map(unchanged, b, out=blocks[..., ::2, :], device=place.device)
    map(_times_i, b, out=blocks[..., 1::2, :], device=place.device)
    return _complex(real_product(_floats(place, a), _floats(place, blocks)))


def _has_contiguous_rows(z: Operand) -> bool:
    return z.shape[-1] == 1 or z.strides[-1] == z.dtype.itemsize


def _floats(place: Place, z: Operand) -> Operand:
    z = z if _has_contiguous_rows(z) else contiguous_copy(place, z)
    return kp.view_as_real(z).reshape(*z.shape[:-1], 2 * z.shape[-1])  # type: ignore[no-any-return]


def _complex(x: Operand) -> Operand:
    return kp.view_as_complex(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2))  # type: ignore[no-any-return]


def _times_i(z: Any) -> Any:
    """Multiplying would turn an infinity into NaN."""
    return complex(-z.imag, z.real)


def _combined(of_real: Any, of_imag: Any) -> Any:
    return of_real + _times_i(of_imag)
