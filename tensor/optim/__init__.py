"""Optimisers, with PyTorch's formulas and defaults.

They read each parameter's `.grad`, and update several parameters and their state in place, in one launch.
"""

from tensor.optim import lr_scheduler
from tensor.optim._adam import Adam, AdamW
from tensor.optim._optimizer import Optimizer
from tensor.optim._scaler import GradScaler
from tensor.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "GradScaler", "Optimizer", "lr_scheduler"]
