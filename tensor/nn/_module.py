"""Modules: functions that own parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, ParamSpec, Protocol, Self, TypeVar

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import as_dtype
from tensor._core.modes import DeviceLike, no_grad, refuse_if_frozen
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.quantized import QuantizedTensor
from tensor._states import TensorSpec, checked, packed_alike, require_keys
from tensor.nn import _gradients

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

# The modules whose `train` is under way, since a child may refer back to its parent.
_switching: ContextVar[frozenset[int]] = ContextVar("switching", default=frozenset())


class Parameter(Tensor):
    """A leaf that a module counts among its parameters. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        require_tensors("Parameter", data)
        super().__init__(data.detach()._value)
        self._value.memory.owner = weakref.ref(self)
        self.requires_grad = requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.requires_grad), (getattr(self, "__dict__", None), {"_grad": self._grad})


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _HasForward(Protocol[P, R_co]):
    """Tells a type checker that calling a module takes and gives what its `forward` does."""

    def forward(self, *args: P.args, **options: P.kwargs) -> R_co: ...


class Module:
    """Subclass it, and define `forward`. Its attributes, and lists and dicts there, hold its parameters and modules."""

    training = True
    # The weights for `nn.quantize`, and the axis that each is summed along.
    quantizable: ClassVar[Mapping[str, int]] = {}
    _buffers: Mapping[str, bool] = {}  # whether each is saved

    def __init__(self) -> None:
        self.training = True

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self: _HasForward[P, R_co], *args: P.args, **options: P.kwargs) -> R_co:
        return self.forward(*args, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | QuantizedTensor | None):
            raise TypeError(f"{name} is a parameter; assign a T.nn.Parameter, or write into it under T.no_grad()")
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Sets an attribute that moves with the module, and is saved if `persistent`, but is not trained."""
        if tensor is not None:
            require_tensors("register_buffer", tensor)
            ops.evaluate(tensor)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def add_module(self, name: str, module: Module | None) -> None:
        """Sets an attribute whose name is computed."""
        if not isinstance(module, Module | None):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"a module is named by a string, not by {type(name).__name__}")
        if not name or "." in name or (hasattr(self, name) and not isinstance(vars(self).get(name, 0), Module | None)):
            raise KeyError(f"{name!r} cannot name a module, since it is empty, has a dot or is an attribute already")
        setattr(self, name, module)

    # What it holds

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._members(Module))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This one, named "", and all below it."""
        return _distinct((prefix.removesuffix("."), module) for prefix, module in self._walk())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Tied parameters come once, under their first name."""
        return _distinct((prefix + name, x) for prefix, each in self._walk() for name, x in each._members(Parameter))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct((prefix + name, x) for prefix, each in self._walk() for name, x in each._own_buffers())

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(self).items()):
            yield from _within(name, value, kind)

    def _own_buffers(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, buffer) for name in self._buffers if (buffer := getattr(self, name, None)) is not None)
        yield from ((name, weight.data) for name, weight in self._members(QuantizedTensor))

    def _walk(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Each module under each of its names. A reference back to one above is not followed."""
        yield prefix, self
        above += (id(self),)
        for name, child in self._members(Module):
            if id(child) not in above:
                yield from child._walk(f"{prefix}{name}.", above)

    # Changes to all of it

    def train(self, mode: bool = True) -> Self:
        self.training = bool(mode)
        switching = _switching.set(_switching.get() | {id(self)})
        try:
            for child in self.children():
                if id(child) not in _switching.get():
                    child.train(mode)
        finally:
            _switching.reset(switching)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Calls `function` on each module, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, required: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = required
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        _gradients.clear(self.parameters(), set_to_none)

    def to(self, target: Any = None, /, dtype: Any = None, *, device: DeviceLike | None = None) -> Self:
        """Moves it to a device, casts its floats to a dtype, or both. The parameters stay the same objects."""
        refuse_if_frozen("Module.to", "move the module before the step")
        if target is not None:
            device, dtype = (target, dtype) if isinstance(target, str | kp.Device) else (device, target)
        where, dtype = None if device is None else kp.device(device), None if dtype is None else as_dtype(dtype)
        if dtype is not None and not dtype.is_float:
            raise TypeError(f"a module can be cast only to a float dtype, not to {dtype}")
        specs: dict[Tensor, TensorSpec] = {}
        for module in self.modules():
            for _, x in module._members(Parameter):
                specs[x] = TensorSpec(x.shape, dtype or x.dtype, where or x.device)
            for _, x in module._own_buffers():
                specs[x] = TensorSpec(x.shape, module._buffer_dtype(dtype) if dtype else x.dtype, where or x.device)
        specs = {x: spec if x.dtype.is_float else spec._replace(dtype=x.dtype) for x, spec in specs.items()}
        # All are copied before any is replaced, so that a failure changes nothing.
        copies = [
            (x, spec.copy_of(x), None if x.grad is None else spec.copy_of(x.grad))
            for x, spec in specs.items()
            if spec != TensorSpec.of(x)
        ]
        for x, copy, grad in copies:
            was_required = x.requires_grad
            x._value.memory.is_replaced, copy._value.memory.owner = True, None
            Tensor.__init__(x, copy._value)
            x.requires_grad, x.grad = was_required, grad
        for module in self.modules():
            for _, weight in module._members(QuantizedTensor):
                weight.dtype = dtype or weight.dtype
        return self

    def _buffer_dtype(self, of_parameters: kp.DType) -> kp.DType:
        return of_parameters

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Detached views of the parameters and buffers, by PyTorch's names."""
        return {name: x.detach() for name, x in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copies `state` in, moved and cast. If anything does not fit, it changes nothing.

        Tied parameters need only one of their names.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict takes a mapping, such as T.load gives, not {type(state).__name__}")
        own, state = packed_alike(self, self._state(), state)
        names = {x: name for name, x in own.items() if name in state}
        missing = [name for name, x in own.items() if x not in names]
        unmatched = UnmatchedKeys(missing, [name for name in state if name not in own])
        if strict:
            require_keys(self, *unmatched)
        given = checked(self, state, {name: TensorSpec.of(x) for name, x in own.items() if name in state})
        with no_grad():
            # Pending copies cost nothing, and keep their values if `state` has views of what is being written.
            sources = {
                x: given[name].clone() if given[name].device is x.device else given[name] for x, name in names.items()
            }
            for x, source in sources.items():
                x[...] = source if source.device is x.device else TensorSpec.of(x).copy_of(source)
        return unmatched

    def _state(self) -> dict[str, Tensor | QuantizedTensor]:
        found: dict[str, Tensor | QuantizedTensor] = {}
        for prefix, module in self._walk():
            found |= {prefix + name: x for name, x in module._members(Parameter)}
            found |= {prefix + name: x for name, x in module._own_buffers() if module._buffers.get(name)}
            found |= {prefix + name: x for name, x in module._members(QuantizedTensor)}
        return found

    def __repr__(self) -> str:
        public = {name: value for name, value in vars(self).items() if name != "training" and name[0] != "_"}
        settings = ", ".join(f"{name}={value!r}" for name, value in public.items() if _is_plain(value))
        children = "".join(f"\n({name}): {child!r}" for name, child in self._members(Module)).replace("\n", "\n  ")
        return f"{type(self).__name__}({settings}{children}" + ("\n)" if children else ")")


def _within(name: str, value: object, kind: type) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kind):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{name}.{key}", item, kind)


def _distinct(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
