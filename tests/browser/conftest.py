import contextlib
import itertools

import numpy as np
import pytest

import kernelpy as kp
from tests.support import chromium

_numbers = itertools.count()


@pytest.fixture(scope="session")
def browser():
    if not chromium.PROGRAM:
        pytest.skip("Chromium is not installed")
    with contextlib.closing(chromium.Chromium()) as opened:
        yield opened


class Page:
    """Export to `folder`. A call then runs a script in which `bundle` has been loaded from there."""

    def __init__(self, browser):
        self.browser, self.url = browser, f"/bundle {next(_numbers)}/"
        self.folder = browser.folder / self.url.strip("/")

    def __call__(self, script, **given):
        head = "const { load } = await import(url + 'kernelpy.js'), bundle = (globalThis[url] ??= await load());"
        return self.browser.run(head + script, url=self.url, **given)

    def run(self, name="main", **inputs):
        outputs = self("return bundle.run(name, inputs)", name=name, inputs=inputs)
        return {key: _array(tensor) for key, tensor in outputs.items()}

    def get(self, name):
        return _array(self("return bundle.get(name)", name=name))


def _array(tensor):
    return np.array(tensor["data"], getattr(kp, tensor["dtype"]).dtype).reshape(tensor["shape"])


@pytest.fixture
def page(browser):
    return Page(browser)
