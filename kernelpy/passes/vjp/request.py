"""Which gradients a backward kernel is to read and write."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from kernelpy.ir.nodes import Buffer, Param, Value, const


class Request(NamedTuple):
    """Each parameter of the kernel has a buffer of its own. Those of an array that is passed twice share a slot."""

    inputs: Mapping[Buffer | Param, Buffer]  # each with the gradient to add to
    outputs: Mapping[Buffer, Buffer]  # each with the gradient to read
    claims: Mapping[Buffer, Buffer]  # for some outputs, zeros of u32 in which to mark each element's last store
    partial_sums: Mapping[Buffer, Buffer]  # for the gradients of some inputs, zeros that take their additions
    updated: Collection[Buffer] = ()  # in place. The gradient of each, if it has one, becomes that of its old values.

    def index_of(self, scalar: Param) -> tuple[Value, ...]:
        """Where in its gradient an argument's sum goes. The parts of a complex one share a gradient."""
        return tuple(const(length.dtype, scalar.part) for length in self.inputs[scalar].shape)


class NeedsClaims(Exception):
    """These outputs may have an element stored twice, and the request has no claims for them."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names
