"""What a release wrote opens in every later one. `tests/browser/test_kernels.py` runs the stored bundle.

When a format changes, add a folder with `python -m tests.release.test_stored_files`. Never edit an existing one.
"""

from pathlib import Path

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn

STORED = Path(__file__).with_name("stored")
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
SETTINGS = {
    "SGD": dict(lr=0.125, momentum=0.5, weight_decay=0.25, nesterov=True),
    "Adam": dict(lr=0.125, betas=(0.5, 0.75), eps=0.25, weight_decay=0.5),
    "AdamW": dict(lr=0.125, betas=(0.5, 0.75), eps=0.25, weight_decay=0.5),
}


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def counting(shape, dtype, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape).astype(dtype.dtype)


def every_layer():
    norms = nn.LayerNorm(2), nn.RMSNorm(2), nn.BatchNorm1d(2), nn.BatchNorm2d(2)
    return nn.Sequential(nn.Linear(2, 3), nn.Embedding(3, 2), nn.Conv2d(1, 2, 2), nn.MultiheadAttention(2, 1), *norms)


def numbered(state):
    return {name: counting(state[name].shape, state[name].dtype, start) for start, name in enumerate(sorted(state))}


def quantised_layers():
    model = nn.Sequential(nn.Linear(32, 2, bias=False), nn.Embedding(2, 32))
    # Each block has the extreme code, and so both formats hold it exactly.
    weights = {"0.weight": counting((2, 32), T.float32) % 32 * 4 + 3, "1.weight": counting((2, 32), T.float32) % 16 - 8}
    return model, weights, {"0.weight": "int8", "1.weight": "int4"}.get


def descend(optimiser, parameter):
    parameter.grad = T.asarray([1.0, -2.0])
    optimiser.step()


def after_a_step(name):
    parameter = nn.Parameter(T.asarray([3.0, 4.0]))
    optimiser = getattr(T.optim, name)([parameter], **SETTINGS[name])
    descend(optimiser, parameter)
    return optimiser, parameter


def write(folder):
    folder.mkdir()
    T.save({name: T.asarray(counting((2, 3), getattr(T, name))) for name in DTYPES}, folder / "dtypes.safetensors")
    state = numbered(every_layer().state_dict())
    T.save({name: T.asarray(x) for name, x in state.items()}, folder / "layers.safetensors")
    model, weights, formats = quantised_layers()
    model.load_state_dict({name: T.asarray(x) for name, x in weights.items()})
    nn.quantize(model, formats)
    T.save(model.state_dict(), folder / "quantized.safetensors")
    for name in SETTINGS:
        T.save(after_a_step(name)[0].state_dict(), folder / f"{name}.safetensors")


def test_tensors_of_every_dtype(folder):
    loaded = T.load(folder / "dtypes.safetensors")
    for name in DTYPES:
        np.testing.assert_array_equal(loaded[name].numpy(), counting((2, 3), getattr(T, name)), strict=True)


def test_every_layer(folder):
    model = every_layer()
    model.load_state_dict(T.load(folder / "layers.safetensors"))
    for name, expected in numbered(model.state_dict()).items():
        np.testing.assert_array_equal(model.state_dict()[name].numpy(), expected, strict=True)


def test_quantised_layers(folder):
    model, weights, formats = quantised_layers()
    nn.quantize(model, formats)
    model.load_state_dict(T.load(folder / "quantized.safetensors"))
    for name, expected in weights.items():
        assert model.state_dict()[name].format == formats(name)
        np.testing.assert_array_equal(model.state_dict()[name].dequantize().numpy(), expected)


@pytest.mark.parametrize("name", SETTINGS)
def test_an_optimiser_resumes(folder, name):
    unbroken, expected = after_a_step(name)
    parameter = nn.Parameter(expected.clone())
    resumed = getattr(T.optim, name)([parameter])
    resumed.load_state_dict(T.load(folder / f"{name}.safetensors"))
    descend(unbroken, expected), descend(resumed, parameter)
    np.testing.assert_array_equal(parameter.numpy(), expected.numpy())


def test_the_weights_of_a_bundle():
    state = T.load(Path(__file__).parents[1] / "browser/version1/weights.safetensors")
    assert state["total"].item() == 0


if __name__ == "__main__":
    write(STORED / kp.__version__)
