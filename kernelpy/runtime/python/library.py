"""Has the CPU compute `exp` and the like, so that they have the bits that they have in a compiled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import FunctionType
from typing import Any, cast

import numpy as np

from kernelpy.backends import backlog
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op
from kernelpy.lang.intrinsics.threads import global_id
from kernelpy.lang.scalars import Scalar, apply
from kernelpy.lang.tracer import intrinsic
from kernelpy.runtime import devices
from kernelpy.runtime.arguments import Arguments
from kernelpy.runtime.parameters import Const, Parameters
from kernelpy.runtime.signature import Signature
from kernelpy.runtime.specialisation import Specialisation


@intrinsic
def _apply(op: Op, *operands: Any) -> Scalar:
    return apply(op, *operands)


def _maths(op: Const, out: Any, *operands: Any) -> None:
    i = global_id()
    out[i] = _apply(op, *[x[i] for x in operands])  # type: ignore[arg-type]


_FUNCTION = cast(FunctionType, _maths)
_PARAMETERS = Parameters(_FUNCTION)


@cache
def _compiled(signature: Signature) -> Specialisation:
    return Specialisation(_FUNCTION, _PARAMETERS, signature, None, checked=False, fast_math=False)


def library_function(op: Op, operands: Sequence[Array]) -> Array:
    spread = np.broadcast_arrays(*operands)
    out = np.empty(spread[0].size, spread[0].dtype)
    given = op, out, *(x.flatten() for x in spread)
    arguments = Arguments("maths", _PARAMETERS.taking(len(given)), given, out.shape, None, in_host_memory=True)
    with backlog.at_once():
        _compiled(arguments.signature).launch(devices.device("cpu"), out.shape, arguments)
    return out.reshape(spread[0].shape)
