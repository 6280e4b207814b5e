import math

import ml_dtypes
import numpy as np
import pytest

import tensor as T
from tests.support.values import assert_same, for_dtypes

pytestmark = for_dtypes(T.float8_e4m3fn, T.float8_e5m2)


def test_ops_compute_in_f32_and_round_once(device, dtype):
    host = np.linspace(-7, -1, 16).astype(dtype.dtype)
    x, wide = T.asarray(host, device=device), host.astype(np.float32)
    assert_same(T.mean(x).numpy(), wide.mean().astype(dtype.dtype))
    assert_same((x * T.astype(x, T.bfloat16)).numpy(), (wide * wide).astype(ml_dtypes.bfloat16))
    pooled = T.nn.max_pool2d(T.reshape(x, (1, 1, 16)), 2, padding=1)
    assert_same(pooled.numpy()[0, 0], [wide[0], *wide[2::2], wide[-1]])


def test_a_number_beyond_the_range_is_infinite_or_refused(dtype):
    x = T.ones(2, dtype=dtype)
    for number in (1e6, math.inf):
        if dtype.has_infinity:
            assert T.all(x < number)
        else:
            with pytest.raises(OverflowError, match="has no infinity"):
                T.less(x, number)
            with pytest.raises(OverflowError, match="has no infinity"):
                T.where(x > 0, x, -number)


def test_products_are_f32(dtype):
    x = T.full((2, 1001), 3, dtype=dtype)
    for result in (x @ x.mT, T.nn.linear(x, x), x[:, :2] * T.full((2, 2), 3003)):
        assert_same(result.numpy(), np.full((2, 2), 9009, np.float32))


def test_the_count_of_ties_is_not_rounded(dtype):
    for kind in (dtype, T.float16):
        x = T.asarray(np.ones(2**16, kind.dtype), requires_grad=True)
        (T.max(x) * 256).backward()
        assert_same(x.grad.numpy(), np.full(2**16, 2**-8, kind.dtype))


def test_the_limits_are_those_of_ml_dtypes(dtype):
    ours, theirs = T.finfo(dtype), ml_dtypes.finfo(dtype.dtype)
    assert (ours.eps, ours.max, ours.smallest_normal) == (theirs.eps, theirs.max, theirs.smallest_normal)


def test_checkpoints_are_pytorch_s(dtype, tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    theirs = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.dtype.name))
    files.save_file({"x": theirs}, tmp_path / "theirs")
    loaded = T.load(tmp_path / "theirs")
    assert (loaded["x"].dtype, loaded["x"].numpy().tobytes()) == (dtype, bytes(range(256)))
    T.save(loaded, tmp_path / "ours")
    back = files.load_file(tmp_path / "ours")["x"]
    assert back.dtype == theirs.dtype and back.view(torch.uint8).tolist() == list(range(256))
