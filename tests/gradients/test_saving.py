"""A backward pass that loads the results of loops, which its forward pass has saved."""

import math
import re
from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy import kernel, tile
from kernelpy.ir import ops
from kernelpy.passes.vjp.tiles import results
from kernelpy.testing.findings import Finding
from kernelpy.testing.programs.comparison import Comparison
from kernelpy.testing.programs.series import Family, generate
from tests.support.devices import only_on
from tests.support.gradients import blank, values
from tests.support.launchers import python_calls
from tests.support.tile_kernels import attention, attention_arguments, matmul

POWER = 2


@kernel
def squared_sums(x, out, rows: kp.Const = 2):
    first, total = kp.global_id() * rows, tile.zeros((rows, 1))
    for start in range(0, x.shape[1], 2):
        total += tile.sum(tile.load(x, (first, start), (rows, 2)), 1)
    assert x[0, 0] >= 0, "it starts below 0"
    tile.store(out, first, total**POWER)


X = np.arange(12, dtype=np.float32).reshape(4, 3)
D_X = np.repeat(2 * X.sum(1, keepdims=True), 3, 1)
OP = {"outputs": lambda x: {"out": (x.shape[:1], kp.f32)}, "grid": lambda x: 2}


def gradient(saved, forward=squared_sums, grid=2, x=X, **keywords):
    grads = {"out": np.ones(4, x.dtype), "x": np.zeros_like(x)}
    kp.vjp(forward)[grid](x, np.zeros(4, x.dtype), grads=grads, saved=saved, **keywords)
    return grads["x"]


def test_the_backward_pass_loads_what_was_saved(device):
    out = blank(4)
    saved = kp.vjp(squared_sums).forward[2](X, out, device=device)
    assert np.allclose(out, X.sum(1) ** 2)
    assert [array.numpy().tolist() for array in saved.arrays] == [[[3, 12], [21, 30]]]
    assert np.allclose(gradient(saved, device=device), D_X)
    saved.arrays = [kp.asarray(3 * saved.arrays[0].numpy(), device=device)]
    assert np.allclose(gradient(saved, device=device), 3 * D_X)


def test_attention_has_no_forward_loop_and_the_same_gradient():
    arguments = attention_arguments("guarded")
    saved = kp.vjp(attention).forward[2, 3](**arguments)
    assert [array.shape for array in saved.arrays] == [(6, 4), (6, 4, 2), (6, 4)]
    found = []
    for given in (None, saved):
        found.append({"out": values(2, 10, 2)} | {name: np.zeros_like(arguments[name]) for name in "qkv"})
        kp.vjp(attention)[2, 3](**arguments, grads=found[-1], saved=given, device="cpu")
    for name in "qkv":
        np.testing.assert_allclose(found[1][name], found[0][name], 1e-5, 1e-6)
    text = kp.vjp(attention).source("ir", **arguments, grads=found[0], grid=(2, 3), saved=saved)
    assert [stage.count("tile_dot") for stage in re.split("^kernel ", text, flags=re.MULTILINE)[1:]] == [3, 4]


def test_nothing_is_saved_that_is_not_needed_or_is_too_large():
    out = blank(4, 4)
    assert not kp.vjp(matmul).forward[1, 1](X, X.T.copy(), out, 4, 4).arrays
    assert np.array_equal(out, X @ X.T)
    saved = kp.vjp(squared_sums).forward[200_000](X, blank(4))
    assert not saved.arrays and np.array_equal(gradient(saved, grid=200_000), D_X)


def test_a_value_that_changes_with_the_running_maximum_is_computed_again():
    @kernel
    def two_passes(x, out):
        top, weight, total = tile.full((4, 1), -math.inf), tile.zeros((4, 1)), tile.zeros((4, 1))
        for stop in kp.unroll(range(1, 3)):
            for column in range(stop - 1, x.shape[1] - 2 + stop):
                scores = tile.load(x, (0, column), (4, 1))
                new = max(top, scores)
                weight = weight * kp.exp(top - new) + kp.exp(scores - new)
                total = total * kp.exp(top - new) + kp.exp(scores - new) * scores
                top = new
        tile.store(out, 0, total / weight)

    saved = kp.vjp(two_passes).forward[1](X, blank(4), device="reference")
    assert len(saved.arrays) == 3
    found, expected = (gradient(given, two_passes, 1, device="reference") for given in (saved, None))
    assert np.array_equal(found, expected)


def test_the_forward_launch_keeps_its_checks():
    with pytest.raises(AssertionError, match="it starts below 0"):
        kp.vjp(squared_sums).forward[2](X - 1, blank(4))


