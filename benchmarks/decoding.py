"""The rows for language models, as the examples run them: greedy decoding, and what quantised weights change."""

import math
import sys
from pathlib import Path
from typing import Any

import tensor as T
from benchmarks.machine import UnavailableError, require_device, require_module
from benchmarks.timing import Times, compare, wall_clock

_MODEL = "distilbert/distilgpt2"
_PROMPT = "The best way to write a fast program is"
_TEXT = Path("/usr/share/common-licenses/GPL-3")
_WINDOW, _WINDOWS = 512, 8  # of tokens; about seven pages in all
_GPT2 = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12}
_SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_ARCHITECTURES = {
    "distilgpt2": ("gpt", "GPT", _GPT2 | {"n_layer": 6}),
    "gpt2": ("gpt", "GPT", _GPT2 | {"n_layer": 12}),
    "smollm2": ("llama_model", "Llama", _SMOLLM2),
}


def against_transformers(tokens: int) -> Times:
    """The time for each token, the prompt's pass included."""
    torch, transformers = require_module("torch"), require_module("transformers")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    our_model, their_model, prompt = _model(), transformers.GPT2LMHeadModel.from_pretrained(_folder()), _tokens(_PROMPT)

    def ours() -> list[int]:
        return list(our_model.generate(prompt, tokens))

    def theirs() -> list[int]:
        with torch.inference_mode():
            return their_model.generate(torch.tensor([prompt]), max_new_tokens=tokens)[0, len(prompt) :].tolist()

    if ours() != theirs():
        raise AssertionError(f"the tokens differ: {ours()} and {theirs()}")
    times = compare(wall_clock(ours), wall_clock(theirs))
    return Times(times.ours / tokens, times.peer / tokens)


def quantized_speed(format: str, tokens: int) -> Times:
    return _for_each_token((_model(format), _model()), _tokens(_PROMPT), tokens)


def int4_on_cuda(name: str, tokens: int) -> Times:
    """Random weights of a real model's shapes, which take as long as its own."""
    module, kind, sizes = _ARCHITECTURES[name]
    with T.default_device(require_device("cuda")):
        packed, plain = (getattr(_example(module), kind)(_example(module).Config(**sizes)).eval() for _ in range(2))
    return _for_each_token((packed.quantize("int4"), plain), list(range(9)), tokens)


def _for_each_token(models: tuple[Any, Any], prompt: list[int], tokens: int) -> Times:
    timers = [wall_clock(lambda m=model: list(m.generate(prompt, tokens))) for model in models]
    for timer in timers * 2:
        timer()
    times = compare(*timers)
    return Times(times.ours / tokens, times.peer / tokens)


def quantized_memory(format: str) -> Times:
    def held(format: str | None) -> int:
        before = device.memory_used
        model = _model(format)
        T.evaluate(*model.parameters())
        return device.memory_used - before

    device = require_device("cpu")
    return Times(held(format), held(None))


def quantized_perplexity(format: str) -> Times:
    if not _TEXT.is_file():
        raise UnavailableError(f"there is no {_TEXT}")
    # Its line breaks and indents would be a third of the tokens.
    tokens = _tokens(" ".join(_TEXT.read_text(encoding="utf-8").split()))
    windows = T.asarray(tokens[: _WINDOWS * _WINDOW]).reshape(_WINDOWS, _WINDOW)

    @T.no_grad()
    def perplexity(model: Any) -> float:
        losses = [T.nn.cross_entropy(model(window[None, :-1])[0], window[1:]).item() for window in windows]
        return math.exp(sum(losses) / len(losses))

    return Times(perplexity(_model(format)), perplexity(_model()))


def _example(name: str) -> Any:
    if (examples := str(Path(__file__).parents[1] / "examples")) not in sys.path:
        sys.path.append(examples)
    return require_module(name)


def _folder() -> Path:
    try:
        return _example("pretrained").find(_MODEL)
    except ValueError as error:
        raise UnavailableError(f"{_MODEL}: {error}") from None


def _model(format: str | None = None) -> Any:
    return _example("gpt2").load(_folder(), require_device("cpu"), format)


def _tokens(text: str) -> list[int]:
    return _example("pretrained").tokenizer_in(_folder()).encode(text).ids
