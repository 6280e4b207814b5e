import numpy as np
import pytest

import tensor as T
from tests.support.devices import only_on


@only_on("cpu")
@pytest.mark.slow
def test_a_transform_runs_in_a_page_with_its_tables(device, page):
    signal = np.random.default_rng(0).normal(size=(3, 151)).astype(np.float32)
    T.export(lambda signal: {"power": T.abs(T.fft.rfft(signal)) ** 2}, signal * 0, to=page.folder)
    np.testing.assert_allclose(page.run(signal=signal)["power"], np.abs(np.fft.rfft(signal)) ** 2, rtol=0, atol=3e-3)
