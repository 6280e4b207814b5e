"""The losses, as modules. Their attributes are the functions' options."""

from __future__ import annotations

from tensor._core.tensor import Tensor
from tensor.nn import _losses
from tensor.nn._cross_entropy import cross_entropy
from tensor.nn._module import Module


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

    pos_weight: Tensor | None

    def __init__(self, *, reduction: str = "mean", pos_weight: Tensor | None = None) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.binary_cross_entropy_with_logits(x, target, reduction=self.reduction, pos_weight=self.pos_weight)


class CrossEntropyLoss(_Loss):
    """`cross_entropy` of its arguments."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.register_buffer("weight", weight)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            labels,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_Loss):
    """`nll_loss` of its arguments."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.ignore_index = ignore_index
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return _losses.nll_loss(x, labels, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class HuberLoss(_Loss):
    """`huber_loss` of its arguments."""

    def __init__(self, *, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.huber_loss(x, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` of its arguments."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.smooth_l1_loss(x, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Module):
    """`kl_div` of its arguments."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__()
        self.reduction, self.log_target = reduction, log_target

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _losses.kl_div(x, target, reduction=self.reduction, log_target=self.log_target)
