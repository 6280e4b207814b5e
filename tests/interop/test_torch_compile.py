"""Plain launches inside `torch.compile`."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.launchers import warm_up
from tests.support.pytorch import torch

pytestmark = only_on("cpu", "cuda")


def scale(a, x, out):
    i = kp.global_id()
    out[i] = a * x[i]


@pytest.fixture
def check(device):
    """Holds a compiled `function(x)` to `2 * x`, and fails if Dynamo gave a graph anything but the user's ops."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    def check(function):
        ops = set()

        def backend(graph, _):
            ops.update(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
            return graph

        compiled = torch.compile(lambda x: function(x - 1) + 2, backend=backend)
        for size in (4, 4, 5, 9):
            x = torch.arange(size, dtype=torch.float32, device=str(device))
            assert torch.equal(compiled(x), 2 * x)
        assert {"sub", "add"} <= ops <= {"sub", "add", "empty_like", "zeros_like", "from_numpy"}

    yield check
    torch.compiler.reset()


def launching(kernel):
    def function(x):
        out = torch.empty_like(x)
        kernel[len(x)](2.0, x, out)
        return out

    return function


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_kernel_runs_whether_or_not_it_has_been_compiled(device, check, is_warm):
    function = launching(kp.kernel(scale))
    if is_warm:
        function(torch.ones(3, device=str(device)))
    check(function)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace the builtin")
def test_a_kernel_with_a_native_launcher_runs(device, check):
    x = torch.ones(3, device=str(device))
    check(launching(warm_up(kp.kernel(scale), 3, 2.0, x, torch.empty_like(x))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_machine_code_that_binds_other_arrays_hands_tensors_to_python(device, check):
    x, kernel = torch.ones(3, device=str(device)), warm_up(kp.kernel(scale), 3, 2.0, kp.zeros(3), kp.zeros(3))
    check(launching(warm_up(kernel, 3, 2.0, x, torch.empty_like(x))))


@pytest.mark.slow
def test_a_tuned_kernel_runs(device, check):
    check(launching(kp.autotune(workgroup=[1])(kp.kernel(scale))))


@pytest.mark.slow
def test_a_derived_gradient_runs(device, check):
    kernel = kp.kernel(scale)

    def gradient(seed):
        found = torch.zeros_like(seed)
        kp.vjp(kernel)[len(seed)](2.0, torch.zeros_like(seed), torch.zeros_like(seed), grads={"out": seed, "x": found})
        return found

    check(gradient)


@pytest.mark.slow
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_a_launch_on_other_arrays_runs(device, check, is_native):
    kernel, ones, out = kp.kernel(scale), np.ones(1, np.float32), np.zeros(1, np.float32)
    if is_native:
        warm_up(kernel, 1, 0.0, ones, out)

    def function(x):
        kernel[1](2.0, ones, out)
        return x + x

    check(function)
    assert out[0] == 2


@pytest.mark.slow
def test_the_library_runs_where_compiling_is_disabled(device, check):
    add = torch.compiler.disable(lambda x: kp.lib.map(lambda a: 2 * a, x, out=torch.empty_like(x)))
    check(add)


def test_a_change_to_a_vector_is_noticed(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    @kp.kernel
    def first(x, v, out):
        out[0] = x[0] * v.x

    x = torch.ones(1, device=device.name)
    op, v = kp.interop.torch_op(first, grid=lambda *_: 1, outputs=lambda *_: {"out": (1, kp.f32)}), kp.vec2(2.0)
    compiled = torch.compile(lambda x: op(x, v) + v.y, backend="eager")
    before = compiled(x).item()
    v.xy = 3.0, 4.0
    assert (before, compiled(x).item()) == (4, 7)
