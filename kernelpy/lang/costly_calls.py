"""Refuses a call on constants that would keep Python busy for ever, or fill its memory, before it is made."""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from typing import Any

from kernelpy import limits


def _choice_bits(n: int, k: int) -> int:
    """A lower bound on the size of the number of ways to choose `k` of `n`."""
    return k * max(1, n.bit_length() - k.bit_length() - 1) if 0 < k <= n else 0


def _padded(owner: object, length: int = 0, *others: object) -> int:
    return length


def _values(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table


# By name, the size of what a function of `math`, or a method of a string or an int, would return.
_RESULT_BITS: dict[str, Callable[..., int]] = {
    "factorial": lambda module, n: n,
    "comb": lambda module, n, k: _choice_bits(int(n), int(min(k, n - k))),
    "perm": lambda module, n, k=None: n if k is None else _choice_bits(int(n), int(k)),
    "lcm": lambda module, *numbers: sum(int(number).bit_length() for number in set(numbers)),
}
_RESULT_ITEMS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("ljust", "rjust", "center", "zfill", "to_bytes"), _padded),
    "expandtabs": lambda text, size=8: text.count("\t") * size,
    "replace": lambda text, old, new, *count: text.count(old) * len(new),
    "translate": lambda text, table: len(text) * max(map(len, map(str, _values(table))), default=0),
    "join": lambda text, parts: len(text) * len(parts),
}


def check_call(function: Any, args: tuple[Any, ...]) -> None:
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, str) and name == "format":
        _CheckingFormatter().format(owner, *args)
    elif name in _RESULT_ITEMS:
        limits.ITEMS.check(_RESULT_ITEMS[name](owner, *args))
    elif name in _RESULT_BITS and owner is not None:
        limits.LITERAL_BITS.check(_RESULT_BITS[name](owner, *args))
    if not isinstance(function, type) and function not in (isinstance, getattr, hasattr):
        for argument in args:
            check_range(argument)


def check_range(thing: object) -> None:
    """Refuses a range that is too long to go through."""
    if isinstance(thing, range):
        limits.ITEMS.check(-((thing.start - thing.stop) // thing.step))


def check_format(spec: str) -> None:
    """Refuses a vast width or precision."""
    for digits in re.findall(r"\d+", spec):
        limits.ITEMS.check(int(digits))


class _CheckingFormatter(string.Formatter):
    length = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        check_format(format_spec)
        text = format(value, format_spec)
        self.length += len(text)
        limits.ITEMS.check(self.length)
        return text
