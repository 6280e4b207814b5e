import copy

import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.pytorch import safetensors_torch, torch
from tests.support.tensors import assert_close, normal


@pytest.fixture(autouse=True)
def on_the_device_that_compiles_fastest():
    with T.default_device("reference"):
        yield


def convnet(lib):
    return lib.Sequential(
        lib.Conv2d(4, 6, 3, padding=1),
        lib.BatchNorm2d(6),
        lib.ReLU(),
        lib.MaxPool2d(3, 2, 1),
        lib.AvgPool2d(3, 2, 1),
        lib.LayerNorm((2, 2)),
        lib.Flatten(),
        lib.Linear(24, 7),
        lib.RMSNorm(7),
        lib.BatchNorm1d(7, momentum=None),
    )


def loaded_from(theirs, ours, folder):
    with torch.no_grad():
        for number, parameter in enumerate(theirs.parameters()):
            parameter.copy_(torch.tensor(normal(*parameter.shape, seed=number) / 2))
    safetensors_torch.save_file(theirs.state_dict(), folder / "model.safetensors")
    assert ours.load_state_dict(T.load(folder / "model.safetensors")) == ([], [])
    return ours


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], expected)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList([nn.Dropout(), nn.LayerNorm(3, bias=False)])
        self.plain = [{"scale": nn.Parameter(T.ones(()))}]
        self.register_buffer("count", T.zeros((), dtype=T.int32))
        self.register_buffer("mask", T.ones(2), persistent=False)


def test_a_pytorch_model_loads_and_runs_in_both_modes(tmp_path):
    theirs, x = convnet(torch.nn), normal(9, 4, 7, 6)
    theirs(torch.tensor(x * 2))  # so that the running statistics are not the defaults
    ours = loaded_from(theirs, convnet(nn), tmp_path)
    step = T.jit(ours)
    for is_training in (True, True, False, True):
        ours.train(is_training), theirs.train(is_training)
        assert_close(step(T.asarray(x := x[::-1] + 1)), theirs(torch.tensor(x)), 1e-4)
        assert_same_state(ours, theirs)
    assert step.recordings == 2


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention_with_masks(tmp_path, batch_first):
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=batch_first)
    ours = loaded_from(theirs, nn.MultiheadAttention(8, 2, batch_first=batch_first), tmp_path)
    q, k = (normal(3, n, 8) if batch_first else normal(n, 3, 8) for n in (5, 7))
    masks = {"key_padding_mask": np.arange(7) > np.int32([[3], [6], [5]]), "attn_mask": normal(6, 5, 7) > 1.5}
    results = (
        model(make(q), make(k), make(-k), **{name: make(mask) for name, mask in masks.items()})
        for model, make in ((ours, T.asarray), (theirs, torch.tensor))
    )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_causal_self_attention_without_a_batch(tmp_path):
    theirs = torch.nn.MultiheadAttention(8, 2)
    ours = loaded_from(theirs, nn.MultiheadAttention(8, 2), tmp_path)
    x, y, mask = T.asarray(normal(5, 8)), torch.tensor(normal(5, 8)), torch.ones(5, 5).triu(1).bool()
    actual, weights = ours(x, x, x, need_weights=False, is_causal=True)
    expected, _ = theirs(y, y, y, attn_mask=mask)
    assert weights is None
    assert_close(actual, expected)
    actual.backward(x), expected.backward(y)
    assert_close(ours.in_proj_weight.grad, theirs.in_proj_weight.grad)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Linear", (400, 500)), ("Conv2d", (20, 500, 3)), ("Embedding", (300, 50, 1)), ("MultiheadAttention", (96, 2))],
)
def test_parameters_start_as_in_pytorch(name, arguments):
    T.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (getattr(lib, name)(*arguments).state_dict() for lib in (nn, torch.nn))
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert ours[key].shape == expected.shape
        assert_close(*(np.quantile(x.numpy(), [0.05, 0.5, 0.95]) for x in (ours[key], expected)), 0.15)


