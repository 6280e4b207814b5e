"""The types of vectors and matrices. A matrix that is not square is named for its rows, then its columns."""

from __future__ import annotations

import re
from typing import Any

from kernelpy.lang.scalars import constant_int
from kernelpy.lang.tracer import intrinsic, is_tracing
from kernelpy.lang.vectors import Matrix, Vector, of_shape


@intrinsic
def vec(n: int) -> Any:
    """The type of the vectors that have `n` components, from 1 to 16. `vec(3)` is `vec3`."""
    return of_shape(_length(n))


@intrinsic
def mat(m: int, n: int | None = None) -> Any:
    """The type of the matrices that have `m` rows and `n` columns, each from 1 to 16. Without `n`, they are square."""
    return of_shape(_length(m), _length(m if n is None else n))


def _length(n: Any) -> Any:
    return constant_int(n, "the length of a vector or a matrix") if is_tracing() else n


def __getattr__(name: str) -> Any:
    """Lets pickle find the types that are made on demand."""
    if not re.fullmatch(r"vec\d+|mat\d+(x\d+)?", name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    lengths = map(int, name[3:].split("x"))
    return vec(*lengths) if name.startswith("vec") else mat(*lengths)


class vec2(Vector, shape=(2,)):
    pass


class vec3(Vector, shape=(3,)):
    pass


class vec4(Vector, shape=(4,)):
    pass


class mat2(Matrix, shape=(2, 2)):
    pass


class mat2x3(Matrix, shape=(2, 3)):
    pass


class mat2x4(Matrix, shape=(2, 4)):
    pass


class mat3x2(Matrix, shape=(3, 2)):
    pass


class mat3(Matrix, shape=(3, 3)):
    pass


class mat3x4(Matrix, shape=(3, 4)):
    pass


class mat4x2(Matrix, shape=(4, 2)):
    pass


class mat4x3(Matrix, shape=(4, 3)):
    pass


class mat4(Matrix, shape=(4, 4)):
    pass
