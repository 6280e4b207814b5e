"""What the examples on real weights share: finding a model's files, and printing what a language model writes."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import options
import tensor as T
from generation import STEPS_AHEAD, LanguageModel

DOWNLOADED = ["*.json", "model*.safetensors", "chat_template.jinja"]


def find(model: str) -> Path:
    """The folder with the model's files, downloaded if need be."""
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=DOWNLOADED, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"it is not a folder, and the hub did not give it: {reason}") from None


def file_in(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise ValueError(f"{folder} lacks {name}")
    return folder / name


def settings_in(folder: Path, name: str, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Those of a JSON file. Any that are `fixed` must have that value, which is also their default."""
    try:
        settings = json.loads(file_in(folder, name).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise ValueError(f"its {name} is not JSON: {error}") from None
    for key, value in (fixed or {}).items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key} is {settings[key]!r}, and only {value!r} is supported")
    return settings


def config_of(kind: Any, settings: Mapping[str, Any]) -> Any:
    """The named tuple `kind`, from those of the settings that are its fields."""
    given = {name: settings[name] for name in kind._fields if settings.get(name) is not None}
    if missing := [name for name in kind._fields if name not in given | kind._field_defaults]:
        raise ValueError(f"its config.json lacks {missing[0]}")
    return kind(**given)


def tokenizer_in(folder: Path) -> Tokenizer:
    return Tokenizer.from_buffer(file_in(folder, "tokenizer.json").read_bytes())


@contextlib.contextmanager
def loading(model: str) -> Iterator[Path]:
    """Gives the model's folder, and exits with the reason if it, or anything in the block, cannot be loaded."""
    try:
        yield find(model)
    except KeyError as error:
        sys.exit(f"cannot load {model}: its settings lack {error}")
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot load {model}: {error}")


def parser_for_text(description: str | None, model: str, tokens: int) -> argparse.ArgumentParser:
    parser = options.parser_with_device(description)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=model, help="a name on the hub, or a folder (default: %(default)s)")
    parser.add_argument(
        "--tokens", type=options.at_least(0), default=tokens, help="the most to add (default: %(default)s)"
    )
    parser.add_argument("--temperature", type=options.at_least(0, float), default=0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=options.at_least(1), help="draws among so many of the likeliest tokens")
    parser.add_argument("--top-p", type=options.fraction, help="draws among the fewest that have this probability")
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="the weights' format; embeddings get int8")
    return parser


def write(
    model: LanguageModel, tokenizer: Tokenizer, prompt: Sequence[int], ends: Collection[int], given: Any, lead: str = ""
) -> None:
    """Prints `lead`, and then the tokens as they come, until one of the `ends`."""
    if len(prompt) + given.tokens > model.context:
        sys.exit(f"the prompt's {len(prompt)} tokens and {given.tokens} more exceed {model.context}")
    if (given.top_k or given.top_p) and not given.temperature:
        sys.exit("--top-k and --top-p limit a random draw, so they need a --temperature above 0")
    T.manual_seed(given.seed)
    print(lead, end="", flush=True)
    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in model.generate(prompt, given.tokens, given.temperature, given.top_k, given.top_p):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(marks := times[STEPS_AHEAD::STEPS_AHEAD]) > 1:  # the first steps also compile
        rate = STEPS_AHEAD * (len(marks) - 1) / (marks[-1] - marks[0])
        print(f"{rate:.1f} tokens a second on {given.device}", file=sys.stderr)
