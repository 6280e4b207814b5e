"""`kp.vjp`: the backward kernel of a kernel.

For each set of names in `grads=` it is an ordinary kernel, whose first parameters are the gradients. So it is
launched, cached and captured like any other.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from kernelpy.backends.device import Device, Executable
from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Buffer, Param, Program, instructions
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import f32, u32
from kernelpy.passes.vjp.backward import differentiate
from kernelpy.passes.vjp.request import NeedsClaims, Request
from kernelpy.runtime.arguments import Arguments, ArrayArgument
from kernelpy.runtime.array import unwrapped, zeros
from kernelpy.runtime.autotune import TunedKernel
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.parameters import Gradient, Parameters
from kernelpy.runtime.signature import Alias, Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.structures import Structure


def vjp(kernel: Kernel) -> Backward:
    """The backward kernel: `kp.vjp(k)[grid](*arguments, grads={"out": d_out, "x": d_x})`.

    It reads the gradients of the arrays that `k` writes, and adds into those of the arrays and floats that `k`
    reads. It changes nothing else, and does not need `k` to have run.
    """
    if isinstance(kernel, TunedKernel):
        raise TypeError(f"{kernel.__name__} is tuned; differentiate {kernel.__name__}.kernel, and pass its settings")
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kp.vjp takes a @kernel, not {kernel!r}")
    if kernel.is_raw:
        raise TypeError(f"{kernel.__name__} is a raw kernel, which has no Python to differentiate")
    backward: Backward = kernel.__dict__.get("_backward") or kernel.__dict__.setdefault("_backward", Backward(kernel))
    return backward


class Backward:
    """Launched like its forward kernel, with `grads=` as well."""

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(self, forward: Kernel) -> None:
        self.__name__ = f"{forward.__name__}_vjp"
        self._forward = forward
        self._kernels: dict[tuple[str, ...], _BackwardKernel] = {}

    def __getitem__(self, grid: Lengths) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def __call__(self, /, *args: Any, grid: Lengths | None = None, **keywords: Any) -> None:
        if grid is None:
            raise TypeError(f"kernel {self.__name__} needs a grid: launch it as kp.vjp(kernel)[n](...)")
        self._launch(grid, *args, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return vjp, (self._forward,)

    def source(self, target: str, /, *args: Any, grads: Any = None, **keywords: Any) -> Any:
        """As `Kernel.source`."""
        kernel, extras = self._plain(grads, lambda kernel, extras: kernel.source(target, *extras, *args, **keywords))
        return kernel.source(target, *extras, *args, **keywords)

    def _plain(self, grads: Any, compile: Callable[[Any, list[Any]], object]) -> tuple[Kernel, list[Any]]:
        """The ordinary kernel that serves a call, and its first arguments, with any claims in host memory."""
        kernel = self._kernel_for(grads)
        extras = [*grads.values(), *(np.zeros(_shape(grads[name]), np.uint32) for name in kernel.extras.claimed)]
        try:
            compile(kernel, extras)
        except NeedsClaims as need:
            self._add_claims(kernel, need)
            return self._plain(grads, compile)
        return kernel, extras

    def _launch(self, grid: Lengths, /, *args: Any, grads: Any = None, **keywords: Any) -> None:
        kernel = (type(grads) is dict and self._kernels.get(tuple(grads))) or self._kernel_for(grads)
        try:
            claims = kernel.new_claims(grads, args, keywords) if kernel.extras.claimed else ()
            return kernel._bind(grid, *grads.values(), *claims, *args, **keywords)
        except NeedsClaims as need:
            self._add_claims(kernel, need)
        self._launch(grid, *args, grads=grads, **keywords)

    def _kernel_for(self, grads: object) -> _BackwardKernel:
        if not isinstance(grads, Mapping) or not all(isinstance(name, str) for name in grads):
            raise TypeError(f'{self.__name__} needs gradients by name, as in grads={{"out": d_out, "x": d_x}}')
        names = tuple(grads)
        if names not in self._kernels:
            self._kernels[names] = _BackwardKernel(self._forward, _Extras(names, ()))
        return self._kernels[names]

    def _add_claims(self, kernel: _BackwardKernel, need: NeedsClaims) -> None:
        names, claimed = kernel.extras
        self._kernels[names] = _BackwardKernel(self._forward, _Extras(names, (*claimed, *need.names)))


def _shape(gradient: Any) -> Any:
    return getattr(unwrapped(gradient), "shape", ())


class _Extras(NamedTuple):
    """The parameters that come before the forward kernel's, by the names of the arguments that they are for."""

    gradients: tuple[str, ...]
    claimed: tuple[str, ...]


