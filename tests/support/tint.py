"""`--tint` puts the WGSL of every kernel that runs on `reference` through Tint, which is Chromium's compiler."""

import contextlib
import os
import re

import pytest

from kernelpy.analysis.effects import memory_bytes, nesting_depth
from kernelpy.backends.webgpu.browser import LIMITS
from kernelpy.ir.nodes import Space
from tests.support import chromium
from tests.support.launches import on_each_specialisation

_BATCH = 200
_NOT_PORTABLE = re.compile(r"\b[iuf]64\b|\dl[iuf]\b")
_COMPILE = """
globalThis.device ??= await (await navigator.gpu.requestAdapter()).requestDevice();
device.pushErrorScope("validation");
const results = await Promise.all(sources.map((code) => device.createShaderModule({ code }).getCompilationInfo()));
await device.popErrorScope();
return results.map(({ messages }) => messages.some(({ type }) => type === "error")
  ? messages.map(({ lineNum, message }) => `line ${lineNum}: ${message}`).join("\\n") : null);
"""
_sources = {}  # each with the first test that made it
_refusals = []


def pytest_addoption(parser):
    group = parser.getgroup("kernelpy")
    group.addoption("--tint", action="store_true", help="compile in Chromium every kernel launched on reference")
    group.addoption("--require-chromium", action="store_true", help="fail if there is no Chromium")


def pytest_configure(config):
    if (config.option.tint or config.option.require_chromium) and not chromium.PROGRAM:
        raise pytest.UsageError("Chromium is required, but is not installed")
    if config.option.tint:
        on_each_specialisation(config, _collect)


def _collect(kernel, specialisation):
    body = specialisation.translation.optimised.body
    is_too_large = any(memory_bytes(body, x) > LIMITS[f"{x.value}_bytes"] for x in (Space.SHARED, Space.LOCAL))
    if is_too_large or nesting_depth(body) > LIMITS["nesting"]:
        return
    if not _NOT_PORTABLE.search(source := specialisation.source("wgsl")):
        _sources.setdefault(source, os.environ.get("PYTEST_CURRENT_TEST"))


def complaints(browser, sources):
    """Tint's errors for each source, or None."""
    batches = (sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH))
    return [complaint for batch in batches for complaint in browser.run(_COMPILE, sources=batch)]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _sources.update(getattr(node, "workeroutput", {}).get("tint", {}))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["tint"] = _sources
    elif _sources:
        with contextlib.closing(chromium.Chromium()) as browser:
            found = complaints(browser, list(_sources))
        _refusals.extend(
            (*item, complaint) for item, complaint in zip(_sources.items(), found, strict=True) if complaint
        )
        if _refusals:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.option.tint:
        terminalreporter.section("Tint")
        for source, test, complaint in _refusals:
            terminalreporter.line(f"Tint refuses this, from {test}:\n{source}\n{complaint}\n", red=True)
        terminalreporter.line(f"compiled {len(_sources) - len(_refusals)} kernels, and refused {len(_refusals)}")
