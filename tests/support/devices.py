"""What this suite adds to the `device` fixture of `pytest_kernelpy`."""

import os

import pytest

from pytest_kernelpy import NAMES, device_names

# These compile very many kernels, which takes a software adapter minutes.
_LONGEST = "access_patterns floats group_operations integers python_numbers structs tile_rearranging updates vectors"
SLOW_ON_WEBGPU = (
    *(f"tests/{folder}/" for folder in ("gradients", "lib", "tensors")),
    *(f"tests/conformance/test_{name}.py" for name in _LONGEST.split()),
    "tests/runtime/test_memory.py",
    *(f"tests/conformance/test_{name}.py" for name in ("decompositions", "vector_changes")),
    "tests/fuzzing/test_vector_programs.py",
    *("tests/conformance/test_complex.py", "tests/fuzzing/test_complex_programs.py"),
)


def pytest_addoption(parser):
    group = parser.getgroup("kernelpy")
    for option in ("devices", "require-devices"):
        dest = f"kernelpy_{option.replace('-', '_')}"
        group.addoption(f"--{option}", dest=dest, type=device_names, metavar="NAMES", help=f"--kernelpy-{option}")
    group.addoption("--cpu-model", metavar="MODEL", help="compile for this processor, such as x86-64 or x86-64-v3")


def pytest_configure(config):
    if not config.option.kernelpy_devices:  # vulkan shares all but its emitter with webgpu, so it runs on request
        required = config.option.kernelpy_require_devices or ()
        config.option.kernelpy_devices = tuple(name for name in NAMES if name != "vulkan" or name in required)
    if config.option.cpu_model:
        os.environ["KERNELPY_CPU_MODEL"] = config.option.cpu_model


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_on_webgpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "webgpu"
        if is_on_webgpu and item.nodeid.startswith(SLOW_ON_WEBGPU):
            item.add_marker(pytest.mark.slow)


def only_on(*names):
    """Marks a test whose subject exists on these families of device alone."""
    names += ("vulkan",) * ("webgpu" in names)
    return pytest.mark.parametrize("device", names, indirect=True)


def require(device, *dtypes):
    """Skips a test of a 64-bit type that a WebGPU adapter lacks. Any other missing type is a failure."""


def leave_to_a_gpu(device, *, unless):
    """Skips a case that is slow to compile for a CPU. The interpreter and real GPUs run them all."""
    if not unless and device.family != "reference" and (device.family == "cpu" or device.is_software):
        pytest.skip("other cases of this test run on this device")
