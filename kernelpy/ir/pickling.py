"""Pickles IR for another process, where its ops, types and constants must be that process's own objects."""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from functools import cache
from types import FunctionType
from typing import Any

from kernelpy.ir.nodes import Const, Position, const, interned_position
from kernelpy.ir.ops import TABLE, Op
from kernelpy.ir.types import DType, PackType, pack

_SAFE_PACKAGES = frozenset({"kernelpy", "numpy", "ml_dtypes", *sys.stdlib_module_names})


def dumps(thing: object) -> bytes:
    """It is a `PicklingError` if loading it would import a module of the user's."""
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(thing)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Const:
            return const, (thing.dtype, thing.scalar)
        if kind is Position:
            return interned_position, (thing.id, thing.axis, thing.dtype, thing.group_size)
        if kind is PackType:
            return pack, (thing.element, thing.count)
        if kind is Op and thing in TABLE.values():
            return _op, (thing.name,)
        if kind is Op or kind is DType:
            return pkgutil.resolve_name, (_global_name(id(thing)),)
        if isinstance(thing, type | FunctionType) and str(thing.__module__).partition(".")[0] not in _SAFE_PACKAGES:
            raise pickle.PicklingError(f"{thing!r} is not ours")
        return NotImplemented


def _op(name: str) -> Op:
    return TABLE[name]


@cache
def _global_name(identity: int) -> str:
    """Of an object that one of our modules defines. The IR's own modules are the cheapest to import."""
    ours = [name for name in sys.modules.copy() if name.startswith("kernelpy.")]
    for module in sorted(ours, key=lambda name: not name.startswith("kernelpy.ir.")):
        for name, value in vars(sys.modules[module]).copy().items():
            if id(value) == identity:
                return f"{module}:{name}"
    raise pickle.PicklingError("an op or a type has no global name")
