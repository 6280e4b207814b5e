"""The rules for gradients are the same on every device, so most run on `reference`, which compiles nothing."""

import math
import operator
import pickle

import numpy as np
import pytest
import safetensors.numpy

import kernelpy as kp
import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import assert_close, check_against_torch, normal

REFERENCE = kp.device("reference")
ROWS = [2, 0, 2]


def numbers(*shape, seed=0, dtype=np.complex64):
    return normal(*shape, seed=seed, dtype=dtype)


def on_reference(*arrays, **options):
    return [T.asarray(x, device=REFERENCE, **options) for x in arrays]


def check(ours, theirs, *arrays, order=2):
    with T.fusion(False):  # so that the cases share their kernels
        check_against_torch(REFERENCE, ours, theirs, *arrays, order=order, unfused=False)


UNARY = """abs acos acosh angle asin asinh atan atanh conj cos cosh exp expm1 imag log log1p log2 log10 negative
    positive real reciprocal rsqrt sign sin sinh sqrt square tan tanh"""


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_functions_and_their_derivatives(name):
    ours, theirs = getattr(T, name), lambda z: getattr(torch, name.replace("sign", "sgn"))(z)
    check(ours, theirs, 2 * numbers(12, dtype=np.complex128))


def written(m, z, w, x):
    out = z * 1
    parts = m.view_as_real(out)  # made before the writes, which it must follow
    out[0] = w[1]
    out.imag[1:] *= x[1:]
    out[:, 1].real = x[0]
    return parts[..., 0] * out + parts[..., 1]


def written_as_floats(m, z, w, x):
    floats = m.concat([x[..., None], x[..., None] * 2], axis=-1)
    out = m.view_as_complex(floats)
    out[1:] = z[1:] * w[0]
    floats[0, :, 1] = m.real(w[2])
    return out * floats[..., 0]


def assigned(m, z, w, x):
    out = z * x
    out[[0, 2], 1:] = w[:2, 1:]
    out[x > 0.5] = 2j
    return out


# Each takes two complex matrices and a real one.
FUNCTIONS = {
    "arithmetic": lambda m, z, w, x: (z + w[0]) * (x - z) / w - 2j / z + x * (1 + 2j),
    "powers": lambda m, z, w, x: z**w + z**3 + z**2 + 2**w + (x * x) ** 0.5j,
    "where": lambda m, z, w, x: m.where(x > 0, z, 1j) * m.where(z == w, w, x + 0j),
    "constructors": lambda m, z, w, x: m.complex(x, m.abs(z)) * m.polar(x * x, m.imag(w)),
    "sum": lambda m, z, w, x: z.sum(0) * w.mean(1) + m.logsumexp(z, 1),
    "prod": lambda m, z, w, x: m.where(x > 1, 0, z).prod(1),
    "var": lambda m, z, w, x: z.var(0, correction=1) + w.std(1, correction=0),
    "matmul": lambda m, z, w, x: m.abs(z @ w.mT) * (z[0] @ w) + (x @ x) * 1j + (w @ z[:, 1]),
    "einsum": lambda m, z, w, x: m.einsum("ij,ij->i", z, w) * m.einsum("ii,jk,kl->l", z, w, z),
    "gather": lambda m, z, w, x: m.concat([z[ROWS] * w[:, ROWS], x]),
    "parts": lambda m, z, w, x: z.real * w.T.imag + m.view_as_real(z.T)[..., 1] * z.conj(),
    "written": written,
    "written as floats": written_as_floats,
    "assigned": assigned,
}


