"""The options of `lib.attention` and `lib.attention_gradients`, against the whole matrix of scores in f64.

Each mixture of options is a kernel of its own, so a test takes many at once.
"""

import dataclasses
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import lib
from kernelpy.backends.cpu.device import CpuDevice
from kernelpy.runtime import devices
from tests.support.attention import attended, biased, chosen, normal
from tests.support.devices import only_on
from tests.support.launchers import python_calls

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5}


def assert_attends(device, q, k, v, **options):
    out, expected = lib.attention(q, k, v, **options, device=device), attended(q, k, v, **options)
    assert (out.dtype, out.shape) == (q.dtype, expected.shape)
    bound = TOLERANCES[q.dtype.name] * abs(expected).max(initial=0)
    np.testing.assert_allclose(out.astype(float), expected, 0, bound, equal_nan=False)
    return out


def assert_gradients(device, q, k, v, wrt=("q", "k", "v"), **options):
    """Along random directions, against central differences."""
    operands = {f"operands[{number}]": x for number, x in enumerate(options.get("operands", ()))}
    arrays = {"q": q, "k": k, "v": v, "mask": options.get("mask"), **operands}
    out = attended(q, k, v, **options).astype(q.dtype)
    d_out = normal(*out.shape, seed=7, dtype=q.dtype)

    def loss(name, step):
        moved = arrays | {name: arrays[name].astype(float) + step}
        given = options | {"mask": moved["mask"], "operands": [moved[each] for each in operands]}
        return (attended(moved["q"], moved["k"], moved["v"], **given) * d_out.astype(float)).sum()

    gradients = lib.attention_gradients(q, k, v, out, d_out, **options, wrt=wrt, device=device)
    for name, gradient in zip(wrt, gradients, strict=True):
        assert gradient.dtype == arrays[name].dtype
        for seed in range(3):
            direction = normal(*arrays[name].shape, seed=seed, dtype=float)
            terms = gradient.astype(float) * direction
            slope = (loss(name, 1e-5 * direction) - loss(name, -1e-5 * direction)) / 2e-5
            assert abs(terms.sum() - slope) < 4 * TOLERANCES[q.dtype.name] * np.linalg.norm(terms), name
    return gradients


