"""The smaller layers and losses that ported models use, against PyTorch's."""

import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.pytorch import F, torch
from tests.support.steps import assert_like_eager
from tests.support.tensors import assert_close, check_against_torch, normal

REFERENCE = kp.device("reference")  # they are made of ops that other tests run on every device
KINKED = np.append(normal(20) * 3, np.float32([0, -1, 2, -3, 3, 6, -200, 200]))


def check(name, *inputs, order=1, **options):
    check_against_torch(
        REFERENCE, *(getattr(each, name)(**options) for each in (nn, torch.nn)), *inputs, order=order, unfused=False
    )


@pytest.mark.parametrize(
    ("name", "options", "order"),
    [
        ("ReLU6", {}, 1),
        ("Hardtanh", {"max_val": 2}, 1),
        ("Hardsigmoid", {}, 1),
        ("Hardswish", {}, 2),
        ("ELU", {"alpha": 0.5}, 1),
        ("Mish", {}, 1),
    ],
)
def test_activations(name, options, order):
    check(name, KINKED, order=order, **options)
    special = [math.nan, math.inf]
    assert_close(
        getattr(nn, name)()(T.asarray(special, device=REFERENCE)), getattr(F, name.lower())(torch.tensor(special))
    )


def test_activations_fuse_into_a_product(device):
    ours, theirs = (lambda x, w, f=f: f.mish(f.hardswish(f.relu6(x @ w) - 2)) for f in (nn, F))
    check_against_torch(device, ours, theirs, normal(9, 8), normal(8, 7), order=0, unfused=False)


def test_logsigmoid():
    check_against_torch(REFERENCE, nn.logsigmoid, F.logsigmoid, KINKED, unfused=False)


@pytest.mark.parametrize("name", ["relu", "silu", "leaky_relu"])
def test_inplace_writes_to_its_input(name):
    def f(library, x):
        y = x * 2
        assert getattr(library, name)(y, inplace=True) is y
        getattr(library, name)((z := y - 1)[1:], inplace=True)
        return z

    check_against_torch(REFERENCE, lambda x: f(nn, x), lambda x: f(F, x), normal(9), unfused=False)


def test_inplace_costs_a_pending_input_no_launch_in_a_step():
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(inplace=True))

        def step(x):
            model(x).sum().backward()
            return model[0].weight.grad.clone()

        return step, lambda step, seed: step(T.asarray(normal(3, 4, seed=seed)))

    with T.default_device(REFERENCE):
        assert_like_eager(make)
        layer, x = nn.Linear(4, 4), T.asarray(normal(3, 4))
    before = REFERENCE.launches
    T.evaluate(nn.relu(layer(x), inplace=True))
    assert REFERENCE.launches - before == 1


def test_dropout2d_drops_whole_channels():
    x, layer = T.ones((20, 20, 2, 3), dtype=T.float16, device=REFERENCE, requires_grad=True), nn.Dropout2d(0.75)
    T.manual_seed(0)
    (y := layer(x)).sum().backward()
    assert y.dtype is T.float16 and set(y.numpy().sum((2, 3)).flat) == {0, 24} and abs(y.numpy().mean() - 1) < 0.3
    assert x.grad.tolist() == y.tolist()
    assert layer.eval()(x) is x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuberLoss", {"delta": 2}),
        ("SmoothL1Loss", {"beta": 0.5, "reduction": "none"}),
        ("SmoothL1Loss", {"beta": 0, "reduction": "sum"}),
        ("KLDivLoss", {"reduction": "batchmean"}),
        ("KLDivLoss", {"reduction": "none", "log_target": True}),
    ],
)
def test_losses(name, options):
    check(name, normal(4, 5) * 2, np.abs(normal(4, 5, seed=1)), **options)


def test_a_class_of_probability_zero_adds_nothing_to_the_divergence():
    x = T.asarray([-math.inf, -1], device=REFERENCE, requires_grad=True)
    (loss := nn.kl_div(x, T.asarray([0.0, 1], device=REFERENCE), reduction="sum")).backward()
    assert (loss.item(), x.grad.tolist()) == (1, [0, -1])


@pytest.mark.parametrize(("shape", "reduction"), [((9, 4), "mean"), ((2, 4, 3, 2), "none"), ((4,), "sum")])
def test_nll_loss(shape, reduction):
    labels = np.random.default_rng(1).integers(0, 4, shape[:1] + shape[2:] if shape[1:] else (), np.uint8)
    check("NLLLoss", normal(*shape), labels, reduction=reduction)
    ours, theirs = (
        lambda x, y, w, f=f: f.nll_loss(x, y, w.detach(), ignore_index=2, reduction=reduction) for f in (nn, F)
    )
    check_against_torch(REFERENCE, ours, theirs, normal(*shape), labels, np.float32([1, 2, 3, 4]), unfused=False)


