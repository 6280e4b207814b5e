"""Running sums and products, and scans and reductions by a user's function.

Each takes a logarithmic number of steps on whole tiles. The operands of a step are always neighbours, in their order,
so a function must be associative, but need not commute.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Shape, broadcast, const
from kernelpy.ir.updates import identity
from kernelpy.lang.intrinsics.tiles.arithmetic import accumulator
from kernelpy.lang.intrinsics.tiles.rearranging import broadcast_to, part, take
from kernelpy.lang.intrinsics.tiles.shapes import as_axis, as_tile, positions
from kernelpy.lang.scalars import Scalar, apply, convert, describe
from kernelpy.lang.structs import like
from kernelpy.lang.tracer import current, intrinsic


@intrinsic
def cumsum(tile: Any, axis: Any) -> Any:
    """The sum of each element and those before it along an axis. Narrow types are summed in 32 bits."""
    return _running(ops.ADD, as_tile(tile), as_axis(axis))


@intrinsic
def cumprod(tile: Any, axis: Any) -> Any:
    """The product of each element and those before it along an axis. Narrow types are multiplied in 32 bits."""
    return _running(ops.MUL, as_tile(tile), as_axis(axis))


def _running(op: ops.Op, tile: Scalar, axis: int) -> Scalar:
    dtype, length = accumulator(tile.value.dtype), tile.shape[axis]
    result, nothing = Scalar(convert(tile, dtype)), Scalar(const(dtype, 1) if op is ops.MUL else identity(op, dtype))
    for distance in _doublings(length):
        result = apply(op, take(result, positions(length, axis) - distance, axis, nothing), result)
    return result


@intrinsic
def scan(function: Any, tiles: Any, axis: Any) -> Any:
    """Each element combined with those before it along an axis, by the associative `function(earlier, later)`.

    `tiles` may be a tuple. Then the function takes two such tuples, and returns one.
    """
    axis, combine, (result, shape) = as_axis(axis), _combiner(function), _of_one_shape(tiles)
    length = shape[axis]
    for distance in _doublings(length):
        combined = combine(
            _parts(result, range(length - distance), axis), _parts(result, range(distance, length), axis)
        )
        places = positions(length, axis) - distance
        result = _each(lambda new, old: take(new, places, axis, old), combined, result)  # noqa: B023
    return result


@intrinsic
def reduce(function: Any, tiles: Any, axis: Any) -> Any:
    """The elements along an axis, which keeps a length of 1, combined by the associative `function(earlier, later)`.

    `tiles` may be a tuple. Then the function takes two such tuples, and returns one.
    """
    axis, combine, (result, shape) = as_axis(axis), _combiner(function), _of_one_shape(tiles)
    length, left_over = shape[axis], []
    while length > 1:
        if length % 2:
            left_over.append(_parts(result, range(length - 1, length), axis))
        result = combine(_parts(result, range(0, length - 1, 2), axis), _parts(result, range(1, length, 2), axis))
        length //= 2
    for later in reversed(left_over):
        result = combine(result, later)
    return result


def _doublings(length: int) -> Iterator[int]:
    return (1 << level for level in range((length - 1).bit_length()))


def _combiner(function: Any) -> Callable[[Any, Any], Any]:
    call = current().call

    def combine(earlier: Any, later: Any) -> Any:
        return _each(lambda new, old: broadcast_to(new, old.shape), call(function, [earlier, later], {}), later)

    return combine


def _of_one_shape(tiles: Any) -> tuple[Any, Shape]:
    shape = broadcast((1, 1), *(as_tile(leaf).shape for leaf in _leaves(tiles)))
    return _each(lambda tile: broadcast_to(tile, shape), tiles), shape


def _leaves(tiles: Any) -> list[Any]:
    return [leaf for item in tiles for leaf in _leaves(item)] if isinstance(tiles, tuple) and tiles else [tiles]


def _parts(tiles: Any, places: range, axis: int) -> Any:
    return _each(lambda tile: part(tile, places, axis), tiles)


def _each(function: Callable[..., Scalar], *groups: Any) -> Any:
    """Applies `function` to the tiles at each place in tuples, which must all be nested like the last."""
    first, model = groups[0], groups[-1]
    lengths = [len(group) if isinstance(group, tuple) else None for group in (first, model)]
    if lengths[0] != lengths[1]:
        got, wanted = (describe(x) + f" of {n}" * (n is not None) for x, n in zip((first, model), lengths, strict=True))
        hint = "It must return what each of its two arguments is: a tile, or a tuple of as many."
        raise CompileError(f"the function that combines tiles returns {got} in place of {wanted}", hint)
    if not isinstance(model, tuple):
        return function(*groups)
    return like(model, (_each(function, *items) for items in zip(*groups, strict=True)))
