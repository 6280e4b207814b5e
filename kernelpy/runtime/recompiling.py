"""Warns of a kernel that is compiled again and again, for a number that should be an argument."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from types import FunctionType

from kernelpy.errors import warn_of_performance
from kernelpy.lang.guards import Guard
from kernelpy.runtime.signature import Constant, Signature
from kernelpy.runtime.specialisation import Specialisation

_TOO_MANY = 12  # values of one number


def warn_if_recompiled(
    function: FunctionType, names: Sequence[str], newest: Signature, known: Mapping[Signature, Sequence[Specialisation]]
) -> None:
    """`known` has what the kernel has compiled, and `names` are those of the arguments."""
    if cause := _changing_global(known[newest]) or _changing_constant(names, newest, known):
        code = function.__code__
        message = f"kernel {function.__name__} has been compiled {_TOO_MANY} times, for each new value of {cause}"
        warn_of_performance(message, code.co_filename, code.co_firstlineno)


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, Number)


def _changing_global(variants: Sequence[Specialisation]) -> str | None:
    if len(variants) != _TOO_MANY:
        return None
    changed = [
        {_name_of(guard) for guard in variant.guards if _is_numeric(guard.expected) and not guard.holds()}
        for variant in variants[1:]
    ]
    for name in set.intersection(*changed):
        return f"{name}, which it reads from outside. Pass that as an argument."
    return None


def _name_of(guard: Guard) -> str:
    key = guard.args[-1] if guard.args else None
    return key if isinstance(key, str) and key != "cell_contents" else "a number"


def _changing_constant(names: Sequence[str], newest: Signature, known: Iterable[Signature]) -> str | None:
    def without(signature: Signature, position: int) -> Signature:
        return signature._replace(arguments=signature.arguments[:position] + signature.arguments[position + 1 :])

    for position, argument in enumerate(newest.arguments):
        if isinstance(argument, Constant) and _is_numeric(argument.value):
            rest = without(newest, position)
            if sum(without(signature, position) == rest for signature in known) == _TOO_MANY:
                return f"the constant {names[position]}. Drop its kp.Const, or keep to a few values."
    return None
