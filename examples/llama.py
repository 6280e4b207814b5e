"""Answers a prompt with a model of the Llama family, whose weights come from the Hugging Face hub or from a folder."""

import datetime
import sys
from pathlib import Path
from typing import NoReturn

import jinja2
import jinja2.sandbox

import kernelpy as kp
import pretrained
import tensor as T
from llama_model import Config, Llama

FIXED = {"model_type": "llama", "hidden_act": "silu", "quantization_config": None}


def load(folder: Path, device: kp.Device, dtype: kp.DType = T.bfloat16, quantize: str | None = None) -> Llama:
    settings = pretrained.settings_in(folder, "config.json", FIXED)
    if rope := settings.get("rope_parameters"):  # where `transformers` has had both since version 5
        settings |= {"rope_scaling": rope, "rope_theta": rope.get("rope_theta", settings.get("rope_theta"))}
    with T.default_device(device):
        model = Llama(pretrained.config_of(Config, settings), dtype)
    weights = T.load(folder, device="cpu")
    model.load_state_dict({name: x for name, x in weights.items() if not name.endswith("rotary_emb.inv_freq")})
    return (model.quantize(quantize) if quantize else model).eval()


def chat(folder: Path, messages: list[dict[str, str]]) -> str | None:
    """The conversation, as the model was taught to read it; or None, if the model has no template for that."""
    settings = pretrained.settings_in(folder, name) if (folder / (name := "tokenizer_config.json")).is_file() else {}
    path = folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8") if path.is_file() else settings.get("chat_template")
    if template is None:
        return None
    tokens = {key: x["content"] if isinstance(x, dict) else x for key, x in settings.items() if key.endswith("_token")}
    # A template is a program from a stranger, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    try:
        return environment.from_string(template).render(messages=messages, add_generation_prompt=True, **tokens)
    except jinja2.TemplateError as error:
        raise ValueError(f"its chat template failed: {error}") from None


def refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def ends_of_text(folder: Path) -> list[int]:
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    ends = pretrained.settings_in(folder, name).get("eos_token_id")
    return [ends] if isinstance(ends, int) else ends or []


def main(arguments: list[str] | None = None) -> None:
    parser = pretrained.parser_for_text(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", 100)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="(default: %(default)s)")
    parser.add_argument("--plain", action="store_true", help="continues the prompt, without the chat template")
    given = parser.parse_args(arguments)
    with pretrained.loading(given.model) as folder:
        model = load(folder, given.device, getattr(T, given.dtype), given.quantize)
        tokenizer, ends = pretrained.tokenizer_in(folder), ends_of_text(folder)
        conversation = None if given.plain else chat(folder, [{"role": "user", "content": given.prompt}])
    prompt = tokenizer.encode(conversation or given.prompt, add_special_tokens=not conversation).ids
    if not prompt:
        sys.exit("the prompt is empty")
    pretrained.write(model, tokenizer, prompt, ends, given, lead="" if conversation else given.prompt)


if __name__ == "__main__":
    main()