def inputs(dtype=np.complex128):
    return numbers(3, 3, dtype=dtype), numbers(3, 3, seed=1, dtype=dtype), normal(3, 3, dtype=dtype(0).real.dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_and_their_derivatives(name):
    ours, theirs = (lambda *args, m=m: FUNCTIONS[name](m, *args) for m in (T, torch))
    check(ours, theirs, *inputs())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda z, w: T.nn.linear(z, w, z[0]), lambda z, w: torch.nn.functional.linear(z, w, z[0])),
        (T.vecdot, lambda z, w: torch.linalg.vecdot(z, w)),
        (lambda z, w: T.tensordot(z, w), lambda z, w: torch.tensordot(z, w)),
        (lambda z, w: T.cumulative_sum(z * w, axis=1), lambda z, w: (z * w).cumsum(1)),
        (lambda z, w: T.cumulative_prod(z + w, axis=0), lambda z, w: (z + w).cumprod(0)),
        (
            lambda z, w: z.scatter_add(0, T.asarray([ROWS] * 3, device=REFERENCE), w),
            lambda z, w: z.scatter_add(0, torch.tensor([ROWS] * 3), w),
        ),
    ],
)
def test_functions_that_pytorch_names_otherwise(ours, theirs):
    check(ours, theirs, *inputs()[:2])


def test_gradients_at_zero():
    def function(m):
        return lambda z: m.abs(z) + m.angle(z) + getattr(m, "sgn", m.sign)(z) + m.where(z == 0, 1, z) ** 0.5

    check(function(T), function(torch), np.array([0, 1 + 1j]), order=1)


@pytest.mark.slow
def test_fused_on_every_device(device):
    def function(m):
        return lambda z, w, x: (z[ROWS] / w).sum(0) * ((x @ x) * 1j)

    check_against_torch(device, function(T), function(torch), *inputs(np.complex64), unfused=False)


def test_gradcheck_takes_complex_numbers_and_catches_a_missing_conjugate():
    @kp.kernel
    def square(z, out):
        out[kp.global_id()] = z[kp.global_id()] ** 2

    def op(backward):
        return T.custom_op(square, outputs=lambda z: {"out": (z.shape, z.dtype)}, grid=len, backward=backward)

    (z,) = on_reference(numbers(2, dtype=np.complex128))
    assert T.gradcheck(op(lambda grad, out, z: grad * 2 * z.conj()), z)
    assert T.gradcheck(op(None), z)
    with pytest.raises(AssertionError, match="finite differences"):
        T.gradcheck(op(lambda grad, out, z: grad * 2 * z), z)

    def launched(z):
        square[2](z, out := T.zeros_like(z))
        return out

    assert T.gradcheck(launched, z)


def test_gradients_of_resampling():
    (z,) = on_reference(numbers(1, 1, 2, dtype=np.complex128))
    assert T.gradcheck(lambda z: T.nn.pad(T.nn.interpolate(z, 3), (1, 0), "reflect"), z)


@pytest.mark.parametrize("fuses", [False, True])
def test_a_real_operand_is_promoted_as_in_numpy(fuses):
    x, z = np.array([-4, 2, 2], np.float32), np.array([2.25, math.inf, complex(1, -0.0)], np.complex64)
    with T.fusion(fuses), np.errstate(invalid="ignore"):
        for op in (operator.mul, operator.truediv):
            assert str(op(*on_reference(z, x)).tolist()) == str(op(z, x).tolist())


def test_signs_of_zeros_in_which_the_standard_differs_from_numpy():
    zeros, far = on_reference([complex(-0.0, 0), complex(-0.0, -0.0)], [complex(math.inf, 2), complex(-math.inf, -2)])
    assert str(T.expm1(zeros).tolist() + T.tanh(far).tolist()) == "[0j, -0j, (1+0j), (-1-0j)]"


def test_dtypes():
    assert T.asarray([1, 2j]).dtype is T.full(2, 1j).dtype is T.ones(1, dtype=complex).dtype is T.complex64
    assert (T.ones(1, dtype=T.float64) * 1j).dtype is T.result_type(T.complex64, T.float64) is T.complex128
    assert T.result_type(T.int64, 1j) is T.result_type(T.bfloat16, T.complex64) is T.result_type(T.complex64, 0.5)
    assert T.abs(T.ones(1, dtype=T.complex128)).dtype is T.finfo(T.complex128).dtype is T.float64
    assert T.isdtype(T.complex64, "complex floating") and not T.isdtype(T.complex64, "real floating")


