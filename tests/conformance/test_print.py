"""`print` reaches `sys.stdout` by the time that a launch's results are read."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, INTEGERS, for_dtypes, ints


@for_dtypes(*DTYPES)
def test_a_number_prints_as_its_numpy_scalar_does(device, dtype, capsys):
    @kp.kernel
    def show(x):
        for value in x:
            print(value)

    require(device, dtype)
    x = np.array([dtype.min, dtype.max] if dtype in INTEGERS else [0, 0.1, -np.inf, np.nan], dtype)
    show[1](x, device=device)
    assert capsys.readouterr().out == "".join(f"{value!s}\n" for value in x)


def test_text_formats_and_separators(device, capsys):
    def report(n, x):
        print("plain", n, (n, "a"), None, sep="|", end="!\n")
        print(f'{n:04d} {x:.2f} {{}} 100% %s θ \\ "{n > 1}"')
        print()

    kp.kernel(report)[1](7, 0.5, device=device)
    device.synchronize()
    printed = capsys.readouterr().out
    report(7, 0.5)
    assert printed == capsys.readouterr().out


@pytest.mark.parametrize("workgroup", [None, 10])
def test_each_thread_prints_its_own_lines_in_order(device, workgroup, capsys):
    @kp.kernel
    def chatter(x):
        i = kp.global_id()
        for k in range(i % 3):
            print(i, k)

    chatter[70](ints(0), workgroup=workgroup, device=device)
    lines = [tuple(map(int, line.split())) for line in capsys.readouterr().out.splitlines()]
    assert sorted(lines, key=lambda line: line[0]) == [(i, k) for i in range(70) for k in range(i % 3)]


def test_launches_on_device_arrays_print_once_and_in_order(device, capsys):
    @kp.kernel
    def step(x):
        x[0] += 1
        print("step", x[0])

    x = kp.zeros(1, kp.i32, device)
    for _ in range(3):
        step[1](x)
    x.numpy()
    assert capsys.readouterr().out == "step 1\nstep 2\nstep 3\n"
    device.synchronize()
    assert capsys.readouterr().out == ""


def test_what_was_printed_before_an_error_is_kept(device, capsys):
    @kp.kernel
    def trip(x):
        print("before")
        x[3] = 0

    with pytest.raises(IndexError):
        trip[1](ints(0), device=device)
    assert capsys.readouterr().out == "before\n"
