"""Descriptions of a kernel's arguments, from which `fuzz` draws them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelpy import reflection
from kernelpy.ir.numerics import Array
from kernelpy.ir.types import DType, as_dtype

Dimensions = Mapping[str, int]
Shape = str | int | Sequence[int | str] | Callable[..., Any]

LAYOUTS = ("contiguous", "offset", "strided", "reversed", "transposed")
_POISON_BYTE = 0xA5
_ARITHMETIC = (ast.Tuple, ast.Name, ast.Load, ast.Constant, ast.BinOp, ast.UnaryOp, ast.USub)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Pow)


@dataclass(frozen=True)
class Scalar:
    dtype: DType
    elements: Any


@dataclass(frozen=True)
class Input:
    dtype: DType
    shape: Shape
    elements: Any
    layout: str | None


@dataclass(frozen=True)
class Output:
    dtype: DType
    shape: Shape
    fill: Any
    layout: str | None

    def __repr__(self) -> str:
        kind = "complex" if np.iscomplexobj(self.fill) else "float"
        number = self.fill if self.fill is None or np.isfinite(self.fill) else f"{kind}('{self.fill}')"
        fill = [] if number is None else [f"fill={number}"]
        layout = [] if self.layout in (None, LAYOUTS[0]) else [f"layout={self.layout!r}"]
        return f"output({', '.join([f'kp.{self.dtype}', repr(self.shape), *fill, *layout])})"

    def allocate(self) -> Array:
        shape, dtype = lengths(self.shape, {}), self.dtype
        poison = np.nan if dtype.is_inexact else np.frombuffer(bytes([_POISON_BYTE] * 8), dtype.dtype)[0].item()
        return laid_out(np.full(shape, dtype(poison if self.fill is None else self.fill)), self.layout or LAYOUTS[0])


def scalar(dtype: Any, elements: Any = None) -> Scalar:
    """A number of this dtype. `elements` is a Hypothesis strategy for its value."""
    return Scalar(as_dtype(dtype), elements)


def array(dtype: Any, shape: Shape, elements: Any = None, *, layout: str | None = None) -> Input:
    """An array with drawn values. `elements` is a Hypothesis strategy for them, or gives one from the dimensions."""
    return Input(as_dtype(dtype), as_text(shape), elements, _checked(layout))


def output(dtype: Any, shape: Shape, fill: Any = None, *, layout: str | None = None) -> Output:
    """An array of which the kernel must write every element, unless it starts as `fill`."""
    return Output(as_dtype(dtype), as_text(shape), fill, _checked(layout))


def _checked(layout: str | None) -> str | None:
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"there is no layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")
    return layout


def laid_out(values: Array, layout: str) -> Array:
    """The same values, as a view with this layout."""
    if values.ndim == 0 or layout == "contiguous":
        return values
    if layout == "transposed":
        return np.ascontiguousarray(values.T).T
    *rows, last = values.shape
    length, part = {
        "offset": (last + 1, np.s_[1:]),
        "strided": (2 * last, np.s_[::2]),
        "reversed": (last, np.s_[::-1]),
    }[layout]
    view = np.zeros((*rows, length), values.dtype)[..., part]
    view[...] = values
    return view


def as_text(shape: Shape) -> Shape:
    """`("m", 3)` means "m, 3"."""
    has_names = isinstance(shape, tuple | list) and any(isinstance(length, str) for length in shape)
    return "".join(f"{length}, " for length in shape) if has_names else shape  # type: ignore[union-attr]


def names_in(shape: Shape) -> list[str]:
    """The dimensions that a shape, or any function of dimensions, asks for."""
    if isinstance(shape, str):
        return [node.id for node in ast.walk(_parsed(shape)) if isinstance(node, ast.Name)]
    if not callable(shape):
        return []
    parameters = reflection.signature(shape).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def applied(function: Callable[..., Any], dimensions: Dimensions) -> Any:
    parameters = reflection.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return function(**{name: size for name, size in dimensions.items() if takes_all or name in parameters})


def lengths(shape: Shape, dimensions: Dimensions) -> tuple[int, ...]:
    if missing := [name for name in names_in(shape) if name not in dimensions]:
        known = ", ".join(dimensions) or "none"
        raise ValueError(f"a shape or grid asks for the dimension {missing[0]}, but the dimensions are: {known}")
    if isinstance(shape, str):
        shape = eval(compile(ast.Expression(_parsed(shape)), "<shape>", "eval"), {"__builtins__": {}}, dict(dimensions))
    elif callable(shape):
        shape = applied(shape, dimensions)
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))  # type: ignore[arg-type]


def _parsed(shape: str) -> ast.expr:
    try:
        tree = ast.parse(f"({shape})", mode="eval").body
    except SyntaxError:
        tree = None
    if tree is None or not all(isinstance(node, _ARITHMETIC + _OPERATORS) for node in ast.walk(tree)):
        raise ValueError(
            f"a shape is names, numbers and integer arithmetic, such as 'm, (n + 1) // 2'; this is {shape!r}"
        )
    return tree