def test_what_another_launch_saved_is_refused(monkeypatch):
    saved = kp.vjp(squared_sums).forward[2](X, blank(4))
    for change, difference in [
        ({"forward": kernel(squared_sums.python_function)}, "another kernel, squared_sums"),
        ({"grid": 3}, r"the grid \(2,\), not \(3,\)"),
        ({"rows": 4}, "another value of rows"),
        ({"x": X[:, :2]}, "another shape or dtype of x"),
        ({"x": X.astype(np.float64)}, "another shape or dtype of x"),
        ({"device": "reference"}, "the device cpu, not reference"),
    ]:
        with pytest.raises(ValueError, match=f"saved= of squared_sums_vjp is from a launch with {difference}"):
            gradient(saved, **change)
    with pytest.raises(TypeError, match="not tuple"):
        gradient(saved.arrays)
    monkeypatch.setitem(globals(), "POWER", 1)
    with pytest.raises(ValueError, match="has changed since it saved"):
        gradient(saved)
    assert np.array_equal(gradient(kp.vjp(squared_sums).forward[2](X, blank(4))), np.ones_like(X))


@only_on("webgpu")
def test_it_recomputes_where_a_kernel_may_take_no_more_arrays(device, monkeypatch):
    def squared_norms(x, out):
        total = tile.zeros((4, 1))
        for column in range(3):
            total += tile.load(x, (0, column), (4, 1)) ** 2
        tile.store(out, 0, total * total)

    grads = {"out": blank(4), "x": np.zeros_like(X)}
    for most, count, loads in [(2, 0, False), (3, 1, False), (4, 1, True)]:
        monkeypatch.setitem(vars(device.capabilities), "max_arrays", most)
        backward = kp.vjp(kernel(squared_norms))
        saved = backward.forward[1](X, blank(4), device=device)
        assert len(saved.arrays) == count
        assert ("load @saved" in backward.source("ir", X, blank(4), grads=grads, grid=1, saved=saved)) == loads


class Layer(NamedTuple):
    x: np.ndarray
    rows: kp.Const


def test_a_struct_and_a_parameter_that_is_named_saved():
    @kernel
    def nested(layer, saved):
        total = tile.zeros((layer.rows, 1))
        for column in range(layer.x.shape[1]):
            total += tile.load(layer.x, (0, column), (layer.rows, 1))
        tile.store(saved, 0, total * total)

    saved = kp.vjp(nested).forward[1](Layer(X, 4), saved=blank(4), device="reference")
    grads = {"saved": np.ones(4, np.float32), "layer.x": np.zeros_like(X)}
    kp.vjp(nested)[1](Layer(X, 4), blank(4), grads=grads, saved=saved, device="reference")
    kp.vjp(nested)[1](Layer(X, 4), saved=blank(4), grads=grads, device="reference")
    assert len(saved.arrays) == 1 and np.array_equal(grads["layer.x"], 2 * D_X)


def test_repeated_calls_skip_the_general_path():
    def step():
        assert np.array_equal(gradient(kp.vjp(squared_sums).forward[2](X, blank(4))), D_X)

    step(), step()
    assert "_launch_general" not in python_calls(step)


@pytest.mark.parametrize("wrap", [lambda f: f, T.jit, T.jit(frozen=True)], ids=["eager", "jit", "frozen"])
@only_on("cpu", "cuda")
def test_a_custom_op_saves(device, wrap):
    op = T.custom_op(squared_sums, **OP)

    def step(x):
        return T.grad(lambda x: op(x).sum())(x)

    wrapped = wrap(step)
    for scale in range(1, 6):
        assert np.array_equal(wrapped(T.asarray(scale * X, device=device)).numpy(), scale * D_X)
    x = T.asarray(X, device=device)
    assert "_loading" in python_calls(lambda: step(x)) and "_save" not in python_calls(lambda: op(x))


def test_a_launch_on_tensors_is_taped_as_ever():
    x, out = T.asarray(X, requires_grad=True), T.zeros(4)
    assert not kp.vjp(squared_sums).forward[2](x, out).arrays
    out.sum().backward()
    assert np.array_equal(x.grad.numpy(), D_X)


@only_on("cpu", "cuda")
def test_a_torch_op_saves_tensors_that_hooks_see(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    from torch.utils.checkpoint import checkpoint

    op, x = kp.interop.torch_op(squared_sums, **OP), torch.tensor(X, device=str(device), requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t * (3 if t.shape == (2, 2) else 1), lambda t: t):
        tripled = op(x)
    for out, scale in [(op(x), 1), (tripled, 3), (checkpoint(op, x, use_reentrant=False), 1)]:
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == (scale * D_X).tolist()
    with torch.no_grad():
        assert "_save" not in python_calls(lambda: op(x))


@pytest.mark.slow
def test_the_fuzzer_finds_a_result_that_is_loaded_wrongly(monkeypatch):
    program = generate(0, 17, 1, Family.SMOOTH).program()
    Comparison(program)._saving.compare()
    load = results.load_whole
    monkeypatch.setattr(results, "load_whole", lambda b, *place: b.emit(ops.ADD, load(b, *place), 1))
    with pytest.raises(Finding, match="with saved results"):
        Comparison(program)._saving.compare()
