"""The campaign command: its report, and how it deals with workers that fail."""

import itertools
import re

import pytest

from kernelpy.testing.programs import Mismatch
from kernelpy.testing.programs.__main__ import main
from kernelpy.testing.programs.campaign import Campaign, Findings
from kernelpy.testing.programs.series import Family, generate
from tests.fuzzing import faulty_workers


def run(campaign, numbers):
    findings = Findings({device: set() for device in campaign.devices})
    assert list(filter(None, campaign.run(numbers, findings))) == findings.failures
    return findings


@pytest.mark.slow
def test_the_command_counts_what_ran_and_leaves_the_cache_alone(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELPY_CACHE_DIR", str(tmp_path))
    assert main(["--devices", "reference,cpu", "--programs", "3", "--jobs", "2"]) == 0
    assert len(list(tmp_path.rglob("*"))) < 3  # opening the device compiles its thread pool
    heading, reference, cpu = capsys.readouterr().out.splitlines()
    assert "3 programs" in heading and heading.endswith("0 failed")
    assert reference.endswith("3 distinct programs ran and agreed with CPython")
    assert cpu.endswith("3 distinct programs ran and agreed with reference")


def test_a_replay_shows_its_program(capsys):
    assert main(["--devices", "reference", "--seed", "5", "--replay", "7"]) == 0
    assert generate(5, 7).program().source.strip() in capsys.readouterr().err


def test_the_command_can_try_array_programs_alone(capsys):
    assert main(["--devices", "reference", "--arrays", "--replay", "5"]) == 0
    assert generate(0, 5, family=Family.ARRAYS).program().source.strip() in capsys.readouterr().err


def test_a_campaign_that_compared_nothing_fails(capsys):
    assert main(["--devices", "reference", "--time-limit", "0"]) == 1
    assert ": 0 distinct programs" in capsys.readouterr().out


def test_a_campaign_outlives_a_crash():
    findings = run(Campaign(0, ["reference"], serve=faulty_workers.crash_on_program_1), range(3))
    (failure,) = findings.failures
    assert (failure.number, failure.reason) == (1, "The process ended with exit code 9.")
    assert len(findings.compared["reference"]) == 2


def test_a_campaign_gives_up_on_a_hung_worker():
    findings = run(Campaign(0, ["reference"], patience=0.1, serve=faulty_workers.hang), range(2))
    assert [failure.number for failure in findings.failures] == [0, 1]
    assert "no answer" in findings.failures[0].reason


def test_a_failure_shrinks_to_a_script_that_reproduces_it(monkeypatch):
    number = next(n for n in itertools.count() if re.search(r"\n    out.* \^= v", generate(0, n).program().source))
    (failure,) = run(Campaign(0, ["reference"], serve=faulty_workers.misread_xor), [number]).failures
    assert len(failure.program.source) < len(generate(0, number).program().source) / 3
    exec(failure.reproduction(), {})
    faulty_workers.plant_misread_xor(monkeypatch)
    with pytest.raises(Mismatch, match=r"on reference, but .* on CPython"):
        exec(failure.reproduction(), {})
