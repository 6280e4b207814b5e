"""`torch_op`, against PyTorch's own ops."""

import numpy as np
import pytest

import kernelpy as kp
from tests.interop import kernels
from tests.interop.kernels import BLEND, NESTED, SCATTER, UNARY, Pair, twice
from tests.support.devices import only_on
from tests.support.launchers import python_calls

torch = pytest.importorskip("torch")
pytestmark = only_on("cpu", "cuda")
assert_close = torch.testing.assert_close
blend, scatter = kp.interop.torch_op(kernels.blend, **BLEND), kp.interop.torch_op(kernels.scatter, **SCATTER)


@pytest.fixture
def floats(device):
    """Small integers, on which arithmetic is exact."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randint(-3, 4, shape, generator=generator).to(str(device), dtype).requires_grad_()

    return draw


def plain_blend(a, x, y):
    return a * x * x + x * y


def launched_backward(grad, result, x):
    gradient = torch.empty_like(x)
    kernels.blend[x.shape](0.0, x, 2 * grad.detach(), gradient)
    return gradient


def assert_alike(f, g, *inputs):
    """In value, and in gradient for a seed that is not contiguous."""
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    ours, theirs = f(*inputs), g(*inputs)
    assert_close(ours, theirs)
    seed = torch.arange(2 * ours.numel(), device=ours.device).to(ours.dtype)[::2].reshape(ours.shape) % 5
    assert_close(*(torch.autograd.grad(out, leaves, seed) for out in (ours, theirs)))


def test_values_and_derived_gradients_match(floats):
    x, y = floats(9), floats(18)[::2]
    assert_alike(blend, plain_blend, 1.5, x, y)
    assert_alike(blend, plain_blend, np.float32(0.5), x, y.detach())
    assert_alike(blend, plain_blend, 2.0, x, x)
    assert_alike(blend, plain_blend, 2.0, floats(0), floats(0))
    assert_alike(blend, plain_blend, 2.0, *(floats(3, dtype=torch.bfloat16) for _ in range(2)))


def test_several_outputs_start_at_zero_and_constants_arrive(floats):
    x = floats(8)
    bins = torch.arange(8, device=x.device)
    assert scatter(x, bins, 3, twice)[1].tolist() == [3, 3, 2]
    assert_alike(
        lambda x: scatter(x, bins, 3, twice, True)[0], lambda x: x.new_zeros(3).index_add(0, bins % 3, -2 * x), x
    )


@pytest.mark.parametrize("backward", [None, kernels.nested_backward])
def test_the_tensors_in_a_struct_have_gradients(floats, backward):
    op = kp.interop.torch_op(kernels.nested, **NESTED, backward=backward)

    def ours(x, y):
        return op(Pair(Pair(2.0, x), y))

    for f in (ours, torch.compile(ours, fullgraph=True, backend="eager")):
        assert_alike(f, lambda x, y: 2 * x * y, floats(4), floats(4))


def test_the_kernel_works_on_the_tensors_own_memory(floats, device, monkeypatch):
    x, y, addresses = floats(9), floats(18)[::2], []
    monkeypatch.setattr(
        kernels.blend._dispatcher, "with_grid", lambda grid: lambda a, *arrays: addresses.extend(arrays)
    )
    out = blend(1.0, x.detach(), y.detach())
    seen = [kp.asarray(each)._address for each in addresses[:2]] + [addresses[2].data_ptr()]
    assert seen == [x.data_ptr(), y.data_ptr(), out.data_ptr()]


def test_an_eager_call_skips_the_dispatcher_unless_that_has_work_to_do(floats):
    x, y = floats(9), floats(9)

    def both_passes():
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(blend(1.0, x, y), [x, y], y)

    both_passes()
    calls = python_calls(both_passes)
    assert "_gradients" in calls and {"_launch_general", "backend_impl"}.isdisjoint(calls)

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    seen = []
    with Watching():
        both_passes()
    assert seen.count("kernelpy") == 2
    assert_alike(blend, plain_blend, 1.0, x, torch._neg_view(y))
    assert blend(1.0, x.to("meta"), y.to("meta")).is_meta


def test_opcheck_passes(floats):
    x = floats(5)
    for op, inputs in [
        (blend, (1.5, x, floats(5))),
        (scatter, (x, torch.arange(5, device=x.device), 3, twice)),
        (kp.interop.torch_op(kernels.square, **UNARY, backward=launched_backward), (x,)),
    ]:
        assert set(torch.library.opcheck(*op.lowered(*inputs)).values()) == {"SUCCESS"}


def test_one_graph_serves_every_size(floats, device):
    square = kp.interop.torch_op(kernels.square, **UNARY, backward=launched_backward)

    def ours(x, y, bins):
        return scatter(square(blend(0.5, x + 1, y)), bins, x.shape[0] - 2, twice, True)[0]

    def theirs(x, y, bins):
        size = x.shape[0] - 2
        return x.new_zeros(size).index_add(0, bins % size, -2 * plain_blend(0.5, x + 1, y) ** 2)

    # On the CPU, Inductor needs a C++ compiler and many seconds.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in [(7, "default"), (12, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_alike(compiled, theirs, floats(size), floats(size), torch.arange(size, device=str(device)))


def test_a_second_derivative_is_right_or_an_error(floats):
    def second(backward):
        x = floats(4)
        out = kp.interop.torch_op(kernels.square, **UNARY, backward=backward)(x)
        (first,) = torch.autograd.grad(out.sum() + (x**3).sum(), x, create_graph=True)
        assert_close(first, 2 * x + 3 * x * x)
        assert_close(torch.autograd.grad(first.sum(), x)[0], 2 + 6 * x)

    second(lambda grad, result, x: 2 * x * grad)
    for backward in (None, launched_backward):
        with pytest.raises(RuntimeError, match="square has no second derivative"):
            second(backward)


def test_a_backward_may_give_back_its_argument_or_none(floats):
    x, y = floats(3), floats(3)
    op = kp.interop.torch_op(kernels.blend, **BLEND, backward=lambda grad, *_: (None, grad, None))
    op(1.0, x, y).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([1] * 3, [0] * 3)


def test_misuse_is_an_error(floats):
    x, make = floats(3), kp.interop.torch_op
    before = x.detach().clone()
    with pytest.raises(ValueError, match="spoil writes to input 0"):
        make(kernels.spoil, **UNARY)(x)
    assert_close(x, before)
    with pytest.raises(ValueError, match=r"gradient of shape \(2,\) for input 0"):
        make(kernels.square, **UNARY, backward=lambda grad, *_: grad[1:])(x).sum().backward()
    with pytest.raises(ValueError, match="the outputs are"):
        make(kernels.square, outputs=lambda x: {"y": (3, kp.f32)}, grid=len)(x)
    with pytest.raises(ValueError, match="tensors on one device"):
        blend(1.0, x, x.to("meta"))
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: blend(1.0, x, x), (before,), (before,))
    with pytest.raises(TypeError, match="not NumPy arrays"):
        blend(1.0, x, np.ones(3))


def test_it_follows_the_current_stream_and_reports_a_failed_check(floats, device):
    x = floats(1 << 10)
    stream = torch.cuda.Stream() if device == "cuda" else None
    assert_alike(blend, plain_blend, 1.0, x + 1, x + 2)  # compiling would give the stream time to finish
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if stream:
            torch.cuda._sleep(50_000_000)
        assert_alike(blend, plain_blend, 1.0, x + 3, x + 4)
    with pytest.raises(IndexError):
        blend(1.0, x, x[:5])
        device.synchronize()


def test_only_a_large_half_that_is_read_twice_has_its_gradient_in_f32(device, monkeypatch):
    @kp.kernel
    def product(x, y, out):
        i = kp.global_id()
        out[i] = x[i] * y[i % 2]

    monkeypatch.setattr("kernelpy.interop.torch_operators._LARGE", 2)
    op = kp.interop.torch_op(product, outputs=lambda x, y: {"out": (x.shape, x.dtype)}, grid=lambda x, y: len(x))
    x, y = (torch.ones(n, dtype=torch.bfloat16, device=device.family, requires_grad=True) for n in (1024, 2))
    out = op(x, y)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            d_x, d_y = torch.autograd.grad(out, (x, y), torch.ones_like(out), retain_graph=True)
        assert (d_x.tolist(), d_y.tolist()) == ([1] * 1024, [512] * 2)
    assert [event.name for event in profile.events()].count("aten::_to_copy") == 1
