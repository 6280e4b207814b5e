"""Schedules for the learning rate, with PyTorch's formulas and defaults. Call `step()` after the optimiser's.

Most scale the rate that they find, so several can follow one optimiser.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensor._core.modes import refuse_if_frozen
from tensor.optim._optimizer import Optimizer
from tensor.optim._scheduler import LRScheduler

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

Factors = Callable[[int], float] | Sequence[Callable[[int], float]]
PerGroup = float | Sequence[float]


def _require(holds: bool, rule: str, given: object) -> None:
    if not holds:
        raise ValueError(f"a schedule needs {rule}, but got {given!r}")


def _count(name: str, given: int, least: int = 1) -> int:
    _require(operator.index(given) >= least, f"{name} >= {least}", given)
    return operator.index(given)


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


class _Scaling(LRScheduler):
    """Multiplies each rate by the `_factor` of the epoch."""

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        return [rate * self._factor(self.last_epoch) for rate in self._rates()]


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`. There may be a function for each group."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Factors, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._each_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by `lr_lambda(epoch)` at each step."""

    def get_lr(self) -> list[float]:
        pairs = zip(self._rates(), self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) if self.last_epoch else rate for rate, factor in pairs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = _count("step_size", step_size), float(gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each of the milestones."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(map(float, milestones)), float(gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** self.milestones.count(epoch)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at each step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class ConstantLR(_Scaling):
    """The rate times `factor`, for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        _require(0 < factor <= 1, "0 < factor <= 1", factor)
        self.factor, self.total_iters = float(factor), _count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1


class LinearLR(_Scaling):
    """The rate times a factor that goes from `start_factor` to `end_factor`, in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(0 < start_factor <= 1, "0 < start_factor <= 1", start_factor)
        _require(0 <= end_factor <= 1, "0 <= end_factor <= 1", end_factor)
        self.start_factor, self.end_factor = float(start_factor), float(end_factor)
        self.total_iters = _count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        now, before = (self.start_factor * (self.total_iters - at) + self.end_factor * at for at in (epoch, epoch - 1))
        return self.start_factor if epoch == 0 else now / before if epoch <= self.total_iters else 1


class PolynomialLR(_Scaling):
    """The rate times `(1 - epoch / total_iters) ** power`, until that is 0."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = _count("total_iters", total_iters), float(power)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return math.pow(left / (left + 1), self.power) if epoch and left >= 0 else 1


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_max` steps, and then up again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min, self._is_new = _count("T_max", T_max), float(eta_min), True
        super().__init__(optimizer, last_epoch)
        self._is_new = False

    def get_lr(self) -> list[float]:
        now, before = (_cosine(1, 0, at / self.T_max) for at in (self.last_epoch, self.last_epoch - 1))
        if self.last_epoch == 0 or self._is_new:
            return self._rates()
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # at the bottom, where there is nothing to scale
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs, strict=True)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_0` steps, and starts again, for `T_mult` times as long each time."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult, self.eta_min = _count("T_0", T_0), _count("T_mult", T_mult), float(eta_min)
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """With `epoch`, which may have a fraction, it goes to that point."""
        if epoch is None:
            return super().step()
        refuse_if_frozen("a scheduler's step", "call it between steps")
        _require(epoch >= 0, "epoch >= 0", epoch)
        self.last_epoch = math.floor(epoch)
        self._set_rates(self._rates_at(epoch))

    def get_lr(self) -> list[float]:
        return self._rates_at(self.last_epoch)

    def _rates_at(self, epoch: float) -> list[float]:
        period = self.T_0
        while self.T_mult > 1 and epoch >= period:
            epoch, period = epoch - period, period * self.T_mult
        return [_cosine(base, self.eta_min, epoch % period / period) for base in self.base_lrs]


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and then falls far below where it began, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            total_steps = _count("epochs", epochs) * _count("steps_per_epoch", steps_per_epoch)
        _require(0 <= pct_start <= 1, "0 <= pct_start <= 1", pct_start)
        _require(anneal_strategy in ("cos", "linear"), "an anneal_strategy of 'cos' or 'linear'", anneal_strategy)
        self.total_steps, self.anneal_strategy = _count("total_steps", total_steps), anneal_strategy
        self.cycle_momentum, self.final_div_factor = bool(cycle_momentum), float(final_div_factor)
        self.max_lrs = self._each_group("max_lr", max_lr)
        self.base_momentums = self._each_group("base_momentum", base_momentum)
        self.max_momentums = self._each_group("max_momentum", max_momentum)
        peak = pct_start * total_steps - 1
        self._turns = [0.0, peak, *[2 * peak] * three_phase, total_steps - 1.0]
        for group, highest in zip(optimizer.param_groups, self.max_lrs, strict=True):
            group["initial_lr"] = highest / div_factor
        super().__init__(optimizer, last_epoch)

    def _between(self, first: float, peak: float, last: float) -> float:
        """The value now, of what has these at the start, at the peak and at the end."""
        turns, values = self._turns, (first, peak, *[first] * (len(self._turns) == 4), last)
        phase = next((n for n in range(1, len(turns)) if self.last_epoch <= turns[n]), len(turns) - 1)
        length, start, end = turns[phase] - turns[phase - 1], values[phase - 1], values[phase]
        fraction = (self.last_epoch - turns[phase - 1]) / length if length else 1
        return _cosine(start, end, fraction) if self.anneal_strategy == "cos" else start + (end - start) * fraction

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"this OneCycleLR is for {self.total_steps} steps, but has had {self.last_epoch}")
        for group, low, high in zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums, strict=True):
            if self.cycle_momentum and "betas" in group:
                group["betas"] = self._between(high, low, high), group["betas"][1]
            elif self.cycle_momentum:
                group["momentum"] = self._between(high, low, high)
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        # After the last step, a straight line may have passed 0.
        return [max(self._between(base, peak, base / self.final_div_factor), 0.0) for base, peak in pairs]


def _checked_parts(owner: LRScheduler, schedulers: Sequence[LRScheduler], optimizer: Any) -> tuple[LRScheduler, ...]:
    name = type(owner).__name__
    if not schedulers or any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
        raise ValueError(f"{name} takes one scheduler or more, but no ReduceLROnPlateau, whose step needs a metric")
    owner._attach(schedulers[0].optimizer if optimizer is None else optimizer)
    if any(each.optimizer is not owner.optimizer for each in schedulers):
        raise ValueError(f"the schedulers of a {name} must all have one optimiser")
    return tuple(schedulers)


class ChainedScheduler(LRScheduler):
    """Steps each of the schedulers in turn."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._schedulers, self.last_epoch = _checked_parts(self, schedulers, optimizer), 0

    def get_lr(self) -> list[float]:
        for scheduler in self._schedulers:
            if self.last_epoch == 0:  # a `SequentialLR` is starting it
                scheduler.last_epoch = -1
            scheduler.step()
        return self._rates()


class SequentialLR(LRScheduler):
    """Follows the first scheduler until the first milestone, and then the next, from the initial rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._schedulers, self._milestones = _checked_parts(self, schedulers, optimizer), list(map(int, milestones))
        _require(len(milestones) == len(schedulers) - 1, "a milestone between each two schedulers", milestones)
        _require(self._milestones == sorted(milestones), "milestones in order", milestones)
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self.step()

    def get_lr(self) -> list[float]:
        scheduler = self._schedulers[bisect.bisect(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            self._set_rates(self.base_lrs)
            scheduler.last_epoch = -1
        scheduler.step()
        return self._rates()


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        _require(mode in ("min", "max"), "a mode of 'min' or 'max'", mode)
        _require(threshold_mode in ("rel", "abs"), "a threshold_mode of 'rel' or 'abs'", threshold_mode)
        _require(0 <= factor < 1, "0 <= factor < 1", factor)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode, self.min_lrs = (
            threshold,
            threshold_mode,
            self._each_group("min_lr", min_lr),
        )
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Takes a number, or a tensor of one."""
        refuse_if_frozen("a scheduler's step", "call it between steps")
        metric, margin = float(metrics), -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if metric < bar if self.mode == "min" else metric > bar:
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lowered = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)]
        self._set_rates(rates)
