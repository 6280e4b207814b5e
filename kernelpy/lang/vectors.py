"""Vectors and matrices: tuples whose operators work on each component.

In a kernel the components are traced one by one, so the IR never sees a vector. Outside, they are Python's or NumPy's
numbers, and the same code serves.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from kernelpy.ir.types import DType, as_dtype
from kernelpy.lang import aliases
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.components import Box, unboxed
from kernelpy.lang.frames import ORIGINS
from kernelpy.lang.scalars import cast, describe, is_number, select
from kernelpy.lang.tracer import F, current, intrinsic, is_tracing
from kernelpy.lang.vector_parts import Pick, dtype_of, of_one_type, picks_of, storable, usage_error
from kernelpy.lang.views.computed import elementwise
from kernelpy.lang.views.shapes import is_array

MAX_LENGTH = 16  # of each axis
_NAMES = "xyzw"
_BY_SHAPE: dict[tuple[int, ...], type[Compound]] = {}


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    return (lambda a, b: each(function, a, b)), (lambda a, b: each(function, b, a))


class Compound(aliases.Shared, tuple[Any, ...]):
    """A vector, or a matrix as a tuple of its rows. The components have one type."""

    shape: ClassVar[tuple[int, ...]]
    _DESCRIPTION: ClassVar[str]
    _ATTRIBUTES: ClassVar[tuple[str, ...]]
    _OF_ANY = ("shape", "ndim", "dtype", "astype", "flat", "copy", "real", "imag", "conj", "conjugate")
    _boxes: list[Box] | None = None  # its items again, since `torch.compile` cannot follow a tuple's own
    _version = 0  # how often it has been changed
    _HINT = "Take one component, as in v.x or m[0, 1]."

    def __init_subclass__(cls, shape: tuple[int, ...] = ()) -> None:
        if shape:
            cls.shape, cls.ndim, cls._DESCRIPTION = shape, len(shape), f"a {cls.__name__}"
            _BY_SHAPE.setdefault(shape, cls)

    def __new__(cls, *parts: Any, dtype: Any = None) -> Self:
        """From all of the components, in any grouping; from one number for them all; or from an array of this shape."""
        count = math.prod(cls._fixed_shape())
        if len(parts) == 1 and isinstance(parts[0], ArrayView | np.ndarray | Compound) and parts[0].ndim:
            numbers = _components(parts[0], cls)
        elif len(numbers := list(_flattened(parts or (0.0,), cls))) == 1:
            numbers *= count
        if len(numbers) != count:
            raise usage_error(f"{cls._DESCRIPTION} has {count} components, but is given {len(numbers)}")
        if cls.ndim == 2 and any(isinstance(part, Vector) and len(part) != cls.shape[1] for part in parts):
            raise usage_error(f"the rows of {cls._DESCRIPTION} have {cls.shape[1]} components")
        made = cls._of(numbers)
        return made if dtype is None else made.astype(dtype)

    @classmethod
    def _fixed_shape(cls) -> tuple[int, ...]:
        if not hasattr(cls, "shape"):
            sized = "kp.vec2, kp.vec3 or kp.vec(n)" if issubclass(cls, Vector) else "kp.mat2, kp.mat3 or kp.mat(m, n)"
            raise usage_error(f"kp.{cls.__name__} is a base class, which has no size", f"Use {sized}.")
        return cls.shape

    @classmethod
    def _of(cls, numbers: Sequence[Any]) -> Self:
        """From the components in C order."""
        numbers = of_one_type(numbers)
        if cls.ndim == 1:
            return cls._holding(numbers)
        width = cls.shape[1]
        rows = (numbers[at : at + width] for at in range(0, len(numbers), width))
        return cls._holding(list(map(of_shape(width)._holding, rows)))

    @classmethod
    def _holding(cls, items: Sequence[Any]) -> Self:
        if not is_tracing():
            made = tuple.__new__(cls, boxes := list(map(Box, items)))
            made._boxes = boxes
            return made
        made = tuple.__new__(cls, items)
        made._origins = frozenset({next(ORIGINS)})
        return made

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Self:
        """From its items, as a `NamedTuple` is."""
        return cls._of([*items] if cls.ndim == 1 else [number for row in items for number in row])

    @property
    def flat(self) -> tuple[Any, ...]:
        return tuple(self) if self.ndim == 1 else tuple(number for row in self for number in row)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.flat[0] if is_tracing() else of_one_type(self.flat)[0])

    @property
    def real(self) -> Any:
        return each(operator.attrgetter("real"), self)

    @property
    def imag(self) -> Any:
        return each(operator.attrgetter("imag"), self)

    @intrinsic
    def conjugate(self) -> Any:
        return each(operator.methodcaller("conjugate"), self)

    conj = conjugate

    @intrinsic
    def astype(self, dtype: Any) -> Self:
        dtype = as_dtype(dtype)
        made = self._of([cast(number, dtype) if is_tracing() else dtype(number) for number in self.flat])
        return aliases.like_ndarray(made, [self])

    @intrinsic
    def copy(self) -> Self:
        return aliases.like_ndarray(self._of(self.flat), [self])

    def __iter__(self) -> Iterator[Any]:
        return map(unboxed, self._boxes or tuple.__iter__(self))

    def __contains__(self, item: object) -> bool:
        return item in tuple(self)

    def count(self, item: Any) -> int:
        return tuple(self).count(item)

    def index(self, item: Any, *bounds: Any) -> int:
        return tuple(self).index(item, *bounds)

    def _item(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        if self._boxes and -len(self._boxes) <= index < len(self._boxes):
            return self._boxes[index].held
        return unboxed(tuple.__getitem__(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        """As in a list of lists, `m[r] = v` puts a new row in the matrix, so two rows can be swapped."""
        if type(tuple.__getitem__(self, 0)) is not Box:
            raise TypeError(f"a kernel cannot change {self._DESCRIPTION} that it did not make. Change its .copy()")
        index = index if isinstance(index, tuple) else (index,)
        picks = self._picks(index)
        new = self._assigned(picks, value)
        self._version += 1
        if self.ndim == 2 and len(index) == 1 and not picks[0].shape:
            tuple.__getitem__(self, index[0]).held = new[index[0]]
        for row, numbers in zip(self, new, strict=True) if self.ndim == 2 else [(self, new)]:
            for box, number in zip(tuple.__iter__(row), numbers, strict=True):
                box.held = number

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self[self._named(name)] = value

    def _named(self, name: str) -> Any:
        """The index that `.name` stands for."""
        names = _NAMES[: len(self)] * (self.ndim == 1)
        if not 1 <= len(name) <= len(_NAMES) or name.strip(names):
            raise AttributeError(
                f"{self._DESCRIPTION} has no .{name}" + f"; its components are {', '.join(names)}" * bool(names)
            )
        return names.index(name) if len(name) == 1 else list(map(names.index, name))

    def _picks(self, index: Sequence[Any]) -> list[Pick]:
        return picks_of(index, self.shape, self._DESCRIPTION)

    def _assigned(self, picks: list[Pick], value: Any) -> Self:
        """A copy, with `value` in the places that are picked."""
        shape = sum((pick.shape for pick in picks), ())
        given = [value] * math.prod(shape) if _is_single(value) or not shape else of_shape(*shape)(value).flat
        numbers, width = list(self.flat), math.prod(picks[-1].shape)
        given = [storable(number, numbers[0], self._DESCRIPTION, self._is_ndarray) for number in of_one_type(given)]
        rows = picks[0].places if self.ndim == 2 else [(0, True, 0)]
        for (row, is_row, down), (column, is_column, across) in itertools.product(rows, picks[-1].places):
            at, number = row * self.shape[-1] + column, given[down * width + across]
            is_picked = is_column if is_row is True else is_row if is_column is True else is_row & is_column
            numbers[at] = number if is_picked is True else select(is_picked, number, numbers[at])
        return self._of(numbers)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return each(operator.neg, self)

    def __pos__(self) -> Any:
        return each(operator.pos, self)

    def __abs__(self) -> Any:
        return each(abs, self)

    def __invert__(self) -> Any:
        return each(lambda number: not number if isinstance(number, bool) else ~number, self)

    def __matmul__(self, other: Any) -> Any:
        return product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return product(other, self)

    def __bool__(self) -> bool:
        raise usage_error(f"{self._DESCRIPTION} is neither true nor false", "Use any(...), all(...) or kp.where(...).")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        """NumPy's scalars and functions give what they give in a kernel. With larger arrays, it is an array."""
        if method == "__call__" and not keywords:
            if ufunc is np.matmul and any(type(x) is np.ndarray and _is_small(x.shape) for x in operands):
                return product(*operands)
            if not ufunc.signature and all(getattr(x, "shape", ()) in ((), self.shape) for x in operands):
                return each(ufunc, *operands)
        return getattr(ufunc, method)(*(np.array(x) if isinstance(x, Compound) else x for x in operands), **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.flat

    def __format__(self, spec: str) -> str:
        return f"{type(self).__name__}({', '.join(format(item, spec) if spec else str(item) for item in self)})"

    def __repr__(self) -> str:
        return format(self)


class Vector(Compound):
    _ATTRIBUTES = (*Compound._OF_ANY, "_replace")

    def __getattr__(self, name: str) -> Any:
        """`v.x`, or several components, as in `v.zyx`."""
        index = self._named(name)
        return of_shape(len(index))._of([self[at] for at in index]) if isinstance(index, list) else self[index]

    def __getitem__(self, index: Any) -> Any:
        item = self._item(index)
        return _view(of_shape(len(item))._of(item), self) if isinstance(index, slice) and len(item) > 1 else item

    @intrinsic
    def _replace(self, **components: Any) -> Self:
        names = tuple(_NAMES[: len(self)])
        if unknown := components.keys() - names:
            raise usage_error(f"{self._DESCRIPTION} has no component {min(unknown)}")
        return self._of([components.get(name, old) for name, old in itertools.zip_longest(names, self)])


class Matrix(Compound):
    _ATTRIBUTES = (*Compound._OF_ANY, "T")

    @classmethod
    @intrinsic
    def identity(cls, dtype: Any = None) -> Self:
        height, width = cls._fixed_shape()
        return cls(*(float(row == column) for row in range(height) for column in range(width)), dtype=dtype)

    @property
    def T(self) -> Any:
        return _view(of_shape(*self.shape[::-1])._make(zip(*self, strict=True)), self)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return self._item(index)
        if len(index) != 2:
            raise IndexError(f"{self._DESCRIPTION} has 2 axes, but is indexed along {len(index)}")
        row, column = index
        if not isinstance(row, slice):
            return self[row][column]
        picked = [each_row[column] for each_row in self[row]]
        shape = len(picked), *(map(len, picked[:1]) if isinstance(column, slice) else ())
        return _view(of_shape(*shape)._make(picked), self)


def of_shape(*shape: int) -> type[Compound]:
    if not _is_small(shape):
        hint = f"It has one or two lengths, each from 1 to {MAX_LENGTH}."
        raise usage_error(f"no vector or matrix has the shape {shape}", hint)
    if shape not in _BY_SHAPE:
        base, prefix = (Vector, "vec") if len(shape) == 1 else (Matrix, "mat")
        name = prefix + "x".join(map(str, dict.fromkeys(shape)))
        type(name, (base,), {"__module__": "kernelpy.lang.vector_types"}, shape=tuple(map(int, shape)))
    return _BY_SHAPE[shape]


def _is_small(shape: tuple[Any, ...]) -> bool:
    is_length = (type(n) is not bool and isinstance(n, int | np.integer) and 1 <= n <= MAX_LENGTH for n in shape)
    return len(shape) in (1, 2) and all(is_length)


def _view(part: Compound, whole: Compound) -> Any:
    return aliases.view(part, whole) if is_tracing() else part


def each(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of each component. A number is broadcast, and an array of the same shape is read as one.

    Of arrays alone, it gives an array.
    """
    kind = next((type(operand) for operand in operands if isinstance(operand, Compound)), None)
    if kind is None:
        return elementwise(function, *operands) if any(map(is_array, operands)) else function(*operands)
    if any(isinstance(x, np.ndarray) or (isinstance(x, Compound) and x._is_ndarray) for x in operands):
        kind, operands = _broadcast(kind, operands)
    count = math.prod(kind.shape)
    columns = [[x] * count if _is_single(x) else _components(x, kind) for x in operands]
    results = [function(*numbers) for numbers in zip(*columns, strict=True)]
    made = tuple(map(kind._of, zip(*results, strict=True))) if type(results[0]) is tuple else kind._of(results)
    return aliases.like_ndarray(made, operands)


def componentwise(function: F) -> F:
    """Extends a function of numbers to vectors and matrices."""

    @functools.wraps(function)
    def extended(*operands: Any, **named: Any) -> Any:
        def of_numbers(*numbers: Any) -> Any:
            return function(*numbers[: len(operands)], **dict(zip(named, numbers[len(operands) :], strict=True)))

        return each(of_numbers, *operands, *named.values())

    return extended  # type: ignore[return-value]


def product(left: Any, right: Any) -> Any:
    """`left @ right`, as in NumPy. Each sum is taken in order."""
    operands = left, right
    left, right = _matmul_operand(left, right), _matmul_operand(right, left)
    if left.shape[-1] != right.shape[0]:
        raise usage_error(f"cannot multiply {describe(left)} by {describe(right)}", "The inner lengths must be equal.")
    rows, columns = left if left.ndim == 2 else [left], right.T if right.ndim == 2 else [right]
    sums = [functools.reduce(operator.add, map(operator.mul, row, column)) for row in rows for column in columns]
    shape = *left.shape[:-1], *right.shape[1:]
    return aliases.like_ndarray(of_shape(*shape)._of(sums), operands) if shape else sums[0]


def _matmul_operand(given: Any, other: Any) -> Any:
    if isinstance(given, np.ndarray):
        return of_shape(*given.shape)(given)
    if not isinstance(given, Compound):
        hint = "Use * for a number, and load an array first, as in kp.vec3(x[i])."
        raise usage_error(f"@ cannot combine {describe(given)} with {describe(other)}", hint)
    return given._of(given.flat)  # a constant from outside the kernel takes the kernel's arithmetic


def _broadcast(kind: type[Compound], operands: tuple[Any, ...]) -> tuple[type[Compound], tuple[Any, ...]]:
    """By NumPy's rules, for operands that NumPy made. Those that do not match stay as they are."""

    def spread(x: Any) -> Any:
        places, numbers = np.arange(math.prod(x.shape)).reshape(x.shape), list(x.flat)
        return aliases.like_ndarray(kind._of([numbers[at] for at in np.broadcast_to(places, kind.shape).flat]), [x])

    shaped = [isinstance(x, Compound | np.ndarray) and x.ndim > 0 for x in operands]
    try:
        shape = np.broadcast_shapes(*(x.shape for x in itertools.compress(operands, shaped)))
    except ValueError:
        return kind, operands
    kind = of_shape(*shape)
    return kind, tuple(spread(x) if has_shape else x for x, has_shape in zip(operands, shaped, strict=True))


def _is_single(operand: Any) -> bool:
    return is_number(operand) or (isinstance(operand, np.ndarray) and not operand.ndim)


def _components(given: Any, kind: type[Compound]) -> list[Any]:
    if isinstance(given, ArrayView):
        return [given.load(element) for element in given.elements(kind.shape, kind._DESCRIPTION)]
    if isinstance(given, Compound | np.ndarray) and given.shape == kind.shape:
        return list(given.flat)
    found = f"an array of shape {given.shape}" if isinstance(given, np.ndarray) else describe(given)
    hint = "The shapes must be equal; only a number is broadcast."
    if isinstance(given, Vector) and kind.ndim == 2:
        hint += " Write m @ v for a product, or m @ kp.diag(v) to scale columns."
    raise usage_error(f"{found} does not match {kind._DESCRIPTION}", hint)


def _flattened(parts: Iterable[Any], kind: type[Compound]) -> Iterable[Any]:
    for part in parts:
        if isinstance(part, list) and is_tracing():
            part = current().guards.observe(tuple, part)
        if isinstance(part, ArrayView) and kind.ndim == 2:
            yield from of_shape(kind.shape[1])(part)
        elif isinstance(part, tuple | list) or (isinstance(part, np.ndarray) and part.ndim):
            yield from _flattened(part, kind)
        else:
            yield part
