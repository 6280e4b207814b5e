"""The disk cache saves work between processes, and can never change a result."""

import os
import time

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


on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs owners and modes")
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")


def entries(folder):
    """Each with its inode, which changes when it is written again."""
    return {path: path.stat().st_ino for path in folder.glob("*.kernelpy*")}


def store(text, contents=b"first"):
    return cache.cached("tool", str(text), lambda: contents)


def set_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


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
    (path,) = entries(folder)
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


@on_posix
@only_on("cpu")
def test_a_full_disk_only_costs_time(device, folder):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_python(no_room + SCRIPT, device, 3) == "3"
    assert folder.exists() and not entries(folder)


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    store("old")
    real_open = os.open

    def refuse(*args):  # root would ignore a mode
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(
        os, "open", lambda path, flags, mode: (refuse if flags & os.O_WRONLY else real_open)(path, flags)
    )
    assert (store("old", b"second"), store("new", b"third"), len(entries(folder))) == (b"first", b"third", 1)


@on_posix
def test_the_folder_and_its_files_are_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        store("text")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0, 0]


OPENINGS = [
    pytest.param(lambda path: path.chmod(0o770), id="group"),
    pytest.param(lambda path: path.chmod(0o1707), id="others"),
    pytest.param(lambda path: os.chown(path, 12345, -1), id="owner", marks=as_root),
]


@on_posix
@pytest.mark.parametrize("open_up", OPENINGS)
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, open_up):
    store("text")
    before = entries(folder)
    open_up(folder)
    with pytest.warns(RuntimeWarning, match="does not cache.*KERNELPY_CACHE_DIR"):
        assert store("text", b"second") == b"second"
    assert entries(folder) == before


def replace_with_link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@on_posix
@pytest.mark.parametrize("tamper", [*OPENINGS, replace_with_link, replace_with_pipe])
def test_an_entry_that_others_could_have_written_is_rebuilt(folder, tamper):
    store("text")
    tamper(*entries(folder))
    assert (store("text", b"second"), store("text", b"third")) == (b"second", b"second")


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("KERNELPY_CACHE_MB", "1")
    contents = bytes(100_000)
    for number in range(10):
        before = entries(folder)
        store(number, contents)
        set_age(*entries(folder).keys() - before, 100 - number)
    assert store(0) == contents
    store("one too many", contents)
    assert [store(number, b"") == contents for number in range(10)] == [True] + [False] * 4 + [True] * 5


def test_the_folder_is_seldom_listed(folder, monkeypatch):
    monkeypatch.setenv("KERNELPY_CACHE_MB", "1")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for number in range(500):
        store(number)
    assert listings.count(str(folder)) <= 6 and 150 < len(entries(folder)) <= 256


def test_processes_that_evict_together_keep_the_bound_and_get_their_own_results(folder):
    script = """
from kernelpy.backends import cache
for n in list(range(100)) * 3:
    contents = bytes([n]) * 30_000
    assert cache.cached("tool", str(n), lambda: contents) == contents
"""
    for process in [start_python("-c", script, KERNELPY_CACHE_MB=1) for _ in range(4)]:
        output_of(process)
    stores_under_way = 3 * 32768  # which the last eviction may not have seen
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= 2**20 + stores_under_way


@pytest.mark.parametrize(("megabytes", "nbytes"), [("0", 1), ("1", 2**20)])
def test_what_cannot_fit_is_not_kept(folder, monkeypatch, megabytes, nbytes):
    monkeypatch.setenv("KERNELPY_CACHE_MB", megabytes)
    assert store("text", bytes(nbytes)) == bytes(nbytes)
    assert not folder.exists()


def test_a_size_that_is_no_number_is_refused(folder, monkeypatch):
    monkeypatch.setenv("KERNELPY_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="KERNELPY_CACHE_MB is '1GB'"):
        store("text")


def test_eviction_and_clearing_remove_only_our_own_files(folder, monkeypatch):
    monkeypatch.setenv("KERNELPY_CACHE_MB", "1")
    folder.mkdir(mode=0o700)
    theirs = [folder / name for name in ("notes.txt", "a" * 64, "old.partial", "my.kernelpy")]
    for path in theirs:
        path.write_bytes(b"contents")
        set_age(path, 86400)
    for number in range(4):
        store(number, bytes(400_000))
    cache.clear()
    assert sorted(folder.iterdir()) == sorted(theirs)
