"""The disk cache saves work between processes, and can never change a result."""

import os

import pytest

from kernelpy.backends import cache
from tests.support.devices import only_on
from tests.support.running import output_of, run_python, start_python

SCRIPT = """
import sys
import kernelpy as kp

GAIN = int(sys.argv[2])

@kp.kernel
def gain(out):
    out[kp.global_id()] = GAIN

out = kp.zeros(1, kp.i32, sys.argv[1])
gain[1](out)
print(out.numpy()[0])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


@only_on("cpu", "cuda")
def test_processes_fill_share_and_repair_one_cache(device, folder):
    racing = [start_python("-c", SCRIPT, device, 3) for _ in range(4)]
    assert [output_of(process) for process in racing] == ["3"] * 4
    filled = entries(folder)
    assert filled
    assert run_python(SCRIPT, device, 3) == "3"
    assert entries(folder) == filled
    assert run_python(SCRIPT, device, 8) == "8"
    for path in filled:
        os.truncate(path, path.stat().st_size // 2)
    assert run_python(SCRIPT, device, 3) == "3"


def test_an_entry_is_for_one_source_and_one_toolchain(folder):
    assert cache.cached("tool", "text", lambda: b"first") == b"first"
    assert cache.cached("tool", "text", lambda: b"second") == b"first"
    assert cache.cached("tool 2", "text", lambda: b"third") == b"third"
    assert cache.cached("tool", "text 2", lambda: b"fourth") == b"fourth"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"], ids=["empty", "cut", "altered"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached("tool", "text", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("tool", "text", lambda: b"second") == b"second"
    assert cache.cached("tool", "text", lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert cache.cached("tool", "text", lambda: b"built") == b"built"


def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch):
    def disk_full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", disk_full)
    assert cache.cached("tool", "text", lambda: b"built") == b"built"
    assert not entries(folder)


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.delenv("KERNELPY_CACHE_DIR")
    assert "kernelpy" in cache.directory() and "cache" in cache.directory().lower()