class _BackwardKernel(Kernel):
    def __init__(self, forward: Kernel, extras: _Extras) -> None:
        self.forward, self.extras = forward, extras
        function, own = forward.python_function, forward._signature.parameters
        names: list[str] = []
        for name in [f"d_{name}" for name in extras.gradients] + [f"claims_{name}" for name in extras.claimed]:
            name = re.sub(r"\W+", "_", name).rstrip("_")
            while name in own or name in names:
                name += "_"
            names.append(name)
        added = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        twin = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        twin.__name__ = f"{function.__name__}_vjp"
        twin.__dict__["__signature__"] = forward._signature.replace(parameters=[*added, *own.values()])
        super().__init__(twin, workgroup=forward._workgroup, **forward._options)
        # Those of a kernel that takes the leaves of structs have names and annotations that no signature holds.
        self._parameters.declared = *(Gradient(name, None) for name in names), *forward._parameters.declared
        self._parameters.rest = forward._parameters.rest

    def new_claims(self, grads: Mapping[str, Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        given, _ = self.forward._bound(args, keywords)
        flat, leaves = self._flattened((*grads.values(), *self.extras.claimed, *given))
        where = flat._place(keywords.get("device"), leaves)
        return [zeros(_shape(grads[name]), u32, where) for name in self.extras.claimed]

    def _flat_kernel(self, structure: Structure) -> Self:
        for name, branch in zip(self.extras.gradients, structure, strict=False):
            if branch:
                raise TypeError(f"grads[{name!r}] must be an array; name each field, as in grads={{'{name}.x': ...}}")
        flat = super()._flat_kernel(structure)
        flat.forward = self.forward._flat_kernel(structure[sum(map(len, self.extras)) :])
        return flat

    def _compile(self, signature: Signature) -> Specialisation:
        return _BackwardSpecialisation(self, signature)


class _BackwardSpecialisation(Specialisation):
    def __init__(self, kernel: _BackwardKernel, signature: Signature) -> None:
        self._forward, self._extras = kernel.forward, kernel.extras
        super().__init__(kernel.python_function, kernel._parameters, signature, **kernel._options)

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        (of_gradients, of_claims), forward = self._extras, self._forward
        names, values = list(arguments), list(arguments.values())
        first = len(of_gradients) + len(of_claims)
        gradients = dict(zip(of_gradients, values, strict=False))
        # An array that is passed twice has a gradient under each of its names.
        own = {n: replace(v, name=n) if isinstance(v, Buffer) else v for n, v in list(arguments.items())[first:]}
        for name, gradient in gradients.items():
            _check_gradient(forward.__name__, name, gradient, own)
        self._names = names
        self.same_shapes = [(at, names.index(n)) for at, n in enumerate(of_gradients) if isinstance(own[n], Buffer)]
        program.marks_derivatives = True
        _, written = super()._translate(forward.python_function, forward._parameters, program, own)
        inputs = {name: gradient for name, gradient in gradients.items() if name not in written}
        _check_roles(program, own, gradients, written)
        request = Request(
            {own[name]: gradient for name, gradient in inputs.items()},
            {own[name]: gradient for name, gradient in gradients.items() if name in written},
            {own[name]: claims for name, claims in zip(of_claims, values[len(of_gradients) :], strict=False)},
        )
        added_to = {name for name, of in zip(names, of_gradients, strict=False) if of in inputs}
        return differentiate(program, request), added_to

    def launch(
        self, device: Device, grid: tuple[int, ...], arguments: Arguments, run: Executable | None = None
    ) -> None:
        def shape(position: int) -> tuple[int, ...]:
            type = self.signature.arguments[position]
            array = arguments.values[type.position if isinstance(type, Alias) else position]
            assert isinstance(array, ArrayArgument)
            return array.array.shape

        for gradient, array in self.same_shapes:
            if shape(gradient) != shape(array):
                name = self._names[array]
                raise ValueError(f"grads[{name!r}] has shape {shape(gradient)}, but {name} has shape {shape(array)}")
        super().launch(device, grid, arguments, run)


def _check_gradient(kernel: str, name: str, gradient: object, arguments: Mapping[str, Any]) -> None:
    subject = f"grads[{name!r}]"
    if name not in arguments:
        raise ValueError(f"{subject} is for no parameter of {kernel}, which has {', '.join(arguments)}")
    value = arguments[name]
    if not isinstance(value, Buffer | Param) or not value.dtype.is_float:
        kind = value.dtype if isinstance(value, Buffer | Param) else "a kp.Const"
        raise TypeError(f"{subject} is for {name}, which is {kind}; only floats have gradients")
    if not isinstance(gradient, Buffer):
        raise TypeError(f"{subject} must be an array")
    allowed = [value.dtype] if not value.dtype.is_half else [f32] if isinstance(value, Param) else [value.dtype, f32]
    if gradient.dtype not in allowed:
        raise TypeError(f"{subject} holds {gradient.dtype}, but must hold {' or '.join(map(str, allowed))}")
    if len(gradient.shape) != len(value.shape):
        raise ValueError(f"{subject} has {len(gradient.shape)} axes, but {name} has {len(value.shape)}")


def _check_roles(program: Program, own: Mapping[str, Any], gradients: Mapping[str, Buffer], written: set[str]) -> None:
    if written.isdisjoint(gradients):
        outputs = ", ".join(sorted(written)) or "nothing"
        raise ValueError(f"grads= has no gradient for {program.name} to start from; the kernel writes {outputs}")
    read = {f"the argument {name}": value for name, value in own.items() if isinstance(value, Buffer)}
    read |= {f"grads[{name!r}]": gradient for name, gradient in gradients.items() if name in written}
    for name in gradients.keys() - written:
        for other, array in read.items():
            if array.slot == gradients[name].slot:
                raise ValueError(f"grads[{name!r}] is added to, so it cannot also be {other}; give it its own array")
    outputs_by_slot = {own[name].slot: own[name] for name in written & gradients.keys()}
    for instr in instructions(program.body):
        if instr.op.effect in (Effect.STORE, Effect.ATOMIC):
            output = outputs_by_slot.get(instr.buffer.slot, instr.buffer)
            if output is not instr.buffer:
                reason = f"{instr.buffer.name} and {output.name} are one array, which is written under both names"
                raise CompileError(reason, "Pass two arrays, or write it under one name.", instr.where)