def test_modules_without_parameters_pass_their_options_on():
    x, labels = normal(5, 7), np.int32([0, 1, 2, 3, 2])
    for name, options, *inputs in [
        *((name, {}, x) for name in ("Identity", "SiLU", "Softplus", "Sigmoid", "Tanh")),
        ("LeakyReLU", {"negative_slope": 0.3}, x),
        ("GELU", {"approximate": "tanh"}, x),
        ("Softmax", {"dim": -1}, x),
        ("LogSoftmax", {"dim": 0}, x),
        ("Flatten", {"start_dim": 0, "end_dim": 1}, normal(2, 3, 4)),
        *((name, {"reduction": "none"}, x, x * x) for name in ("MSELoss", "L1Loss", "BCEWithLogitsLoss")),
        ("CrossEntropyLoss", {"ignore_index": 2, "reduction": "sum", "label_smoothing": 0.1}, x, labels),
    ]:
        theirs = [torch.tensor(each).long() if each is labels else torch.tensor(each) for each in inputs]
        assert_close(getattr(nn, name)(**options)(*map(T.asarray, inputs)), getattr(torch.nn, name)(**options)(*theirs))


def test_what_a_module_holds():
    model = Tied()
    names = ["plain.0.scale", "table.weight", "head.bias", "blocks.1.weight"]
    assert [name for name, _ in model.named_parameters()] == names
    assert set(model.state_dict()) == {*names, "head.weight", "count"}
    assert [name for name, _ in model.named_buffers()] == ["count", "mask"]
    assert [name for name, _ in model.named_modules()] == ["", "table", "head", "blocks", "blocks.0", "blocks.1"]
    assert not any(module.training for module in model.eval().modules())
    assert "  (blocks): ModuleList(\n    (0): Dropout(p=0.5)\n" in repr(model)
    with pytest.raises(TypeError, match="bias is a parameter"):
        model.head.bias = T.ones(5)


def test_a_copy_is_apart_and_stays_tied():
    twin = copy.deepcopy(model := Tied())
    assert twin.head.weight is twin.table.weight and twin.head.weight.requires_grad
    twin.load_state_dict({"head.weight": T.zeros((5, 3))}, strict=False)
    assert model.table.weight.numpy().all() and not twin.table.weight.numpy().any()
    assert len(list(twin.parameters())) == 4


def test_moving_keeps_the_parameters_their_ties_and_the_optimiser(device):
    model, norm = Tied(), nn.BatchNorm1d(3)
    weight, before, optimiser = model.table.weight, model.table.weight.numpy(), T.optim.SGD(model.parameters(), 1, 0.5)
    weight.sum().backward()
    optimiser.step()
    nn.Sequential(model, norm).to(device, T.float16)
    optimiser.step()
    assert model.head.weight is weight and (weight.device, weight.grad.dtype) == (device, T.float16)
    assert_close(weight, before - 2.5)
    assert [x.dtype for x in (model.count, model.mask, norm.running_var)] == [T.int32, T.float16, T.float32]


def test_a_recorded_step_sees_loads_freezing_and_new_layers():
    model, x = nn.Sequential(nn.Linear(7, 6)), T.asarray(normal(5, 7))

    @T.jit
    def step(x):
        model.zero_grad()
        (y := model(x)).sum().backward()
        return y

    step(x)
    model.load_state_dict({"0.weight": T.zeros((6, 7)), "0.bias": -T.ones(6)})
    assert (step(x).numpy() == -1).all() and step.recordings == 1
    model.append(nn.ReLU())
    assert not step(x).numpy().any()
    model.append(nn.Linear(6, 6))[0].requires_grad_(False)
    step(x)
    model[0].requires_grad_(True)
    step(x)
    assert model[0].weight.grad is not None


def test_tied_weights_load_from_either_name_and_views_can_be_swapped():
    state = (model := Tied()).state_dict()
    del state["table.weight"]
    assert model.load_state_dict(state) == ([], [])
    norm = nn.LayerNorm(3)
    norm.load_state_dict({"weight": norm.state_dict()["bias"], "bias": norm.state_dict()["weight"]})
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("rest", "error", "message"),
    [
        ({}, ValueError, "missing bias"),
        ({"bias": T.zeros(3), "gain": T.zeros(3)}, ValueError, "unexpected gain"),
        ({"bias": T.zeros(1)}, ValueError, r"bias has shape \(1,\) instead of \(3,\)"),
        ({"bias": T.zeros(3, dtype=T.int8)}, ValueError, "bias has dtype i8 instead of f32"),
        ({"bias": [0, 0, 0]}, TypeError, "'bias' is list"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(rest, error, message):
    norm = nn.LayerNorm(3)
    with pytest.raises(error, match=message):
        norm.load_state_dict({"weight": T.zeros(3), **rest})
    assert norm.weight.tolist() == [1] * 3
