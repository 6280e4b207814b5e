"""Tensors, modules and optimisers as pickles and as deep copies."""

import copy
import pickle

import numpy as np
import pytest

import tensor as T

copiers = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


class Tied(T.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first = self.second = T.nn.Parameter(T.asarray([1.0, 2.0], device=device))
        self.register_buffer("count", T.asarray(3, device=device))


@copiers
def test_a_tensor_keeps_its_values_dtype_device_and_gradient(device, copied):
    x = T.asarray([[1.0, 2.0]], dtype=T.bfloat16, device=device, requires_grad=True)
    x.grad = T.asarray([[3.0, 4.0]], dtype=T.bfloat16, device=device)
    for original in (x, T.nn.Parameter(x)):
        original.grad = x.grad
        other = copied(original)
        assert (type(other), other.dtype, other.device, other.is_leaf) == (type(original), T.bfloat16, device, True)
        assert (other.tolist(), other.grad.tolist(), other.requires_grad) == ([[1, 2]], [[3, 4]], True)
    assert copied([x.dtype, x.device]) == [x.dtype, x.device]


@copiers
def test_a_copy_of_a_model_and_its_optimiser_trains_on_alike_and_apart(device, copied):
    def step(model, optimiser):
        model.first.grad = T.asarray([0.5, -2.0], device=device)
        optimiser.step()
        return model.second.tolist()

    model = Tied(device)
    optimiser = T.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    assert step(model, optimiser) == [0.75, 3]
    twins = copied((model, optimiser))
    assert step(*twins) == step(model, optimiser) == [0.375, 4.5]
    twins[1].lr = 0.0
    assert step(*twins) == [0.375, 4.5] != step(model, optimiser)
    assert twins[0].count.device is device


class Scaler(T.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.step = T.nn.Parameter(T.asarray(2.0), requires_grad=False), T.jit(self.forward)

    def forward(self, x):
        return x * self.factor


@T.jit
def doubled(x):
    return x * 2


@copiers
def test_a_copy_of_a_recorded_step_uses_the_copied_parameters(copied):
    original, x = Scaler(), T.asarray(3.0)
    assert original.step(x).item() == 6
    other = copied(original)
    other.factor[...] = 5
    assert (other.step(x).item(), original.step(x).item()) == (15, 6)
    assert copied(doubled) is doubled


@copiers
def test_layers_and_optimisers_keep_their_state(copied):
    nn = T.nn
    layers = [nn.Linear(2, 2), nn.Conv2d(1, 1, 2), nn.BatchNorm2d(2), nn.LayerNorm(2), nn.Embedding(2, 2), nn.GELU()]
    model = nn.Sequential(*layers, nn.Dropout(0.5), nn.MultiheadAttention(2, 1), nn.ModuleList([nn.ReLU()])).eval()
    for original in (model, T.optim.AdamW(model.parameters(), betas=(0.5, 0.75))):
        other = copied(original)
        assert repr(other) == repr(original)
        np.testing.assert_equal(*({k: x.numpy() for k, x in each.state_dict().items()} for each in (other, original)))
    assert not any(module.training for module in copied(model).modules())
