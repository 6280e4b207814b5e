import copy
import operator
import pickle

import numpy as np
import pytest

import tensor as T
from tests.support.running import run_python


@pytest.mark.parametrize("op", [operator.add, operator.matmul, operator.iadd, lambda a, b: T.where(a > 0, a, b)])
def test_tensors_on_two_devices_are_an_error_that_names_both(op):
    with pytest.raises(ValueError, match=r"cpu.*reference"):
        op(T.ones((2, 2)), T.ones((2, 2), device="reference"))


@pytest.mark.parametrize("op", [operator.add, operator.eq])
def test_a_numpy_array_is_not_an_operand(op):
    for operands in [(T.ones(2), np.ones(2)), (np.ones(2), T.ones(2))]:
        with pytest.raises(TypeError, match=r"T\.asarray"):
            op(*operands)


def test_a_numpy_scalar_is_a_number():
    result = np.float64(2) * T.ones(1) + np.int64(1)
    assert (result.item(), result.dtype) == (3, T.float32)


def test_numpy_gives_a_copy(device):
    x = T.asarray([1.0], device=device, requires_grad=True)
    x.numpy()[0] = 5
    assert (x.item(), x.to(device) is x, x.to("cpu").device) == (1, True, "cpu")


def test_the_default_device(device):
    with T.default_device(device):
        assert T.zeros(1).device is T.asarray(1).device is device
    assert T.zeros(1).device == "cpu"


def test_copies_are_independent(device):
    x = T.asarray([1.0, 2.0], device=device, requires_grad=True)
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        with T.no_grad():
            other += 1
        assert (other.tolist(), other.device, other.requires_grad) == ([2, 3], device, True)
    assert x.tolist() == [1, 2]


def test_text():
    assert repr(T.asarray([1.5, 2], requires_grad=True)) == "tensor([1.5, 2. ], dtype=f32, requires_grad=True)"
    assert repr(T.zeros((0, 3), device="reference")) == "tensor([], shape=(0, 3), dtype=f32, device='reference')"
    assert f"{T.asarray(1.234):.1f}" == "1.2"


def test_importing_loads_no_backend_and_the_environment_turns_fusion_off():
    script = """
        import sys, tensor as T
        print([name for name in ("llvmlite", "wgpu", "cupy", "torch") if name in sys.modules])
        x = T.asarray([1.0])
        x + 1 + 1
        print(x.device.launches)
    """
    assert run_python(script, KERNELPY_FUSION="0").split() == ["[]", "2"]
