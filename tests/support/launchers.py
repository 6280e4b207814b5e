"""Launches a kernel until it has a native launcher, and tells whether that made a launch."""

import sys
import threading

from kernelpy.runtime.devices import _opened
from kernelpy.runtime.launch import dispatch


def launchers(kernel):
    return [launcher for some in kernel._dispatcher._launchers.values() for launcher in some.values()]


def wait_for_compilation():
    for thread in threading.enumerate():
        if thread.name == "kernelpy launcher":
            thread.join()


def warm_up(kernel, grid, *arguments, **options):
    for _ in range(dispatch.COMPILE_AFTER + 1):
        kernel[grid](*arguments, **options)
    wait_for_compilation()
    assert is_native(kernel, grid, *arguments, **options)
    return kernel


def is_native(kernel, grid, *arguments, **options):
    """Launches, and says whether neither a Python launcher nor the general path did it."""
    devices = list(_opened.values())
    in_python, launches = [each.python_launches for each in launchers(kernel)], sum(d.launches for d in devices)
    calls = python_calls(lambda: kernel[grid](*arguments, **options))
    assert sum(device.launches for device in devices) == launches + 1
    return "_launch_general" not in calls and [each.python_launches for each in launchers(kernel)] == in_python


def python_calls(launch):
    """The names of the Python functions that run within this one."""
    names, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        launch()
    finally:
        sys.setprofile(previous)
    return names[1:]
