"""The next write clears the temporary files of a killed one, and nothing else."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tensor as T
from kernelpy import staging
from kernelpy.backends import cache
from kernelpy.bundles import folders
from tests.support.running import start_python

# It stops before one of its renames, and says so.
STALLING = """
import itertools, os, sys
calls, replace = itertools.count(), os.replace

def stall(*paths):
    if next(calls) == int(sys.argv[2]):
        print("stalled", flush=True)
        sys.stdin.read()
    replace(*paths)

os.replace, folder = stall, sys.argv[1]
"""


@contextmanager
def killed_afterwards(script, folder, renames=0):
    with start_python("-c", STALLING + script, folder, renames) as process:
        try:
            assert process.stdout.readline() == "stalled\n", process.stderr.read()
            yield
        finally:
            process.kill()


def hidden(folder):
    return sorted(path for top in folder.glob(".kernelpy-*") for path in (top, *top.rglob("*")))


@pytest.mark.parametrize(
    ("script", "write"),
    [
        (
            "import tensor as T; T.save({}, folder + '/theirs')",
            lambda folder, name: T.save({"x": T.asarray(1)}, folder / name),
        ),
        (
            "from kernelpy.backends import cache; cache.cached('tool', 'theirs', bytes)",
            lambda folder, name: cache.cached("tool", name, bytes),
        ),
    ],
    ids=["save", "cache"],
)
def test_the_files_of_a_writer_stay_while_it_lives_and_no_longer(tmp_path, monkeypatch, script, write):
    monkeypatch.setenv("KERNELPY_CACHE_DIR", str(tmp_path))
    users = [tmp_path / name for name in (".0123456789abcdef.partial", ".tmpAbCdEf", "x.lock")]
    for path in users:
        path.touch()
    with killed_afterwards(script, tmp_path):
        under_way = hidden(tmp_path)
        write(tmp_path, "first")
        assert hidden(tmp_path) == under_way != []
    write(tmp_path, "second")
    assert not hidden(tmp_path) and all(path.exists() for path in users)


@pytest.mark.parametrize("renames", [2, 12])  # while the old files leave, and while the new ones come
def test_an_export_replaces_one_that_was_killed(tmp_path, renames):
    T.export(lambda x: x + 1, T.ones(2), to=tmp_path)
    (tmp_path / "notes.txt").touch()
    script = "import tensor as T; w = T.asarray([1.0]); T.export(lambda x: x * w, T.ones(2), to=folder)"
    with killed_afterwards(script, tmp_path, renames):
        pass
    T.export(lambda x: x - 1, T.ones(3), to=tmp_path)
    found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {*folders._earlier_files(tmp_path), "notes.txt"} and not hidden(tmp_path)


def test_threads_leave_each_other_alone(tmp_path):
    def write(number):
        with staging.staging(tmp_path) as folder:
            (folder / "file").touch()
            (folder / "file").replace(tmp_path / str(number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(200)))
    assert len(os.listdir(tmp_path)) == 200


def test_the_files_of_another_host_go_only_when_they_are_old(tmp_path):
    with staging.staging(tmp_path) as folder:
        (lock := folder.with_name(f".kernelpy-{'0' * 8}-{'0' * 16}.lock")).touch()
    staging.clear_abandoned(tmp_path)
    assert lock.exists()
    os.utime(lock, (0, 0))
    staging.clear_abandoned(tmp_path)
    assert not hidden(tmp_path)


def test_a_file_in_the_place_of_the_hidden_folder_stays(tmp_path):
    with staging.staging(tmp_path) as folder:
        pass
    folder.parent.write_text("mine")
    T.save({}, tmp_path / "saved")
    assert set(tmp_path.iterdir()) == {folder.parent, tmp_path / "saved"} and folder.parent.read_text() == "mine"
