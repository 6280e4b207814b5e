"""ResNet-18, on images of 224 by 224 pixels."""

from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.models.steps import Model

_WIDTHS = 64, 64, 128, 128, 256, 256, 512, 512
_PIXELS, _CLASSES = 224, 1000


def resnet18(images: int, dtype: str, tolerance: float) -> Model:
    def batch() -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(0)
        pixels = generator.standard_normal((images, 3, _PIXELS, _PIXELS), np.float32)
        return pixels, generator.integers(_CLASSES, size=images)

    return Model(f"{images}x{_PIXELS}x{_PIXELS}", _build, batch, dtype, _tuned, tolerance)


def _build(nn: ModuleType) -> Any:
    def unit(inputs: int, outputs: int, size: int, stride: int) -> Any:
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride, self.relu = 1 if inputs == outputs else 2, nn.ReLU(inplace=True)
            self.body = nn.Sequential(unit(inputs, outputs, 3, stride), self.relu, unit(outputs, outputs, 3, 1))
            self.skip = nn.Identity() if stride == 1 else unit(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            return self.relu(self.body(x) + self.skip(x))

    stem = unit(3, _WIDTHS[0], 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], _CLASSES)
    return nn.Sequential(*stem, *map(Block, _WIDTHS[:1] + _WIDTHS, _WIDTHS), *head)


def _tuned(module_or_images: Any) -> Any:
    """Channels-last, with the algorithms that cuDNN finds fastest."""
    import torch

    torch.backends.cudnn.benchmark = True
    return module_or_images.to(memory_format=torch.channels_last)


# The loss falls by a tenth in each step. In bf16 PyTorch's lags, as its optimiser has no f32 copy of the weights.
ON_A_GPU = resnet18(128, "bfloat16", 4e-2)
ON_THE_CPU = resnet18(16, "float32", 1e-3)
