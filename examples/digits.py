"""Trains a small convolutional network on scikit-learn's handwritten digits, and plots its loss."""

import math
import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import options
import tensor as T
from tensor import nn

BATCH = 64
PEAK_RATE = 1e-2


def dataset() -> list[T.Tensor]:
    """The images to train on and those held out, then the labels of each."""
    digits = load_digits()
    data = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int32)
    return [T.asarray(part) for part in train_test_split(*data, random_state=0)]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: T.Tensor, labels: T.Tensor, steps: int) -> list[float]:
    optimiser = T.optim.AdamW(model.parameters())

    @T.jit
    def step() -> T.Tensor:
        batch = T.randint(0, len(images), (BATCH,))
        optimiser.zero_grad()
        loss = nn.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimiser.step()
        return loss

    losses = []
    for number in (progress := trange(steps, desc="training", unit="step")):
        optimiser.lr = PEAK_RATE * (1 + math.cos(math.pi * number / steps)) / 2
        losses.append(step().item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def plot(losses: list[float], title: str, path: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Step", ylabel="Cross-entropy of the batch", yscale="log")
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.8)
    figure.savefig(path, dpi=150)


def main(arguments: list[str] | None = None) -> float:
    parser = options.parser_with_device(__doc__)
    parser.add_argument("--steps", type=options.at_least(1), default=300, help="(default: %(default)s)")
    parser.add_argument("--output", default="loss.png", help="the plot (default: %(default)s)")
    given = parser.parse_args(arguments)

    T.manual_seed(0)
    with T.default_device(given.device):
        images, held_images, labels, held_labels = dataset()
        model = network()
        losses = train(model, images, labels, given.steps)
    with T.no_grad():
        accuracy = T.mean(model.eval()(held_images).argmax(axis=1) == held_labels).item()

    summary = f"{accuracy:.1%} of {len(held_labels)} held-out digits right, on {given.device}"
    print(summary)
    try:
        plot(losses, summary, given.output)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot write {given.output}: {error}")
    print(f"Wrote {given.output}.")
    return accuracy


if __name__ == "__main__":
    main()
