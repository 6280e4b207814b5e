"""Layers with weights, which start as PyTorch's do."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from tensor import random
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor._core.values import Shape
from tensor.nn._linear import embedding, linear
from tensor.nn._module import Module, Parameter


def weight_and_bias(
    shape: Shape, has_bias: bool, outputs: int | None = None, **options: Any
) -> tuple[Parameter, Parameter | None]:
    """Uniform within one over the root of the number of inputs to each output."""
    bound = inputs**-0.5 if (inputs := math.prod(shape[1:])) > 0 else 0.0
    weight = Parameter(random.uniform(shape, -bound, bound, **options))
    outputs = shape[0] if outputs is None else outputs
    return weight, Parameter(random.uniform(outputs, -bound, bound, **options)) if has_bias else None


class Linear(Module):
    """`x @ weight.T + bias`."""

    quantizable: ClassVar = {"weight": 1}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = weight_and_bias((out_features, in_features), bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, looked up by index. Row `padding_idx` starts at zero and gets no gradient."""

    quantizable: ClassVar = {"weight": 1}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        table = random.randn(num_embeddings, embedding_dim, device=device, dtype=dtype)
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight = Parameter(table)

    def forward(self, indices: Tensor) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx)
