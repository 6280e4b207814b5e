"""Continues a prompt with GPT-2, whose weights come from the Hugging Face hub or from a folder."""

import itertools
import json
import re
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import kernelpy as kp
import options
import tensor as T
from gpt import GPT, Config

FILES = ("config.json", "model.safetensors", "tokenizer.json")
# The settings of the architecture that `GPT` has, which are also the defaults.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
NOT_WEIGHTS = re.compile(r"lm_head\.weight|h\.\d+\.attn\.(masked_)?bias")  # a copy of the embedding, and masks


def find(model: str) -> Path:
    """The folder with the model's files, downloaded if need be."""
    if Path(model).is_dir():
        folder = Path(model)
    else:
        try:
            folder = Path(snapshot_download(model, allow_patterns=list(FILES)))
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise ValueError(f"it is not a folder, and the hub did not give it: {reason}") from None
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{folder} lacks {' and '.join(missing)}")
    return folder


def load(folder: Path, device: kp.Device, quantize: str | None = None) -> GPT:
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for name, value in FIXED.items():
        if settings.get(name, value) != value:
            raise ValueError(f"its {name} is {settings[name]!r}, and only {value!r} is supported")
    with T.default_device(device):
        model = GPT(Config(**{name: settings[name] for name in Config._fields if name in settings}))
    stored = T.load(folder / "model.safetensors", device=device)
    weights = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    model.load_state_dict({name: tensor for name, tensor in weights.items() if not NOT_WEIGHTS.fullmatch(name)})
    if quantize:  # the embedding also makes the logits, and in 4 bits it triples the perplexity
        T.nn.quantize(model, lambda name: quantize if name.startswith("h.") else "int8")
    return model.eval()


def main(arguments: list[str] | None = None) -> None:
    parser = options.parser_with_device(__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--tokens", type=options.at_least(0), default=20, help="the most to add (default: %(default)s)")
    parser.add_argument("--temperature", type=options.at_least(0, float), default=0, help="0, the default, is greedy")
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="the weights' format; embeddings get int8")
    given = parser.parse_args(arguments)
    try:
        folder = find(given.model)
        model, tokenizer = (
            load(folder, given.device, given.quantize),
            Tokenizer.from_file(str(folder / "tokenizer.json")),
        )
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        sys.exit(f"cannot load {given.model}: {error}")

    end_of_text = tokenizer.token_to_id("<|endoftext|>")
    prompt = tokenizer.encode(given.prompt).ids or [end_of_text]
    if len(prompt) + given.tokens > model.config.n_positions:
        sys.exit(f"the prompt's {len(prompt)} tokens and {given.tokens} more exceed {model.config.n_positions}")
    T.manual_seed(given.seed)
    print(given.prompt, end="", flush=True)
    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in model.generate(prompt, given.tokens, given.temperature):
        times.append(time.perf_counter())
        if token == end_of_text:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    if gaps := sorted(later - earlier for earlier, later in itertools.pairwise(times)):
        print(f"{1 / gaps[len(gaps) // 2]:.1f} tokens a second on {given.device} (median)", file=sys.stderr)


if __name__ == "__main__":
    main()
