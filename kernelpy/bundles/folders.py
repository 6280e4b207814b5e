"""Replaces the bundle in a folder, or fails and leaves the folder as it was.

A file is the bundle's only if the manifest there lists it with its hash. Any other is the user's.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kernelpy.staging import staging

FORMAT, MANIFEST = "kernelpy-bundle", "manifest.json"
_PAGE = "index.html"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def replace_bundle(folder: Path, files: Mapping[str, bytes]) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"cannot export to {folder}, which is not a folder")
    earlier = _earlier_files(folder)
    in_the_way = [
        name
        for name, data in files.items()
        if name not in earlier and os.path.lexists(folder / name) and not _holds(folder / name, digest(data))
    ]
    if refused := [name for name in in_the_way if name != _PAGE]:
        raise FileExistsError(
            f"cannot export to {folder}: {refused[0]} there is not from an export, or has been edited since; "
            "move it, or export to another folder"
        )
    with _undone_on_failure() as undo:
        _make(folder, undo)
        with staging(folder) as aside:
            _swap(folder, {name: data for name, data in files.items() if name not in in_the_way}, earlier, aside)


@contextmanager
def _undone_on_failure() -> Iterator[list[Callable[[], object]]]:
    undo: list[Callable[[], object]] = []
    try:
        yield undo
    except BaseException:
        for step in reversed(undo):
            step()
        raise


def _swap(folder: Path, files: Mapping[str, bytes], earlier: set[str], aside: Path) -> None:
    """The old manifest leaves last and the new comes first, so the next export knows the files of a killed one."""
    old = sorted({*earlier, *(name for name in files if os.path.lexists(folder / name))}, key=MANIFEST.__eq__)
    new = sorted(files, key=MANIFEST.__ne__)
    for number, name in enumerate(new):
        with (aside / f"new{number}").open("wb") as file:
            file.write(files[name])
            file.flush()
            os.fsync(file.fileno())
    with _undone_on_failure() as undo:
        for number, name in enumerate(old):
            _move(folder / name, aside / f"old{number}", undo)
        for number, name in enumerate(new):
            _make((folder / name).parent, undo)
            _move(aside / f"new{number}", folder / name, undo)


def _move(source: Path, target: Path, undo: list[Callable[[], object]]) -> None:
    os.replace(source, target)
    undo.append(partial(os.replace, target, source))


def _make(folder: Path, undo: list[Callable[[], object]]) -> None:
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir()
            undo.append(each.rmdir)


def _earlier_files(folder: Path) -> set[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        listed = dict(manifest["files"]) if manifest["format"] == FORMAT else None
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        listed = None
    if listed is None:
        return set()
    inside = (name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve()))
    return {MANIFEST, *(name for name in inside if _holds(folder / name, listed[name]))}


def _holds(path: Path, expected: str) -> bool:
    return path.is_file() and not path.is_symlink() and digest(path.read_bytes()) == expected
