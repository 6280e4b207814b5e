"""What a library of tensors needs in order to follow the launches and captures that users make on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelpy.backends import backlog
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import active as open_hooks
from kernelpy.errors import CompileError
from kernelpy.interrupts import uninterrupted
from kernelpy.lang.components import frozen
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.capture import before_replay, current_graph
from kernelpy.runtime.launch.taping import LaunchSite
from kernelpy.runtime.vjp.backward import vjp
from kernelpy.runtime.vjp.specialisation import BackwardSpecialisation, UpdatesInPlace
from kernelpy.runtime.vjp.staged import StagedSpecialisation

__all__ = [
    "LaunchSite",
    "backlog",
    "before_replay",
    "current_graph",
    "frozen",
    "launch_vjp",
    "no_gradient",
    "open_hooks",
    "uninterrupted",
    "unwrapped",
]


def no_gradient(kernel: str, reason: str) -> RuntimeError:
    return RuntimeError(f"a launch of {kernel} has no gradient, since {reason}")


def launch_vjp(
    site: LaunchSite,
    grid: Any,
    arguments: Sequence[Any],
    grads: Mapping[int, Array],
    watched: Sequence[int],
    device: Device,
) -> Sequence[Array]:
    """Launches the backward kernel of an earlier launch. `grads` is that of `kp.vjp`, by position.

    For each array in `site.updated`, the argument is its old values, and the gradient is replaced by theirs.
    For each `watched` output, it returns an array that is 0 wherever the launch stored nothing, or only added.
    """
    kernel, name = site.kernel, site.kernel.__name__
    way_out = "Make it a T.custom_op with a backward=, or launch it under T.no_grad()."
    if kernel._is_raw:
        raise no_gradient(name, f"it is a raw kernel. {way_out}")
    if isinstance(site.specialisation, BackwardSpecialisation | StagedSpecialisation):
        raise no_gradient(name, "kp.vjp gives no second derivative")
    if not site.specialisation.is_current():
        raise no_gradient(name, "a global or another variable that it read has changed; pass that as an argument")
    keywords = [p.name for p in kernel._signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    count = len(arguments) - len(keywords)
    backward = vjp(kernel)._variant(*(tuple(site.names[at] for at in some) for some in (watched, site.updated)))
    try:
        claims = backward._launch(
            grid,
            *arguments[:count],
            **dict(zip(keywords, arguments[count:], strict=True)),
            grads={site.names[at]: gradient for at, gradient in grads.items()},
            device=device,
            workgroup=site.specialisation.signature.workgroup,
        )
    except CompileError as error:
        raise no_gradient(name, f"kp.vjp refuses it. {way_out}\n{error}") from error
    except UpdatesInPlace as error:  # a declared derivative has hidden a sum
        raise no_gradient(
            name, f"it needs what {error.names[0]} held before it, which was not kept. {way_out}"
        ) from None
    return claims or ()
