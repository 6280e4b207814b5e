"""The Llama and the ResNet of `examples/`, against their originals in `transformers`."""

import json
import shutil

import numpy as np
import pytest
import skimage.data
from PIL import Image

import kernelpy as kp
import llama
import pretrained
import resnet
import tensor as T
from tests.support.devices import only_on
from tests.support.pytorch import F, torch
from tests.support.tensors import assert_close, normal

pytestmark = pytest.mark.slow

CPU = kp.device("cpu")
PROMPT = [5, 30, 7, 7, 12]
QUESTION = "What is the capital of France?"
LLAMA_3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)


def from_the_hub(name):
    try:
        return pretrained.find(name)
    except ValueError as error:
        pytest.skip(str(error))


def saved_llama(folder, **settings):
    """In several shards."""
    torch.manual_seed(0)
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2, max_position_embeddings=32)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None)
    (model := LlamaForCausalLM(LlamaConfig(**sizes, **settings)).eval()).save_pretrained(folder, max_shard_size="100KB")
    return model


def logits_of(ours, theirs, prompt, device=CPU):
    with T.no_grad(), torch.no_grad():
        found = ours(T.asarray([prompt], device=device)).astype(T.float32)
        return found.numpy(), theirs(torch.tensor([prompt])).logits.float().numpy()


def generated_by(theirs, prompt, count):
    return theirs.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


@only_on("cpu", "cuda", "webgpu")
def test_llama_from_shards_matches_transformers(device, tmp_path):
    theirs = saved_llama(tmp_path, rope_parameters=dict(rope_type="llama3", rope_theta=500.0, **LLAMA_3))
    assert (tmp_path / "model.safetensors.index.json").is_file()
    ours = llama.load(tmp_path, device, T.float32)
    assert_close(*logits_of(ours, theirs, PROMPT, device), 1e-4)
    first, second = ours.generate(PROMPT, 20), ours.generate(PROMPT[::-1], 20)  # each has a cache of its own
    expected = generated_by(theirs, PROMPT, 20), generated_by(theirs, PROMPT[::-1], 20)
    assert list(zip(first, second, strict=True)) == list(zip(*expected, strict=True))
    assert list(ours.generate(PROMPT, 20)) == expected[0]


@only_on("cpu", "cuda", "webgpu")
def test_llama_in_bf16_and_int4_is_near_the_original(device, tmp_path):
    rope = dict(rope_type="linear", rope_theta=500.0, factor=2.0)
    theirs = saved_llama(tmp_path, rope_parameters=rope, tie_word_embeddings=True)
    ours = llama.load(tmp_path, device, quantize="int4")
    assert (ours.lm_head.weight.format, ours.model.layers[1].mlp.up_proj.weight.format) == ("int8", "int4")
    state = {name: x if isinstance(x, T.Tensor) else x.dequantize() for name, x in ours.state_dict().items()}
    theirs.load_state_dict({name: torch.tensor(x.astype(T.float32).numpy()) for name, x in state.items()})
    tokens = PROMPT + list(ours.generate(PROMPT, 4))
    with torch.no_grad():
        logits = theirs(torch.tensor([tokens[:-1]])).logits[0, -4:].numpy()
    assert (logits[range(4), tokens[-4:]] > logits.max(1) - 0.05 * np.abs(logits).max()).all()


def test_sampling_keeps_to_the_top_k_and_the_top_p(tmp_path):
    theirs, ours = saved_llama(tmp_path), llama.load(tmp_path, CPU, T.float32)
    probabilities = T.nn.softmax(T.asarray(logits_of(ours, theirs, PROMPT)[1][0, -1]) / 5).numpy()
    order = np.argsort(-probabilities)
    T.manual_seed(0)
    for options, count in ((dict(top_k=3), 3), (dict(top_p=float(probabilities[order[0]]) + 1e-3), 2)):
        assert {next(ours.generate(PROMPT, 1, 5.0, **options)) for _ in range(40)} == set(order[:count])


def test_smollm2_matches_transformers_and_answers(capsys):
    torch.manual_seed(0)
    from transformers import AutoTokenizer, LlamaForCausalLM

    folder = from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": QUESTION}]
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert llama.chat(folder, messages) == text
    prompt, theirs = pretrained.tokenizer_in(folder).encode(text).ids, LlamaForCausalLM.from_pretrained(folder).float()
    ours = llama.load(folder, CPU, T.float32)
    assert_close(*logits_of(ours, theirs, prompt), 1e-4)
    assert list(ours.generate(prompt, 6)) == generated_by(theirs, prompt, 6)
    for options in ([], ["--quantize", "int4"]):
        llama.main([QUESTION, "--model", str(folder), "--tokens", "20", *options])
        assert capsys.readouterr().out == "The capital of France is Paris.\n"


