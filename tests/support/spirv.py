"""Every SPIR-V module that a test emits goes through `spirv-val`, where that is installed."""

import shutil
import subprocess

import pytest

from kernelpy.backends.vulkan import emitter

VALIDATOR = shutil.which("spirv-val")
MISSING = "spirv-val is missing (on Debian: apt install spirv-tools)"
_counts = []  # of the modules emitted, in this process and in workers


def complaint(binary):
    result = subprocess.run([VALIDATOR, "--target-env", "vulkan1.1", "-"], input=binary, capture_output=True)
    return (result.stdout + result.stderr).decode() if result.returncode else None


def pytest_configure(config):
    emit, suits_wgpu = emitter.emit, emitter.suits_wgpu

    def emit_and_validate(shader):
        module = emit(shader)
        if VALIDATOR and (text := complaint(module.code)) is not None:
            pytest.fail(f"spirv-val refuses kernel {shader.program.name}:\n{text}", pytrace=False)
        _counts.append(1)
        return module

    def validate_even_if_unsuitable(shader):
        if not (suits := suits_wgpu(shader)):
            emit_and_validate(shader)
        return suits

    patch = pytest.MonkeyPatch()
    patch.setattr(emitter, "emit", emit_and_validate)
    patch.setattr(emitter, "suits_wgpu", validate_even_if_unsuitable)
    config.add_cleanup(patch.undo)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["spirv"] = sum(_counts)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _counts.append(getattr(node, "workeroutput", {}).get("spirv", 0))


def pytest_terminal_summary(terminalreporter):
    if count := sum(_counts):
        terminalreporter.section("SPIR-V")
        outcome = "passed spirv-val" if VALIDATOR else f"were not validated: {MISSING}"
        terminalreporter.line(f"{count} modules {outcome}", yellow=not VALIDATOR)
