"""Turns the parts of a long function into functions of their own.

What LLVM spends on a function grows much faster than the function does: for 2,000 checked stores, a
hundred times as much as for 200. Parts of a bounded size make it linear.

The values and stack slots that several parts use move into one *frame* in memory. A part takes the
frame, and whatever else the entry block defines, as parameters. It returns the number of the label at
which its caller goes on.

    a = f(); g(a)   ->   part1(frame): frame.a = f()      part2(frame): g(frame.a)
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator

from kernelpy.backends.cpu.assembly import PTR, Function, Operand, Part, Type

_NAME = re.compile(r"%\w+")
_RETURN = "  ret void"
_CACHE_LINE = 64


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


def _lay_out(things: dict[str, Type]) -> tuple[dict[str, int], int]:
    """The offset of each thing in the frame, and the frame's size."""
    offsets, end = {}, 0
    for name, type in things.items():
        size = max(1, type.width) * type.element_bytes
        offsets[name] = end + -end % min(size, _CACHE_LINE)
        end = offsets[name] + size
    return offsets, end


class _Outliner:
    def __init__(self, f: Function, reserve: Callable[[int, str], Operand]) -> None:
        self.f = f
        self.mentioned: dict[Part, dict[str, None]] = {}  # by each part's own lines, in order
        self.home: dict[str, Part] = {}  # of each value and label outside the entry block
        for part in _nested(f.body):
            own = [line for line in part.lines if isinstance(line, str)]
            self.home |= dict.fromkeys(filter(None, map(_defined_by, own)), part)
            self.mentioned[part] = dict.fromkeys(_NAME.findall("\n".join(own)))
        users = Counter(name for names in self.mentioned.values() for name in names)
        self.shared = {name for name, count in users.items() if count > 1}
        self.values = {name: f.types[name] for name in self.home if name in self.shared and name in f.types}
        self.slots = {
            name: contents
            for part in self.mentioned
            for name, contents in part.slots.items()
            if name in self.shared and isinstance(contents, Type)
        }
        for name in self.slots:
            del f.entry[name]
        self.offsets, nbytes = _lay_out(self.values | self.slots)
        self.frame = reserve(max(1, nbytes), "frame").text
        self.leave = "%" + f.label("leave")

    def run(self) -> None:
        lines, _ = self.lines_of(self.f.body)
        self.f.body.lines = [*lines, f"{self.leave[1:]}:", _RETURN]

    def lines_of(self, part: Part) -> tuple[list[str], dict[str, None]]:
        """The code of `part` with calls for the parts within it, and the names that this code mentions."""
        mentioned = {**self.mentioned[part], self.frame: None}
        foreign = [name for name in mentioned if name in self.values and self.home[name] is not part]
        lines = [self.locate(name, name) for name in mentioned if name in self.slots]
        for line in part.lines:
            if isinstance(line, Part):
                inner = set(_nested(line))
                call, dispatch = self.define(line)
                lines += [call, *self.reload([name for name in foreign if self.home[name] in inner]), dispatch]
                foreign = [name for name in foreign if self.home[name] not in inner]
                mentioned |= dict.fromkeys(_NAME.findall(call + dispatch))
            elif line == _RETURN:
                lines.append(f"  br label {self.leave}")
                mentioned[self.leave] = None
            else:
                name = _defined_by(line)
                lines += [line, *self.spill(name)] if name in self.values else [line]
        return [*self.reload(foreign), *lines], mentioned

    def define(self, part: Part) -> tuple[str, str]:
        """Defines a function for `part`. Returns its call, and the jump that follows the call."""
        f, symbol, end = self.f, f"part.{part.label}", f"%{part.end}"
        lines, mentioned = self.lines_of(part)
        own_slots = [
            f.entry.pop(name) for name in part.slots if name in self.mentioned[part] and name not in self.shared
        ]
        passed = [name for name in mentioned if name in f.entry or name in f.parameters]
        labels = [name for name in mentioned if name not in f.types]
        exits = [end, *(label for label in labels if label != end and self.home.get(label) is not part)]
        lines += [f"{label[1:]}:\n  ret i32 {number}" for number, label in enumerate(exits)]
        header = f"define internal i32 @{symbol}({', '.join(map(self.parameter, passed))}) noinline #0 {{"
        f.module.definitions[symbol] = "\n".join([header, "entry:", *own_slots, *lines, "}", ""])

        arguments = ", ".join(f"{f.types[name]} {name}" for name in passed)
        cases = " ".join(f"i32 {number}, label {label}" for number, label in enumerate(exits) if number)
        exit_number = f"%.{part.label}"
        return (
            f"  {exit_number} = call i32 @{symbol}({arguments})",
            f"  switch i32 {exit_number}, label {end} [{cases}]",
        )

    def parameter(self, name: str) -> str:
        """Every pointer that the entry block defines is to memory of its own."""
        type = self.f.types[name]
        return self.f.parameters.get(name) or f"{type} {'noalias ' * (type == PTR)}{name}"

    def locate(self, name: str, pointer: str) -> str:
        return f"  {pointer} = getelementptr i8, ptr {self.frame}, i64 {self.offsets[name]}"

    def spill(self, name: str) -> Iterator[str]:
        yield self.locate(name, f"{name}.at")
        yield f"  store {self.values[name]} {name}, ptr {name}.at, align 1"

    def reload(self, names: list[str]) -> Iterator[str]:
        for name in names:
            yield self.locate(name, f"{name}.at")
            yield f"  {name} = load {self.values[name]}, ptr {name}.at, align 1"
