"""Arrays of PyTorch, CuPy, JAX and other DLPack libraries as arguments."""

import subprocess
import sys

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.values import assert_same


@kp.kernel
def double(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = 2 * x[i, j]


class OtherArray:
    """An array of a library that we do not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def place(device):
    """Where tensors live. Those on the host are uploaded to any other device."""
    return "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"


def counting(place="cpu", dtype="float32"):
    return torch.arange(48, device=place).reshape(6, 8).to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("wrap", [lambda x: x, OtherArray], ids=["torch", "other"])
def test_views_are_read_and_written_in_place(device, place, dtype, wrap):
    for view in [lambda x: x, lambda x: x[:4], lambda x: x.T, lambda x: x[1::2, 1::3], lambda x: x[:0]] * 2:
        x, out, expected = counting(place, dtype), counting(place, dtype), counting(place, dtype)
        double[view(x).shape](wrap(view(x)), wrap(view(out)), device=device)
        view(expected).mul_(2)
        assert torch.equal(out, expected)


def test_a_launch_runs_where_the_tensor_lives(place):
    x, where = counting(place), kp.device(place)
    before = where.launches
    for _ in range(3):
        double[6, 8](x, x)
    assert where.launches == before + 3
    assert torch.equal(x, 8 * counting(place))


def test_a_repeated_launch_takes_the_fast_path(place, monkeypatch):
    double[6, 8](counting(place), counting(place))
    monkeypatch.setattr(double, "_read_arguments", None)
    out = counting(place)[:3]
    double[3, 8](counting(place), out)
    assert torch.equal(out, 2 * counting(place)[:3])


def test_a_tensor_that_requires_grad_is_only_read(device, place):
    x, out = torch.nn.Parameter(counting(place)), counting(place)
    with torch.no_grad():
        for _ in range(2):
            double[6, 8](x, out, device=device)
            with pytest.raises(ValueError, match="writes out, which requires grad"):
                double[6, 8](x, counting(place).requires_grad_(), device=device)
        with pytest.raises(ValueError, match="requires grad"):
            kp.lib.map(abs, out, out=x, device=device)
    assert torch.equal(out, 2 * x)


def test_a_launch_that_would_drop_a_gradient_is_refused_on_every_path(device, place):
    x, out, gradient = torch.nn.Parameter(counting(place)), counting(place), counting(place)
    kernel = kp.kernel(double.python_function)
    tuned = kp.autotune(workgroup=[(1, 1)])(kp.kernel(double.python_function))
    launches = [
        lambda x: kernel[6, 8](x, out, device=device),
        lambda x: tuned[6, 8](x, out, device=device),
        lambda x: kp.vjp(kernel)[6, 8](x, out, grads={"out": counting(place), "x": gradient}, device=device),
        lambda x: kp.lib.sum(x, device=device),
        lambda x: kp.lib.map(abs, x, out=out, device=device),
    ]
    with pytest.raises(ValueError, match="argument x of kernel double"):
        launches[0](x)
    for launch in launches:
        for _ in range(2):  # the second time, there is a launcher for this very tensor
            with pytest.raises(ValueError, match=r"requires grad.*torch_op.*detach\(\).*no_grad\(\)"):
                launch(x)
            launch(x.detach())
            with torch.no_grad():
                launch(x)


def test_the_body_of_an_autograd_function_may_launch(place):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            double[6, 8](x, out := torch.empty_like(x))
            return out

        backward = forward

    x = counting(place).requires_grad_()
    (Double.apply(x) * x).sum().backward()
    assert torch.equal(x.grad, 4 * x)


def test_autograd_notices_that_a_saved_tensor_was_written(place):
    for _ in range(2):
        saved = counting(place)
        loss = (counting(place).requires_grad_() * saved).sum()
        double[6, 8](counting(place), saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        out = counting(place)
        double[6, 8](out, out)
    assert torch.equal(out, 2 * counting(place))


def test_jax_arrays_are_read_and_never_written(device):
    jax = pytest.importorskip("jax")
    x = jax.device_put(counting().numpy(), jax.devices(None if device == "cuda" else "cpu")[0])
    out = np.zeros((6, 8), np.float32)
    for _ in range(2):
        double[6, 8](x, out, device=device)
        with pytest.raises(ValueError, match="writes out, which is a JAX array"):
            double[6, 8](out, x, device=device)
    assert_same(out, 2 * np.asarray(x))
    assert_same(kp.asarray(x.astype("bfloat16"), device=device), kp.bf16(out / 2))


def test_overlap_is_seen_across_libraries():
    x = counting()
    double[5, 8](counting()[1:], x[:5])
    for first in (x[1:], x.numpy()[1:], OtherArray(x[1:])):
        with pytest.raises(ValueError, match="overlaps x"):
            double[5, 8](first, x[:5])
    with pytest.raises(ValueError, match="more than once"):
        double[6, 8](counting(), x[0].expand(6, 8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.to_sparse(), "not a strided view"),
        (lambda x: x.to("meta"), "is on meta"),
        (lambda x: x.to(torch.float8_e5m2fnuz), "no dtype float8_e5m2fnuz"),
        (lambda x: x.to(torch.complex64).conj().imag, "negated lazily"),
        (lambda x: torch.frombuffer(bytearray(200), dtype=x.dtype, offset=1, count=48).view(6, 8), "not aligned"),
    ],
)
def test_a_tensor_that_is_not_plain_memory_is_refused(make, message):
    double[6, 8](counting(), counting())
    with pytest.raises(BufferError, match=f"argument x of kernel double: .*{message}"):
        double[6, 8](make(counting()), counting())


def test_the_library_and_asarray_take_tensors(device, place):
    x, out = counting(place), counting(place)
    expected = counting().numpy()
    assert_same(kp.lib.sum(x, 1, device=device), expected.sum(1))
    assert kp.lib.map(lambda a, b: a + b, x, x[0], out=out, device=device) is out
    assert_same(out.cpu().numpy(), expected + expected[0])
    assert_same(kp.asarray(x.requires_grad_().bfloat16().T, device=device), kp.bf16(expected.T))


def test_the_host_is_borrowed_without_a_copy_and_asarray_copies_it():
    x = counting()
    view, copy = kp.borrow(x), kp.asarray(x)
    x += 1
    assert_same(view, copy.numpy() + 1)


def test_no_other_library_is_imported():
    code = "import sys, kernelpy as kp; kp.lib.sum(kp.asarray([1]), device='cpu'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "kernelpy.runtime.arrays.foreign" in loaded
    assert not {"torch", "jax", "cupy"} & set(loaded)


@only_on("cuda")
@pytest.mark.parametrize("wrap", [lambda x: x, OtherArray], ids=["cupy", "other"])
def test_cupy_views_are_read_and_written_in_place(device, wrap):
    import cupy

    for view in [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1::3], lambda x: x[:0]] * 2:
        expected = counting().numpy()
        x, out = cupy.asarray(expected), cupy.asarray(expected)
        double[view(x).shape](wrap(view(x)), wrap(view(out)))
        view(expected)[...] *= 2
        assert_same(out.get(), expected)
    assert_same(kp.lib.sum(wrap(x), 1), counting().numpy().sum(1))
    with pytest.raises(ValueError, match="is on cuda"):
        double[6, 8](x, out, device="cpu")
