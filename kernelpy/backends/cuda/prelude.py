"""Picks from a file of helpers those that a kernel needs."""

from __future__ import annotations

import re
from pathlib import Path

from kernelpy.backends.gpu.log import LAYOUT

_HELPER = re.compile(r"\b(?:kp|KP)_\w+")


class Prelude:
    """Each paragraph of the files defines the first helper that it names, and may use the helpers above it."""

    def __init__(self, constant: str, *paths: Path) -> None:
        self._paragraphs = [constant.format(name, number) for name, number in LAYOUT.items()]
        for path in paths:
            self._paragraphs += path.read_text(encoding="ascii").strip().split("\n\n")

    def needed_by(self, source: str) -> str:
        wanted, chosen = set(_HELPER.findall(source)), []
        for paragraph in reversed(self._paragraphs):
            names = _HELPER.findall(paragraph)
            if not names or names[0] in wanted:
                wanted.update(names)
                chosen.append(paragraph)
        return "\n".join(reversed(chosen))
