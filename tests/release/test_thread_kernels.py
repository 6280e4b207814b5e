"""The benchmarks' suite of users' thread kernels, at its small sizes."""

import numpy as np
import pytest

from benchmarks import machine
from benchmarks.__main__ import summary
from benchmarks.data import check
from benchmarks.results import Result
from benchmarks.rows import ROWS
from benchmarks.suites import THREADS
from benchmarks.thread_kernels import CASES
from benchmarks.timing import Times


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_agrees_with_the_interpreter(name):
    case = CASES[name](is_small=True)
    on_cpu, expected = case.ours("cpu"), case.ours("reference")().numpy()
    assert not np.array_equal(expected, case.out)
    # The tolerance of a sum of random paths is for another generator, and these two have the same one.
    tolerance = 1e-6 if case.is_summed else case.tolerance
    for _ in range(2):  # a row runs it many times
        check(on_cpu().numpy(), expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_numba_does_the_same_work(name):
    pytest.importorskip("numba")
    case = CASES[name](is_small=True)
    check(case.ours("cpu")().numpy(), case.peer()(), case.tolerance)


def test_a_device_array_keeps_fortran_order():
    case = CASES["stencil-fortran"](is_small=True)
    assert case.out.flags.fnc
    assert case.ours("cpu")().strides == case.out.strides


@pytest.mark.parametrize(("cores", "ending"), [(15, "1.5x speed yes"), (16, "2x speed NO")])
def test_the_mean_is_of_the_suite_alone(monkeypatch, cores, ending):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    speeds = {row.name: 1.6 for row in THREADS.rows} | {"dtw": 0.8, "pairwise": 3.2}
    results = [Result(row, "", Times(1, speeds.get(row.name, 0.1))) for row in ROWS]
    mean, worst = (" ".join(line.split()) for line in summary(THREADS, results))
    assert mean.endswith(f"1.60x >= {ending}")
    assert worst.endswith("dtw 0.80x >= 0.85x speed NO")


def test_there_is_no_mean_of_a_part_of_the_suite():
    [line] = summary(THREADS, [Result(row, "", Times(1, 9)) for row in THREADS.rows[1:]])
    assert line.endswith("not known: 20 of 21 rows ran")
