"""`torch_op` for kernels that update their arguments."""

import pytest

import kernelpy as kp
from tests.interop.kernels import Pair
from tests.support.devices import only_on
from tests.support.pytorch import torch

pytest.importorskip("torch")
pytestmark = only_on("cpu", "cuda")


@kp.kernel
def scale(a, factors, x):
    i = kp.global_id()
    x[i] = a * x[i] * factors[i]


def plain_scale(a, factors, x):
    return x.copy_(a * x.clone() * factors)


SCALE = dict(mutates_args=["x"], grid=lambda a, factors, x: x.shape)
scale_ = kp.interop.torch_op(
    scale, **SCALE, backward=lambda grad, result, a, factors, x: (None, a * x * grad, a * factors * grad)
)


@pytest.fixture
def floats(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return lambda length: torch.arange(1.0, length + 1, device=str(device))


def compiled(f, device, dynamic=True):
    # On the CPU, Inductor needs a C++ compiler and many seconds.
    return torch.compile(f, fullgraph=True, dynamic=dynamic, backend="inductor" if device == "cuda" else "aot_eager")


def test_it_writes_through_a_view_and_autograd_learns_of_it(floats):
    x, w = floats(6), floats(6).requires_grad_()
    loss, view = (x * w).sum(), x[::2]
    assert scale_(2.0, floats(3), view) is view
    assert x.tolist() == [2, 2, 12, 4, 30, 6]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_optimiser_may_update_a_leaf(floats):
    w = floats(3).requires_grad_()
    with pytest.raises(RuntimeError, match="a leaf Variable"):
        scale_(2.0, floats(3), w)
    with torch.no_grad():
        scale_(2.0, floats(3), w)
    assert (w.tolist(), w.is_leaf, w._version > 0) == ([2, 8, 18], True, True)


def test_opcheck_passes(floats):
    assert set(torch.library.opcheck(*scale_.lowered(2.0, floats(3), floats(6)[::2])).values()) == {"SUCCESS"}


@pytest.mark.parametrize("is_view", [False, True])
def test_a_compiled_graph_keeps_the_write_in_its_place(floats, device, is_view):
    def f(op, x, factors):
        before = x + 1
        op(2.0, factors[1:], x[1:]) if is_view else op(2.0, factors, x)
        return before * x

    torch.compiler.reset()
    # Inductor fails on any operator that mutates a slice of dynamic shape.
    ours = compiled(lambda *inputs: f(scale_, *inputs), device, dynamic=not is_view)
    for length, stance in [(5, "default"), (5 if is_view else 8, "fail_on_recompile")]:
        x, y = floats(length), floats(length)
        with torch.compiler.set_stance(stance):
            assert ours(x, floats(length)).tolist() == f(plain_scale, y, floats(length)).tolist()
        assert x.tolist() == y.tolist() and x._version > 0


@pytest.mark.parametrize("compiles", [False, True])
def test_the_gradient_uses_the_old_contents(floats, device, compiles):
    def f(op, x, factors):
        y = x + 1
        op(2.0, factors, y[1:])
        op(0.5, factors, y[:-1])
        return (y * x).sum()

    def ours(*inputs):
        return f(scale_, *inputs)

    inputs = floats(5).requires_grad_(), floats(4).requires_grad_()
    results = (compiled(ours, device) if compiles else ours)(*inputs), f(plain_scale, *inputs)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in results))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("op", [scale_, kp.interop.torch_op(scale, **SCALE)], ids=["given", "derived"])
def test_a_gradient_through_time_whose_inputs_are_overwritten(floats, device, op, compiles):
    def f(op, x):
        y, z = x / 4, x / 8
        for _ in range(2):
            op(0.5, y[:3], y[3:])  # they share a base
            op(2.0, y, z)
            op(2.0, z, y)
        op(0.5, y, y)
        return (y * z).sum()

    def ours(x):
        return f(op, x)

    def plain(a, factors, x):
        return plain_scale(a, factors.clone(), x)

    x = floats(6).requires_grad_()
    results = (compiled(ours, device, dynamic=False) if compiles else ours)(x), f(plain, x)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, x)) for each in results), rtol=1e-5, atol=0)


def test_a_derived_gradient_stops_at_what_is_overwritten(floats):
    @kp.kernel
    def wall(source, x, steps):
        x[0] = source[1] * steps[0]
        steps[0] += 1

    op = kp.interop.torch_op(wall, mutates_args=["x", "steps"], grid=lambda *_: 1)
    x, steps = floats(3).requires_grad_(), (floats(1) * 5).int()
    op(x, y := x * 7, steps)
    assert (torch.autograd.grad(y.sum(), x)[0].tolist(), steps.item()) == ([0, 12, 7], 6)


def test_an_op_may_read_its_output_back(floats):
    @kp.kernel
    def cube(x, out):
        i = kp.global_id()
        out[i] = out[i] + x[i]
        out[i] *= out[i] * x[i]

    op = kp.interop.torch_op(cube, outputs=lambda x: {"out": (x.shape, x.dtype)}, grid=lambda x: x.shape)
    x, seed = floats(3).requires_grad_(), floats(3)
    assert (torch.autograd.grad(op(x), x, seed)[0].tolist(), seed.tolist()) == ([3, 24, 81], [1, 2, 3])


def test_it_updates_structs_and_any_number_of_tensors(floats, device):
    @kp.kernel
    def spread(pair, source, *targets):
        i = kp.global_id()
        for target in (*pair, *targets):
            target[i] += source[i]

    op = kp.interop.torch_op(spread, mutates_args=["pair", "targets"], grid=lambda pair, source, *_: source.shape)
    a, b, c, d = (floats(2) * k for k in range(4))
    for f in op, torch.compile(op, fullgraph=True, backend="aot_eager"):
        assert list(map(id, f(Pair(a, b), floats(2), c, d))) == list(map(id, (a, b, c, d)))
    assert [x[0].item() for x in (a, b, c, d)] == [2, 3, 4, 5]


def test_misuse_is_an_error_and_writes_nothing(floats):
    x, make = floats(3), kp.interop.torch_op
    with pytest.raises(ValueError, match="scale writes to input 2"):
        make(scale, **SCALE | {"mutates_args": "factors"})(2.0, floats(3), x)
    with pytest.raises(TypeError, match="no tensor for its mutates_args"):
        make(scale, **SCALE | {"mutates_args": "a"})(2.0, floats(3), x)
    with pytest.raises(ValueError, match=r"is to update \['y'\]"):
        make(scale, **SCALE | {"mutates_args": "y"})
    with pytest.raises(TypeError, match="either outputs= or mutates_args="):
        make(scale, **SCALE, outputs=dict)
    with pytest.raises(ValueError, match="tensors on one device"):
        scale_(2.0, floats(3).to("meta"), x)
    assert x.tolist() == [1, 2, 3]
