"""Gives each value in generated source a unique identifier that is based on the user's name for it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container, Hashable

_MAX_LENGTH = 100  # LLVM refuses a name of over 1,024 characters


def _ascii(character: re.Match[str]) -> str:
    """A name such as `theta` for a character outside ASCII."""
    return unicodedata.name(character[0], "u").split()[-1].lower() if ord(character[0]) > 127 else "_"


class Names:
    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._names: dict[Hashable, str] = {}
        self._next_suffix: dict[str, int] = {}

    def of(self, thing: Hashable, hint: str = "") -> str:
        if thing not in self._names:
            self._names[thing] = self.fresh(hint)
        return self._names[thing]

    def fresh(self, hint: str = "") -> str:
        # Leading and doubled underscores are reserved in C and WGSL.
        stem = re.sub(r"[^A-Za-z0-9]+", "_", re.sub(r"[^A-Za-z0-9]", _ascii, hint))[:_MAX_LENGTH].strip("_")
        if not stem[:1].isalpha():
            stem = "v" + stem
        name = stem
        while name in self._next_suffix or name in self._reserved:
            self._next_suffix[stem] = suffix = self._next_suffix.get(stem, 0) + 1
            name = f"{stem}_{suffix}"
        self._next_suffix[name] = 0
        return name
