"""Makes a kernel's shortcut hot, and tells whether machine code made a launch."""

import sys

import kernelpy as kp
from kernelpy.runtime import tiers


def tier(kernel):
    return kernel._bind.__globals__["tier"]


def heat(kernel, grid, *arguments, **options):
    for _ in range(tiers.HOT_LAUNCHES + 2):
        kernel[grid](*arguments, **options)
    assert is_native(kernel, grid, *arguments, **options)
    return kernel


def is_native(kernel, grid, *arguments, **options):
    """Launches, and says whether no Python tested the arguments."""
    device = next((x.device for x in arguments if isinstance(x, kp.Array)), kp.device("cpu"))
    before, launches = tier(kernel), device.launches
    countdown = before.countdown
    kernel[grid](*arguments, **options)
    assert device.launches == launches + 1
    return tier(kernel) is before and before.compiled is not None and before.countdown == countdown


def python_calls(launch):
    """The names of the Python functions that run within this one."""
    names, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        launch()
    finally:
        sys.setprofile(previous)
    return names[1:]
