import copy
import json

import numpy as np
import pytest
import safetensors.numpy

import tensor as T
from kernelpy.interop.traces import Program
from tensor import nn
from tests.support.tensors import assert_close, normal


def test_a_layer_is_one_launch_and_has_gradients(device):
    weight = T.quantize(T.asarray(normal(5, 32), device=device))
    x, bias = (T.asarray(normal(*shape), device=device, requires_grad=True) for shape in [(1, 32), (5,)])
    exact, before = weight.dequantize().numpy(), device.launches
    T.evaluate(y := nn.linear(x, weight, bias))
    assert device.launches == before + 1
    assert_close(y, normal(1, 32) @ exact.T + normal(5))
    with T.no_grad():
        assert_close(weight @ x.mT, exact @ normal(1, 32).T)
        weight.data[...] = 0  # the backward pass must have the weight as it was
    y.backward(T.asarray(normal(1, 5), device=device))
    assert_close(x.grad, normal(1, 5) @ exact)
    assert_close(bias.grad, normal(1, 5)[0])


def tied_model(seed):
    T.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 5))
    model[1].weight = model[0].weight
    return model


def test_a_module_is_quantised_moved_recorded_saved_and_loaded(device, tmp_path):
    model, other = tied_model(0), nn.quantize(tied_model(1))
    exact = model(T.asarray([3])).numpy()
    nn.quantize(model).to(device)
    assert model[0].weight is model[1].weight
    assert [name for name, _ in model.named_parameters()] == ["1.bias"]
    step, index = T.jit(lambda index: model(index)), T.asarray([3], device=device)
    assert_close(step(index), exact, 0.01)
    T.save(other.state_dict(), tmp_path / "weights")
    model.load_state_dict(T.load(tmp_path / "weights", device=device))
    assert_close(step(index), other(T.asarray([3])).numpy())
    assert step.recordings == 1


def test_quantised_layers_do_not_cut_a_step_into_pieces(monkeypatch):
    model, runs = nn.quantize(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))), []
    step, x, run = T.jit(T.no_grad()(model)), T.ones((1, 32)), Program.run
    step(x)
    monkeypatch.setattr(Program, "run", lambda *given: runs.append(given) or run(*given))
    step(x)
    assert len(runs) == 1


def test_formats_by_name_casts_and_copies():
    model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 5), nn.Linear(5, 2))
    nn.quantize(model, {"0.weight": "int8", "1.weight": "int4"}.get)
    assert [getattr(layer.weight, "format", None) for layer in model] == ["int8", "int4", None]
    twin = copy.deepcopy(model).to(T.float64)
    assert (twin[0](T.asarray([1])).dtype, model[0].weight.dtype) == (T.float64, T.float32)


def first_version(path, **changes):
    """A file that every release must read."""
    data = np.zeros((1, 2, 5, 64), np.int32)
    data[0, 0, 0, 1], data[0, 0, 1, 1], data[0, 1, 0, 0] = 0x8F7, 0x1, 0xE
    data[0, :, 4, :2] = np.float32([[0, 0.5], [3, 0]]).view(np.int32)
    layout = {"version": 1, "format": "int4", "shape": [2, 33], "axis": 1, "dtype": "F32"} | changes
    safetensors.numpy.save_file({"w": data}, path, {"kernelpy.quantized": json.dumps({"w": layout})})
    return path


def test_the_first_version_of_the_file_format(tmp_path):
    expected = np.zeros((2, 33))
    expected[1, :3], expected[1, 8], expected[0, 32] = [3.5, -0.5, -4], 0.5, -6
    np.testing.assert_array_equal(T.load(first_version(tmp_path / "w"))["w"].dequantize().numpy(), expected)
    for change, message in [
        ({"version": 2}, "upgrade"),
        ({"format": "int8"}, "needs i32 data"),
        ({"shape": [2, 33.0]}, "only a matrix"),
        ({"axis": None}, "axis 0 or 1"),
        ({"dtype": "I8"}, "stands for floats"),
    ]:
        with pytest.raises(ValueError, match=f"cannot load the quantised tensors.*{message}"):
            T.load(first_version(tmp_path / "w", **change))


def test_what_is_refused():
    x, plain, packed = T.ones((4, 4)), tied_model(0), nn.quantize(tied_model(0))
    q = T.quantize(x)
    for error, message, call in [
        (ValueError, "'int8' and 'int4'", lambda: nn.quantize(plain, "int2")),
        (ValueError, "no weight left", lambda: nn.quantize(packed)),
        (ValueError, "not quantised in the state", lambda: packed.load_state_dict(plain.state_dict())),
        (ValueError, "but not quantised here", lambda: plain.load_state_dict(packed.state_dict())),
        (ValueError, "cannot multiply the shapes", lambda: x[:, :3] @ q),
        (ValueError, "cannot multiply the shapes", lambda: q @ x[:3]),
        (ValueError, "on both", lambda: x.to("reference") @ q),
        (TypeError, "dequantize", lambda: q @ q),
        (TypeError, "dequantize", lambda: T.sum(q)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_weight_stays_tied_within_lists_tuples_and_dicts():
    layer = nn.Linear(32, 4, bias=False)
    layer.listed, layer.nested = [layer.weight], {"pair": (1, layer.weight)}
    nn.quantize(layer)
    assert isinstance(layer.weight, T.QuantizedTensor)
    assert layer.listed[0] is layer.weight
    assert layer.nested == {"pair": (1, layer.weight)}
    assert not list(layer.parameters())
