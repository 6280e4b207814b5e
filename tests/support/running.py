"""Ways to run many expressions in one kernel, and plain Python to hold them against."""

import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np

import kernelpy as kp
from tests.support.values import assert_same


@kp.kernel
def _tabulate(function: kp.Const, count: kp.Const, a, b, c, out):
    i = kp.global_id()
    operands = (a[i], b[i], c[i])[:count]
    for row, value in enumerate(function(*operands)):
        out[row, i] = value


def tabulate(device, function, rows, dtype, *operands):
    """Row `r` holds item `r` of `function(a[i], ...)`, which takes one to three operands."""
    out = np.ones((rows, len(operands[0])), dtype)
    _tabulate[len(operands[0])](function, len(operands), *(operands * 3)[:3], out, device=device)
    return out


def assert_as_in_python(device, function, *operands, dtype=np.int32):
    """`function` gives the same tuple in a kernel as it does on Python's numbers."""
    expected = np.array([function(*row) for row in zip(*(x.tolist() for x in operands), strict=True)], dtype).T
    actual = tabulate(device, function, len(expected), dtype, *operands)
    for row, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"item {row}", operands)


def combinations(*choices):
    """An i32 array for each of `choices`, which together hold every combination."""
    return tuple(np.array(column, np.int32) for column in zip(*itertools.product(*choices), strict=True))


def search_path(folder):
    """A PYTHONPATH that starts with `folder`, and keeps what this process may need to find its packages."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def start_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def output_of(process, stdin=""):
    try:
        out, errors = process.communicate(stdin, timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()


def run_python(text, *arguments, **environment):
    """What `python -c text` prints."""
    return output_of(start_python("-c", textwrap.dedent(text), *arguments, **environment))
