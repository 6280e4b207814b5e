import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tests.interop import kernels
from tests.support.tensors import check_against_torch, normal


@kp.kernel
def scaled_cube(x, out, scale):
    i = kp.global_id()
    out[i] = scale * x[i] * x[i] * x[i]


@kp.kernel
def moments(total, x, squares):
    kp.atomic_add(total, 0, x[kp.global_id()])
    kp.atomic_add(squares, 0, x[kp.global_id()] ** 2)


def cube_op(backward):
    return T.custom_op(
        scaled_cube, outputs=lambda x, _: {"out": (x.shape, x.dtype)}, grid=lambda x, _: x.shape, backward=backward
    )


def right_backward(grad, result, x, scale):
    return grad * (3 * scale) * x * x, None


def test_an_op_with_its_backward_to_the_second_derivative(device):
    cube = cube_op(right_backward)
    check_against_torch(
        device, lambda x: cube(x + 1, 2.0), lambda x: 2 * (x + 1) ** 3, normal(9), order=2, unfused=False
    )


def test_an_op_without_a_backward_derives_its_first_derivative_only(device):
    cube, x = cube_op(None), T.asarray([1.0, -2.0], device=device)
    gradient = T.grad(lambda x: cube(x + 1, 2.0).sum())
    assert gradient(x).tolist() == [24, 6]
    with pytest.raises(RuntimeError, match="second derivative"):
        T.grad(lambda x: gradient(x).sum())(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_op_without_a_backward_derives_it(device, dtype):
    x = T.asarray(np.array([0.5, -1, 2], dtype), device=device, requires_grad=True)
    result = cube_op(None)(x, 2.0)
    result += 1
    result.sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (x.dtype, [1.5, 6, 24])


def test_a_derived_gradient_with_an_unused_output_and_an_input_given_twice(device):
    @kp.kernel
    def both(total, squares, *xs):
        i = kp.global_id()
        kp.atomic_add(total, 0, xs[0][i])
        squares[i] = xs[0][i] * xs[1][i] * xs[2][i]

    op = T.custom_op(
        both, outputs=lambda x, *_: {"squares": (x.shape, x.dtype), "total": (1, x.dtype)}, grid=lambda x, *_: len(x)
    )
    x, constant = T.asarray([1.0, 2.0], device=device), T.asarray([3.0, 5.0], device=device)
    assert T.grad(lambda x: op(x, x, constant)[0].sum())(x).tolist() == [6, 20]
    with pytest.raises(RuntimeError, match="second derivative"):
        T.grad(lambda x: T.grad(lambda x: op(x, x, constant)[0].sum())(x).sum())(x)


def test_several_outputs_start_at_zero_and_need_not_all_be_used(device):
    op = T.custom_op(
        moments,
        outputs=lambda x: {"squares": (1, x.dtype), "total": (1, x.dtype)},
        grid=len,
        backward=lambda grads, _, x: 2 * x * grads[0] + grads[1],
    )
    x = T.asarray([1.0, 2.0], device=device, requires_grad=True)
    squares, total = op(x)
    squares.backward()
    assert (squares.item(), total.item(), x.grad.tolist()) == (5, 3, [2, 4])


def test_a_backward_that_is_a_plain_launch_refuses_a_second_derivative():
    def backward(grad, result, x, scale):
        return T.asarray(3 * x.numpy() ** 2) * grad.detach(), None

    def f(x):
        return cube_op(backward)(x, 1.0).sum()

    assert T.grad(f)(T.asarray([2.0])).item() == 12
    with pytest.raises(RuntimeError, match="second derivative"):
        T.grad(lambda x: T.grad(f)(x).sum())(T.asarray([2.0]))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad, *_: grad, "1 gradients for 2 inputs"),
        (lambda grad, *_: (grad[:1], None), r"shape \(1,\) for input 0"),
    ],
)
def test_a_wrong_backward_is_named(backward, message):
    x = T.ones(3, requires_grad=True)
    with pytest.raises((RuntimeError, ValueError), match=message):
        cube_op(backward)(x, 1.0).sum().backward()


def test_a_kernel_may_not_write_to_an_input():
    x = T.ones(1)
    op = T.custom_op(moments, outputs=lambda *_: {"squares": (1, T.float32)}, grid=lambda *_: 1)
    with pytest.raises(ValueError, match="writes to input 0"):
        op(x, T.ones(1))
    assert x.item() == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradcheck_passes_a_right_gradient_and_locates_a_wrong_one(dtype):
    x, error = T.asarray(np.array([0.5, -1, 2], dtype)), 1.02 if dtype is np.float32 else 1.001
    assert T.gradcheck(cube_op(right_backward), (x, 2.0))
    with pytest.raises(AssertionError, match=r"element \(2,\) of input 0"):
        T.gradcheck(cube_op(lambda grad, result, x, scale: right_backward(grad * error, result, x, scale)), (x, 2.0))


def test_gradcheck_fails_where_it_could_check_nothing():
    with pytest.raises(ValueError, match="nothing to check"):
        T.gradcheck(T.abs, T.asarray([1]))
    with pytest.raises(ValueError, match="nothing to check"):
        T.gradcheck(T.isnan, T.ones(1))
    for f in (lambda x: x.detach() * 2, lambda x: T.sqrt(x - 2)):
        with pytest.raises(AssertionError):
            T.gradcheck(f, T.ones(1))


@pytest.mark.parametrize("backward", [None, kernels.nested_backward])
def test_a_struct_has_gradients_and_a_numpy_array_is_saved_as_it_was(device, backward):
    x, y = T.asarray([1.0, 2.0], device=device, requires_grad=True), np.float32([3, 4])
    out = T.custom_op(kernels.nested, **kernels.NESTED, backward=backward)(kernels.Pair(kernels.Pair(2.0, x), y))
    y[:] = 0
    (out + x).sum().backward()
    assert x.grad.numpy().tolist() == [7, 9]


def test_a_backward_pass_that_fails_changes_no_gradient():
    def refuse(*_):
        raise RuntimeError("no gradient today")

    x = T.ones(2, requires_grad=True)  # the pass skips an op whose leaves are gone
    early = cube_op(refuse)(x, 1.0)
    fresh, used = T.ones(2, requires_grad=True), T.ones(2, requires_grad=True)  # the pass reaches these first
    used.grad = T.ones(2)
    with pytest.raises(RuntimeError, match="no gradient today"):
        (early + fresh + used).sum().backward()
    assert fresh.grad is None
    assert used.grad.tolist() == [1, 1]
