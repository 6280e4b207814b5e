"""Runs the Python blocks of each page in order, as one script, in a new process and an empty folder."""

import importlib.util
import re
from contextlib import chdir

import pytest

import kernelpy as kp
from tests.release.pages import MANUAL, README, ROOT, python_blocks
from tests.support.running import output_of, search_path, start_python

pytestmark = pytest.mark.slow

# A block that imports one of these is left out where its package is absent, so no later block may build on it.
OPTIONAL = {
    "import jax": "jax",
    "import pygfx": "pygfx",
    "import torch": "torch",
    "from tensor import distributed": "mpi4py",
}
PAGES = [page for page in (README, *MANUAL) if python_blocks(page)]
DEVICE = re.compile(r'(?:device=|api=|capture\()"(\w+)"')

# Calls the tests that a page defines, and notices a kernel whose body the compiler never read.
EPILOGUE = """
import inspect, kernelpy

for name, value in list(globals().items()):
    if name.startswith("test_"):
        value(*["cpu"] * len(inspect.signature(value).parameters))
for name, value in list(globals().items()):
    if isinstance(value, kernelpy.Kernel):
        backward = vars(value).get("_backward")
        forms = value._specialisations or value._flat_kernels or (backward and backward._kernels)
        assert forms, f"the page never launches {name}"
"""


def absent_packages(block):
    return [name for line, name in OPTIONAL.items() if line in block and not importlib.util.find_spec(name)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_blocks_run(page, tmp_path):
    script, absent = "", []
    for lines_above, block in python_blocks(page).items():
        if missing := absent_packages(block):
            absent += missing
        else:
            script += "\n" * (lines_above - script.count("\n")) + block  # a traceback has the page's line numbers
    for name in DEVICE.findall(script):
        try:
            kp.device(name)
        except kp.DeviceError as error:
            pytest.skip(str(error))
    path = tmp_path / f"{page.stem}_page.py"
    path.write_text(script + EPILOGUE, "utf-8")
    with chdir(tmp_path):
        output_of(start_python(path, PYTHONPATH=search_path(ROOT)))
    if absent:
        pytest.skip(f"ran all but the blocks that need {', '.join(absent)}")
