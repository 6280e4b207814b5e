"""Lets einops take tensors. It finds its backends among the subclasses of one class, so defining this one is enough."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einops._backends import AbstractBackend

from tensor import _ops as ops
from tensor._core.tensor import Tensor


class TensorBackend(AbstractBackend):  # type: ignore[misc]
    """It inherits reshapes, transposes and reductions, since those call the methods that NumPy has."""

    framework_name = "tensor"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_inexact

    def add_axes(self, x: Tensor, n_axes: int, pos2len: Mapping[int, int]) -> Tensor:
        for position in sorted(pos2len):
            x = ops.expand_dims(x, position)
        return ops.broadcast_to(x, tuple(pos2len.get(axis, length) for axis, length in enumerate(x.shape)))

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return ops.concat(tensors, axis=axis)

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return ops.einsum(pattern, *operands)

    from_numpy, to_numpy = staticmethod(ops.asarray), staticmethod(Tensor.numpy)
