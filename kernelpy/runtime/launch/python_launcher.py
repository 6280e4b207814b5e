"""Makes a Python function of a plan. It launches a call that passes the guards, and says whether it did.

The guards `Compare("is", Call(type, (n,)), Known(int))` and `Compare("<=", 1, n)`, where `n = Input(0)`, become:

    if not ((v0 := k0(a0)) is k1): return False
    if not (1 <= a0): return False
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from keyword import iskeyword
from typing import Any

from kernelpy.analysis.symbolic import OPERATORS
from kernelpy.runtime.launch.layouts import layouts
from kernelpy.runtime.launch.plan import (
    AnyOf,
    Arithmetic,
    Call,
    Compare,
    Field,
    FloatInRange,
    Guard,
    Input,
    Item,
    Known,
    LaunchPlan,
    NumPyField,
    Unchanged,
    Value,
)

_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 7)).from_address(8)).cast("B").cast("Q")  # in words, from the 2nd


def python_launcher(plan: LaunchPlan) -> Callable[..., bool]:
    printer = _Printer()
    lines = [line for guard in plan.guards for line in printer.statement(guard)]
    pack = struct.Struct("<" + "".join(slot.format for slot in plan.slots)).pack
    lines.append(f"block = {printer.known(pack)}{printer.tuple([slot.value for slot in plan.slots])}")
    lines += map(printer.value, plan.notifications)
    lines.append(f"{printer.known(plan.run)}(block, {printer.tuple(plan.grid)}, {printer.tuple(plan.storages)})")
    lines += [f"{printer.known(plan.device._launches)}.value += 1", "return True"]
    header = f"def launch({', '.join(f'a{position}' for position in range(plan.inputs))}):"
    exec(compile("\n    ".join([header, *lines]), "<kernelpy launcher>", "exec"), printer.globals)
    return printer.globals["launch"]  # type: ignore[no-any-return]


class _Printer:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self._variables: dict[Value, str] = {}  # the values that have been computed by this point
        self._numbers = itertools.count()

    def known(self, thing: object) -> str:
        name = f"k{len(self.globals)}"
        self.globals[name] = thing
        return name

    def statement(self, guard: Guard) -> list[str]:
        line = f"if not ({self._test(guard)}): return False"
        return [line] if not isinstance(guard, Unchanged) else ["try:", f"    {line}", "except Exception: return False"]

    def _test(self, guard: Guard) -> str:
        match guard:
            case Compare(op, left, right):
                return f"{self.value(left)} {op} {self.value(right)}"
            case AnyOf(alternatives):
                first, certain = self._test(alternatives[0]), self._variables.copy()
                others = list(map(self._test, alternatives[1:]))
                self._variables = certain
                return " or ".join([first, *others])
            case FloatInRange(value, above, at_most):
                return f"{above!r} < abs({self.value(value)}) <= {at_most!r} or {self.value(value)} == 0"
            case Unchanged(observed):
                holds, read = f"{self.known(observed.holds)}()", self._read(observed.read, observed.args)
                return f"{read} is {self.known(observed.expected)} or {holds}" if read else holds

    def _read(self, read: Callable[..., Any], args: Sequence[Any]) -> str | None:
        """Python's own syntax for the commonest reads, which is quicker than a call."""
        if read is operator.getitem:
            return f"{self.known(args[0])}[{self.known(args[1])}]"
        if read is operator.contains:
            return f"({self.known(args[1])} in {self.known(args[0])})"
        if read is getattr and len(args) == 2 and _can_be_written(args[1]):
            return f"{self.known(args[0])}.{args[1]}"
        return None

    def tuple(self, values: Sequence[Value]) -> str:
        return f"({''.join(f'{self.value(value)}, ' for value in values)})"

    def value(self, value: Value) -> str:
        match value:
            case int():
                return f"({value})"
            case Input(position):
                return f"a{position}"
            case Known():
                return self.known(value.value)
        if value in self._variables:
            return self._variables[value]
        expression = self._expression(value)
        self._variables[value] = name = f"v{next(self._numbers)}"
        return f"({name} := {expression})"

    def _expression(self, value: Field | NumPyField | Item | Call | Arithmetic) -> str:
        match value:
            case NumPyField(array, "data"):
                if found := layouts():  # this takes a twentieth of the time of `ctypes.data`
                    return f"{self.known(_MEMORY)}[(id({self.value(array)}) + {found.numpy['data'] - 8}) >> 3]"
                return f"{self.value(array)}.ctypes.data"
            case NumPyField(array, "flags"):
                return f"{self.value(array)}.flags.num"
            case Field(owner, name) | NumPyField(owner, name):
                return f"{self.value(owner)}.{name}"
            case Item(of, position):
                return f"{self.value(of)}[{position}]"
            case Call(str() as method, arguments):
                return f"{self.value(arguments[0])}.{method}{self.tuple(arguments[1:])}"
            case Call(function, arguments):
                return f"{self.known(function)}{self.tuple(arguments)}"
            case Arithmetic("min" | "max" as op, left, right):
                test = f"{self.value(left)} {'<' if op == 'min' else '>'} {self.value(right)}"
                return f"{self.value(left)} if {test} else {self.value(right)}"
            case Arithmetic("//", left, right) if not isinstance(right, int):  # which may be 0
                return f"{self.known(OPERATORS['//'])}{self.tuple([left, right])}"
        return f"{self.value(value.left)} {value.op} {self.value(value.right)}"


def _can_be_written(attribute: str) -> bool:
    """Python would normalise a name outside ASCII, perhaps into that of another attribute."""
    return type(attribute) is str and attribute.isascii() and attribute.isidentifier() and not iskeyword(attribute)
