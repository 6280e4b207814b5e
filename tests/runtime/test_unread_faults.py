"""What a GPU reported, and no one waited for, is printed at exit."""

import os
import textwrap

import pytest

from tests.support.devices import only_on
from tests.support.running import start_python

LAUNCH = """
import os, sys
import kernelpy as kp

@kp.kernel
def overrun(x):
    if kp.global_id() == 0:
        print("hello")
    x[kp.global_id()] = 1

x = kp.zeros(4, device=sys.argv[1])
overrun[5](x)
"""


def ending(device, then):
    with start_python("-c", LAUNCH + textwrap.dedent(then), device) as process:
        return process.communicate(timeout=300)


@only_on("cuda", "webgpu")
def test_a_failed_check_is_printed_as_an_unraisable_exception(device):
    out, errors = ending(device, "")
    assert out == "hello\n"
    assert "Exception ignored" in errors
    assert "IndexError: in kernel overrun: index 4 is out of range" in errors


@only_on("cuda", "webgpu")
def test_one_that_was_raised_is_not_printed_again(device):
    then = """
        try:
            x.numpy()
        except IndexError:
            overrun[4](x)
    """
    out, errors = ending(device, then)
    assert out == "hello\n" * 2
    assert "Error" not in errors


@pytest.mark.slow
@only_on("cuda", "webgpu")
def test_exit_does_not_wait_for_the_device_after_ctrl_c(device):
    out, errors = ending(device, "raise KeyboardInterrupt")
    assert (out, errors.split()[-1]) == ("", "KeyboardInterrupt")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@only_on("webgpu")
def test_a_forked_child_leaves_the_report_to_its_parent(device):
    then = """
        import atexit
        if os.fork() == 0:
            atexit._run_exitfuncs()
            os._exit(0)
        os.wait()
    """
    assert ending(device, then)[1].count("Exception ignored") == 1
