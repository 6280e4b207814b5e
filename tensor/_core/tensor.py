"""The tensor: a handle on a value, and on its edge in the autograd graph."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import kernelpy as kp
from kernelpy.interop.launches import open_hooks
from kernelpy.interop.traces import Descriptor
from tensor._core import fusion, sharing
from tensor._core.dtypes import BEYOND_NUMPY
from tensor._core.graph import Edge, Node
from tensor._core.modes import DEFAULT_DEVICE, DeviceLike, modes, refuse_if_frozen
from tensor._core.oplog import catch_up, logged_view
from tensor._core.values import Shape, Value, stored

_EDGE_ITEMS, _MAX_SHOWN = 3, 1000


class Tensor:
    """An array on one device, with gradients. Make one with `T.asarray`, `T.zeros` and the like."""

    __slots__ = (
        *("__weakref__", "_base", "_base_edge", "_grad", "_own_edge", "_rebase", "_recording", "_value"),
        *("_like", "_log", "_number"),  # of a promise under `T.jit`, which has none of the others yet
    )
    _like: Descriptor
    _log: Any
    _number: int
    __array_ufunc__ = None  # or NumPy would compute `array + tensor`, on the host
    _rebase: Callable[[Tensor], None]  # for a view: renews its edge, after a write has changed that of its base

    def __init__(self, value: Value, *, is_alias: bool = False) -> None:
        """An alias borrows the value of another tensor."""
        if type(value) is not Value:
            raise TypeError("make a tensor with T.asarray(data)")
        self._value = value
        self._own_edge: Edge | None = None
        self._grad: Tensor | None = None
        self._base: Tensor | None = None  # for a view: the tensor that owns the memory
        self._base_edge: Edge | None = None  # and what its edge was when this one's was set
        self._recording = None if (recording := modes.recording) is None else recording.token  # in which it was made
        if value.memory.owner is None and not is_alias:
            value.memory.owner = weakref.ref(self)

    def _hold(self, value: Value) -> None:
        self._value.memory.owner = None
        self._value, value.memory.owner = value, weakref.ref(self)

    def _array(self) -> kp.Array:
        """The elements, to be read at once and not written."""
        return fusion.evaluate(self._value)

    def __kernelpy_array__(self, written: bool) -> kp.Array:
        if open_hooks:
            sharing.prepare_for_capture(self._value, written)
        array = fusion.evaluate(self._value)
        if written:
            fusion.prepare_to_write(self._value.memory)
        return array

    def __kernelpy_share__(self) -> None:
        sharing.share(self._value)

    shape: Shape = property(operator.attrgetter("_value.descriptor.shape"))  # type: ignore[assignment]
    dtype: kp.DType = property(operator.attrgetter("_value.descriptor.dtype"))  # type: ignore[assignment]
    device: kp.Device = property(operator.attrgetter("_value.descriptor.device"))  # type: ignore[assignment]
    size: int = property(operator.attrgetter("_value.descriptor.size"))  # type: ignore[assignment]

    @property
    def ndim(self) -> int:
        return len(self._value.descriptor.shape)

    # Gradients

    @property
    def _edge(self) -> Edge | None:
        if self._base is not None and self._base._own_edge is not self._base_edge:
            self._rebase(self)
        if (recording := modes.recording) is not None and self._recording is not recording.token:
            recording.required.setdefault(id(self), (weakref.ref(self), self._own_edge is not None))
        return self._own_edge

    @property
    def requires_grad(self) -> bool:
        return self._edge is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if bool(required) == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed only on a leaf; use .detach() for a result")
        if not self.dtype.is_inexact:
            raise TypeError(f"only floats and complex numbers can require gradients, and this holds {self.dtype}")
        catch_up()
        self._base, self._own_edge = None, None
        if required:
            node = Node((), None, None)
            node.leaf = weakref.ref(self)
            self._own_edge = Edge(node, 0, self._value.descriptor)

    def requires_grad_(self, required: bool = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = required
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether no taped op made it. `backward` gives `.grad` to leaves alone."""
        return self._edge is None or self._edge.node.leaf is not None

    @property
    def grad(self) -> Tensor | None:
        recording = modes.recording
        if recording is not None and self._recording is not recording.token and self not in recording.grads_before:
            recording.grads_read.setdefault(self, self._grad)
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and not isinstance(grad, Tensor):
            raise TypeError(f".grad is a tensor or None, not {type(grad).__name__}")
        if grad is not None and (grad.shape, grad.dtype, grad.device) != (self.shape, self.dtype, self.device):
            raise ValueError(f"a tensor {self._description()} cannot have a gradient {grad._description()}")
        self._set_grad(grad)

    def _set_grad(self, grad: Tensor | None) -> None:
        if (recording := modes.recording) is not None and self._recording is not recording.token:
            recording.grads_before.setdefault(self, self._grad)
        elif grad is not None and modes.log is not None:
            modes.log.leaves.append(self)
        self._grad = grad

    @logged_view
    def detach(self) -> Tensor:
        """A view that requires no gradient."""
        self._array()
        return Tensor(self._value)

    # Reading

    def numpy(self) -> np.ndarray[Any, Any]:
        """A detached copy on the host. It waits for the device."""
        refuse_if_frozen("reading a value", "return the tensor and read it outside, or choose with T.where")
        return fusion.read(self._value)  # type: ignore[no-any-return]

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; reduce it first, as with .any()")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("np.asarray copies a tensor; np.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        refuse_if_frozen("sharing a tensor with another library", "return it and share it outside")
        options: dict[str, Any] = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        if copy:
            return self._array().__dlpack__(**options)
        capsule = self.__kernelpy_array__(written=True).__dlpack__(**options)
        self._value.memory.is_foreign = True
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array().__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.ndim:
            raise TypeError(f"only a 0-d tensor of integers is an index, and this is one {self._description()}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(), self.device.name, self.requires_grad), (None, {"_grad": self._grad})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if modes.recording is not None:
            return f"<tensor {self._description()}, being recorded>"
        host = self.numpy().astype(np.float32) if self.dtype in BEYOND_NUMPY else self.numpy()
        shown = np.array2string(host, separator=", ", prefix="tensor(", threshold=_MAX_SHOWN, edgeitems=_EDGE_ITEMS)
        notes = [f"shape={self.shape}"] * (not 0 < self.size <= _MAX_SHOWN) + [f"dtype={self.dtype}"]
        notes += [f"device='{self.device}'"] * (self.device != DEFAULT_DEVICE)
        notes += ["requires_grad=True"] * self.requires_grad
        return f"tensor({shown}, {', '.join(notes)})"

    def _description(self) -> str:
        return f"of {self.dtype} with shape {self.shape} on {self.device}"

    if TYPE_CHECKING:  # these are ops, which are built on this class, so `tensor/_methods.py` attaches them

        def __add__(self, other: Any, /) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __setitem__(self, key: Any, value: Any, /) -> None: ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType: ...
        def backward(self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False) -> None: ...
        def sum(self, *args: Any, **options: Any) -> Tensor: ...
        def to(self, device: DeviceLike) -> Tensor: ...
        def split(self, *args: Any, **options: Any) -> tuple[Tensor, ...]: ...

        __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = __imul__ = __add__
        __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = __rfloordiv__ = __ifloordiv__ = __add__
        __mod__ = __rmod__ = __imod__ = __pow__ = __rpow__ = __ipow__ = __matmul__ = __rmatmul__ = __imatmul__ = __add__
        __and__ = __rand__ = __iand__ = __or__ = __ror__ = __ior__ = __xor__ = __rxor__ = __ixor__ = __add__
        __lshift__ = __rlshift__ = __ilshift__ = __rshift__ = __rrshift__ = __irshift__ = __getitem__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __add__  # type: ignore[assignment]
        __pos__ = __abs__ = __invert__ = clone = conj = __neg__
        prod = mean = var = std = max = min = argmax = argmin = any = all = sum
        astype = squeeze = clip = reshape = transpose = flatten = to_device = sum
        logsumexp = scatter_add = masked_fill = swapaxes = sum
        chunk = topk = split
        T: Tensor
        mT: Tensor
        real: Tensor
        imag: Tensor


def _restored(host: np.ndarray[Any, Any], device: str, requires_grad: bool) -> Tensor:
    refuse_if_frozen("unpickling a tensor", "load it before the step")
    return Tensor(stored(kp.asarray(host, device=device))).requires_grad_(requires_grad)


def require_tensors(name: str, *tensors: object) -> kp.Device:
    """The device that they are all on."""
    device = None
    for each in tensors:
        if not isinstance(each, Tensor):
            way_out = getattr(type(each), "_conversion_hint", "make one with T.asarray")
            raise TypeError(f"{name} takes tensors, not {type(each).__name__}; {way_out}")
        if device is None:
            device = each.device
        elif each.device is not device:
            if modes.step is not None and modes.step.gather(tensors):
                return require_tensors(name, *tensors)
            raise ValueError(f"{name} got tensors on both {device} and {each.device}; move one with .to(device)")
    if device is None:
        raise TypeError(f"{name} needs at least one tensor")
    return device
