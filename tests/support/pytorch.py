"""PyTorch for the tests that use it. Where it is not installed, a test skips at its first use of it.

`--list-torch-skips=FILE` writes the ids of those tests, so that `pytest @FILE --require-torch` can run them elsewhere.
"""

import importlib.util
from pathlib import Path

import pytest

IS_INSTALLED = importlib.util.find_spec("torch") is not None


class _Missing:
    def __getattr__(self, name):
        if name.startswith("_"):  # pytest inspects the globals of each test module
            raise AttributeError(name)
        pytest.skip("PyTorch is not installed", allow_module_level=True)


def __getattr__(name):
    """Imports on demand, since this is also a plugin, and most runs of a few tests have no use for PyTorch."""
    modules = {"torch": "torch", "F": "torch.nn.functional", "safetensors_torch": "safetensors.torch"}
    if name not in modules:
        raise AttributeError(name)
    if not IS_INSTALLED:
        return _Missing()
    importlib.import_module("torch").set_num_threads(1)  # its pool would spin against ours
    return importlib.import_module(modules[name])


def pytest_addoption(parser):
    group = parser.getgroup("kernelpy")
    group.addoption("--require-torch", action="store_true", help="fail if PyTorch cannot be imported")
    group.addoption("--list-torch-skips", type=Path, metavar="FILE", help="list the tests that skip without PyTorch")


def pytest_configure(config):
    if config.option.require_torch and not IS_INSTALLED:
        raise pytest.UsageError("PyTorch is required, but is not installed")


def pytest_terminal_summary(terminalreporter, config):
    skipped = [report for report in terminalreporter.stats.get("skipped", ()) if "torch" in report.longrepr[2].lower()]
    if config.option.list_torch_skips:
        config.option.list_torch_skips.write_text("\n".join(sorted({report.nodeid for report in skipped})), "utf-8")
    if skipped and not IS_INSTALLED:
        terminalreporter.section("PyTorch")
        terminalreporter.line(f"{len(skipped)} tests or files were SKIPPED without it: pip install torch", yellow=True)
