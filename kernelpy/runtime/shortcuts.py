"""Keeps a kernel's shortcuts, and finds the few that can fit a call, however many there are."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from kernelpy.runtime import dynamo
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.lenders import lender_of
from kernelpy.runtime.launcher import Launch, Shortcut, lent
from kernelpy.runtime.parameters import Const, Parameter, Parameters

_MAX_ROUTES = 512
_MAX_SHORTCUTS = 8  # on one route


class Shortcuts:
    """A call's *route* has the kind or the type of each argument, or for a constant its hash."""

    def __init__(self, parameters: Parameters, general: Launch) -> None:
        self._general = general
        self._routes: dict[Hashable, dict[Hashable, Shortcut]] = {}
        self._chains: dict[Hashable, Launch] = {}
        names = {p: f"{'*' * (p is parameters.rest)}a{position}" for position, p in enumerate(parameters.declared)}
        unpack = f"[grid, {''.join(f'{name}, ' for name in names.values())}device, workgroup] = call"
        route = f"({''.join(f'{_turn(parameter, name)}, ' for parameter, name in names.items())})"
        scope: dict[str, Any] = {"Array": Array, "kind": _kind, "hashed": _hashed, **dynamo.NAMES}
        scope |= {"chains": self._chains, "general": general, "hottest": None}
        exec(f"def route(call): {unpack}; return {route}", scope)
        launch = f"""
def launch(*call):
    if hottest and hottest(*call):
        return
    if {dynamo.IS_TRACING}:
        return untraced_call()(launch, *call)
    {unpack}
    chains.get({route}, general)(*call)
"""
        exec(launch, scope)
        self._scope, self._route = scope, scope["route"]
        self.launch: Launch = scope["launch"]

    def prefer(self, attempt: Callable[..., bool]) -> None:
        """Trying a compiled shortcut takes a tenth of the time of finding a route."""
        self._scope["hottest"] = attempt

    def has(self, call: tuple[Any, ...], key: Hashable) -> bool:
        return key in self._routes.get(self._route(call), ())

    def add(self, call: tuple[Any, ...], key: Hashable, new: Shortcut) -> None:
        route = self._route(call)
        shortcuts, chain = self._routes.get(route, {}), self._general
        remember(shortcuts, key, new, _MAX_SHORTCUTS)
        for shortcut in shortcuts.values():
            chain = shortcut(chain)
        remember(self._routes, route, shortcuts, _MAX_ROUTES)
        remember(self._chains, route, chain, _MAX_ROUTES)


def _turn(parameter: Parameter, name: str) -> str:
    """The expression for one parameter's part of a route."""
    if name.startswith("*"):
        return f"*[{_turn(parameter, 'each')} for each in {name[1:]}]"
    if parameter.annotation is Const:
        return f"hashed({name})"
    return f"{name}._form.kind if type({name}) is Array else kind({name})"


def _kind(argument: object) -> object:
    lender = lender_of(type(argument))
    array = lent(lender, argument) if lender else unwrapped(argument)
    return type(argument) if array is argument or array is None else array._form.kind


def _hashed(constant: object) -> int:
    try:
        return hash(constant)
    except Exception:  # a constant may be anything
        return 0


def remember(recent: dict[Any, Any], key: Hashable, value: object, limit: int) -> None:
    recent[key] = value
    if len(recent) > limit:
        del recent[next(iter(recent))]
