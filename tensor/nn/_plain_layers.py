"""Functions without parameters, as modules. Their attributes are the functions' options."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_index

from tensor import _ops as ops
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.elementwise import sigmoid
from tensor.nn import _activations
from tensor.nn._gelu import gelu
from tensor.nn._linear import dropout, dropout2d
from tensor.nn._module import Module


class Identity(Module):
    """Gives its input. Like PyTorch's, it ignores what it is made with, so it can stand in for any layer."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        require_tensors("Flatten", x)
        first, last = (normalize_axis_index(axis, x.ndim) for axis in (self.start_dim, self.end_dim))
        if first > last:
            raise ValueError(f"Flatten cannot start at axis {first} and end at axis {last} of shape {x.shape}")
        return ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


class _InPlace(Module):
    inplace = False  # so that it shows in a repr only if it is set

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        if inplace:
            self.inplace = True


class Dropout(_InPlace):
    """`dropout`, in training only."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """`dropout2d`, in training only."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout2d(x, self.p, self.training, self.inplace)


class ReLU(_InPlace):
    """`relu` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.relu(x, self.inplace)


class ReLU6(_InPlace):
    """`relu6` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.relu6(x, self.inplace)


class SiLU(_InPlace):
    """`silu` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.silu(x, self.inplace)


class Mish(_InPlace):
    """`mish` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.mish(x, self.inplace)


class Hardsigmoid(_InPlace):
    """`hardsigmoid` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.hardsigmoid(x, self.inplace)


class Hardswish(_InPlace):
    """`hardswish` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.hardswish(x, self.inplace)


class Softplus(Module):
    """`softplus` of each element."""

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.beta = beta

    def forward(self, x: Tensor) -> Tensor:
        return _activations.softplus(x, self.beta)


class Sigmoid(Module):
    """`sigmoid` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class LeakyReLU(_InPlace):
    """`leaky_relu` of each element."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return _activations.leaky_relu(x, self.negative_slope, self.inplace)


class ELU(_InPlace):
    """`elu` of each element."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return _activations.elu(x, self.alpha, self.inplace)


class Hardtanh(_InPlace):
    """`hardtanh` of each element."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor) -> Tensor:
        return _activations.hardtanh(x, self.min_val, self.max_val, self.inplace)


class GELU(Module):
    """`gelu` of each element."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class Softmax(Module):
    """`softmax` along the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return _activations.softmax(x, self.dim)


class LogSoftmax(Module):
    """`log_softmax` along the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return _activations.log_softmax(x, self.dim)
