"""`T.export`: records functions as a frozen `T.jit` would, but for a browser, and hands them to `kp.export`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from kernelpy import reflection
from tensor import _ops as ops
from tensor import nn, random
from tensor._core.modes import chosen_device, refuse_if_frozen
from tensor._core.oplog import catch_up
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.autocasting import with_own_casts
from tensor._transforms import trees
from tensor._transforms.export.variables import Named, Variables
from tensor._transforms.jit import Jitted
from tensor._transforms.jit.frozen import signature_of
from tensor._transforms.jit.replays import Exported, Replay, is_copied


class _Call(NamedTuple):
    f: Callable[..., Any]
    examples: tuple[Any, ...]
    device: kp.Device
    leaves: list[Named]  # of the examples


def export(
    f: Callable[..., Any] | Mapping[str, Any],
    /,
    *arguments: Any,
    to: str | os.PathLike[str],
    state: Mapping[str, Any] | None = None,
    examples: bool = False,
) -> Path:
    """Writes `f`, for arguments like these, as a bundle that browsers run. None of it runs here.

    For several functions over the same tensors, pass `{name: (f, *arguments)}`. A page can read and set the tensors
    that they use, under the names of their variables, or under those that `state` gives to tensors, modules and
    optimisers. What the inputs hold is left out, unless `examples` is true. Returns the folder.
    """
    refuse_if_frozen("an export", "export outside the step")
    catch_up()
    if isinstance(f, Mapping) and arguments:
        raise TypeError("with several functions, give each its examples, as in {name: (f, *examples)}")
    if not isinstance(state, Mapping | None):
        raise TypeError(f"state is a dict of names to tensors, modules and optimisers, not {type(state).__name__}")
    calls = {name: _call(given) for name, given in (f if isinstance(f, Mapping) else {"main": (f, *arguments)}).items()}
    variables = Variables(
        [
            *(state or {}).items(),
            *(leaf for call in calls.values() for leaf in call.leaves if not is_copied(leaf[1])),
            *(("", call.f) for call in calls.values()),
            ("random", random._default),
        ]
    )
    recorded = {}
    try:
        for name, call in calls.items():
            recorded[name] = _record(name, call, variables)
        _refuse_passed_gradients(recorded)
        entries = {name: _entry(name, calls[name], found) for name, found in recorded.items()}
        touched = {memory for found in recorded.values() for memory in found.touched}
        asked_for = {x for _, x in Variables((state or {}).items()).tensors()}
        named = _distinct(
            [(name, x) for name, x in variables.tensors() if x in asked_for or x._value.memory in touched]
        )
        required = {name: x for name, x in named.items() if x in asked_for}
        return kp.export(entries, to=to, state=required, state_if_used=named, examples=examples)
    finally:
        variables.restore()


def _call(given: Any) -> _Call:
    f, *examples = given if isinstance(given, tuple) and given else (given,)
    if not callable(f):
        raise TypeError(f"T.export takes a function, or a dict of them, not {type(f).__name__}")
    jitted = f if isinstance(f, Jitted) else Jitted(f, None)
    f, names = jitted._f, _parameter_names(jitted._f, len(examples))
    leaves = [leaf for pair in zip(names, examples, strict=True) for leaf in _leaves(*pair)]
    given_tensors = [x for _, x in leaves if isinstance(x, Tensor)]
    device = require_tensors("an exported function", *given_tensors) if given_tensors else jitted._device
    device = device or Variables.nearest_device([*leaves, ("", f)]) or chosen_device(None)
    leaves = [(name, ops.asarray(x, device=device) if isinstance(x, np.ndarray) else x) for name, x in leaves]
    for _, x in leaves:
        signature_of(x)  # which refuses what cannot be an argument
    return _Call(f, tuple(examples), device, leaves)


def _parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = reflection.signature(f.forward if isinstance(f, nn.Module) else f).parameters.values()
    except ValueError:  # it is built in
        return [f"args.{number}" for number in range(count)]
    names = []
    for each in parameters:
        names += [f"{each.name}.{n}" for n in range(count)] if each.kind is each.VAR_POSITIONAL else [each.name]
    if len(names) < count:
        raise TypeError(f"the function takes {len(names)} arguments, but there are {count} examples")
    return names[:count]


def _leaves(name: str, tree: Any) -> Iterator[Named]:
    """In the order of `trees.flatten`."""
    if isinstance(tree, dict | tuple | list):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        for key, item in zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True):
            yield from _leaves(f"{name}.{key}" if name else str(key), item)
    else:
        yield name, tree


def _record(name: str, call: _Call, variables: Variables) -> Exported:
    structure, arguments = trees.flatten((call.examples, {}), []), [x for _, x in call.leaves]
    found = Replay(with_own_casts(call.f), structure, arguments, call.device, None).exported()
    changed = [f"the variable {each} changed" for each in variables.restore(keep_optimiser_states=True)]
    if mismatch := found.mismatch or next(iter(changed), None):
        raise kp.CaptureError(
            f"cannot export {name!r}, since a page runs no Python, and a second call would differ from the first: "
            f"{mismatch}. Keep what changes in tensors, update them in place, and clear gradients before backward"
        )
    return found


def _refuse_passed_gradients(recorded: Mapping[str, Exported]) -> None:
    for (giver, given), (taker, taken) in itertools.permutations(recorded.items(), 2):
        if given.grads_replaced & taken.grads_read:
            raise kp.CaptureError(
                f"cannot export {taker!r}, since it uses a .grad that {giver!r} replaces, which it would not see in a "
                "page. Clear the gradients, go backward and use them in one function"
            )


def _entry(name: str, call: _Call, found: Exported) -> kp.Entry:
    outputs = [(key or "output", x) for key, x in _leaves("", found.results) if x is not None]
    for key, x in outputs:
        if not isinstance(x, kp.Array):
            raise TypeError(f"an exported function returns tensors, but {key!r} of {name!r} is {type(x).__name__}")
    inputs = list(zip((key for key, x in call.leaves if is_copied(x)), found.inputs, strict=True))
    return kp.Entry(found.graph, _numbered(inputs), _numbered(outputs))


def _distinct(named: Sequence[tuple[str, Tensor]]) -> dict[str, Any]:
    """Each tensor once, under its first name."""
    firsts = {x: name for name, x in reversed(named)}
    return _numbered([(firsts[x], x) for x in dict.fromkeys(x for _, x in named)])


def _numbered(named: Sequence[Named]) -> dict[str, Any]:
    """A name that repeats gets a number."""
    found: dict[str, Any] = {}
    for name, item in named:
        choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        found[next(choice for choice in choices if choice not in found)] = item
    return found
