"""The `device` fixture, the options that choose devices, and the summary of which ones ran."""

import argparse
import functools
import os
from contextlib import suppress

import pytest

import kernelpy as kp

NAMES = ("reference", "cpu", "cuda", "webgpu")

_outcomes = {}  # a line of the summary for each device that was asked for


def _names(text):
    names = tuple(text.split(","))
    if not set(names) <= set(NAMES):
        raise argparse.ArgumentTypeError(f"the devices are {','.join(NAMES)}")
    return names


def pytest_addoption(parser):
    group = parser.getgroup("kernelpy")
    group.addoption("--devices", type=_names, default=NAMES, metavar="NAMES", help="run on these devices only")
    group.addoption(
        "--require-devices", type=_names, default=(), metavar="NAMES", help="fail if any of these devices is missing"
    )
    group.addoption("--cpu-model", metavar="MODEL", help="compile for this processor, such as x86-64 or x86-64-v3")


def pytest_configure(config):
    if left_out := set(config.option.require_devices) - set(config.option.devices):
        raise pytest.UsageError(f"--devices leaves out {', '.join(sorted(left_out))}, which is required")
    if config.option.cpu_model:
        os.environ["KERNELPY_CPU_MODEL"] = config.option.cpu_model


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        for name in session.config.option.require_devices:
            if isinstance(error := _open(name), kp.DeviceError):
                raise pytest.UsageError(f"the required device {name} is missing: {error}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        name = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        return name not in NAMES or name in config.option.devices

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@functools.cache
def _open(name):
    try:
        return kp.device(name)
    except kp.DeviceError as error:
        return error


@pytest.fixture(params=NAMES)
def device(request):
    """Each device in turn. `only_on` narrows them for one test."""
    name, opened = request.param, _open(request.param)
    if isinstance(opened, kp.DeviceError):
        _outcomes[name] = f"SKIPPED: {opened}"
        if name in request.config.option.require_devices:
            pytest.fail(f"the required device {name} is missing: {opened}")
        pytest.skip(str(opened))
    _outcomes[name] = f"ran on {opened.info['adapter']}{' (software)' * opened.is_software}"
    yield opened
    with suppress(IndexError, AssertionError, ValueError):  # a failed test must not leave its error for the next
        opened.synchronize()


def only_on(*names):
    """Marks a test whose subject exists on these devices alone."""
    return pytest.mark.parametrize("device", names, indirect=True)


def require(device, *dtypes):
    """Skips a test of a 64-bit type that a WebGPU adapter lacks. Any other missing type is a failure."""
    for dtype in dtypes:
        if not device.supports(dtype):
            assert device == "webgpu" and dtype.itemsize == 8
            pytest.skip(f"the adapter lacks {dtype}")


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["devices"] = _outcomes


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for name, outcome in getattr(node, "workeroutput", {}).get("devices", {}).items():
        if not _outcomes.get(name, "").startswith("SKIPPED"):
            _outcomes[name] = outcome


def pytest_terminal_summary(terminalreporter, config):
    if _outcomes:
        terminalreporter.section("devices")
        for name in NAMES:
            unused = "no test used it" if name in config.option.devices else "left out by --devices"
            outcome = _outcomes.get(name, unused)
            terminalreporter.line(f"{name:<10} {outcome}", yellow=not outcome.startswith("ran"))