def test_creation_and_reading():
    with T.default_device(REFERENCE):
        assert T.linspace(1j, 2 - 1j, 3).tolist() == [1j, 1, 2 - 1j]
        assert T.arange(3, dtype=T.complex128).tolist() == [0, 1, 2]
        assert (T.eye(2, dtype=T.complex64) * 1j).tolist() == [[1j, 0], [0, 1j]]
        z = T.asarray([1.5 - 2.5j, 0, 1j])
    assert repr(z) == "tensor([1.5-2.5j, 0. +0.j , 0. +1.j ], dtype=c64, device='reference')"
    assert complex(z[0]) == 1.5 - 2.5j and T.round(z).tolist() == [2 - 2j, 0, 1j]
    assert T.nonzero(z)[0].tolist() == [0, 2] and (bool(z.any()), bool(z.all())) == (True, False)
    assert pickle.loads(pickle.dumps(z)).tolist() == z.tolist()


def test_unique_values_ascend_by_their_parts():
    host = np.array([1 + 1j, 1 - 1j, 2j, 1 + 1j, -3, 2j], np.complex64)
    for ours, theirs in zip(T.unique_all(*on_reference(host)), np.unique_all(host), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)


def test_views_share_memory_and_pending_results_do_not_see_later_writes(device):
    z = T.asarray([1 + 2j, 3 + 4j], device=device)
    before = T.imag(z)
    z.imag *= -1
    T.view_as_complex(T.view_as_real(z))[0] += 1
    assert (z.tolist(), before.tolist()) == ([2 - 2j, 3 - 4j], [2, 4])


def test_dlpack_shares_memory():
    z = T.from_dlpack(host := numbers(3))
    z[0] = 1j
    assert host[0] == 1j and np.shares_memory(np.from_dlpack(z.imag), host)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_follows_its_complex_numbers(device, frozen):
    w = T.asarray(numbers(2, 2), device=device, requires_grad=True)

    def f(z, k):
        w.grad = None
        T.sum(T.abs((z * k) @ w).real + w.imag).backward()
        return w.grad * 1

    step = T.jit(f, frozen=frozen)
    for seed, k in enumerate([1j, 1j, 1j, 2 + 1j, 2 + 1j, 3 - 1j]):
        z = numbers(2, 2, seed=seed)
        actual = step(z, k) if frozen and device == "cpu" else step(T.asarray(z, device=device), k)
        assert_close(actual, f(T.asarray(z, device=device), k).numpy())
    assert step.recordings == (3 if frozen else 1)


def test_a_step_passes_a_python_complex_to_a_kernel():
    @kp.kernel
    def scale(z, k):
        z[kp.global_id()] *= k

    step, z = T.jit(lambda z, k: scale[1](z, k)), T.ones(1, dtype=T.complex64, device=REFERENCE)
    for k in (2j, 2j, 2j, 1 + 1j, 3j):
        step(z, k)
    assert z.tolist() == [24 + 24j] and step.recordings == 1


def test_a_step_follows_the_sign_of_a_zero():
    step, one = T.jit(lambda x, k: T.imag(T.where(x > 0, k, x)) * x.sum()), T.ones(2)
    assert [math.copysign(1, step(one, complex(1, zero))[0]) for zero in [0.0] * 4 + [-0.0]] == [1] * 4 + [-1]


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("AdamW", {}), ("SGD", {"momentum": 0.5})])
def test_optimisers(name, options):
    results = []
    for m, make in ((T, lambda x: on_reference(x)[0]), (torch, torch.tensor)):
        w = make(numbers(2, 3)).requires_grad_()
        optimiser = getattr(m.optim, name)([w], lr=0.1, **options)
        for _ in range(3):
            optimiser.zero_grad()
            m.abs(w * w - 1j).sum().backward()
            optimiser.step()
        results.append(w)
    assert_close(*results)


