"""A pytest plugin: the `device` fixture, the options that choose devices, and the summary of which ones ran.

Every pytest run loads this wherever kernelpy is installed. It lies outside the package so that a run which does
not use it imports neither kernelpy nor NumPy, and it gives way to anything else that is called `device`.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kernelpy import Device

NAMES = ("reference", "cpu", "cuda", "webgpu", "vulkan")


def device_names(text: str) -> tuple[str, ...]:
    names = tuple(text.split(","))
    if not set(names) <= set(NAMES):
        raise argparse.ArgumentTypeError(f"the devices are {','.join(NAMES)}")
    return names


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add = functools.partial(parser.getgroup("kernelpy").addoption, type=device_names, metavar="NAMES")
    add("--kernelpy-devices", help="run tests that take the `device` fixture on these devices only")
    add("--kernelpy-require-devices", help="fail if any of these devices is missing")
    # A later definition overrides ours, and ours would override an earlier one.
    if not any(map(_defines_device, pluginmanager.get_plugins())):
        pluginmanager.register(DeviceFixture(), "kernelpy-device")


def pytest_sessionstart(session: pytest.Session) -> None:
    if not hasattr(session.config, "workerinput"):
        for name in _required(session.config):
            if name not in _wanted(session.config):
                raise pytest.UsageError(f"--kernelpy-devices leaves out {name}, which is required")
            if isinstance(error := _open(name), Exception):
                raise pytest.UsageError(f"the required device {name} is missing: {error}")


class DeviceFixture:
    def __init__(self) -> None:
        self._outcomes: dict[str, str] = {}  # a line of the summary for each device that a test asked for

    @pytest.fixture
    def device(self, request: pytest.FixtureRequest) -> Iterator[Device]:
        """Each kernelpy device in turn. A missing one skips the test."""
        name, opened = request.param, _open(request.param)
        if isinstance(opened, Exception):
            self._outcomes[name] = f"SKIPPED: {opened}"
            if name in _required(request.config):
                pytest.fail(f"the required device {name} is missing: {opened}")
            pytest.skip(str(opened))
        self._outcomes[name] = f"ran on {opened.info['adapter']}{' (software)' * opened.is_software}"
        yield opened
        with suppress(IndexError, AssertionError, ValueError):  # a failed test must not leave its error for the next
            opened.synchronize()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, object, None]:
        """Parametrises after all other hooks, since `params=` on the fixture would clash with one that sets it."""
        yield
        is_ours = "device" in metafunc.fixturenames and _reaches_ours(metafunc._arg2fixturedefs)
        if is_ours and not any("device" in call.indices for call in metafunc._calls):
            metafunc.parametrize("device", NAMES, indirect=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if unwanted := list(filter(_is_left_out, items)):
            config.hook.pytest_deselected(items=unwanted)
            items[:] = itertools.filterfalse(_is_left_out, items)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["kernelpy_devices"] = self._outcomes

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Collects the outcomes of an xdist worker."""
        for name, outcome in getattr(node, "workeroutput", {}).get("kernelpy_devices", {}).items():
            if not self._outcomes.get(name, "").startswith("SKIPPED"):
                self._outcomes[name] = outcome

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
        if self._outcomes:
            terminalreporter.section("devices")
            for name in dict.fromkeys([*NAMES, *self._outcomes]):
                unused = "no test used it" if name in _wanted(config) else "left out by --kernelpy-devices"
                outcome = self._outcomes.get(name, unused)
                terminalreporter.line(f"{name:<10} {outcome}", yellow=not outcome.startswith("ran"))


@functools.cache
def _open(name: str) -> Device | Exception:
    import kernelpy

    try:
        return kernelpy.device(name)
    except kernelpy.DeviceError as error:
        return error


def _wanted(config: pytest.Config) -> Sequence[str]:
    return config.option.kernelpy_devices or NAMES


def _required(config: pytest.Config) -> Sequence[str]:
    return config.option.kernelpy_require_devices or ()


def _is_left_out(item: pytest.Item) -> bool:
    if not item.config.option.kernelpy_devices or not isinstance(item, pytest.Function):
        return False
    if not hasattr(item, "callspec") or not _reaches_ours(item._fixtureinfo.name2fixturedefs):
        return False
    return item.callspec.params.get("device") in set(NAMES) - set(_wanted(item.config))


def _defines_device(plugin: object) -> bool:
    members = vars(plugin if isinstance(plugin, ModuleType) else type(plugin)).items()
    fixture = type(vars(DeviceFixture)["device"])
    # Before pytest 8.4, a fixture was a plain function with a marker.
    marked = [(name, getattr(it, "_pytestfixturefunction", it)) for name, it in members if type(it) is fixture]
    return any((getattr(marker, "name", None) or name) == "device" for name, marker in marked)


def _reaches_ours(fixtures: Mapping[str, Sequence[pytest.FixtureDef[Any]]]) -> bool:
    """Whether a test gets our `device`, directly or through fixtures of that name that build on it."""
    ends = [fixture for fixture in fixtures.get("device", ()) if "device" not in fixture.argnames]
    return bool(ends) and getattr(ends[-1].func, "__module__", None) == __name__
