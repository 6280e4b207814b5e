"""Finds where a value can be imported from."""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType


def import_statement(value: object, name: str, *, installed_only: bool) -> str | None:
    """A statement that binds `name` to `value`, if a loaded module has it under that name or its own."""
    if isinstance(value, ModuleType):
        if installed_only and not is_installed(value.__name__):
            return None
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    own_name, package = str(getattr(value, "__name__", name)), _package(str(getattr(value, "__module__", "")))
    homes = [
        (path, member)
        for path, module in list(sys.modules.items())
        for member in (own_name, name)
        if type(module) is ModuleType and vars(module).get(member, module) is value
        if path != "__main__" and (not installed_only or is_installed(path))
    ]
    if not homes:
        return None
    path, member = min(homes, key=lambda home: (_package(home[0]) != package, "._" in f".{home[0]}", len(home[0])))
    return f"from {path} import {member}" + f" as {name}" * (name != member)


def _package(path: str) -> str:
    return path.partition(".")[0].lstrip("_")  # `operator` is the public face of `_operator`


def is_installed(path: str) -> bool:
    """Whether this module can be imported from any folder."""
    folders = Path(getattr(sys.modules.get(path), "__file__", None) or "").parts
    is_known = path.partition(".")[0] in ("kernelpy", *sys.stdlib_module_names)
    return is_known or (path != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(folders))
