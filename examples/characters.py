"""Trains a small transformer on the characters of a text file, and writes more in the same vein."""

import math
import sys
from pathlib import Path

import numpy as np
from tqdm import trange

import options
import tensor as T
from gpt import GPT, Config
from tensor import nn

BATCH, CONTEXT = 16, 64
PEAK_RATE, WARM_UP_STEPS = 3e-3, 20
HELD_OUT = 0.1  # of the text, at its end
FEWEST_CHARACTERS = math.ceil((CONTEXT + 1) / HELD_OUT)


def read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not {error.encoding.upper()} text, at byte {error.start}; save it as UTF-8")
    if len(text) < FEWEST_CHARACTERS:
        sys.exit(f"{path} has {len(text)} characters, and training needs at least {FEWEST_CHARACTERS}")
    return text.replace("\r\n", "\n")


def loss_on(model: GPT, text: T.Tensor) -> T.Tensor:
    """That of predicting each next character, in a batch of random passages."""
    passages = text[T.randint(0, len(text) - CONTEXT, (BATCH, 1)) + T.arange(CONTEXT + 1)]
    return nn.cross_entropy(model(passages[:, :-1]).reshape(BATCH * CONTEXT, -1), passages[:, 1:].reshape(-1))


def train(model: GPT, text: T.Tensor, steps: int) -> None:
    optimiser = T.optim.AdamW(model.parameters())

    @T.jit
    def step() -> T.Tensor:
        optimiser.zero_grad()
        loss = loss_on(model, text)
        loss.backward()
        nn.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss

    for number in (progress := trange(steps, desc="training", unit="step")):
        optimiser.lr = PEAK_RATE * min((number + 1) / WARM_UP_STEPS, 1 - number / steps)
        progress.set_postfix(loss=f"{step():.3f}", refresh=False)


def main(arguments: list[str] | None = None) -> float:
    parser = options.parser_with_device(__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--steps", type=options.at_least(1), default=1000, help="(default: %(default)s)")
    parser.add_argument("--width", type=int, choices=[32, 64, 128, 256, 512], default=128, help="(default: 128)")
    parser.add_argument("--layers", type=options.at_least(1), default=2, help="(default: %(default)s)")
    parser.add_argument("--characters", type=options.at_least(0), default=300, help="to write (default: %(default)s)")
    given = parser.parse_args(arguments)

    alphabet, codes = np.unique(np.frombuffer(read(given.text).encode("utf-32-le"), "<u4"), return_inverse=True)
    split = len(codes) - max(CONTEXT + 1, int(len(codes) * HELD_OUT))
    T.manual_seed(0)
    with T.default_device(given.device):
        text = T.asarray(codes, dtype=T.int32)
        model = GPT(Config(len(alphabet), CONTEXT, given.width, given.width // 32, given.layers))
        train(model, text[:split], given.steps)
        with T.no_grad():
            loss = T.mean(T.stack([loss_on(model, text[split:]) for _ in range(8)])).item()
    print(f"Held-out loss: {loss:.2f} nats a character, against {math.log(len(alphabet)):.2f} for guessing.\n")
    prompt = codes[split : split + 8].tolist()
    print("".join(chr(alphabet[code]) for code in [*prompt, *model.generate(prompt, given.characters, 0.8)]))
    return loss


if __name__ == "__main__":
    main()
