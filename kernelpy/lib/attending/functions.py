"""`attention` and `attention_gradients`, which check a call and hand it to the plain kernels or the general one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.lib.attending import launches
from kernelpy.lib.attending.call import Call, Options, Score, Window, checked_call
from kernelpy.lib.attending.dropout import checked_dropout
from kernelpy.lib.operands import DeviceOption, Place, Shape, borrowed, dtype_of
from kernelpy.lib.reducers import working_dtype


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    mask: Any = None,
    scale: float | None = None,
    window: Window | None = None,
    lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    score: Score | None = None,
    operands: Sequence[Any] = (),
    out: kp.Array | None = None,
    return_statistics: bool = False,
    device: DeviceOption = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for arrays of shape `(..., heads, length, dim)`, whose leading axes broadcast.

    `k` and `v` may have fewer heads, which groups of query heads share. Only the first `lengths` keys of each sequence
    count, and the last query lines up with the last of them: `causal` hides the keys after a query's own, and `window`
    is how many it sees before and after. The scaled scores go through `score(score, batch, head, query, key,
    *operands)`. Then a `mask` of floats is added, or one of bools hides where it is false. `dropout` needs a `seed`.
    A query that sees no key gives zeros. The result is written to `out`, if that is given, which may be a view.
    With `return_statistics` it comes in a pair, with what saves `attention_gradients` some work, or with None.
    """
    q, k, v = borrowed((q, k, v))
    place = Place.of(device, q, k, v, *[x for x in (mask, lengths, seed, out) if x is not None], *operands)
    options = Options(mask, scale, window, lengths, checked_dropout("attention", place, dropout, seed), score, operands)
    call = checked_call("attention", place, q, k, v, causal, options)
    result = place.empty(call.shape, dtype_of(call.q)) if out is None else _target("out", out, call, call.shape)
    statistics = launches.forward(call, result, return_statistics) if result.size else None
    if not return_statistics:
        return place.to_caller(result)
    return place.to_caller(result), None if statistics is None else place.to_caller(statistics)


def attention_gradients(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    d_out: Any,
    causal: bool = False,
    *,
    mask: Any = None,
    scale: float | None = None,
    window: Window | None = None,
    lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    score: Score | None = None,
    operands: Sequence[Any] = (),
    wrt: Sequence[str] = ("q", "k", "v"),
    into: Mapping[str, kp.Array] | None = None,
    statistics: Any = None,
    device: DeviceOption = None,
) -> tuple[Any, ...]:
    """The gradients of the arrays that `wrt` names, given the result of `attention` and its gradient.

    The other names are `"mask"`, `"operands[0]"` and so on, whose gradients have their own shapes. Those of `q`, `k`
    and `v` have the whole batch of `out`, except for grouped heads: sum them over any axes that were broadcast.
    A query that sees no key has a gradient of 0, and adds nothing to the others.
    `into` may give an array or a view for the gradient of `q`, `k` or `v` to be written to. `statistics` are
    those that `attention` returned for the same arguments.
    """
    name = "attention_gradients"
    q, k, v, out, d_out = borrowed((q, k, v, out, d_out))
    place = Place.of(
        device, q, k, v, out, d_out, mask, lengths, seed, statistics, *operands, *(into := into or {}).values()
    )
    mask = None if mask is None else place.to_device(mask)
    options = Options(mask, scale, window, lengths, checked_dropout(name, place, dropout, seed), score, operands)
    call = checked_call(name, place, q, k, v, causal, options)
    out, d_out, dtype = place.to_device(out), place.to_device(d_out), dtype_of(call.q)
    for role, x in (("out", out), ("d_out", d_out)):
        if dtype_of(x) is not dtype:
            raise TypeError(f"{name} takes floats of one dtype, but q is {dtype} and {role} {dtype_of(x)}")
        if x.shape != call.shape:
            raise ValueError(f"attention gives the shape {call.shape} for this q, k and v, but {role} has {x.shape}")
    known = _differentiable(call)
    if isinstance(wrt, str) or not wrt or any(each not in known for each in wrt):
        raise ValueError(f"wrt is a sequence of names of the arrays of floats, which here are {known}; got {wrt!r}")
    inputs = {each: getattr(call, each) for each in "qkv" if each in wrt}
    if not into.keys() <= inputs.keys():
        raise ValueError(f"into has arrays for q, k or v, each of which is in wrt; got {list(into)} and {wrt!r}")
    into = {each: _target(f"into[{each!r}]", x, call, call.gradient_shape(inputs[each])) for each, x in into.items()}
    if statistics is not None:
        statistics, shape = place.to_device(statistics), (math.prod(call.batch), 2, call.q.shape[-2])
        if statistics.shape != shape or dtype_of(statistics) is not working_dtype(dtype):
            found_as = f"{dtype_of(statistics)} of shape {statistics.shape}"
            raise ValueError(f"attention's statistics here are {working_dtype(dtype)} of shape {shape}, not {found_as}")
    found = launches.backward(call, out, d_out, [each for each in known if each in wrt], into, statistics)
    if "mask" in found:
        found["mask"] = found["mask"].reshape(mask.shape)
    return tuple(place.to_caller(found[each]) for each in wrt)


def _target(role: str, x: Any, call: Call, shape: Shape) -> kp.Array:
    if not isinstance(x, kp.Array):
        raise TypeError(f"{role} is a kp.Array, not {type(x).__name__}")
    if x.shape != shape or x.dtype is not dtype_of(call.q):
        raise ValueError(f"{role} must be {dtype_of(call.q)} of shape {shape}, but is {x.dtype} of shape {x.shape}")
    return x


def _differentiable(call: Call) -> list[str]:
    options = call.options or Options()
    others = {"mask": options.mask} | {f"operands[{number}]": x for number, x in enumerate(options.operands)}
    arrays = {name: x for name, x in others.items() if isinstance(x, kp.Array | np.ndarray)}
    return ["q", "k", "v", *(name for name, x in arrays.items() if dtype_of(x).is_float)]
