"""Holds the namespace to array_api_strict: its signatures, and its functions on drawn shapes, layouts and arguments."""

import inspect
import itertools
import math

import array_api_strict as strict
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as drawn
from hypothesis.extra.array_api import make_strategies_namespace

import tensor as T
from tests.support.tensors import SEEDED

DTYPES = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "float32", "float64"]
DTYPES += "complex64", "complex128"
LATER = {"broadcast_shapes", "isin"}


class Draws:
    """Draws the arguments of one call. Floats are small and whole, or not finite, so that every sum is exact."""

    def __init__(self, data, dtype):
        self.draw, self.dtype = data.draw, dtype

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def flag(self):
        return self.draw(st.booleans())

    def maybe(self, value):
        return value if self.flag() else None

    def shape(self, least=0, most=3, shortest=0):
        return self.draw(drawn.array_shapes(min_dims=least, max_dims=most, min_side=shortest, max_side=4))

    def of(self, shape, dtype=None, choices=None):
        dtype = np.dtype(dtype or self.dtype)
        usual = {"b": [0, 1], "u": [0, 1, 2, 3], "i": [-2, 0, 1, 3], "f": [-2, -0.0, 0, 1, 3, 2, math.inf, math.nan]}
        rng = np.random.default_rng(self.integer(0, 99))
        return rng.choice(np.array(choices or usual[dtype.kind], dtype), shape).reshape(shape)

    def x(self, *args, **options):
        return self.of(self.shape(*args, **options))

    def finite(self, shape):
        return self.of(shape, choices=[0, 1, 2, 3])

    def axis(self, x, extra=0):
        return self.integer(-x.ndim - extra, x.ndim + extra - 1)

    def axes(self, x, **options):
        return self.draw(drawn.valid_tuple_axes(x.ndim, **options))

    def any_axes(self, x):
        return self.maybe(self.axis(x) if x.ndim and self.flag() else self.axes(x))

    def positions(self, shape, length):
        return self.of(shape, "int32", list(range(-length, length)))

    def resized(self, x, axis):
        return tuple(self.integer(0, 3) if each == axis % x.ndim else n for each, n in enumerate(x.shape))


def call(*args, **options):
    return args, options


def reduction(d, shortest=0):
    return call(x := d.x(shortest=shortest), axis=d.any_axes(x), keepdims=d.flag())


def spread(d):
    x = d.finite(d.shape(shortest=1))
    return call(x, axis=d.any_axes(x), keepdims=d.flag(), correction=d.integer(0, 1) / 2)


def arg_reduction(d):
    return call(x := d.x(shortest=1), axis=d.maybe(d.axis(x)) if x.ndim else None, keepdims=d.flag())


def scan(d):
    return call(x := d.x(1), axis=d.axis(x), include_initial=d.flag())


def sort(d):
    return call(x := d.x(1), axis=d.axis(x), descending=d.flag())


def repeat(d):
    axis = d.maybe(d.axis(x)) if (x := d.x()).ndim else None
    counts = d.of(1 if d.flag() else x.size if axis is None else x.shape[axis], "int32", [0, 1, 3])
    return call(x, counts if d.flag() else d.integer(0, 3), axis=axis)


def roll(d):
    axes = d.any_axes(x := d.x())
    axes = None if axes == () else axes  # on which NumPy fails
    shifts = tuple(d.integer(-9, 9) for _ in axes) if isinstance(axes, tuple) and d.flag() else d.integer(-9, 9)
    return call(x, shifts, axis=axes)


def tensordot(d):
    a, b = d.shape(), d.shape(most=2)
    left = d.axes(np.empty(a))
    order = d.draw(st.permutations(range(len(left) + len(b))))
    lengths = dict(zip(order, (*(a[axis] for axis in left), *b), strict=True))
    return call(d.finite(a), d.finite([lengths[n] for n in sorted(order)]), axes=(left, tuple(order[: len(left)])))


def searchsorted(d):
    x, side = d.x(1, 1), "left" if d.flag() else "right"
    sorter = d.maybe(np.argsort(x).astype(np.int32))
    return call(np.sort(x) if sorter is None else x, d.x(), side=side, sorter=sorter)


def diff(d):
    axis = d.axis(x := d.x(1))
    ends = {end: d.maybe(d.of(d.resized(x, axis))) for end in ("prepend", "append")}
    return call(x, axis=axis, n=d.integer(1, 3), **ends)


def broadcastable(d, count, make):
    shapes = d.draw(drawn.mutually_broadcastable_shapes(num_shapes=count, max_dims=3, min_side=0, max_side=3))
    return [make(shape) for shape in shapes.input_shapes]


def vecdot(d):
    length = d.integer(0, 4)
    return call(*broadcastable(d, 2, lambda shape: d.finite((*shape, length))))


def matmul(d):
    m, k, n = d.shape(3, 3)
    a, b = broadcastable(d, 2, tuple)
    return call(d.finite((*a, m, k) if d.flag() else k), d.finite((*b, k, n) if d.flag() else k))


CALLS = {
    **dict.fromkeys(["sum", "prod", "any", "all", "count_nonzero", "mean"], reduction),
    **dict.fromkeys(["max", "min"], lambda d: reduction(d, shortest=1)),
    **dict.fromkeys(["var", "std"], spread),
    **dict.fromkeys(["argmax", "argmin"], arg_reduction),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], scan),
    **dict.fromkeys(["sort", "argsort"], sort),
    **dict.fromkeys(["tril", "triu"], lambda d: call(d.x(2), k=d.integer(-5, 5))),
    **dict.fromkeys(["ones_like", "unique_all", "unique_counts", "unique_inverse"], lambda d: call(d.x())),
    **{each.__name__: each for each in (repeat, roll, tensordot, searchsorted, diff, vecdot, matmul)},
    "arange": lambda d: call(d.integer(0, 9), d.maybe(d.integer(0, 9)), d.integer(-3, 3) or 1),
    "broadcast_arrays": lambda d: call(*broadcastable(d, 3, d.of)),
    "clip": lambda d: call(d.of(shape := d.shape()), d.maybe(d.of(shape[1:], choices=[0, 1])), d.maybe(2)),
    "concat": lambda d: call([x := d.x(1), d.of(d.resized(x, axis := d.axis(x)))], axis=d.maybe(axis)),
    "expand_dims": lambda d: call(x := d.x(), axis=d.axis(x, 1)),
    "eye": lambda d: call(d.integer(0, 4), d.maybe(d.integer(0, 4)), k=d.integer(-5, 5)),
    "flip": lambda d: call(x := d.x(), axis=d.any_axes(x)),
    "linspace": lambda d: call(d.integer(-9, 9), d.integer(-9, 9) / 4, d.integer(0, 6), endpoint=d.flag()),
    "meshgrid": lambda d: call(*[d.x(1, 1) for _ in range(d.integer(0, 3))], indexing="ij" if d.flag() else "xy"),
    "moveaxis": lambda d: call(x := d.x(), axes := d.axes(x), d.axes(x, min_size=len(axes), max_size=len(axes))),
    "nonzero": lambda d: call(d.x(1)),
    "permute_dims": lambda d: call(x := d.x(), tuple(d.draw(st.permutations(range(x.ndim))))),
    "reshape": lambda d: call(x := d.x(), x.shape[::-1] if d.flag() else (-1,)),
    "squeeze": lambda d: call(x := d.x(), tuple(axis for axis, n in enumerate(x.shape) if n == 1 and d.flag())),
    "stack": lambda d: call([x := d.x(), d.of(x.shape)], axis=d.axis(x, 1)),
    "take": lambda d: call(x := d.x(1, 3, 1), d.positions(d.shape(1, 1), x.shape[(n := d.axis(x))]), axis=n),
    "take_along_axis": lambda d: call(x := d.x(1, 3, 1), d.positions(d.resized(x, n := d.axis(x)), x.shape[n]), axis=n),
    "tile": lambda d: call(d.x(), d.shape(most=2)),
    "unstack": lambda d: call(x := d.x(1), axis=d.axis(x)),
    "where": lambda d: call((all_three := broadcastable(d, 3, d.of))[0].astype(bool), *all_three[1:]),
}
VIEWS = {"broadcast_arrays", "expand_dims", "flip", "meshgrid", "moveaxis", "permute_dims", "squeeze", "unstack"}


def converted(argument, make):
    if isinstance(argument, list):
        return [converted(each, make) for each in argument]
    return make(argument) if isinstance(argument, np.ndarray) else argument


def results_of(namespace, name, args, options, make):
    args, options = converted(list(args), make), {key: converted(each, make) for key, each in options.items()}
    result = getattr(namespace, name)(*args, **options)
    return list(result) if isinstance(result, tuple | list) else [result]


def check_call(name, draws):
    (args, options), is_transposed, given_arrays = CALLS[name](draws), draws.flag(), []

    def shared(array):
        given_arrays.append(array.copy(order="F" if is_transposed else "C"))
        return T.from_dlpack(given_arrays[-1])

    expected = [np.from_dlpack(each) for each in results_of(strict, name, args, options, strict.asarray)]
    for ours, theirs in zip(results_of(T, name, args, options, shared), expected, strict=True):
        dtype = np.dtype(f"{theirs.dtype.kind}{min(4, theirs.dtype.itemsize)}")  # its defaults have 64 bits
        assert (ours.shape, ours.dtype) == (theirs.shape, dtype)
        np.testing.assert_allclose(ours.numpy(), theirs.astype(dtype), rtol=1e-6, atol=1e-6)
        if ours.size and name != "reshape":
            assert any(np.shares_memory(np.from_dlpack(ours), each) for each in given_arrays) == (name in VIEWS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
@settings(SEEDED, max_examples=8)
@given(data=st.data())
def test_drawn_calls(name, data):
    check_call(name, Draws(data, "float32"))


def parameters(function):
    every = inspect.signature(function).parameters.values()
    return [(each.name, each.kind) for each in every if each.name not in ("self", "requires_grad")]


def test_names_and_signatures():
    standard = {name for name in strict.__all__ if name.islower() and "strict" not in name and name != "__version__"}
    for name in standard - LATER:
        ours, theirs = getattr(T, name), getattr(strict, name)
        assert not inspect.isfunction(theirs) or parameters(ours) == parameters(theirs), name
    for name in ("__dlpack__", "__array_namespace__"):
        assert parameters(getattr(T.Tensor, name)) == parameters(getattr(type(strict.ones(1)), name))


def test_the_promotion_table():
    for a, b in itertools.product(DTYPES, repeat=2):
        ours, theirs = (getattr(T, a), getattr(T, b)), (getattr(strict, a), getattr(strict, b))
        assert T.can_cast(*ours) == strict.can_cast(*theirs)
        if any(strict.can_cast(theirs[0], to := getattr(strict, n)) and strict.can_cast(theirs[1], to) for n in DTYPES):
            (name,) = [name for name in DTYPES if getattr(strict, name) == strict.result_type(*theirs)]
            assert T.result_type(*ours) == T.add(*(T.ones(1, dtype=each) for each in ours)).dtype == getattr(T, name)


def test_promotion_beyond_the_standard():
    assert T.result_type(T.int8, 1, True) is T.int8
    assert T.result_type(T.int64, 0.5) is T.result_type(T.float16, T.bfloat16) is T.float32
    assert T.result_type(T.uint64, T.int8, T.ones(1, dtype=T.float16)) is T.float16
    with pytest.raises(TypeError, match="no dtype holds both"):
        T.result_type(T.uint64, T.int8)


@pytest.mark.parametrize("name", [*DTYPES[1:-2], "float16", "bfloat16"])
def test_limits(name):
    dtype = getattr(T, name)
    ours, theirs = (T.finfo(dtype), ml_dtypes.finfo(name)) if dtype.is_float else (T.iinfo(dtype), np.iinfo(name))
    for field in ("max", "min", *["eps", "smallest_normal"] * dtype.is_float):
        number = float if dtype.is_float else int
        assert type(getattr(ours, field)) is number and getattr(ours, field) == number(getattr(theirs, field))
    assert (ours.bits, ours.dtype) == (theirs.bits, dtype)


def test_kinds_and_devices(device):
    info, oracle = T.__array_namespace_info__(), strict.__array_namespace_info__()
    for kind in (
        "bool",
        "signed integer",
        "integral",
        "numeric",
        "complex floating",
        ("unsigned integer", "real floating"),
    ):
        expected = {name for name in oracle.dtypes(kind=kind) if name in DTYPES and device.supports(getattr(T, name))}
        assert info.dtypes(kind=kind, device=device) == {name: getattr(T, name) for name in expected}
    with T.default_device(device):
        assert info.default_device() is device and device in info.devices()
    assert info.capabilities().keys() == oracle.capabilities().keys()
    assert info.default_dtypes()["indexing"] is T.int32


@given(data=st.data())
@settings(SEEDED, max_examples=30)
def test_hypothesis_can_draw_our_tensors(data):
    strategies = make_strategies_namespace(T, api_version="2023.12")
    dtype, shape = data.draw(strategies.scalar_dtypes()), data.draw(strategies.array_shapes(min_dims=0, min_side=0))
    x = data.draw(strategies.arrays(dtype, shape))  # which checks each element that it writes
    assert (x.shape, x.dtype) == (shape, dtype)
