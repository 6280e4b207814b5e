"""Named tensors in safetensors files."""

from __future__ import annotations

import io
import json
import math
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import kernelpy as kp
from kernelpy.staging import staging
from tensor._core.dtypes import BEYOND_NUMPY, FLOATS, SIGNED, UNSIGNED
from tensor._core.modes import DeviceLike, chosen_device, refuse_if_frozen
from tensor._core.tensor import Tensor
from tensor._core.values import stored
from tensor._ops.quantized import QuantizedTensor
from tensor._ops.views import view_as_complex, view_as_real

_NAMES = {dtype: str(dtype).upper().replace("F8", "F8_") for dtype in (kp.bool, *SIGNED, *UNSIGNED, *FLOATS)}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()} | {"C64": kp.c64}
_METADATA = "__metadata__"
_QUANTIZED, _QUANTIZED_VERSION = "kernelpy.quantized", 1  # a key of the metadata, and the layout of the data
_COMPLEX = "kernelpy.complex"  # a key of the metadata, for the names of those that are stored as pairs of floats
_UNSHARDED, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_ZIP_SIGNATURE = b"PK\x03\x04"


def save(mapping: Mapping[str, Tensor | QuantizedTensor], path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file. If anything fails, what was at `path` is still there."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"save takes a mapping of names to tensors, such as a state_dict, not {type(mapping).__name__}")
    for name, tensor in mapping.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"{name!r} cannot name a saved tensor; use a string other than {_METADATA!r}")
        if not isinstance(tensor, Tensor | QuantizedTensor):
            raise TypeError(f"save takes a flat mapping of tensors, but {name!r} is {type(tensor).__name__}")
    plain = {name: x.data if isinstance(x, QuantizedTensor) else x for name, x in mapping.items()}
    paired = [name for name, x in plain.items() if x.dtype.is_complex]  # since the format has no complex128
    plain |= {name: view_as_real(plain[name].detach()) for name in paired}
    arrays = {name: np.asarray(tensor.numpy(), order="C") for name, tensor in plain.items()}
    layouts = {name: _layout(x) for name, x in mapping.items() if isinstance(x, QuantizedTensor)}
    metadata = {key: json.dumps(notes) for key, notes in ((_QUANTIZED, layouts), (_COMPLEX, paired)) if notes}
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}, which is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}, since there is no folder {target.parent}")
    with staging(target.parent) as folder:  # the library makes a temporary file of its own, beside the one it is given
        (partial := folder / "partial").touch()
        mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
        try:
            safetensors.numpy.save_file(arrays, partial, metadata or None)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)


def load(path: str | os.PathLike[str], *, device: DeviceLike | None = None) -> dict[str, Any]:
    """The tensors of a safetensors file, by name. Those that were saved quantised are so again.

    `path` may also be the index of a sharded checkpoint, or the folder that has it.
    """
    refuse_if_frozen("loading a file", "load it before the step")
    path, where = Path(path), chosen_device(device)
    if path.is_dir():
        found = [path / name for name in (_UNSHARDED, _INDEX) if (path / name).exists()]
        if not found:
            raise FileNotFoundError(f"cannot load the folder {path}, which has neither {_UNSHARDED} nor {_INDEX}")
        if len(found) > 1:
            raise ValueError(f"the folder {path} has both {_UNSHARDED} and {_INDEX}; name the one to load")
        (path,) = found
    return _load_shards(path, where) if path.name.endswith(".index.json") else _load_file(path, where)


