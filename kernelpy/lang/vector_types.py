"""The vectors and matrices that there are. A matrix that is not square is named for its rows, then its columns."""

from kernelpy.lang.vectors import Matrix, Vector


class vec2(Vector, shape=(2,)):
    __slots__ = ()


class vec3(Vector, shape=(3,)):
    __slots__ = ()


class vec4(Vector, shape=(4,)):
    __slots__ = ()


class mat2(Matrix, shape=(2, 2)):
    __slots__ = ()


class mat2x3(Matrix, shape=(2, 3)):
    __slots__ = ()


class mat2x4(Matrix, shape=(2, 4)):
    __slots__ = ()


class mat3x2(Matrix, shape=(3, 2)):
    __slots__ = ()


class mat3(Matrix, shape=(3, 3)):
    __slots__ = ()


class mat3x4(Matrix, shape=(3, 4)):
    __slots__ = ()


class mat4x2(Matrix, shape=(4, 2)):
    __slots__ = ()


class mat4x3(Matrix, shape=(4, 3)):
    __slots__ = ()


class mat4(Matrix, shape=(4, 4)):
    __slots__ = ()
