"""Neural networks: functions and modules, with PyTorch's defaults, layouts and parameter names.

The functions take and return tensors. Most are made of ops, and a few have kernels and gradients of their own.
"""

from tensor._ops.elementwise import sigmoid, tanh
from tensor._ops.scattering import one_hot
from tensor.nn import init
from tensor.nn._activations import leaky_relu, log_softmax, relu, silu, softmax, softplus
from tensor.nn._attention import attention
from tensor.nn._batch_norm import batch_norm
from tensor.nn._containers import ModuleDict, ModuleList, Sequential
from tensor.nn._cross_entropy import cross_entropy
from tensor.nn._gelu import gelu
from tensor.nn._gradients import clip_grad_norm_, clip_grad_value_
from tensor.nn._grid_sampling import affine_grid, grid_sample
from tensor.nn._group_norm import GroupNorm, group_norm
from tensor.nn._image_layers import AvgPool2d, Conv2d, MaxPool2d
from tensor.nn._images import avg_pool2d, conv2d, max_pool2d
from tensor.nn._interpolation import Upsample, interpolate
from tensor.nn._layers import Embedding, Linear
from tensor.nn._linear import dropout, embedding, linear
from tensor.nn._losses import binary_cross_entropy_with_logits, l1_loss, mse_loss
from tensor.nn._module import Module, Parameter
from tensor.nn._multihead import MultiheadAttention
from tensor.nn._norm_layers import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from tensor.nn._norms import layer_norm, rms_norm
from tensor.nn._padding import ReflectionPad2d, ReplicationPad2d, ZeroPad2d, pad
from tensor.nn._plain_layers import (
    GELU,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Dropout,
    Flatten,
    Identity,
    L1Loss,
    LeakyReLU,
    LogSoftmax,
    MSELoss,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from tensor.nn._quantizing import quantize

__all__ = [
    "GELU", "AvgPool2d", "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "Conv2d", "CrossEntropyLoss", "Dropout",
    "Embedding", "Flatten", "GroupNorm", "Identity", "L1Loss", "LayerNorm", "LeakyReLU", "Linear", "LogSoftmax",
    "MSELoss", "MaxPool2d", "Module", "ModuleDict", "ModuleList", "MultiheadAttention", "Parameter", "RMSNorm", "ReLU",
    "ReflectionPad2d", "ReplicationPad2d", "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh", "Upsample",
    "ZeroPad2d", "affine_grid", "attention", "avg_pool2d", "batch_norm", "binary_cross_entropy_with_logits",
    "clip_grad_norm_", "clip_grad_value_", "conv2d", "cross_entropy", "dropout", "embedding", "gelu", "grid_sample",
    "group_norm", "init", "interpolate", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool2d",
    "mse_loss", "one_hot", "pad", "quantize", "relu", "rms_norm", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip
