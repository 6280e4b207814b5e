"""`T.fft`. The library's tests have its accuracy, so these share the few kernels that rows need."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import kernelpy as kp
import lens
import tensor as T
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.tensors import assert_close, check_against_torch, normal

ONE_AXIS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"
SEVERAL = "fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2", "irfft2"
REFERENCE = kp.device("reference")


def takes_real(name):
    return name.startswith(("rfft", "ihfft"))


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("name", ONE_AXIS + SEVERAL)
def test_values_are_numpys(name):
    x = normal(3, 4, 5) if takes_real(name) else normal(3, 4, 10).view(np.complex64)
    options = dict(n=7, axis=1) if name in ONE_AXIS else dict(s=(4, 3), axes=(2, 0))
    for given in ({}, dict(options, norm="ortho")):
        actual, expected = (
            getattr(T.fft, name)(T.asarray(x, device=REFERENCE), **given),
            getattr(np.fft, name)(x, **given),
        )
        assert actual.dtype.dtype == expected.dtype
        assert_near(actual, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fft", dict(n=7)),
        ("ifft", dict(n=3, norm="ortho")),
        ("rfft", {}),
        ("rfft", dict(n=6, norm="forward")),
        ("irfft", {}),
        ("irfft", dict(n=5, norm="ortho")),
        ("hfft", dict(n=12)),
        ("ihfft", dict(n=4, axis=0)),
        ("fftn", dict(s=(2, 6), axes=(0, 1))),
        ("rfftn", dict(s=(4, 4), axes=(1, 0))),
        ("irfftn", dict(s=(6, 4), axes=(1, 0))),
    ],
    ids=str,
)
def test_two_derivatives_are_pytorchs(name, options):
    def cubed(X, options):
        def function(x):
            y = getattr(X.fft, name)(x[..., 0] if takes_real(name) else X.view_as_complex(x), **options)
            return (y if name in ("irfft", "hfft", "irfftn") else X.view_as_real(y * 1)) ** 3

        return function

    theirs = {"dim" if key in ("axis", "axes") else key: value for key, value in options.items()}
    check_against_torch(REFERENCE, cubed(T, options), cubed(torch, theirs), normal(3, 5, 2), order=2, unfused=False)


def test_the_gradient_of_a_real_input_is_real(device):
    """By Parseval's theorem, this is the sum of squares."""
    x = T.asarray(host := normal(19, 12), device=device, requires_grad=True)
    (T.abs(T.fft.fft(x, norm="ortho")) ** 2).sum().backward()
    assert_close(x.grad, 2 * host)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_replays_a_length_that_it_is_the_first_to_need(device, frozen):
    n = 139 if frozen else 149
    step = T.jit(lambda z: T.fft.ifft(T.fft.fft(z) * 2, n=n - 7), frozen=frozen)
    for seed in range(4):
        z = normal(19, 2 * n, seed=seed).view(np.complex64)
        assert_near(step(T.asarray(z, device=device)), np.fft.ifft(np.fft.fft(z) * 2, n=n - 7))


def test_changing_lengths_hold_steady_memory():
    cpu, held = kp.device("cpu"), []
    for first in (1100, 1200, 1300):
        for n in range(first, first + 100):
            z = T.asarray(np.ones((8, n), np.complex64))
            for _ in range(2):  # the second is traced
                T.fft.fft(z)
        gc.collect()
        held.append(cpu.memory_used)
    assert held[2] - held[1] < 1 << 20  # the tables of 100 lengths come to 3 MB


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies(device, n):
    for name in ("fftfreq", "rfftfreq"):
        actual = getattr(T.fft, name)(n, d=0.25, device=device)
        assert (actual.dtype, actual.device) == (T.float32, device)
        assert_close(actual, getattr(np.fft, name)(n, 0.25))


def test_frequencies_have_all_their_digits():
    assert T.fft.fftfreq(7, d=0.1, dtype=T.float64, device=REFERENCE).tolist() == np.fft.fftfreq(7, 0.1).tolist()


@pytest.mark.parametrize("axes", [None, 1, (0, -1), ()])
def test_shifts(axes):
    x = normal(3, 4, 5)
    for name in ("fftshift", "ifftshift"):
        expected = x if axes == () else getattr(np.fft, name)(x, axes)
        assert getattr(T.fft, name)(T.asarray(x, device=REFERENCE), axes=axes).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: T.fft.fft([1.0]), TypeError, "list"),
        (lambda: T.fft.fft(T.ones(3), n=-1), ValueError, "n is -1"),
        (lambda: T.fft.fft2(T.ones(3)), np.exceptions.AxisError, "axis -2"),
        (lambda: T.fft.ifft(T.ones(3), norm="none"), ValueError, "not 'none'"),
        (lambda: T.fft.rfft(T.ones(3, dtype=T.complex64)), TypeError, "real numbers"),
        (lambda: T.fft.fftfreq(0), ValueError, "n is 0"),
        (lambda: T.fft.rfftfreq(3, d=0), ValueError, "d is 0"),
        (lambda: T.fft.fftfreq(3, dtype=T.int32), TypeError, "real floats"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_scipy_hands_tensors_to_it():
    program = """if True:
        import scipy.fft, tensor as T
        x = T.asarray([1.0, 0, 1, 1], device="reference")
        y = scipy.fft.rfft(x)
        assert type(y) is T.Tensor and y.device is x.device and y.tolist() == [3, 1j, 1]
        assert scipy.fft.irfft(y).tolist() == x.tolist()
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_a_lens_makes_airys_pattern(device, tmp_path):
    radius = lens.main(["--device", device.name, "--size", "256", "--steps", "4", "--output", str(tmp_path / "a.png")])
    airy = 1.22 * lens.WAVELENGTHS[1] * lens.FOCAL_LENGTH / lens.DIAMETER
    assert abs(radius - airy) <= lens.WIDTH / 256 / 2
    picture = np.asarray(Image.open(tmp_path / "a.png"))
    assert picture.shape == (256, 768, 3)
    assert picture[128, 640, 1] > 240 and picture[0, 0, 1] < 10
