"""Turns the parts of a long function into functions of their own.

What LLVM spends on a function grows much faster than the function does: for 2,000 checked stores, a
hundred times as much as for 200. Parts of a bounded size make it linear.

A part takes what the entry block defines as parameters. Any other value that crosses its edge goes
through a *frame* in memory. It returns the number of the label at which its caller goes on.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from kernelpy.backends.cpu.assembly import PTR, Function, Operand, Part

_NAME = re.compile(r"%\w+")
_RETURN = "  ret void"


def outline(f: Function, reserve: Callable[[int, str], Operand]) -> None:
    """Replaces each part of `f` with a call. `reserve` gives working memory of a size in bytes."""
    if any(isinstance(line, Part) for line in f.body.lines):
        _Outliner(f, reserve).run()


def _nested(part: Part) -> Iterator[Part]:
    yield part
    for line in part.lines:
        if isinstance(line, Part):
            yield from _nested(line)


def _defined_by(line: str) -> str | None:
    """The value or the label that a line defines."""
    if line.startswith("  %"):
        return line[2 : line.index(" ", 2)]
    return None if line.startswith(" ") else f"%{line.removesuffix(':')}"


class _Outliner:
    def __init__(self, f: Function, reserve: Callable[[int, str], Operand]) -> None:
        self.f = f
        self.mentioned: dict[Part, dict[str, None]] = {}  # by each part's own lines, in order
        self.home: dict[str, Part] = {}  # of each value and label outside the entry block
        users: dict[str, list[Part]] = {}
        for part in _nested(f.body):
            own = [line for line in part.lines if isinstance(line, str)]
            self.home |= dict.fromkeys(filter(None, map(_defined_by, own)), part)
            self.mentioned[part] = dict.fromkeys(_NAME.findall("\n".join(own)))
            for name in self.mentioned[part]:
                users.setdefault(name, []).append(part)
        self.shared = {name for name, parts in users.items() if len(parts) > 1}
        self.offsets: dict[str, int] = {}
        size = 0
        for name in (name for name in self.home if name in self.shared and name in f.types):
            self.offsets[name] = size
            size += max(1, f.types[name].width) * f.types[name].element_bytes
        self.frame = reserve(max(1, size), "frame").text
        self.leave = "%" + f.label("leave")

    def run(self) -> None:
        lines, _ = self.lines_of(self.f.body)
        self.f.body.lines = [*lines, f"{self.leave[1:]}:", _RETURN]

    def lines_of(self, part: Part) -> tuple[list[str], dict[str, None]]:
        """The code of `part` with calls for the parts within it, and the names that this code mentions."""
        wanted = {name: None for name in self.mentioned[part] if name in self.offsets and self.home[name] is not part}
        mentioned, lines = {**self.mentioned[part], self.frame: None}, []
        for line in part.lines:
            if isinstance(line, Part):
                inner = set(_nested(line))
                results = [name for name in wanted if self.home[name] in inner]
                call, dispatch = self.define(line)
                lines += [call, *(text for name in results for text in self.fetch(name)), dispatch]
                mentioned |= dict.fromkeys(_NAME.findall(call + dispatch))
                wanted = {name: None for name in wanted if self.home[name] not in inner}
            elif line == _RETURN:
                lines.append(f"  br label {self.leave}")
                mentioned[self.leave] = None
            else:
                name = _defined_by(line)
                lines += [line, *self.keep(name)] if name in self.offsets else [line]
        return [*(text for name in wanted for text in self.fetch(name)), *lines], mentioned

    def define(self, part: Part) -> tuple[str, str]:
        """Defines a function for `part`. Returns its call, and the jump that follows the call."""
        f, symbol = self.f, f"part.{part.label}"
        lines, mentioned = self.lines_of(part)
        slots = [name for name in part.slots if name not in self.shared and name in self.mentioned[part]]
        entry = [f.entry.pop(name) for name in slots]
        passed = [name for name in mentioned if name in f.entry or name in f.parameters]
        end = f"%{part.end}"
        exits = [end, *(name for name in mentioned if name != end and self.is_exit(name, part))]
        lines += [text for number, name in enumerate(exits) for text in (f"{name[1:]}:", f"  ret i32 {number}")]
        header = f"define internal i32 @{symbol}({', '.join(map(self.parameter, passed))}) noinline #0 {{"
        f.module.definitions[symbol] = "\n".join([header, "entry:", *entry, *lines, "}", ""])

        arguments = ", ".join(f"{f.types[name]} {name}" for name in passed)
        cases = " ".join(f"i32 {number}, label {name}" for number, name in enumerate(exits) if number)
        return f"  %.{part.label} = call i32 @{symbol}({arguments})", (
            f"  switch i32 %.{part.label}, label {end} [{cases}]"
        )

    def is_exit(self, name: str, part: Part) -> bool:
        return name not in self.f.types and self.home.get(name) is not part

    def parameter(self, name: str) -> str:
        """Every pointer that the entry block defines is to memory of its own."""
        type = self.f.types[name]
        return self.f.parameters.get(name) or f"{type} {'noalias ' * (type == PTR)}{name}"

    def address(self, name: str) -> str:
        return f"  {name}.at = getelementptr i8, ptr {self.frame}, i64 {self.offsets[name]}"

    def keep(self, name: str) -> list[str]:
        return [self.address(name), f"  store {self.f.types[name]} {name}, ptr {name}.at, align 1"]

    def fetch(self, name: str) -> list[str]:
        return [self.address(name), f"  {name} = load {self.f.types[name]}, ptr {name}.at, align 1"]
