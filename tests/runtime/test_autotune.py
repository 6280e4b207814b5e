"""`@kp.autotune`. Where the winner matters, the tests supply the times."""

import types

import numpy as np
import pytest

import kernelpy as kp
from tests.support.values import assert_same, counting

FACTOR = 2


@kp.kernel
def scale(x, per_thread: kp.Const, out, skips: kp.Const = False):
    for k in kp.unroll(range(per_thread - skips)):
        i = kp.global_id() * per_thread + k
        if i < len(x):
            out[i] = FACTOR * x[i]


def threads_for(n):
    return lambda candidate: -(-n // candidate.per_thread)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELPY_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def timed(monkeypatch):
    """Lists what was timed, and makes each candidate faster than those before it."""
    launches = []

    def benchmark(launch, device, **options):
        launches.append(launch)
        return types.SimpleNamespace(median=1 / len(launches))

    monkeypatch.setattr("kernelpy.runtime.tuning.search.benchmark", benchmark)
    return launches


def test_the_fastest_wins_and_one_that_is_refused_is_passed_over_aloud(device, timed, capsys):
    tuned = kp.autotune(workgroup=[8, 1 << 20], per_thread=[1, 4])(scale)
    x, out = counting(50), np.zeros(100, np.int32)
    tuned[threads_for(50)](x[::-1], out=out[::2], device=device)
    assert_same(out, np.stack([2 * x[::-1], 0 * x], axis=1).ravel())
    assert tuned.choice == {"workgroup": 8, "per_thread": 4}
    shown = capsys.readouterr()
    assert not shown.out
    assert f"tuning scale on {device}" in shown.err
    assert "[2/4] workgroup=8, per_thread=4: 500.00 ms" in shown.err
    assert "[3/4] workgroup=1048576, per_thread=1: passed over: the workgroup size" in shown.err


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_candidate_that_skips_work_loses_though_the_output_was_right_already(device, timed, capsys, dtype):
    tuned = kp.autotune(per_thread=[4], skips=[False, True], expected=lambda x, out: np.copyto(out, 2 * x))(scale)
    x, out = (kp.asarray(factor * counting(40, dtype=dtype), device=device) for factor in (1, 2))
    tuned[10](x, out)
    assert tuned.choice["skips"] is False
    assert "passed over: its result is wrong: out[3] is" in capsys.readouterr().err


@pytest.mark.parametrize("skips", [[True, False], [False, True]])
def test_candidates_that_disagree_are_an_error_that_names_both(device, timed, skips):
    tuned = kp.autotune(workgroup=[1 << 20, 2], per_thread=[4], skips=skips)(scale)
    out, (first, second) = np.zeros(40, np.int32), (rf"\(workgroup=2, per_thread=4, skips={each}\)" for each in skips)
    for _ in range(2):  # no choice is remembered
        with pytest.raises(ValueError, match=rf"disagree.*{second}, out\[3\] is .* {first}.*expected=.*tolerance="):
            tuned[10](counting(40), out, device=device)
    assert not out.any()


def test_expected_overrules_the_first_candidate(device, timed):
    def expected(x, out):
        out[:] = 2 * x

    tuned, out = kp.autotune(per_thread=[4], skips=[True, False], expected=expected)(scale), np.zeros(40, np.int32)
    tuned[10](counting(40), out, device=device)
    assert_same(out, 2 * counting(40))


def test_sums_in_another_order_agree_unless_the_tolerance_is_zero(device, timed):
    @kp.kernel
    def row_sums(x, out, backwards: kp.Const):
        i, total = kp.global_id(), 0.0
        for j in range(x.shape[1]):
            total += x[i, x.shape[1] - 1 - j if backwards else j]
        out[i] = total

    x = np.random.default_rng(0).standard_normal((32, 50), np.float32)
    x[0] -= x[0].mean()  # this sum is all rounding error
    tuned = kp.autotune(backwards=[False, True])(row_sums)
    tuned[32](x, np.zeros(32, np.float32), device=device)
    assert tuned.choice == {"backwards": True}
    with pytest.raises(ValueError, match="disagree"):
        kp.autotune(backwards=[False, True], tolerance=0)(row_sums)[32](x, np.zeros(32, np.float32), device=device)


def test_one_huge_element_does_not_excuse_the_others(device, timed):
    @kp.autotune(step=[1, 8])
    @kp.kernel
    def masked_sums(x, out, step: kp.Const):
        i, total = kp.global_id(), 0.0
        for j in range(0, x.shape[1], step):
            total += x[i, j]
        out[i] = total if i > 0 else -1e30

    with pytest.raises(ValueError, match=r"out\[1\] is 1.0, not 8.0"):
        masked_sums[16](np.ones((16, 8), np.float32), np.zeros(16, np.float32), device=device)


def test_arguments_that_change_in_place_change_once(device, capsys, monkeypatch):
    monkeypatch.setattr("kernelpy.runtime.tuning.search._SECONDS_PER_CANDIDATE", 0)

    @kp.autotune(workgroup=[2, 4])
    @kp.kernel
    def double_and_log(x, out, count, log):
        out[kp.global_id()] = 2 * x[kp.global_id()]
        log[kp.atomic_add(count, 0, 1)] = 1  # out of range if it is run again on its own results

    x, count, log = (kp.asarray(data, device=device) for data in (counting(9), [0], [0] * 8))
    double_and_log[8](x[1:], x[1:], count, log)
    assert_same(x, 2 * counting(9))
    assert_same(count, [8])
    assert "passed over" not in capsys.readouterr().err


def test_a_bad_index_passes_a_candidate_over_and_is_raised_if_all_have_one(device, timed):
    @kp.autotune(workgroup=[2, 4])
    @kp.kernel
    def fill(out):
        out[kp.global_id()] = 1

    fill[6](kp.empty(6, kp.i32, device))
    assert fill.choice == {"workgroup": 2}
    with pytest.raises(IndexError, match="in kernel fill"):
        fill[3](kp.empty(3, kp.i32, device))


def test_a_choice_is_remembered_by_size_class_until_the_kernel_changes(device, timed, monkeypatch):
    def tunes(tuned, n, where=device):
        before, out = len(timed), np.zeros(n, np.int32)
        tuned[threads_for(n)](counting(n), out, device=where)
        assert_same(out, FACTOR * counting(n))
        assert tuned.choice == {"per_thread": 2}
        return len(timed) > before

    first, second = (kp.autotune(per_thread=[1, 2])(kp.kernel(scale.python_function)) for _ in range(2))
    assert [tunes(first, n) for n in (20, 32, 33)] == [True, False, True]
    assert not tunes(second, 17)  # from the disk
    assert tunes(second, 17, "reference" if device == "cpu" else "cpu")
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert tunes(first, 20)


def test_a_capture_takes_a_known_choice_and_refuses_to_tune(device, timed):
    tuned = kp.autotune(per_thread=[1, 2])(scale)
    x, out = kp.asarray(counting(8), device=device), kp.zeros(8, kp.i32, device)
    with pytest.raises(kp.CaptureError, match="call it once before"), kp.capture(device):
        tuned[threads_for(8)](x, out)
    with kp.profile(quiet=True) as profile:
        tuned[threads_for(8)](x, kp.empty(8, kp.i32, device))
    assert [event.name for event in profile.events] == ["scale"]
    with kp.capture(device) as graph:
        tuned[threads_for(8)](x, out)
    graph.replay()
    assert_same(out, 2 * counting(8))


@pytest.mark.parametrize(
    ("mistake", "error", "reason"),
    [
        (lambda: kp.autotune(scale), TypeError, "say what to tune"),
        (lambda: kp.autotune(per_thread=4), TypeError, "a list of the values"),
        (lambda: kp.autotune(per_thread=[]), ValueError, "no candidates"),
        (lambda: kp.autotune([{"per_thread": 1}, {"skips": True}]), ValueError, "the same names"),
        (lambda: kp.autotune(per_thread=[1], tolerance=-1), ValueError, "tolerance must be"),
        (lambda: kp.autotune(per_thread=[1], tolerance=np.nan), ValueError, "tolerance must be"),
        (lambda: kp.autotune(per_thread=[1], expected=counting(2)), TypeError, "must be a function"),
        (
            lambda: kp.autotune(per_thread=[1], expected=lambda x, *_: 2 * x)(scale)[2](counting(2), counting(2)),
            TypeError,
            "returned a new array",
        ),
        (lambda: kp.autotune(x=[1])(scale), TypeError, "x cannot be tuned"),
        (lambda: kp.autotune(per_thread=[1])(scale.python_function), TypeError, "above @kp.kernel"),
        (lambda: kp.autotune(per_thread=[1])(scale)[1](0, 0, per_thread=1), TypeError, "per_thread"),
        (lambda: kp.autotune(workgroup=[1])(scale)[1](0, 1, 0, workgroup=2), TypeError, "is tuned"),
    ],
)
def test_mistakes(mistake, error, reason):
    with pytest.raises(error, match=reason):
        mistake()
