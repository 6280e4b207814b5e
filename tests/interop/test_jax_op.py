"""`jax_op`, against JAX's own functions."""

import numpy as np
import pytest

import kernelpy as kp
from tests.interop import kernels
from tests.interop.kernels import BLEND, NESTED, SCATTER, UNARY, Pair, twice
from tests.support.devices import only_on

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = [only_on("cpu", "cuda"), pytest.mark.usefixtures("on_device")]
blend, scatter = kp.interop.jax_op(kernels.blend, **BLEND), kp.interop.jax_op(kernels.scatter, **SCATTER)
X, Y = np.random.default_rng(0).integers(-3, 4, (2, 3, 8)).astype(np.float32)  # on which arithmetic is exact


@pytest.fixture
def on_device(device):
    try:
        place = jax.devices(str(device))[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA")
    with jax.default_device(place):
        yield


def plain_blend(a, x, y):
    return a * x * x + x * y


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True), ours, theirs)


def loss(f):
    return lambda *inputs: (f(*inputs) * jnp.arange(8) % 5).sum()


def test_it_runs_alone_and_under_jit_on_the_arrays_device(device):
    x, y, before = jnp.asarray(X[0]), jnp.asarray(Y[0]), device.launches
    assert_same(blend(1.5, x, y), plain_blend(1.5, x, y))
    assert_same(
        jax.jit(lambda a, x: blend(a, x + 1, blend(2, x, Y[0])) * 2)(1.5, x),
        2 * plain_blend(1.5, x + 1, plain_blend(2, x, y)),
    )
    assert device.launches == before + 3
    assert blend(1.5, x[:0], y[:0]).shape == (0,)


def test_derived_gradients_match_under_jit_and_vmap():
    def gradients(f):
        each = jax.value_and_grad(lambda a, x, y: (f(a, x, y) * jnp.arange(8)).sum(), (0, 1, 2))
        return jax.jit(jax.vmap(each, (None, 1, None)))(1.5, X.T, Y[0])

    assert_same(gradients(blend), gradients(plain_blend))
    narrow = jnp.asarray(X[0], jnp.bfloat16)
    assert_same(*(jax.grad(lambda x, f=f: f(2.0, x, x).sum())(narrow) for f in (blend, plain_blend)))


def test_several_outputs_start_at_zero_and_constants_arrive():
    def total(x):
        totals, counts = scatter(x, jnp.arange(8), 3, twice, True)
        return totals @ jnp.arange(3.0), counts

    step = jax.jit(jax.grad(total, has_aux=True))
    for _ in range(2):  # the second may be given the memory of the first
        assert_same(step(X[0]), (np.float32(-2 * (np.arange(8) % 3)), np.int32([3, 3, 2])))


def test_the_fields_of_a_struct_have_gradients():
    op, x, y = kp.interop.jax_op(kernels.nested, **NESTED), X[0], Y[0]
    found = jax.grad(lambda pair: op(pair).sum())(Pair(Pair(2.0, x), y))
    assert_same(found, Pair(Pair(x @ y, 2 * y), 2 * x))


def test_the_kernel_works_on_the_arrays_own_memory(monkeypatch):
    x, addresses = jnp.asarray(X[0]) + 1, []
    launch = lambda *arrays: addresses.extend(kp.asarray(each)._address for each in arrays)  # noqa: E731
    monkeypatch.setattr(kernels.square._dispatcher, "with_grid", lambda grid: launch)
    out = kp.interop.jax_op(kernels.square, **UNARY)(x).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer(), out.unsafe_buffer_pointer()]


def test_it_is_in_order_with_slow_work_around_it(device):
    size = 2048 if device == "cuda" else 8

    @jax.jit
    def slowly(x):
        def step(_, x):
            flat = jnp.matmul(x, jnp.eye(size), precision="highest").ravel()
            return blend(0.0, flat + 1, jnp.ones_like(flat)).reshape(x.shape)

        return jax.lax.fori_loop(0, 20, step, x)

    for start in range(2):
        assert (slowly(jnp.full((size, size), start, jnp.float32)) == start + 20).all()


def test_a_second_derivative_is_right_or_an_error():
    def second(backward):
        square = kp.interop.jax_op(kernels.square, **UNARY, backward=backward)
        return jax.grad(lambda x: jax.grad(lambda x: (square(x) * x).sum())(x).sum())(X[0])

    assert_same(second(lambda grad, result, x: 2 * x * grad), 6 * X[0])
    with pytest.raises(RuntimeError, match="square has no second derivative"):
        second(None)


def test_misuse_is_an_error(device):
    x, make = jnp.asarray(X[0]), kp.interop.jax_op
    with pytest.raises(Exception, match="spoil writes to input 0"):
        make(kernels.spoil, **UNARY)(x).block_until_ready()
    assert_same(x, X[0])
    with pytest.raises(TypeError, match=r"is_negated is a kp\.Const"):
        jax.jit(lambda flag: scatter(x, jnp.arange(8), 3, twice, flag))(True)
    with pytest.raises(TypeError, match="needs jax_enable_x64"):
        make(kernels.square, outputs=lambda x: {"out": (8, kp.f64)}, grid=len)(x)
    with pytest.raises(Exception, match=r"out of (range|bounds)"):
        blend(1.0, x, x[:5]).block_until_ready()
        device.synchronize()
