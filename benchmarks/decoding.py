"""The row for greedy decoding with GPT-2, as `examples/gpt2.py` does it."""

import sys
from pathlib import Path

from benchmarks.machine import UnavailableError, require_device, require_module
from benchmarks.timing import Times, compare, wall_clock

_MODEL = "distilbert/distilgpt2"
_PROMPT = "The best way to write a fast program is"


def against_transformers(tokens: int) -> Times:
    """The time for each token, the prompt's pass included."""
    torch, transformers = require_module("torch"), require_module("transformers")
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    gpt2 = require_module("gpt2")
    try:
        folder = gpt2.find(_MODEL)
    except ValueError as error:
        raise UnavailableError(f"{_MODEL}: {error}") from None
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    our_model, their_model = (
        gpt2.load(folder, require_device("cpu")),
        transformers.GPT2LMHeadModel.from_pretrained(folder),
    )
    prompt = gpt2.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(_PROMPT).ids

    def ours() -> list[int]:
        return list(our_model.generate(prompt, tokens))

    def theirs() -> list[int]:
        with torch.inference_mode():
            return their_model.generate(torch.tensor([prompt]), max_new_tokens=tokens)[0, len(prompt) :].tolist()

    if ours() != theirs():
        raise AssertionError(f"the tokens differ: {ours()} and {theirs()}")
    times = compare(wall_clock(ours), wall_clock(theirs))
    return Times(times.ours / tokens, times.peer / tokens)
