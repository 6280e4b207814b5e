"""The report of `Kernel.explain`: what the compiler did with a kernel, as a whole and line by line."""

from __future__ import annotations

import os
import re

from kernelpy.errors import Location
from kernelpy.ir.nodes import Instr, Space

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Explanation:
    def __init__(self) -> None:
        self.summary: list[str] = []
        self._lines: dict[tuple[str, int], tuple[Location, dict[str, None]]] = {}
        self._covered: set[tuple[Location | None, str]] = set()

    def remark(self, where: Location | None, text: str | None) -> None:
        """A remark on code from the package itself goes to the user's line that called it."""
        while where and where.caller and where.file.startswith(_PACKAGE):
            where = where.caller
        if where and text:
            self._lines.setdefault((where.file, where.line), (where, {}))[1][text] = None

    def remark_on_access(self, access: Instr, text: str, *, covers_the_line: bool = False) -> None:
        """A remark that covers the line stands for all its later accesses to arrays of that name."""
        array = access.buffer
        if (access.where, array.name) not in self._covered:
            self.remark(
                access.where, f"{'' if array.space is Space.GLOBAL else array.space.value + ' '}{array.name}: {text}"
            )
        if covers_the_line:
            self._covered.add((access.where, array.name))

    def remark_on_check(self, check: Instr) -> None:
        message = check.message
        if message.is_explicit:
            subject = "the assertion"
        elif index := re.search(r"axis \d+ of [^\s,]+", message.template):
            subject = f"the index for {index[0]}"
        else:
            subject = f"for {message.error.__name__ if message.error else 'an error'}"
        self.remark(check.where, f"check remains: {subject}")

    def text(self, title: str) -> str:
        lines = [title, *(f"  {fact}" for fact in self.summary)]
        files = list(dict.fromkeys(file for file, _ in self._lines))
        for file, line in sorted(self._lines, key=lambda place: (files.index(place[0]), place[1])):
            where, remarks = self._lines[file, line]
            helper = f", in {where.function}" if where.caller else ""
            lines += [f"line {line}{helper}: {where.text.strip()}", *(f"    {remark}" for remark in remarks)]
        return "\n".join(lines)
