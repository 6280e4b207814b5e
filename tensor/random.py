"""Seeded random tensors. The state lives on the device, so each replay of `T.jit` draws new numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.dtypes import DEFAULT_FLOAT, DEFAULT_INT, as_dtype, index_dtype, require_real, scalar, working_dtype
from tensor._core.layouts import as_floats, as_shape
from tensor._core.modes import DeviceLike, chosen_device, no_grad
from tensor._core.oplog import logged_with_numbers, report_draw, turns
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, stored
from tensor._generator import Generator
from tensor._ops import distributions
from tensor._ops.creation import ShapeLike
from tensor._ops.mapping import cast
from tensor._ops.truncation import truncated

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "get_state",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "uniform",
]

_MAX_SHUFFLED_ONCE = 1024  # among more, two 32-bit keys are too likely to tie


_default = Generator()


def seed(seed: int) -> None:
    """Seeds the generator that is used unless another is given, as by dropout and by new modules."""
    _default.seed(seed)


def get_state() -> dict[str, Tensor]:
    """The state of the default generator, as tensors that `T.save` takes."""
    return _default.get_state()


def set_state(state: Mapping[str, Tensor]) -> None:
    """Puts the default generator back as `get_state` found it."""
    _default.set_state(state)


def uniform(
    shape: ShapeLike = (),
    low: float = 0.0,
    high: float = 1.0,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Floats from `low` up to, but not including, `high`; or complex numbers with two such parts."""
    dtype = _inexact_dtype("uniform", dtype)
    part = dtype.real
    if not (-part.max <= low <= high <= part.max and high - low <= working_dtype(part).max):
        raise ValueError(f"uniform needs low <= high, within the range of {dtype}, but got {low} and {high}")
    greatest = float(np.nextafter(part(high), part(low)))
    bounds = (scalar(bound, working_dtype(part)) for bound in (low, high, greatest))
    out = _drawn(distributions.uniform, shape, dtype, device, generator, *bounds)
    return out.requires_grad_() if requires_grad else out


def normal(
    shape: ShapeLike = (),
    mean: complex = 0.0,
    std: float = 1.0,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Floats from a normal distribution. Each part of a complex number has half of the variance."""
    dtype = _inexact_dtype("normal", dtype)
    if not std >= 0:
        raise ValueError(f"normal needs std >= 0, but got {std}")
    given = (0, std * math.sqrt(0.5)) if dtype.is_complex else (mean, std)
    moments = (scalar(moment, working_dtype(dtype.real)) for moment in given)
    out = _drawn(distributions.normal, shape, dtype, device, generator, *moments)
    out = out + mean if dtype.is_complex and mean else out
    return out.requires_grad_() if requires_grad else out


def rand(
    *shape: Any,
    dtype: Any = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`uniform` in [0, 1). It takes the lengths, or one sequence of them."""
    lengths = shape[0] if len(shape) == 1 else shape
    return uniform(lengths, dtype=dtype, device=device, generator=generator, requires_grad=requires_grad)


def randn(
    *shape: Any,
    dtype: Any = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The standard `normal`. It takes the lengths, or one sequence of them."""
    lengths = shape[0] if len(shape) == 1 else shape
    return normal(lengths, dtype=dtype, device=device, generator=generator, requires_grad=requires_grad)


def randint(
    low: int,
    high: int,
    shape: ShapeLike = (),
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Integers from `low` up to, but not including, `high`. `randint(high, shape)`, with a tuple, starts at 0."""
    if isinstance(high, tuple | list):
        low, high, shape = 0, low, high
    low, high, dtype = operator.index(low), operator.index(high), as_dtype(DEFAULT_INT if dtype is None else dtype)
    if not dtype.is_integer:
        raise TypeError(f"randint gives integers, not {dtype}")
    if not dtype.min <= low < high <= dtype.max + 1:
        raise ValueError(f"randint needs low < high, within the range of {dtype}, but got {low} and {high}")
    most = scalar(high - low - 1, kp.u32 if high - low <= 2**32 else kp.u64)
    return _drawn(distributions.integer, shape, dtype, device, generator, scalar(low, dtype), most)


def bernoulli(
    shape: ShapeLike = (), p: float = 0.5, *, device: DeviceLike | None = None, generator: Generator | None = None
) -> Tensor:
    """Bools, each true with probability `p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"a probability is from 0 to 1, but got {p}")
    return _drawn(distributions.bernoulli, shape, kp.bool, device, generator, np.float32(p))


def permutation(
    n: int, *, dtype: Any = None, device: DeviceLike | None = None, generator: Generator | None = None
) -> Tensor:
    """The integers below `n`, in a random order."""
    dtype = index_dtype(operator.index(n)) if dtype is None else as_dtype(dtype)
    if not dtype.is_integer or n - 1 > dtype.max:
        raise TypeError(f"permutation needs an integer dtype that holds {n - 1}, not {dtype}")

    def shuffled() -> Tensor:
        return ops.argsort(_drawn(distributions.word, n, kp.u32, device, generator))

    return cast(shuffled() if n <= _MAX_SHUFFLED_ONCE else shuffled()[shuffled()], dtype)


def categorical(
    logits: Tensor,
    axis: int = -1,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """A position along `axis`, drawn with the probabilities `softmax(logits)`.

    It is among the `top_k` likeliest, and then among the fewest of those that hold `top_p` of their probability.
    """
    device = require_tensors("categorical", logits)
    require_real("categorical", logits.dtype)
    with no_grad():
        logits = cast(logits, working_dtype(_inexact_dtype("categorical", logits.dtype)))
        greatest = ops.max(logits, axis=axis, keepdims=True)
        _require_finite[greatest.size](greatest.reshape(-1))
        logits = truncated(logits - greatest, axis, top_k, top_p)
        return ops.argmax(logits + _drawn(distributions.gumbel, logits.shape, kp.f32, device, generator), axis=axis)


@kp.kernel
def _require_finite(greatest: Any) -> None:
    row = kp.global_id()
    assert kp.isfinite(greatest[row]), f"row {row} of the logits has NaN or infinity, or only -inf"


def _inexact_dtype(name: str, given: Any) -> kp.DType:
    dtype = as_dtype(DEFAULT_FLOAT if given is None else given)
    if not dtype.is_inexact:
        raise TypeError(f"{name} works with floats, not {dtype}")
    return dtype


def _drawn(
    distribution: Callable[..., Any],
    shape: ShapeLike,
    dtype: kp.DType,
    device: DeviceLike | None,
    generator: Generator | None,
    *parameters: Any,
) -> Tensor:
    if not isinstance(generator, Generator | None):
        raise TypeError(f"a generator is a T.random.Generator, not {type(generator).__name__}")
    return _draw(
        distribution, as_shape(shape), dtype, (generator or _default)._state_on(chosen_device(device)), *parameters
    )


@logged_with_numbers
def _draw(distribution: Callable[..., Any], shape: Shape, dtype: kp.DType, state: Tensor, *parameters: Any) -> Tensor:
    out = kp.empty(math.prod(shape), dtype, state.device)
    report_draw()
    floats = as_floats(out).reshape(-1)
    with turns.random_lock:
        distributions.draw[floats.size](distribution, state, floats, *parameters)
        distributions.advance[1](state)
    return Tensor(stored(out.reshape(shape)))
