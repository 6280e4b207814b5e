"""`python -m kernelpy`."""

import re
import sys

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.__main__ import main
from kernelpy.backends import cache
from tests.support.running import output_of, run_python, start_python


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KERNELPY_CACHE_DIR", str(tmp_path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelpy", *arguments])
        main()
        return capsys.readouterr().out

    return run


def test_it_lists_the_versions_and_each_device(command, device):
    text = command()
    assert kp.__version__ in text and f"numpy {np.__version__}" in text
    adapter, driver, dtypes = re.search(rf"^{device} +(.*)\n(.*)\n(.*)", text, re.MULTILINE).groups()
    assert device.info["adapter"] in adapter and ("(software)" in adapter) == device.is_software
    assert device.info["driver"] in driver
    assert "bf16" in dtypes.split() and ("f64" in dtypes.split()) == device.supports(kp.f64)


def test_it_says_what_to_install_for_each_missing_device():
    text = run_python("""
        import runpy, sys
        sys.modules.update(cupy=None, wgpu=None, llvmlite=None)
        runpy.run_module("kernelpy", run_name="__main__")
    """)
    for name, package in ("cpu", "llvmlite"), ("cuda", "cuda13"), ("webgpu", "wgpu"):
        assert re.search(rf"^{name} +missing: .*pip install .*{package}", text, re.MULTILINE), text


def test_it_shows_and_clears_the_cache(command, tmp_path):
    for text in "ab":
        cache.cached("tool", text, lambda: bytes(2**20))
    assert re.search(rf"{re.escape(str(tmp_path))}\n +2 entries, 2.0 MiB of at most 512 MiB", command())
    assert "removed 2 entries, 2.0 MiB" in command("--clear-cache")
    assert not list(tmp_path.iterdir())


def test_help():
    assert "--clear-cache" in output_of(start_python("-m", "kernelpy", "--help"))
