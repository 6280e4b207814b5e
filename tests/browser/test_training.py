"""Exported tensor functions, in Chromium, against the same functions on the CPU."""

import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.chromium import PageError
from tests.support.devices import only_on

pytestmark = [only_on("cpu"), pytest.mark.usefixtures("device")]


@pytest.mark.slow
def test_an_mlp_computes_and_learns_as_in_python(page):
    T.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 8))
    optimiser = T.optim.Adam(model.parameters(), lr=0.5)
    data = np.random.default_rng(0).standard_normal((16, 12), np.float32)
    batch = {"x": data, "labels": data[:, :8].argmax(axis=1).astype(np.int32)}
    x, labels = map(T.asarray, batch.values())

    def gradients(x, labels):
        model.eval().zero_grad()
        loss = nn.cross_entropy(output := model(x), labels)
        loss.backward()
        return {"output": output, "loss": loss, **{name: each.grad for name, each in model.named_parameters()}}

    @T.jit
    def train(x, labels):
        optimiser.zero_grad()
        loss = nn.cross_entropy(model.train()(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    def assert_the_same_gradients(tolerance):
        found, expected = page.run("gradients", **batch), gradients(x, labels)
        assert list(found) == ["output", "loss", "0.weight", "0.bias", "3.weight", "3.bias"]
        for name, array in found.items():
            np.testing.assert_allclose(array, expected[name].numpy(), rtol=0, atol=tolerance)

    T.export({"gradients": (gradients, x * 0, labels), "train": (train, x * 0, labels)}, to=page.folder)
    assert_the_same_gradients(1e-4)

    optimiser.lr = 0.01
    script = """
        await bundle.set("optimiser.lr", 0.01);
        const steps = await Promise.all(Array.from({ length: 200 }, () => bundle.run("train", batch)));
        return steps.map(({ output }) => output.data[0]);"""
    losses = page(script, batch=batch)
    np.testing.assert_allclose(losses, [train(x, labels).item() for _ in range(200)], rtol=0, atol=1e-4)
    assert losses[-1] < losses[0] / 10
    np.testing.assert_allclose(page.get("model.0.weight"), model[0].weight.numpy(), rtol=0, atol=1e-3)
    assert page.get("optimiser.state.0.step") == 200
    assert_the_same_gradients(1e-3)
    with pytest.raises(PageError, match=r"(IndexError|AssertionError): .*\b8\b"):
        page.run("train", x=data, labels=[8] * 16)


@pytest.mark.slow
def test_a_channels_last_block_has_the_gradients_that_it_has_in_python(page):
    first, second = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    data = np.random.default_rng(0).standard_normal((2, 6, 6, 4), np.float32)

    def gradient(pixels):
        def loss(x):
            return (nn.max_pool2d(nn.relu(first(x) + second(x * x)), 3, 2, 1) ** 2).sum()

        images = pixels.transpose(0, 3, 1, 2)
        return T.grad(loss)(images) * images

    T.export(gradient, T.zeros(data.shape), to=page.folder)
    found = page.run(pixels=data)["output"]
    np.testing.assert_allclose(found, gradient(T.asarray(data)).numpy(), rtol=0, atol=1e-3)
    np.testing.assert_allclose(page.get("second.running_var"), second.running_var.numpy(), rtol=1e-5)


def test_a_run_that_fails_changes_no_state(page):
    table, total, last = T.asarray([1.0, 2.0]), T.asarray([10.0]), T.asarray([7.0, 7.0])[1:]

    def add(where):
        total[...] += 100
        last[...] = table[where]
        total[...] += table[where]

    T.export(add, T.asarray([0]), to=page.folder)
    page.run(where=[1])
    with pytest.raises(PageError, match="IndexError"):
        page.run(where=[2])
    assert (page.get("total"), page.get("last")) == (112, 2)
    page("await bundle.reset()")
    assert (page.get("total"), page.get("last")) == (10, 0)


def test_a_partly_overwritten_tensor_keeps_the_rest(device, page):
    rows = T.asarray([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], device=device)

    def through(x):
        rows[:, :2] = x
        return rows * 2

    T.export(through, T.zeros((2, 2), device=device), to=page.folder)
    assert page.get("rows").tolist() == [[0, 0, 3], [0, 0, 6]]
    assert page.run(x=[[7, 8], [9, 10]])["output"].tolist() == [[14, 16, 6], [18, 20, 12]]
