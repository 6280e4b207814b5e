"""Keeps the run out of the user's cache, and loads the plugins, whether or not kernelpy is installed."""

import gc
import math
import os
import shutil
import tempfile

import pytest

from kernelpy.backends import workers

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "pytester",
    "pytest_kernelpy",
    "tests.support.devices",
    "tests.support.nvrtc",
    "tests.support.pytorch",
    "tests.support.spirv",
    "tests.support.tint",
]


def pytest_configure(config):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of a GPU's memory
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variable
        cache = os.environ["KERNELPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernelpy-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_finish():
    workers.START_SECONDS = math.inf  # the suite's steps are too small to repay the start of a worker
    # Compiling makes many small objects, and each full collection would walk all of PyTorch and JAX.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_earlier_files_left():
    """Or each `gc.collect()` would walk every kernel that they compiled, which takes seconds."""
    gc.collect()
    gc.freeze()
