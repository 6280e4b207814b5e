import numpy as np
import pytest

import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import check_against_torch, normal


@pytest.mark.parametrize(
    ("a", "b"), [((5, 7), (7, 6)), ((7,), (7, 3)), ((2, 5, 7), (7,)), ((7,), (7,)), ((2, 1, 5, 7), (3, 7, 6))]
)
def test_matmul(device, a, b):
    check_against_torch(device, T.matmul, torch.matmul, normal(*a), normal(*b, seed=1), unfused=False)


def test_a_layer_to_the_second_derivative(device):
    inputs = normal(5, 7) / 3, normal(7, 6), normal(6)
    check_against_torch(
        device, lambda x, w, b: T.tanh(x @ w + b), lambda x, w, b: torch.tanh(x @ w + b), *inputs, order=2
    )


def test_a_product_of_integers_is_exact_and_wraps(device):
    a, b = (np.random.default_rng(0).integers(-100, 100, shape, np.int8) for shape in ((2, 3, 9), (9, 4)))
    result = T.asarray(a, device=device) @ T.asarray(b, device=device)
    np.testing.assert_array_equal(result.numpy(), a @ b, strict=True)


def test_a_product_with_k_of_0_is_zero(device):
    assert (T.ones((2, 0), device=device) @ T.ones((0, 3), device=device) + 1).tolist() == [[1] * 3] * 2


def test_wrong_shapes_are_refused_at_the_call():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        T.ones((2, 3)) @ T.ones((2, 3))
    with pytest.raises(ValueError, match="batch axes"):
        T.ones((2, 3, 3)) @ T.ones((4, 3, 3))
