"""Names what an image shows with a pretrained ResNet; or fine-tunes it on a folder that has a folder for each class."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from tqdm import trange

import kernelpy as kp
import options
import pretrained
import tensor as T
from tensor import nn

FIXED = {"model_type": "resnet", "hidden_act": "relu", "num_channels": 3, "downsample_in_bottleneck": False}
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
CROP = 0.875  # of an image's shorter side
SUFFIXES = ".bmp", ".jpeg", ".jpg", ".png", ".webp"


class Config(NamedTuple):
    depths: Sequence[int]
    hidden_sizes: Sequence[int]
    embedding_size: int = 64
    layer_type: str = "bottleneck"
    downsample_in_first_stage: bool = False
    id2label: Mapping[str, str] = {"0": "LABEL_0", "1": "LABEL_1"}


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, is_linear: bool = False) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)
        self.activation = nn.Identity() if is_linear else nn.ReLU()

    def forward(self, x: T.Tensor) -> T.Tensor:
        return self.activation(self.normalization(self.convolution(x)))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, kind: str) -> None:
        super().__init__()
        is_same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if is_same else Unit(inputs, outputs, 1, stride, is_linear=True)
        if kind == "basic":
            self.layer = nn.Sequential(Unit(inputs, outputs, 3, stride), Unit(outputs, outputs, 3, is_linear=True))
        elif kind == "bottleneck":
            neck = outputs // 4
            units = Unit(inputs, neck, 1), Unit(neck, neck, 3, stride), Unit(neck, outputs, 1, is_linear=True)
            self.layer = nn.Sequential(*units)
        else:
            raise ValueError(f"its layer_type is {kind!r}, and only 'basic' and 'bottleneck' are supported")

    def forward(self, x: T.Tensor) -> T.Tensor:
        return nn.relu(self.layer(x) + self.shortcut(x))


class ResNet(nn.Module):
    """With the parameter names of `transformers`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.labels = [config.id2label[str(number)] for number in range(len(config.id2label))]
        width, stages = config.embedding_size, nn.ModuleList()
        stem = nn.ModuleDict({"embedder": Unit(3, width, 7, 2), "pooler": nn.MaxPool2d(3, 2, 1)})
        for depth, outputs in zip(config.depths, config.hidden_sizes, strict=True):
            blocks = [
                Block(width, outputs, 2 if len(stages) or config.downsample_in_first_stage else 1, config.layer_type)
            ]
            blocks += [Block(outputs, outputs, 1, config.layer_type) for _ in range(depth - 1)]
            stages.append(nn.ModuleDict({"layers": nn.Sequential(*blocks)}))
            width = outputs
        self.resnet = nn.ModuleDict({"embedder": stem, "encoder": nn.ModuleDict({"stages": stages})})
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(width, len(self.labels)))

    def forward(self, images: T.Tensor) -> T.Tensor:
        stem = self.resnet["embedder"]
        x = stem["pooler"](stem["embedder"](images))
        for stage in self.resnet["encoder"]["stages"]:
            x = stage["layers"](x)
        return self.classifier(x.mean((2, 3)))

    def relabel(self, labels: list[str]) -> None:
        """Gives it a new last layer, for these classes."""
        weight, self.labels = self.classifier[1].weight, labels
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(weight.shape[1], len(labels), device=weight.device))


def load(folder: Path, device: kp.Device) -> ResNet:
    with T.default_device(device):
        model = ResNet(pretrained.config_of(Config, pretrained.settings_in(folder, "config.json", FIXED)))
    model.load_state_dict(T.load(folder, device="cpu"))
    return model.eval()


def save(model: ResNet, settings: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    T.save(model.state_dict(), folder / "model.safetensors")
    labels = {"id2label": dict(enumerate(model.labels)), "label2id": {x: n for n, x in enumerate(model.labels)}}
    (folder / "config.json").write_text(json.dumps(settings | labels, indent=2), encoding="utf-8")


def read(path: Path, size: int) -> np.ndarray:
    """The square at the centre of an image, as (size, size, 3) bytes."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        sys.exit(f"cannot read the image {path}: {error}")
    side = min(image.size) * CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))


def standardised(pixels: T.Tensor) -> T.Tensor:
    """From (batch, height, width, 3) bytes. The result is a view, so the channels stay last in memory."""
    mean, deviation = (T.asarray(each, device=pixels.device) for each in (MEAN, DEVIATION))
    return ((pixels / 255 - mean) / deviation).transpose(0, 3, 1, 2)


def train(model: ResNet, pixels: T.Tensor, labels: T.Tensor, steps: int, batch: int, rate: float, mixed: bool) -> float:
    """Gives the last loss."""
    images, optimiser = standardised(pixels), T.optim.AdamW(model.train().parameters())
    schedule = T.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, cycle_momentum=False)

    @T.jit
    def step() -> T.Tensor:
        chosen = T.randint(0, len(labels), batch, device=labels.device)
        optimiser.zero_grad()
        with T.autocast(T.bfloat16, enabled=mixed):
            loss = nn.cross_entropy(model(images[chosen]), labels[chosen])
        loss.backward()
        optimiser.step()
        return loss

    loss = math.nan
    for _ in (progress := trange(steps, desc="training", unit="step")):
        progress.set_postfix(loss=f"{(loss := step().item()):.3f}", refresh=False)
        schedule.step()
    model.eval()
    return loss


def main(arguments: list[str] | None = None) -> None:
    parser = options.parser_with_device(__doc__)
    parser.add_argument("path", type=Path, help="an image, or a folder of folders of images")
    parser.add_argument(
        "--model", default="microsoft/resnet-50", help="a name on the hub, or a folder (default: %(default)s)"
    )
    parser.add_argument("--size", type=options.at_least(33), default=224, help="in pixels (default: %(default)s)")
    parser.add_argument("--steps", type=options.at_least(1), default=200, help="(default: %(default)s)")
    parser.add_argument("--batch", type=options.at_least(1), default=16, help="(default: %(default)s)")
    parser.add_argument("--rate", type=options.at_least(0, float), default=1e-3, help="the peak (default: %(default)s)")
    parser.add_argument("--autocast", action="store_true", help="trains in mixed precision, with bfloat16")
    parser.add_argument("--output", type=Path, default="fine-tuned", help="a folder for --model (default: %(default)s)")
    given = parser.parse_args(arguments)
    with pretrained.loading(given.model) as folder:
        model, settings = load(folder, given.device), pretrained.settings_in(folder, "config.json")

    if not given.path.is_dir():
        with T.no_grad():
            logits = model(standardised(T.asarray(read(given.path, given.size)[None], device=given.device)))
        for chance, label in sorted(zip(nn.softmax(logits)[0].tolist(), model.labels, strict=True), reverse=True)[:5]:
            print(f"{chance:6.1%}  {label}")
        return
    files = sorted(path for path in given.path.glob("*/*") if path.suffix.lower() in SUFFIXES)
    if len(classes := sorted({path.parent.name for path in files})) < 2:
        sys.exit(f"training needs two folders of images or more in {given.path}, but it has {len(classes)}")
    T.manual_seed(0)
    model.relabel(classes)
    pixels = T.asarray(np.stack([read(path, given.size) for path in files]), device=given.device)
    labels = T.asarray([classes.index(path.parent.name) for path in files], device=given.device)
    loss = train(model, pixels, labels, given.steps, given.batch, given.rate, given.autocast)
    save(model, settings, given.output)
    print(f"The last loss was {loss:.3f}. The model is in {given.output}.")


if __name__ == "__main__":
    main()
