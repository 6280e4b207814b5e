"""The `device` fixture in a user's project, which may have its own ideas about that name."""

import importlib.metadata
import os

import pytest

# The machine has reference and cpu, and no GPU.
WITHOUT_GPUS = """
import kernelpy as kp

def open_device(name, real=kp.device):
    if name in ("cuda", "webgpu", "vulkan"):
        raise kp.DeviceError(f"{name} needs a driver")
    return real(name)

kp.device = open_device
"""
ON_EACH = """
import kernelpy as kp

def test_each(device):
    assert isinstance(device, kp.Device)
"""
OWN_FIXTURE = """
import pytest

@pytest.fixture(name="device", params=["cuda", "tpu"])
def their_device(request):
    return request.param
"""
OWN_HOOK = """
def pytest_addoption(parser):
    parser.addoption("--devices", default="cuda,tpu")
    parser.addoption("--require-devices")

def pytest_generate_tests(metafunc):
    metafunc.parametrize("device", metafunc.config.option.devices.split(","))
"""
TAKES_THEIRS = """
def test_theirs(device):
    assert type(device) is str
"""


@pytest.fixture
def run(pytester, monkeypatch, pytestconfig):
    """Runs pytest in a new process, with no plugins but ours and those that are named before it."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda *options: pytester.runpytest_subprocess(*options, "-p", "pytest_kernelpy")


@pytest.fixture
def project(pytester):
    pytester.makeconftest(WITHOUT_GPUS)
    pytester.makepyfile(ON_EACH)


@pytest.mark.parametrize("options", [(), ("-p", "xdist.plugin", "-n1")], ids=["alone", "xdist"])
def test_it_runs_on_each_device_and_says_why_not(project, run, options):
    result = run(*options)
    result.assert_outcomes(passed=2, skipped=3)
    result.stdout.fnmatch_lines(
        ["reference  ran on *", "cpu        ran on *", "cuda       SKIPPED: cuda needs a driver"]
    )


def test_devices_can_be_left_out(project, run):
    result = run("--kernelpy-devices=reference,cuda", "--kernelpy-require-devices=reference")
    result.assert_outcomes(passed=1, skipped=1, deselected=3)
    result.stdout.fnmatch_lines(["cpu        left out by --kernelpy-devices"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kernelpy-require-devices=cuda"], "the required device cuda is missing: cuda needs a driver"),
        (["--kernelpy-devices=cpu", "--kernelpy-require-devices=cuda"], "leaves out cuda, which is required"),
        (["--kernelpy-devices=gpu"], "the devices are reference,cpu,cuda,webgpu"),
    ],
)
def test_options_that_cannot_be_met_stop_the_run(project, run, options, message):
    result = run(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_project_can_narrow_it_and_build_on_it(pytester, run):
    pytester.makeconftest(WITHOUT_GPUS)
    pytester.makepyfile("""
        import pytest

        @pytest.mark.parametrize("device", ["reference"], indirect=True)
        def test_narrowed(device):
            assert device.name == "reference"

        class TestWrapped:
            @pytest.fixture
            def device(self, device):
                return [device.name]

            def test_wrapped(self, device):
                assert device in (["reference"], ["cpu"])
    """)
    run().assert_outcomes(passed=3, skipped=3)


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"conftest": OWN_FIXTURE, "test_it": TAKES_THEIRS}, ()),
        ({"theirs": OWN_FIXTURE, "test_it": TAKES_THEIRS}, ("-p", "theirs")),
        ({"conftest": OWN_HOOK, "test_it": TAKES_THEIRS}, ()),
        ({"test_it": f"import pytest\n@pytest.mark.parametrize('device', ['cuda', 'tpu']){TAKES_THEIRS}"}, ()),
    ],
    ids=["fixture", "earlier plugin", "hook and options", "parameter"],
)
def test_a_project_keeps_its_own_device(pytester, run, files, options):
    pytester.makepyfile(**files)
    result = run(*options, "--kernelpy-devices=cpu")
    result.assert_outcomes(passed=2, deselected=0, warnings=0)
    result.stdout.no_fnmatch_line("*= devices =*")


def test_it_imports_nothing_until_it_is_used(pytester, run):
    pytester.makepyfile("""
        import sys

        def test_modules():
            assert "pytest_kernelpy" in sys.modules
            assert not {"kernelpy", "numpy", "hypothesis"} & set(sys.modules)
    """)
    run().assert_outcomes(passed=1)


def test_installing_kernelpy_is_enough(project, pytester):
    if not any("site-packages" in str(d.locate_file("")) for d in importlib.metadata.distributions(name="kernelpy")):
        pytest.skip("kernelpy is not installed")
    pytester.runpytest_subprocess().assert_outcomes(passed=2, skipped=3)
