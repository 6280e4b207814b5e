"""Ctrl-C at any moment leaves modes, locks and tensors as they should be."""

import signal
from pathlib import Path

import pytest

import tensor as T
from kernelpy.interop.traces import Program
from tests.support.running import output_of, start_python

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_interrupts_at_random_moments_of_training(count):
    assert output_of(start_python(Path(__file__).with_name("interrupted.py"), "cpu", count)) == "{}"


@pytest.mark.parametrize("name", ["SIGINT", "SIGALRM", "SIGTERM"])
def test_a_signal_during_a_replay_waits_for_its_results(name, monkeypatch):
    number, run, kept = getattr(signal, name), Program.run, []
    step = T.jit(lambda x: kept.append(x * 2))
    step(T.ones(1))
    monkeypatch.setattr(Program, "run", lambda *args: signal.raise_signal(number) or run(*args))
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(T.ones(1))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert [x.item() for x in kept] == [2, 2]