def everything(queries, keys, dtype=np.float32, batch=2):
    """The first sequence ends early, and NaN follows it. The mask hides all from the second query."""
    q, k, v = (normal(batch, *shape, dtype=dtype) for shape in [(4, queries, 6), (2, keys, 6), (2, keys, 5)])
    k[0, :, keys - 3 :] = v[0, :, keys - 3 :] = np.nan
    mask = np.where(chosen(queries, keys), normal(queries, keys), -np.inf).astype(np.float32)
    mask[1] = -np.inf
    options = {"mask": mask, "scale": 0.3, "window": (keys // 2, 2), "lengths": [keys - 3, keys][:batch]}
    options |= {"dropout": 0.25, "seed": 5, "score": biased, "operands": (normal(4), normal(batch, 7))}
    return (q, k, v), options


ALL = "q", "k", "v", "mask", "operands[0]", "operands[1]"


def test_every_option_at_once(device):
    arrays, options = everything(*((3, 9) if device == "reference" else (70, 150)))
    assert not assert_attends(device, *arrays, **options)[:, :, 1].any()


@pytest.mark.slow
def test_the_gradients_of_every_option_at_once(device):
    arrays, options = everything(3, 9, batch=1) if device == "reference" else everything(70, 150)
    # lavapipe is slow to compile the atomics of the other three.
    wrt = ALL[:3] if device.family == "webgpu" and device.is_software else ALL
    d_q, d_k, d_v, *others = assert_gradients(device, *arrays, wrt, **options)
    assert not (d_q[:, :, 1].any() or d_k[0, :, -3:].any() or d_v[0, :, -3:].any())
    assert not any(d_mask[options["mask"] == -np.inf].any() for d_mask in others[:1])


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_16_bit_floats_in_a_batch_of_three_axes(device):
    q, k, v = (normal(*shape, dtype=np.float16) for shape in [(2, 1, 4, 70, 8), (3, 2, 150, 8), (1, 150, 8)])
    options = {"causal": True, "mask": chosen(2, 3, 1, 1, 150)}
    assert_attends(device, q, k, v, **options)
    assert_gradients(device, q, k, v, ["k"], **options)


@only_on("cpu", "cuda")
def test_windows_and_lengths_at_the_edges_of_tiles(device):
    q, k, v = normal(3, 2, 130, 8), normal(3, 2, 200, 8), normal(3, 2, 200, 4)
    for window in [(0, 0), (63, 1), (64, 64), (10**12, 10**12)]:
        for lengths in [(0, 1, 200), (64, 65, 129)]:
            assert_attends(device, q, k, v, window=window, lengths=np.uint32(lengths))


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_hidden_blocks_are_never_read(device):
    """0 times the NaN in them would be NaN."""
    q, k, v = normal(2, 70, 8), normal(2, 640, 8), normal(2, 640, 8, seed=1)
    mask = chosen(70, 640) & (np.arange(640) >= 256)
    mask[:, 384:512] = True
    out = assert_attends(device, q, k, v, mask=mask)
    expected = assert_gradients(device, q, k, v, mask=mask)
    k[:, :256] = v[:, :256] = np.nan
    np.testing.assert_array_equal(lib.attention(q, k, v, mask=mask, device=device), out)
    found = lib.attention_gradients(q, k, v, out, normal(*out.shape, seed=7), mask=mask, device=device)
    for gradient, clean in zip(found, expected, strict=True):
        np.testing.assert_allclose(gradient, clean, 0, 1e-6, equal_nan=False)


@pytest.fixture
def many_cores(monkeypatch):
    """A CPU that splits the keys as readily as a GPU."""
    device = CpuDevice()
    device.name, device.capabilities = "cpu:99", dataclasses.replace(device.capabilities, cores=64, hides_latency=True)
    monkeypatch.setitem(devices._opened, ("cpu", 99), device)
    return device


def test_decoding_splits_the_keys(many_cores):
    q, k, v = normal(2, 1, 8), normal(2, 3000, 8), normal(2, 3000, 5)
    with kp.profile(quiet=True) as profile:
        assert_attends(many_cores, q, k, v)
    assert [event.name for event in profile.events] == ["_attend", "merge"]
    q[0], k[0] = 1e20, -1e20  # scores that overflow are not taken for hidden ones
    assert np.isnan(lib.attention(q, k, v, device=many_cores)[0]).all()
    calls = python_calls(lambda: lib.attention(q, k, v, device=many_cores))
    assert {"_forward_schedule", "constant_key", "_launch_general"}.isdisjoint(calls)


@pytest.mark.slow
def test_decoding_with_every_option(many_cores):
    arrays, options = everything(3, 1500)
    for lengths in ([1497, 1500], [0, 2]):
        assert_attends(many_cores, *arrays, **options | {"lengths": lengths})


@pytest.mark.slow
def test_decoding_from_a_cache_that_is_filling(device):
    q, k, v = normal(1, 2, 1, 4), normal(1, 1, 520, 4), normal(1, 1, 520, 3)
    for length in (0, 1, 70) if device == "reference" else (0, 1, 70, 520):
        assert_attends(device, q, k, v, causal=True, lengths=length)


def test_folded_heads_write_a_result_with_axes_of_length_1():
    q, k = normal(1, 4, 1, 8), normal(1, 2, 9, 8)
    out = lib.attention(kp.asarray(q), kp.asarray(k), kp.asarray(k))
    np.testing.assert_allclose(out.numpy(), attended(q, k, k), 0, 1e-5)


@only_on("cuda", "webgpu")
@pytest.mark.parametrize(("dim", "dtype"), [(64, np.float32), (128, np.float16)])
def test_one_query_with_a_short_cache_is_one_launch_without_tiles(device, dim, dtype):
    q, k, v = (normal(3, *shape, dim, seed=n, dtype=dtype) for n, shape in enumerate([(4, 1), (2, 250), (2, 250)]))
    k[1, :, 70:] = v[1, :, 70:] = np.nan
    with kp.profile(quiet=True) as profile:
        assert_attends(device, q, k, v, causal=True, lengths=[0, 70, 250], scale=-0.2)
    assert [event.name for event in profile.events if "attend" in event.name] == ["attend_one"]
    with pytest.raises(ValueError, match="length of 251"):
        lib.attention(q, k, v, lengths=np.int32([0, 0, 251]), device=device)


def test_dropout_keeps_its_share_with_no_pattern():
    kept = lib.attention_dropout_mask((8, 128, 256), 0.25, 1)
    other = lib.attention_dropout_mask(kept.shape, 0.25, 2)
    assert abs(kept.mean() - 0.75) < 0.004  # five standard deviations
    for neighbour in (other, *(np.roll(kept, 1, axis) for axis in range(3))):
        assert abs((kept & neighbour).mean() - 0.75**2) < 0.006
    assert not lib.attention_dropout_mask((1, 3, 4), 1, 1).any() and lib.attention_dropout_mask((1, 3, 4), 0, 1).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": normal(2, 3, 7, 8)}, ValueError, "shapes (2, 4, 5, 8), (2, 3, 7, 8) and (2, 2, 7, 8)"),
        ({"mask": chosen(7, 5)}, ValueError, "mask of shape (7, 5) to scores of shape (2, 4, 5, 7)"),
        ({"mask": np.ones((5, 7), np.int32)}, TypeError, "has bools or floats, not i32"),
        ({"lengths": [1, 2, 3]}, ValueError, "lengths of shape (3,) to the first axes of the batch (2, 4)"),
        ({"lengths": [1.0, 2.0]}, TypeError, "are integers, not f64"),
        ({"lengths": [7, 8]}, ValueError, "a length of 8, but there are 7 keys"),
        ({"lengths": [-1, 7]}, ValueError, "a length of -1, but there are 7 keys"),
        ({"window": 3}, TypeError, "a pair of integers"),
        ({"window": (-2, 0)}, ValueError, "0 or more"),
        ({"scale": np.inf}, ValueError, "must be finite"),
        ({"dropout": 1.5, "seed": 0}, ValueError, "from 0 to 1, but got 1.5"),
        ({"dropout": 0.5}, TypeError, "needs an integer seed="),
        ({"score": 2}, TypeError, "is a function, not int"),
        ({"operands": [1.0]}, TypeError, "pass score= too"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    arrays = {"q": normal(2, 4, 5, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 8)}
    with pytest.raises(error, match=re.escape(message)):
        lib.attention(**arrays | options)


def test_only_arrays_of_floats_have_gradients():
    x = normal(3, 4)
    with pytest.raises(ValueError, match=re.escape("here are ['q', 'k', 'v']; got ['mask']")):
        lib.attention_gradients(x, x, x, x, x, mask=chosen(3, 3), wrt=["mask"])
