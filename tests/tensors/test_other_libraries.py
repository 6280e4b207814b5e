"""Libraries that were written for other arrays give the same answers on tensors."""

import einops
import numpy as np
import pytest

import tensor as T
from tests.support.tensors import assert_close, normal

EINOPS = {
    "rearrange": lambda x: einops.rearrange(x, "b (h p) c -> b h (c p)", p=2),
    "a list": lambda x: einops.rearrange([x, x * 2], "n b h c -> b (n h) c"),
    "mean": lambda x: einops.reduce(x, "b (h p) c -> c h", "mean", p=2),
    "max": lambda x: einops.reduce(x, "b h c -> b 1 c", "max"),
    "repeat": lambda x: einops.repeat(x, "b h c -> n b (h m) c", n=2, m=3),
    "einsum": lambda x: einops.einsum(x, x, "batch i chan, batch j chan -> batch i j"),
    "pack": lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * c"), "b * c")[1],
}


@pytest.mark.parametrize("name", EINOPS)
def test_einops(name):
    f, host = EINOPS[name], normal(2, 4, 3, dtype=np.float64)
    x, step = T.asarray(host, device="reference"), T.jit(f)
    for result in (f(x), step(x), step(x)):
        assert_close(result, f(host))
    np.testing.assert_array_equal(einops.asnumpy(x), host)
    assert T.gradcheck(f, x[:1, :2, :2])