def _load_shards(index: Path, where: kp.Device) -> dict[str, Any]:
    try:
        files = {name: index.with_name(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {index}: it needs a weight_map of names to files beside it ({error})") from None
    if missing := [file.name for file in files.values() if not file.is_file()]:
        raise FileNotFoundError(f"cannot load {index}: its shard {missing[0]} is missing")
    shards = {file: _load_file(file, where) for file in dict.fromkeys(files.values())}
    if absent := [name for name, file in files.items() if name not in shards[file]]:
        raise ValueError(f"cannot load {index}: {absent[0]!r} is not in {files[absent[0]].name}, as it says")
    return {name: shards[file][name] for name, file in files.items()}


def _load_file(path: Path, where: kp.Device) -> dict[str, Any]:
    tensors = {}
    with open(path, "rb") as file:
        entries = _entries(path, file)
        metadata, start = entries.pop(_METADATA, None) or {}, file.tell()
        # The largest go first, so that a copy on its way to the device adds least to the peak.
        for name in sorted(entries, key=lambda name: -math.prod(entries[name]["shape"])):
            entry = entries[name]
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise ValueError(f"{name!r} in {path} has the dtype {entry['dtype']}, which tensors lack")
            if not where.supports(dtype):
                raise kp.DeviceError(f"{name!r} in {path} has the dtype {dtype}, which {where} lacks; load it on cpu")
            file.seek(start + entry["data_offsets"][0])
            tensors[name] = Tensor(stored(_read(file, tuple(entry["shape"]), dtype, where)))
    tensors |= _complex(path, metadata.get(_COMPLEX, "[]"), tensors)
    return {name: tensors[name] for name in entries} | _quantized(path, metadata.get(_QUANTIZED, "{}"), tensors)


def _complex(path: Path, names: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return {name: Tensor(stored(view_as_complex(tensors[name])._array())) for name in json.loads(names)}
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the complex tensors of {path}: {reason}") from None


def _layout(x: QuantizedTensor) -> dict[str, Any]:
    dtype = _NAMES[x.dtype]
    return {"version": _QUANTIZED_VERSION, "format": x.format, "shape": x.shape, "axis": x.axis, "dtype": dtype}


def _quantized(path: str | os.PathLike[str], layouts: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    found = {}
    try:
        for name, layout in json.loads(layouts).items():
            if layout["version"] != _QUANTIZED_VERSION:
                raise ValueError(f"{name!r} has version {layout['version']!r} of the layout; upgrade kernelpy")
            described = tuple(layout["shape"]), layout["format"], layout["axis"], _DTYPES[layout["dtype"]]
            found[name] = QuantizedTensor(tensors[name], *described)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the quantised tensors of {path}: {reason}") from None
    return found


def _entries(path: str | os.PathLike[str], file: io.BufferedReader) -> dict[str, Any]:
    """The header, once the library has checked it. Its own reader would hold the file and a copy in memory."""
    prefix = file.read(8)
    try:
        with safetensors.safe_open(path, "numpy"):  # type: ignore[no-untyped-call, unused-ignore]
            header: dict[str, Any] = json.loads(file.read(int.from_bytes(prefix, "little")))
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: {_diagnosis(prefix, file)} ({error})") from None
    return header


def _diagnosis(prefix: bytes, file: io.BufferedReader) -> str:
    if prefix.startswith(_ZIP_SIGNATURE):
        return "it is a zip archive, as torch.save and numpy.savez write, and not a safetensors file"
    if file.peek(1)[:1] not in (b"{", b""):
        return "it is not a safetensors file"
    cut = _first_cut_off(file, int.from_bytes(prefix, "little"))
    return "it is truncated or damaged" if cut is None else f"it is truncated, before the end of the tensor {cut!r}"


def _first_cut_off(file: io.BufferedReader, header_bytes: int) -> str | None:
    """The first tensor that ends beyond the file, if the header is whole."""
    data_bytes = os.fstat(file.fileno()).st_size - file.tell() - header_bytes
    if data_bytes < 0 or header_bytes > _MAX_HEADER_BYTES:
        return None
    try:
        header = json.loads(file.read(header_bytes))
        ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != _METADATA}
        return min((name for name in ends if ends[name] > data_bytes), key=ends.__getitem__, default=None)
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


def _read(file: io.BufferedReader, shape: tuple[int, ...], dtype: kp.DType, device: kp.Device) -> kp.Array:
    if device.capabilities.host_memory and dtype not in BEYOND_NUMPY:
        _fill(np.from_dlpack(array := kp.empty(shape, dtype, device)), file)
        return array
    _fill(host := np.empty(shape, dtype.dtype), file)
    return kp.asarray(host, device=device)


def _fill(host: np.ndarray[Any, Any], file: io.BufferedReader) -> None:
    raw = host.reshape(-1).view(np.uint8)
    if file.readinto(raw.data) != raw.size:
        raise ValueError(f"cannot load {file.name}: it was truncated while it was being read")
    if host.dtype == bool and raw.max(initial=0) > 1:
        raise ValueError(f"cannot load {file.name}: it is damaged, since a bool is neither 0 nor 1")
