"""Functions without parameters, as modules. Their attributes are the functions' options."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_index

from tensor import _ops as ops
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.elementwise import sigmoid
from tensor.nn import _activations, _losses
from tensor.nn._cross_entropy import cross_entropy
from tensor.nn._gelu import gelu
from tensor.nn._linear import dropout
from tensor.nn._module import Module


class Identity(Module):
    """Gives its input."""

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


class Dropout(Module):
    """`dropout`, in training only."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class ReLU(Module):
    """`relu` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.relu(x)


class SiLU(Module):
    """`silu` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.silu(x)


class Softplus(Module):
    """`softplus` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return _activations.softplus(x)


class Sigmoid(Module):
    """`sigmoid` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` of each element."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class LeakyReLU(Module):
    """`leaky_relu` of each element."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__()
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return _activations.leaky_relu(x, self.negative_slope)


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


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        _losses.require_reduction(reduction)
        self.reduction = reduction


class MSELoss(_Loss):
    """`mse_loss` of its arguments."""

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.mse_loss(x, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` of its arguments."""

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.l1_loss(x, target, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` of its arguments."""

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.binary_cross_entropy_with_logits(x, target, reduction=self.reduction)


class CrossEntropyLoss(_Loss):
    """`cross_entropy` of its arguments."""

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0) -> None:
        super().__init__(reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            labels,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
