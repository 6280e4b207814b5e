"""Makes a Python function of a plan. It launches a call that passes the guards, and says whether it did.

The guards `Compare("is", Call(type, (n,)), Known(int))` and `Compare("<=", 1, n)`, where `n = Input(0)`, become:

    if not ((v0 := k0(a0,)) is k1): return False
    if not (1 <= a0): return False
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kernelpy.analysis.symbolic import OPERATORS
from kernelpy.runtime.launch import plan
from kernelpy.runtime.launch.layouts import layouts

# The commonest ways to read a global, which usually give the very object that they gave before.
_QUICK_READS = {operator.getitem: "{}[{}]", operator.contains: "({1} in {0})", getattr: "getattr({all})"}
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 7)).from_address(8)).cast("B").cast("Q")  # in words, from the 2nd


def python_launcher(launch: plan.LaunchPlan) -> Callable[..., bool]:
    printer = _Printer()
    lines = [line for guard in launch.guards for line in printer.statement(guard)]
    pack = struct.Struct("<" + "".join(slot.format for slot in launch.slots)).pack
    lines.append(f"block = {printer.known(pack)}{printer.tuple([slot.value for slot in launch.slots])}")
    lines += map(printer.value, launch.notifications)
    lines.append(f"{printer.known(launch.run)}(block, {printer.tuple(launch.grid)}, {printer.tuple(launch.storages)})")
    if not launch.is_delegated:
        lines.append(f"{printer.known(launch.device._launches)}.value += 1")
    lines.append("return True")
    header = f"def launch({', '.join(f'a{position}' for position in range(launch.inputs))}):"
    exec(compile("\n    ".join([header, *lines]), "<kernelpy launcher>", "exec"), printer.globals)
    return printer.globals["launch"]  # type: ignore[no-any-return]


class _Printer:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self._variables: dict[plan.Value, str] = {}  # the values that have been computed by this point
        self._numbers = itertools.count()

    def known(self, thing: object) -> str:
        name = f"k{len(self.globals)}"
        self.globals[name] = thing
        return name

    def statement(self, guard: plan.Guard) -> list[str]:
        line = f"if not ({self._test(guard)}): return False"
        may_raise = isinstance(guard, plan.Unchanged)  # then the general path reports the error
        return ["try:", f"    {line}", "except Exception: return False"] if may_raise else [line]

    def _test(self, guard: plan.Guard) -> str:
        match guard:
            case plan.Compare(op, left, right):
                return f"{self.value(left)} {op} {self.value(right)}"
            case plan.AnyOf(alternatives):
                first, certain = self._test(alternatives[0]), self._variables.copy()
                others = list(map(self._test, alternatives[1:]))
                self._variables = certain
                return " or ".join([first, *others])
            case plan.FloatInRange(value, above, at_most):
                return f"{above!r} < abs({self.value(value)}) <= {at_most!r} or {self.value(value)} == 0"
            case plan.Unchanged(observed):
                holds, args = f"{self.known(observed.holds)}()", list(map(self.known, observed.args))
                read = _QUICK_READS.get(observed.read, "").format(*args, all=", ".join(args))
                return f"{read} is {self.known(observed.expected)} or {holds}" if read else holds

    def tuple(self, values: Sequence[plan.Value]) -> str:
        return f"({''.join(f'{self.value(value)},' for value in values)})"

    def value(self, value: plan.Value) -> str:
        match value:
            case int():
                return str(value)
            case plan.Input(position):
                return f"a{position}"
            case plan.Known():
                return self.known(value.value)
        if value in self._variables:
            return self._variables[value]
        expression = self._expression(value)
        self._variables[value] = name = f"v{next(self._numbers)}"
        return f"({name} := {expression})"

    def _expression(self, value: plan.Field | plan.NumPyField | plan.Item | plan.Call | plan.Arithmetic) -> str:
        match value:
            case plan.NumPyField(array, "data"):
                if found := layouts():  # this takes a twentieth of the time of `ctypes.data`
                    return f"{self.known(_MEMORY)}[(id({self.value(array)}) + {found.numpy['data'] - 8}) >> 3]"
                return f"{self.value(array)}.ctypes.data"
            case plan.NumPyField(array, "flags"):
                return f"{self.value(array)}.flags.num"
            case plan.Field(owner, name) | plan.NumPyField(owner, name):
                return f"{self.value(owner)}.{name}"
            case plan.Item(of, position):
                return f"{self.value(of)}[{position}]"
            case plan.Call(str() as method, arguments):
                return f"{self.value(arguments[0])}.{method}{self.tuple(arguments[1:])}"
            case plan.Call(function, arguments):
                return f"{self.known(function)}{self.tuple(arguments)}"
            case plan.Arithmetic("min" | "max" as op, left, right):
                test = f"{self.value(left)} {'<' if op == 'min' else '>'} {self.value(right)}"
                return f"{self.value(left)} if {test} else {self.value(right)}"
            case plan.Arithmetic("//", left, right) if not isinstance(right, int):  # which may be 0
                return f"{self.known(OPERATORS['//'])}{self.tuple([left, right])}"
        return f"{self.value(value.left)} {value.op} {self.value(value.right)}"