def change_settings(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def truncate(folder):
    path = min(folder.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, r"00001-of-\d+\.safetensors: it is truncated, before the end of the tensor 'model\."),
        (lambda x: change_settings(x, intermediate_size=32), r"layers\.0\.mlp\.gate_proj\.weight has shape \(96, 64\)"),
        (lambda x: change_settings(x, num_hidden_layers=3), r"missing model\.layers\.2\.self_attn\.q_proj\.weight"),
        (lambda x: change_settings(x, rope_parameters={"rope_type": "yarn"}), "rope scaling is 'yarn'"),
        (lambda x: change_settings(x, rope_parameters={"rope_type": "linear"}), "lack 'factor'"),
        (lambda x: change_settings(x, model_type="gpt2"), "model_type is 'gpt2'"),
        (lambda x: change_settings(x, vocab_size=None), "lacks vocab_size"),
        (lambda x: None, r"lacks tokenizer\.json"),
    ],
)
def test_llama_names_what_is_wrong(tmp_path, spoil, message):
    saved_llama(tmp_path)
    spoil(tmp_path)
    with pytest.raises(SystemExit, match=message):
        llama.main(["Hello", "--model", str(tmp_path)])


def saved_resnet(folder):
    torch.manual_seed(0)
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    (model := ResNetForImageClassification(config)).save_pretrained(folder)
    return model


@only_on("cpu", "cuda", "webgpu")
def test_a_step_of_the_resnet_matches_transformers(device, tmp_path):
    theirs, ours, images = saved_resnet(tmp_path).train(), resnet.load(tmp_path, device).train(), normal(3, 3, 16, 16)
    T.nn.cross_entropy(ours(T.asarray(images, device=device)), T.arange(3, device=device)).backward()
    F.cross_entropy(theirs(torch.tensor(images)).logits, torch.arange(3)).backward()
    for name, x in ours.named_parameters():
        assert_close(x.grad, theirs.get_parameter(name).grad, 1e-3)
    for name, x in ours.named_buffers():
        assert_close(x, theirs.get_buffer(name))


def test_resnet_50_matches_transformers_and_knows_a_cat(tmp_path, capsys):
    torch.manual_seed(0)
    from transformers import ResNetForImageClassification

    folder = from_the_hub("microsoft/resnet-50")
    Image.fromarray(skimage.data.cat()).save(path := tmp_path / "cat.png")
    resnet.main([str(path), "--model", str(folder)])
    images = resnet.standardised(T.asarray(resnet.read(path, 224)[None]))
    with T.no_grad(), torch.no_grad():
        expected = ResNetForImageClassification.from_pretrained(folder)(torch.tensor(images.numpy())).logits
        assert_close(resnet.load(folder, CPU)(images), expected, 1e-4)
    assert " cat" in capsys.readouterr().out.splitlines()[0]


@only_on("cpu", "cuda")
def test_the_resnet_learns_new_classes(device, tmp_path, capsys):
    saved_resnet(tmp_path / "model")
    for number, colour in enumerate(["red", "blue"] * 4):
        (tmp_path / "images" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (50, 40), colour).save(tmp_path / "images" / colour / f"{number}.png")

    def run(path, model, *options):
        resnet.main([str(tmp_path / path), "--model", str(tmp_path / model), "--size", "36", *options])

    options = "--steps", "60", "--rate", "0.02", "--autocast", "--device", device.name
    run("images", "model", "--output", str(tmp_path / "tuned"), *options)
    run("images/blue/1.png", "tuned")
    chance, label = capsys.readouterr().out.splitlines()[-2].split()
    assert (label, float(chance[:-1]) > 90) == ("blue", True)
    shutil.rmtree(tmp_path / "images" / "red")
    with pytest.raises(SystemExit, match="two folders"):
        run("images", "model")
    with pytest.raises(SystemExit, match="cannot read the image"):
        run("model/config.json", "model")
    change_settings(tmp_path / "model", id2label={"0": "one"})
    with pytest.raises(SystemExit, match=r"classifier\.1\.weight has shape"):
        run("images", "model")
