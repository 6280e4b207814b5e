"""The excerpts in docs/architecture.md are what the compiler prints, and the files that it names exist."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import kernelpy as kp
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.kinds import EMITTERS, KINDS
from pytest_kernelpy import NAMES

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
AVX512 = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bw")


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def plain(text):
    """Without indents, and without the numbers of temporaries, which any change would shift."""
    return "".join(re.sub(r"\bv(_\d+)?\b|%\d+", "v", line.strip()) + "\n" for line in text.splitlines())


@pytest.mark.parametrize("target", ["ir", *EMITTERS])
def test_an_excerpt_is_in_the_source(target, monkeypatch):
    monkeypatch.setattr("kernelpy.backends.cpu.emitter.host", lambda: AVX512)
    scale = kp.kernel_from_source(block("python").partition("\n\n\nx, out")[0])
    x, out = kp.empty(1000), kp.empty(1000)
    source = scale.source(target, 2.0, x, out)
    if target == "spirv":
        if not shutil.which("spirv-dis"):
            pytest.skip("spirv-dis is missing (on Debian: apt install spirv-tools)")
        source = subprocess.run(["spirv-dis", "-"], input=source, capture_output=True, check=True).stdout.decode()
    rest = plain(source)
    for run in plain(block(target)).split("...\n"):
        assert run in rest
        rest = rest.partition(run)[2]


def test_the_files_that_it_names_exist():
    paths = [path.as_posix() for folder in ("kernelpy", "tensor", "tests") for path in (ROOT / folder).rglob("*.*")]
    paths += [path.as_posix() for path in ROOT.glob("*.py")]
    named = re.findall(r"`([\w/]+\.(?:py|cuh|ll))`", PAGE)
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_plugin_knows_every_backend():
    assert set(NAMES) == set(KINDS)
