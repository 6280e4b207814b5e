"""Holds a function of tensors to the same function in PyTorch: its values and gradients, fused and unfused."""

import numpy as np
from hypothesis import HealthCheck, settings

import tensor as T
from tests.support.pytorch import torch

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-11}
_TOLERANCES |= {"complex64": _TOLERANCES["float32"], "complex128": _TOLERANCES["float64"]}


def normal(*shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng([seed, *shape])
    real = rng.normal(size=shape)
    return np.asarray(real + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else real).astype(dtype)


def channels_last(x):
    """A copy with the same shape."""
    return T.moveaxis(T.moveaxis(x, 1, -1).clone(), -1, 1)


def is_channels_last(x):
    moved = T.moveaxis(x.detach(), 1, -1)._array()
    return moved.strides == T.empty_like(T.moveaxis(x, 1, -1))._array().strides


def assert_close(actual, expected, tolerance=None):
    """Floats may differ by a fraction of the largest expected element. NaNs and infinities must match."""
    actual = actual.numpy() if isinstance(actual, T.Tensor) else np.asarray(actual)
    expected = expected.numpy(force=True) if hasattr(expected, "grad_fn") else np.asarray(expected)
    assert actual.shape == expected.shape
    if not _is_float(actual):
        return np.testing.assert_array_equal(actual, expected)
    tolerance = tolerance or _TOLERANCES[actual.dtype.name]
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(_wide(actual), expected, rtol=0, atol=tolerance * max(scale, 1e-2))


def check_against_torch(device, ours, theirs, *inputs, order=1, unfused=True, tolerance=None):
    """`inputs` are NumPy arrays. PyTorch computes in f64. `order` is that of the highest derivative to check."""
    expected = _derivatives(theirs, [_in_torch(x, order) for x in inputs], order, _Torch)
    fused = _ours(device, ours, inputs, order)
    for actual, wanted in zip(fused, expected, strict=True):
        assert_close(actual, wanted, tolerance)
    if unfused:
        with T.fusion(False):
            separate = _ours(device, ours, inputs, order)
        for one, other, wanted in zip(fused, separate, expected, strict=True):
            assert_close(other, wanted, tolerance)
            if device.family != "webgpu":
                np.testing.assert_array_equal(_wide(one), _wide(other))


def _is_float(array):
    return array.dtype.name in _TOLERANCES


def _wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _in_torch(x, order):
    return torch.tensor(_wide(x), requires_grad=order > 0) if _is_float(x) else torch.tensor(x).long()


def _ours(device, function, inputs, order):
    tensors = [T.asarray(x, device=device, requires_grad=order > 0 and _is_float(x)) for x in inputs]
    results = _derivatives(function, tensors, order, _Ours)
    assert all(result.device == device for result in results)
    return [result.numpy() for result in results]


def _derivatives(function, inputs, order, library):
    """The result; the gradients of a weighted sum of it; the gradients of a weighted sum of those."""
    results = latest = [function(*inputs)]
    variables = [x for x in inputs if x.requires_grad]
    for level in range(order):
        for x in variables:
            x.grad = None
        terms = [library.real(y * library.like(_weights(y, level), y)).sum() for y in latest if y.requires_grad]
        if terms:
            sum(terms[1:], terms[0]).backward(create_graph=level + 1 < order)
        latest = [library.like(np.zeros(x.shape), x) if x.grad is None else x.grad for x in variables]
        results = results + latest
    return results


def _weights(y, seed):
    real, imag = np.random.default_rng(seed).integers(-8, 9, size=(2, *y.shape)) / 8  # exact in every dtype
    return real + 1j * imag if y.dtype.is_complex else real


class _Torch:
    real = staticmethod(lambda y: y.real)

    @staticmethod
    def like(host, other):
        return torch.tensor(host, dtype=other.dtype)


class _Ours:
    real = staticmethod(lambda y: T.real(y) if y.dtype.is_complex else y)

    @staticmethod
    def like(host, other):
        return T.asarray(host, dtype=other.dtype, device=other.device)
