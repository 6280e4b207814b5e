"""The real or the imaginary parts of an array, as a view that can be read."""

from __future__ import annotations

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Value
from kernelpy.ir.ops import Op
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.views.shapes import Offsets, element_of, view_of
from kernelpy.lang.virtual import VirtualBuffer


class _Parts(VirtualBuffer):
    def __init__(self, array: ArrayView, which: str) -> None:
        super().__init__(array.dtype.real, f"{array.name}.{which}", array.lengths)
        self._array, self._which = array, which

    def access(self, op: Op, element: Offsets, values: tuple[Value, ...]) -> Value:
        if op is not ops.LOAD:
            hint = "Store whole numbers, as in z[i] = complex(x, z[i].imag), or pass the view as an argument."
            raise CompileError(f"a kernel cannot write to {self.name}", hint)
        part: Value = getattr(element_of(self._array, element), self._which).value
        return part


def real(array: ArrayView) -> ArrayView:
    return view_of(_Parts(array, "real")) if array.dtype.is_complex else array


def imag(array: ArrayView) -> ArrayView:
    return view_of(_Parts(array, "imag"))
