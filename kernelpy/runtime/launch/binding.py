"""Has Python bind a call's arguments to a kernel's parameters, which it does faster than any code of ours could."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from kernelpy.runtime.dynamo import untraced_call
from kernelpy.runtime.parameters import OPTIONS, split


def binder(
    name: str, signature: inspect.Signature, target: Callable[..., Any], first: Sequence[Callable[..., bool]] = ()
) -> Callable[..., Any]:
    """A function that takes the grid, then the parameters as the kernel declares them, and the two options by name.

    It passes the *bound call* to `target`, all by position: the grid, each argument, `device=` and `workgroup=`. If
    `first` is not empty, whatever it holds at the time is tried before, and says whether it has made the launch.
    """
    named, rest_at = split(signature)
    taken = ["grid", *(f"a{position}" for position in range(len(named))), "device", "workgroup"]
    passed = taken.copy()
    if rest_at is not None:
        taken.append("*rest")
        passed.insert(1 + rest_at, "*rest")
    call = ", ".join(passed)
    scope: dict[str, Any] = {"target": target, "first": first, "modules": sys.modules, "untraced_call": untraced_call}
    source = f"""
def bind({", ".join(taken)}):
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        return untraced_call()(target, {call})
    if not (first and first[0]({call})):
        return target({call})
"""
    exec(compile(source, "<kernelpy binding>", "exec"), scope)
    return _with_parameters(scope["bind"], name, named)


def _with_parameters(bind: Any, name: str, named: Sequence[inspect.Parameter]) -> Callable[..., Any]:
    """The same code under the kernel's names and defaults. Written in its source, they could clash with our own."""
    positional = [parameter for parameter in named if parameter.kind is not parameter.KEYWORD_ONLY]
    # A space keeps a name from any keyword. Only a call reads these names; the code has numbers for them.
    names = ("the grid", *(f"the {p.name}" if p.name in OPTIONS else p.name for p in named))
    code = bind.__code__.replace(
        co_varnames=names + bind.__code__.co_varnames[len(names) :],
        co_argcount=1 + len(positional),
        co_kwonlyargcount=bind.__code__.co_argcount - 1 - len(positional),
    )
    defaults = tuple(parameter.default for parameter in positional if parameter.default is not parameter.empty)
    function = FunctionType(code, bind.__globals__, name, defaults)
    function.__qualname__ = name
    function.__kwdefaults__ = {p.name: p.default for p in named[len(positional) :] if p.default is not p.empty}
    function.__kwdefaults__ |= {"device": None, "workgroup": None}
    return function
