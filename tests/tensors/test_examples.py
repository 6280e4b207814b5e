import importlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import characters
import digits
import every_device
import gpt2
import kernelpy as kp
import pretrained
import tensor as T
from tests.support.devices import only_on
from tests.support.pytorch import torch

pytestmark = pytest.mark.slow

PROMPT = [5, 30, 7, 7, 12]


def test_one_function_agrees_on_every_device(device, capsys, monkeypatch):
    every_device.main(["--device", device.name])
    assert device.info["adapter"] in capsys.readouterr().out
    monkeypatch.setattr(every_device, "TOLERANCE", 1e-9)
    with pytest.raises(SystemExit, match=device.name):
        every_device.main(["--device", device.name])


@only_on("cpu", "cuda")
def test_the_cnn_learns_the_digits(device, tmp_path):
    assert digits.main(["--device", device.name, "--output", str(tmp_path / "loss.png")]) >= 0.97
    assert Image.open(tmp_path / "loss.png").convert("L").getextrema() == (0, 255)


@only_on("cpu", "cuda")
def test_the_transformer_learns_a_text(device, tmp_path, capsys):
    (path := tmp_path / "a text.txt").write_text("naïve café, ☕ au lait.\n" * 100, encoding="utf-16")
    options = ["--device", device.name, "--steps", "400", "--width", "32", "--layers", "1", "--characters", "80"]
    assert characters.main([str(path), *options]) < math.log(15) / 5
    assert "café" in capsys.readouterr().out


@pytest.mark.parametrize(("data", "message"), [(None, "cannot read"), (b"short", "at least"), (b"\x89PNG", "UTF-8")])
def test_a_bad_text_file_is_named(tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        characters.main([str(tmp_path / "text")])


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder as `transformers` saves it, and their model."""
    torch.manual_seed(0)
    from transformers import GPT2Config, GPT2LMHeadModel  # slow to import, so not in every worker

    folder, alphabet = tmp_path_factory.mktemp("gpt2"), ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    sizes = dict(vocab_size=len(alphabet), n_positions=32, n_embd=32, n_head=2, n_layer=2)
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model


def assert_same_model(ours, theirs, device, tokens):
    with T.no_grad(), torch.no_grad():
        expected = theirs(torch.tensor([PROMPT])).logits.numpy()
        np.testing.assert_allclose(ours(T.asarray([PROMPT], device=device)).numpy(), expected, rtol=0, atol=1e-3)
        expected = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=tokens)[0, len(PROMPT) :].tolist()
    assert list(ours.generate(PROMPT, tokens)) == expected


@only_on("cpu", "cuda", "webgpu")
def test_gpt2_from_a_folder_matches_transformers(device, tiny_gpt2):
    folder, theirs = tiny_gpt2
    assert_same_model(gpt2.load(folder, device), theirs, device, 12)


@pytest.mark.parametrize(("format", "tolerance"), [("int8", 0.05), ("int4", 0.6)])
def test_gpt2_with_quantised_weights(tiny_gpt2, format, tolerance):
    plain, packed = (gpt2.load(tiny_gpt2[0], kp.device("cpu"), each) for each in (None, format))
    assert [x.ndim for x in packed.parameters()] == [1] * 18
    assert (packed.wte.weight.format, packed.h[1].mlp.c_fc.weight.format) == ("int8", format)
    exact, rough = (model(T.asarray([PROMPT])).numpy() for model in (plain, packed))
    assert 0 < np.linalg.norm(rough - exact) < tolerance * np.linalg.norm(exact)
    assert next(packed.generate(PROMPT, 1)) == rough[0, -1].argmax()


@only_on("cpu", "webgpu")
@pytest.mark.slow
def test_gpt2_from_the_hub_matches_transformers(device):
    """Its embedding is larger than one of lavapipe's bindings."""
    pytest.importorskip("torch")
    from transformers import GPT2LMHeadModel

    try:
        folder = pretrained.find("distilbert/distilgpt2")
    except ValueError as error:
        pytest.skip(str(error))
    assert_same_model(gpt2.load(folder, device), GPT2LMHeadModel.from_pretrained(folder), device, 5)


def test_gpt2_prints_the_prompt_and_its_continuation(tiny_gpt2, capsys):
    folder, theirs = tiny_gpt2
    gpt2.main(["Hello", "--model", str(folder), "--tokens", "6"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = theirs.generate(torch.tensor([tokenizer.encode("Hello").ids]), max_new_tokens=6)[0].tolist()
    assert capsys.readouterr().out.rstrip("\n") == tokenizer.decode(tokens).rstrip("\n\ufffd")


def test_gpt2_names_what_is_wrong(tiny_gpt2, tmp_path):
    def run(*arguments):
        gpt2.main([*arguments, "--model", str(tmp_path)])

    with pytest.raises(SystemExit, match=r"lacks config\.json"):
        run("Hello")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_bytes(Path(tiny_gpt2[0], name).read_bytes())
    with pytest.raises(SystemExit, match="exceed 32"):
        run("Hello", "--tokens", "28")
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(SystemExit, match=r"model\.safetensors.*the tensor 'transformer\."):
        run("Hello")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(SystemExit, match="llama"):
        run("Hello")


@pytest.mark.parametrize("name", ["windowed_attention", "fused_loss", "linear_attention", "gated_mlp"])
def test_a_derived_backward_pass_agrees_with_pytorch(name, capsys, monkeypatch):
    torch.manual_seed(0)
    example, options = importlib.import_module(name), ["--length", "150", "--no-timing"]
    example.main(options)
    assert "largest error" in capsys.readouterr().out
    monkeypatch.setattr(example, "formula", lambda *inputs, right=example.formula: right(*inputs) * 1.001)
    with pytest.raises(SystemExit, match="more than"):
        example.main(options)
