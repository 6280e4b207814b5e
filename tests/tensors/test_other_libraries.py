"""Libraries that were written for other arrays give the same answers on tensors."""

import os
import subprocess
import sys
from pathlib import Path

import einops
import numpy as np
import pytest
from PIL import Image

import tensor as T
from tests.support.devices import only_on
from tests.support.tensors import assert_close, normal

ROOT = Path(__file__).parents[2]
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


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_scikit_learn(device, monkeypatch):
    import sklearn  # slow to import, so not in every worker
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import Ridge

    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    labels = np.arange(60, dtype=np.int32) % 3
    x = normal(60, 6) * np.arange(1, 7, dtype=np.float32) + normal(3, 6)[labels]
    for estimator, y, method in [
        (PCA(3, svd_solver="full"), labels, "transform"),
        (Ridge(solver="svd"), x @ normal(6) + normal(60), "predict"),
        (LinearDiscriminantAnalysis(), labels, "predict_proba"),
    ]:
        expected, given = getattr(estimator.fit(x, y), method)(x), T.asarray(x, device=device)
        with sklearn.config_context(array_api_dispatch=True):
            actual = getattr(estimator.fit(given, T.asarray(y, device=device)), method)(given)
        assert actual.device is device
        assert_close(actual, expected)


def output_of(*arguments, **variables):
    """A process of its own, since SciPy decides on import whether to take other arrays."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | variables | {"PYTHONPATH": path}
    return subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_the_example_draws_principal_components(device, tmp_path):
    from sklearn.datasets import load_digits

    variances = np.linalg.eigvalsh(np.cov(load_digits().data.T))
    printed = output_of(ROOT / "examples" / "pca.py", "--device", device.name, "--output", tmp_path / "pca.png")
    assert f"{variances[-4:].sum() / variances.sum():.2%} of the variance, on {device}" in printed
    assert Image.open(tmp_path / "pca.png").convert("L").getextrema() == (0, 255)


SCIPY_FFT = """
import sys, numpy as np, scipy.fft, tensor as T
x = T.asarray([1.0, 2.0, 0.0, -1.0, 3.0, 5.0], device=sys.argv[1])
spectrum = scipy.fft.rfft(x)
np.testing.assert_allclose(spectrum.numpy(), np.fft.rfft(x.numpy()), atol=1e-5)
print(type(spectrum).__name__, spectrum.dtype, spectrum.device)
"""


@pytest.mark.slow
@only_on("cpu", "cuda")
def test_scipy_fft(device):
    assert output_of("-c", SCIPY_FFT, device.name, SCIPY_ARRAY_API="1") == f"Tensor c64 {device}\n"
