"""Keeps `torch.compile` from tracing a launch, which would trace the compiler and the reading of addresses too.

A launch becomes a graph break instead. PyTorch is never imported: a program that compiles has done so.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_disabled: list[Callable[..., Any]] = []


def untraced_call() -> Callable[..., Any]:
    """`operator.call`, with Dynamo off. The caller makes the call, or Dynamo would recompile this for each kernel."""
    if not _disabled:
        _disabled.append(sys.modules["torch"].compiler.disable(_call))
    return _disabled[0]


def _call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """For a slow path. Dynamo passes over a function that is given no tensor, but still traces what that calls."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        if "torch._dynamo" in sys.modules:
            return untraced_call()(function, *args, **keywords)  # type: ignore[no-any-return]
        return function(*args, **keywords)

    return call
