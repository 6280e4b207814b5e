"""Complex arrays on the host's side: their views as floats, other libraries, and launches."""

import pickle

import numpy as np
import pytest

import kernelpy as kp
from tests.support import pytorch
from tests.support.devices import only_on, require
from tests.support.launchers import is_native, warm_up
from tests.support.values import COMPLEX, assert_same, for_dtypes, small_complex


@kp.kernel
def scale(a, x, out):
    i = kp.global_id()
    out[i] = a * x[i] + 1


@for_dtypes(*COMPLEX)
def test_views_as_floats_share_the_memory(device, dtype):
    require(device, dtype)
    host = small_complex((4, 6), dtype)
    z = kp.asarray(host, device=device)
    for ours, theirs in ((z, host), (z.T[::-2], host.T[::-2]), (z[1, 2], host[1, 2, ...]), (z[:0], host[:0])):
        assert_same(ours.real.numpy(), np.asarray(theirs.real))
        assert_same(ours.imag.numpy(), np.asarray(theirs.imag))
        assert_same(kp.view_as_real(ours).numpy(), np.stack([theirs.real, theirs.imag], -1))
        assert_same(kp.view_as_real(theirs), np.stack([theirs.real, theirs.imag], -1))
        assert_same(kp.view_as_complex(kp.view_as_real(ours)).numpy(), theirs)
        assert_same(kp.view_as_complex(kp.view_as_real(theirs)), theirs)
    scale[6](2, z[0].real, z[0].imag)
    host[0].imag = 2 * host[0].real + 1
    assert_same(pickle.loads(pickle.dumps(z)).numpy(), host)
    assert_same(kp.zeros(3, dtype, device).numpy(), np.zeros(3, dtype))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: kp.view_as_real(x), TypeError, "takes a complex array"),
        (lambda x: x.imag, AttributeError, "no imaginary parts"),
        (lambda x: kp.view_as_complex(x), ValueError, "a last axis of 2"),
        (lambda x: kp.view_as_complex(x[:, ::2]), ValueError, "neighbouring floats"),
        (lambda x: kp.view_as_complex(x[:, 1:3]), ValueError, "multiple of 8 bytes"),
        (lambda x: kp.view_as_complex(kp.zeros(2, kp.f16)), TypeError, "f32 or f64"),
        (lambda x: kp.asarray([1j], kp.f32), TypeError, "drop the imaginary part"),
        (lambda x: kp.asarray([1e300j]), OverflowError, "too large"),
        (lambda x: scale[1](1e300j, x[0], x[1]), OverflowError, "out of range"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(kp.zeros((3, 4)))


def test_pythons_complex_numbers_become_c64():
    assert_same(kp.asarray([1, 2.5j]).numpy(), np.array([1, 2.5j], np.complex64))
    assert_same(kp.c128([1, 2], np.inf), np.array([complex(1, np.inf), complex(2, np.inf)]))


@for_dtypes(*COMPLEX)
def test_dlpack_copies_nothing(dtype):
    host = small_complex((3, 4), dtype)[:, ::2]
    back = np.from_dlpack(kp.from_dlpack(host))
    assert np.shares_memory(back, host)
    assert_same(back, host)


def test_a_field_of_records_needs_no_copy():
    records = np.zeros(9, [("tag", np.float64), ("z", np.complex128)])
    records["z"], out = small_complex(9), np.empty(9, np.complex128)
    for a in (2, 3):
        scale[9](a, records["z"], out)
        assert_same(out, a * records["z"] + 1)


@only_on("cpu", "cuda")
def test_pytorch(device):
    torch = pytorch.torch
    x = torch.from_numpy(small_complex(9)).to(device.family)
    out = torch.empty_like(x)
    for a in (2j, 3j):
        scale[9](a, x, out)
        assert torch.equal(out, a * x + 1)
    with pytest.raises(BufferError, match="resolve_conj"):
        scale[9](2j, x.conj(), out)
    assert_same(kp.asarray(x.conj()).numpy(), x.cpu().numpy().conj())
    with pytest.raises((BufferError, RuntimeError), match="conjugate"):
        kp.from_dlpack(x.conj())


@pytest.mark.parametrize("place", [np.asarray, kp.asarray])
def test_launches_are_native(place):
    x, out = small_complex(9), place(np.empty(9, np.complex64))
    given = place(x)
    warm_up(scale, 9, 1j, given, out)
    assert is_native(scale, 9, 2 - 1j, given, out)
    assert_same(np.asarray(out), (2 - 1j) * x + 1)


def test_a_view_as_complex_has_the_dtype_that_launches_know():
    floats = np.array([1, 2], np.float32)
    assert kp.view_as_complex(floats).dtype is np.dtype(np.complex64)
    assert kp.view_as_complex(floats.astype(floats.dtype.newbyteorder())) == 1 + 2j