@pytest.mark.parametrize(("shape", "reduction"), [((9, 4), "mean"), ((2, 4, 3), "none"), ((4,), "sum")])
@pytest.mark.parametrize("smoothing", [0, 0.25])
def test_cross_entropy_with_a_weight_for_each_class(shape, reduction, smoothing):
    labels = np.random.default_rng(1).integers(0, 4, shape[:1] + shape[2:] if shape[1:] else (), np.int32)
    options, weight = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}, [1.0, 2, 3, 4]
    ours = nn.CrossEntropyLoss(T.asarray(weight, device=REFERENCE), **options)
    theirs = torch.nn.CrossEntropyLoss(torch.tensor(weight).double(), **options)
    check_against_torch(REFERENCE, ours, theirs, normal(*shape), labels, unfused=False)


def test_binary_cross_entropy_with_a_weight_for_the_positives():
    ours = nn.BCEWithLogitsLoss(pos_weight=T.asarray([0.5, 2, 3], device=REFERENCE))
    theirs = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([0.5, 2, 3]).double())
    check_against_torch(REFERENCE, ours, theirs, normal(4, 3), abs(normal(4, 3, seed=1)) % 1, unfused=False)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(device, label):
    with pytest.raises(AssertionError, match=f"the label {label} is out of range for 3 classes"):
        nn.nll_loss(T.ones((2, 3), device=device), T.asarray([-100, label], device=device)).numpy()


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_normalize_beside_a_zero_vector(p):
    ours, theirs = (lambda x, f=f: f.normalize(x, p, -1, 0.5) for f in (nn, F))
    check_against_torch(REFERENCE, ours, theirs, np.vstack([normal(3, 5), np.zeros(5, np.float32)]), unfused=False)


def test_cosine_similarity():
    check_against_torch(REFERENCE, nn.cosine_similarity, F.cosine_similarity, normal(3, 5), normal(5), unfused=False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "norm_first": True, "activation": "gelu"}])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_loads_pytorchs_weights_and_has_its_gradients(options):
    torch.manual_seed(0)
    ours = nn.Transformer(8, 2, 2, 1, 8, 0.0, **options, device=REFERENCE)
    theirs = torch.nn.Transformer(8, 2, 2, 1, 8, 0.0, **options, dtype=torch.float64)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict({name: T.asarray(x) for name, x in theirs.state_dict().items()})
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]

    def run(model, source, target, padding):
        mask = model.generate_square_subsequent_mask(3, source.device, source.dtype)
        return model(
            source, target, tgt_mask=mask, src_key_padding_mask=padding > 0, memory_key_padding_mask=padding > 0
        )

    inputs = normal(3, 3, 8), normal(3, 3, 8, seed=1), np.triu(np.ones((3, 3), np.int32), 1)
    check_against_torch(REFERENCE, lambda *x: run(ours, *x), lambda *x: run(theirs, *x), *inputs, unfused=False)
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(one.grad, other.grad, 1e-4)


def test_a_module_dict_has_pytorchs_names():
    def make(library):
        layers = library.ModuleDict({"b": library.Linear(1, 2), "a": library.ReLU()})
        layers.update([("c", library.Linear(2, 1)), ("b", library.Linear(3, 1))])
        del layers["a"]
        layers["c"].add_module("inner", library.Linear(1, 1))
        return layers

    ours, theirs = make(nn), make(torch.nn)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert (list(ours), len(ours), "c" in ours, "training" in ours) == (["b", "c"], 2, True, False)
    assert ours.b is ours["b"] is dict(ours.items())["b"] and ours.pop("b").in_features == 3
    ours.clear()
    assert not list(ours.parameters())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.ModuleDict({"train": nn.ReLU()}), KeyError, "an attribute already"),
        (lambda x: nn.ModuleDict({"a.b": nn.ReLU()}), KeyError, "has a dot"),
        (lambda x: nn.ModuleDict({"a": x}), TypeError, "holds modules"),
        (lambda x: nn.ModuleDict()["training"], KeyError, "training"),
        (lambda x: nn.relu(x.requires_grad_(), inplace=True), RuntimeError, "a leaf"),
        (lambda x: nn.silu(x.astype(int), inplace=True), TypeError, "cannot write f32"),
        (lambda x: nn.hardtanh(x, 1, 0), ValueError, "min_val <= max_val"),
        (lambda x: nn.dropout2d(x), ValueError, "batch, channels"),
        (lambda x: nn.huber_loss(x, x, delta=0), ValueError, "delta > 0"),
        (lambda x: nn.smooth_l1_loss(x, x, beta=-1), ValueError, "beta >= 0"),
        (lambda x: nn.kl_div(x, x[0]), ValueError, "target of kl_div"),
        (lambda x: nn.nll_loss(x, x[:, 0]), TypeError, "class indices"),
        (lambda x: nn.nll_loss(x, x[0].astype(int)), ValueError, "target of nll_loss"),
        (lambda x: nn.normalize(x, 0), ValueError, "p > 0"),
        (lambda x: nn.TransformerEncoderLayer(4, 2, activation="swish"), ValueError, "not 'swish'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((2, 3)))
