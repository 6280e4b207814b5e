"""Continues a prompt with GPT-2, whose weights come from the Hugging Face hub or from a folder."""

import re
from pathlib import Path

import kernelpy as kp
import pretrained
import tensor as T
from gpt import GPT, Config

# The settings of the architecture that `GPT` has, which are also the defaults.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
NOT_WEIGHTS = re.compile(r"lm_head\.weight|h\.\d+\.attn\.(masked_)?bias")  # a copy of the embedding, and masks


def load(folder: Path, device: kp.Device, quantize: str | None = None) -> GPT:
    config = pretrained.config_of(Config, pretrained.settings_in(folder, "config.json", FIXED))
    weights = {name.removeprefix("transformer."): tensor for name, tensor in T.load(folder, device=device).items()}
    with T.default_device(device):
        model = GPT(config)
    model.load_state_dict({name: tensor for name, tensor in weights.items() if not NOT_WEIGHTS.fullmatch(name)})
    return (model.quantize(quantize) if quantize else model).eval()


def main(arguments: list[str] | None = None) -> None:
    given = pretrained.parser_for_text(__doc__, "distilbert/distilgpt2", 20).parse_args(arguments)
    with pretrained.loading(given.model) as folder:
        model, tokenizer = load(folder, given.device, given.quantize), pretrained.tokenizer_in(folder)
    end_of_text = tokenizer.token_to_id("<|endoftext|>")
    prompt = tokenizer.encode(given.prompt).ids or [end_of_text]
    pretrained.write(model, tokenizer, prompt, [end_of_text], given, lead=given.prompt)


if __name__ == "__main__":
    main()
