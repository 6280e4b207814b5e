"""Tensors from other data, and copies on another device or of another dtype."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import Number, as_dtype, common_dtype, require_castable
from tensor._core.modes import DeviceLike, chosen_device, modes, refuse_if_frozen, unrecorded
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops import mapping
from tensor._ops.inspection import result_type
from tensor._ops.joining import stack


def asarray(
    obj: Any,
    /,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of numbers, nested sequences, an array or a buffer. Foreign data is copied, unless `copy=False`.

    Arrays keep their dtype; Python floats become f32, complex numbers c64, and ints i32, or i64 if they do not fit.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Tensor):
        result = _converted(obj, dtype, device, True if copy is None and _stands_for_numpy(obj) else copy)
        result = result.detach() if result is obj and requires_grad and not obj.requires_grad else result
    elif copy is False:
        result = _converted(_shared(obj), dtype, device, copy)
    elif not isinstance(obj, list | tuple):
        result = _copied(obj, dtype, device)
    elif tensors := _tensors_in(obj):
        where = require_tensors("asarray", *tensors) if device is None else kp.device(device)
        result = _stacked(obj, dtype or result_type(*_leaves(obj)), where)
    else:
        result = _uploaded(obj, dtype, chosen_device(device))
    return result.requires_grad_() if requires_grad else result


def _stands_for_numpy(x: Tensor) -> bool:
    may_be = modes.recording is not None or (modes.step is not None and modes.step.has_arrays)
    return may_be and x._value.memory.stands_for_numpy


def _shared(obj: Any) -> Tensor:
    refusal = f"a tensor cannot share the memory of this {type(obj).__name__}, so copy=False is impossible"
    array = _as_array(obj)
    if not hasattr(array, "__dlpack__") or isinstance(array, np.generic):
        raise ValueError(refusal)
    try:
        return from_dlpack(array)
    except BufferError as error:
        raise ValueError(f"{refusal}: {error}") from None


def _copied(obj: Any, dtype: kp.DType | None, device: DeviceLike | None) -> Tensor:
    """What is on the host goes to the default device, and what is on a GPU stays there."""
    array = _as_array(obj)
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray | np.generic):
        try:
            shared = from_dlpack(array)
        except BufferError:
            if not hasattr(array, "__array__"):
                raise
            return _uploaded(np.asarray(array), dtype, chosen_device(device))
        return _converted(
            shared, dtype, chosen_device(device) if shared.device.capabilities.host_memory else device, True
        )
    return _uploaded(array, dtype, chosen_device(device))


def _as_array(obj: Any) -> Any:
    """A buffer, or an object with `__array__` alone, as a NumPy array of its own dtype."""
    if isinstance(obj, Number | np.generic) or hasattr(obj, "__dlpack__"):
        return obj
    try:
        return np.asarray(obj if hasattr(obj, "__array__") else memoryview(obj))
    except TypeError:
        return obj


def _tensors_in(items: Sequence[Any]) -> list[Tensor]:
    if {*map(type, items)} <= {bool, int, float, complex}:  # the usual case, with no loop in Python
        return []
    inner = [_tensors_in(item) for item in items if isinstance(item, list | tuple)]
    return [item for item in itertools.chain(items, *inner) if isinstance(item, Tensor)]


def _leaves(obj: Any) -> list[Any]:
    return [leaf for item in obj for leaf in _leaves(item)] if isinstance(obj, list | tuple) else [obj]


def _stacked(obj: Any, dtype: kp.DType, device: kp.Device) -> Tensor:
    if isinstance(obj, list | tuple) and _tensors_in(obj):
        return stack([_stacked(item, dtype, device) for item in obj])
    return asarray(obj, dtype=dtype, device=device)


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's array. Ops on it are never deferred."""
    if isinstance(x, Tensor):
        return _converted(x.detach(), None, device, copy)
    value = stored(x if isinstance(x, kp.Array) else kp.from_dlpack(x))
    value.memory.is_foreign = True
    return _converted(Tensor(value), None, device, copy)


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """A cast. Floats become integers by truncating and saturating. With `copy=False`, it may be `x` itself."""
    require_tensors("astype", x)
    return _converted(x, as_dtype(dtype), device, copy or None)


@logged
def evaluate(*tensors: Tensor) -> None:
    """Launches whatever is pending for these tensors. It does not wait for the device."""
    for each in tensors:
        require_tensors("evaluate", each)
        each._array()


def _converted(x: Tensor, dtype: kp.DType | None, device: DeviceLike | None, copy: bool | None) -> Tensor:
    dtype, home, where = dtype or x.dtype, x.device, x.device if device is None else kp.device(device)
    if dtype is x.dtype and where is home:
        return mapping.copy(x) if copy else x
    if copy is False:
        raise ValueError(f"a tensor of {x.dtype} on {home} cannot become one of {dtype} on {where} without a copy")
    if where is home:
        return mapping.cast(x, dtype)
    require_castable(x.dtype, dtype)
    refuse_if_frozen("a move to another device", "keep the step on one device")
    moved = Tensor(stored(kp.asarray(x.numpy(), dtype, where)))
    return tape.derive(moved, (x, _converted, None, home, None))


def _uploaded(data: Any, dtype: kp.DType | None, device: kp.Device) -> Tensor:
    if (recording := modes.recording) is None:
        return Tensor(stored(_on_device(data, dtype, device)))
    if isinstance(data, np.ndarray):
        refuse_if_frozen("the upload of a NumPy array", "pass it as an argument, or make the tensor beforehand")
    with unrecorded():
        constant = _uploaded(data, dtype, device)
    recording.constants.append(constant._value.memory)
    return mapping.copy(constant)  # the step may write to it, and each replay must start afresh


def _on_device(data: Any, dtype: kp.DType | None, device: kp.Device) -> kp.Array:
    """Code that is written for the standard expects `asarray` to take any Python float, which `kp.asarray` does not."""
    try:
        return kp.asarray(data, dtype, device)
    except OverflowError:
        host = np.asarray(data)
        if dtype is not None or host.dtype.kind not in "fc":
            raise
        default = common_dtype((), (host.item(0),))
        if not (too_large := host[np.isfinite(host) & np.isinf(default(host))]).size:
            raise
    message = f"{too_large[0]} is too large for {default}, the default, and becomes infinite; pass a dtype"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return kp.asarray(data, default, device)
