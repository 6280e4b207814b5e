"""Runs a function of a thread's number and some arrays as a kernel and under NumPy, and compares what each leaves."""

import warnings

import numpy as np

import kernelpy as kp
from tests.support.values import assert_same


@kp.kernel
def each_thread(function: kp.Const, *arguments):
    function(kp.global_id(), *arguments)


def assert_as_in_numpy(device, function, threads, *arguments, rtol=0):
    ours, theirs = ([x.copy() if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    each_thread[threads](function, *ours, device=device)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for i in range(threads):
            function(i, *theirs)
    for position, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        if isinstance(actual, np.ndarray) and actual.dtype.names:
            np.testing.assert_array_equal(actual, expected, f"argument {position}")
        elif isinstance(actual, np.ndarray) and rtol:
            np.testing.assert_allclose(actual, expected, rtol, rtol, err_msg=f"argument {position}")
        elif isinstance(actual, np.ndarray):
            assert_same(actual, expected, f"argument {position}")