def test_random_numbers(device):
    options = dict(dtype=T.complex64, device=device, generator=T.random.Generator(0))
    z = T.random.normal(20_000, 1 + 2j, 2.0, **options).numpy()
    np.testing.assert_allclose([z.mean(), z.real.var(), z.imag.var()], [1 + 2j, 2, 2], atol=0.08)
    assert abs(np.corrcoef(z.real, z.imag)[0, 1]) < 0.03
    parts = T.view_as_real(T.rand(1000, **options)).numpy()
    assert 0 <= parts.min(0).max() < 0.02 and 0.98 < parts.max(0).min() < 1


def test_saving(tmp_path):
    z, w = on_reference(numbers(2, 3), numbers(dtype=np.complex128))
    given = {"z": z.T, "x": z.real, "w": w, "none": z[:0]}
    T.save(given, tmp_path / "file")
    loaded = T.load(tmp_path / "file")
    for name, x in given.items():
        np.testing.assert_array_equal(loaded[name].numpy(), x.numpy(), strict=True)
    safetensors.numpy.save_file({"z": np.ones(3, np.float32)}, tmp_path / "file", {"kernelpy.complex": '["z"]'})
    with pytest.raises(ValueError, match="cannot load the complex tensors"):
        T.load(tmp_path / "file")


REFUSED = """z < z; z >= 1; z // z; z % 2; z & z; T.floor(z); T.maximum(z, 0); T.clip(z, 0); T.clip(x, 1j); T.erf(z);
    T.hypot(z, x); T.atan2(x, 1j); T.signbit(z); T.nextafter(z, z); T.complex(z, x); T.polar(x, z); z.max();
    z.argmin(); T.sort(z); T.topk(z, 1); T.searchsorted(z[0], z); z.astype(T.float32); z.sum(dtype=T.float32);
    T.asarray(z, dtype=T.int32, device="reference"); T.asarray([1j], dtype=T.float32); T.full(1, 1j, dtype=T.int8);
    x.__setitem__(0, z[0]); x.__setitem__(0, 1j); x.__iadd__(1j); T.arange(1j); T.linspace(0, 1j, 2, dtype=T.float32);
    T.nn.relu(z); T.nn.softmax(z); T.nn.gelu(z); T.nn.sigmoid(z); T.nn.layer_norm(z); T.nn.mse_loss(z, z);
    T.nn.mse_loss(x, z); T.nn.linear(x, z);
    T.nn.linear(z, x); T.nn.max_pool1d(z, 2); T.nn.interpolate(z[None], 4, mode="linear"); T.random.categorical(z);
    T.quantize(z, "int8"); T.view_as_complex(z); x.backward(z); float(z[0, 0])"""


@pytest.mark.parametrize("text", [text.strip() for text in REFUSED.split(";")])
def test_what_has_no_complex_meaning_says_so(text):
    z, x = T.ones((2, 2), dtype=T.complex64), T.ones((2, 2), requires_grad=True) * 2
    with pytest.raises(TypeError, match=r"c64|complex|imaginary"):
        T.evaluate(eval(text, {"T": T, "z": z, "x": x}))


def test_bad_views_and_losses():
    x = T.ones((3, 3))
    for floats, message in ((x, "length 2"), (x[:, :2], "aligned"), (x[:2].T, "adjacent")):
        with pytest.raises(ValueError, match=message):
            T.view_as_complex(floats)
    with pytest.raises(TypeError, match="takes complex numbers"):
        T.view_as_real(x)
    with pytest.raises(TypeError, match="no imaginary parts"):
        x.imag = 1
    with pytest.raises(RuntimeError, match="complex result"):
        (T.ones((), requires_grad=True) * 1j).backward()
