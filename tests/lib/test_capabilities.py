import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.backends.cpu.device import CpuDevice
from kernelpy.backends.kinds import KINDS
from kernelpy.runtime import devices

ROOT = Path(__file__).parents[2]
FIELDS = [field.name for field in dataclasses.fields(kp.Capabilities)]


def identity_tests(source):
    """The lines that compare something with the name of a device, or read its family or its driver's details."""

    def names_a_device(node):
        constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
        return any(isinstance(value, str) and value.partition(":")[0] in KINDS for value in constants)

    def is_test(node):
        if isinstance(node, ast.Attribute):
            return node.attr in ("family", "info")
        is_prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith"
        return (is_prefix_test or isinstance(node, ast.Compare | ast.MatchValue)) and names_a_device(node)

    return [node.lineno for node in ast.walk(ast.parse(source)) if is_test(node)]


@pytest.mark.parametrize(
    "test",
    ["d == 'cpu'", "d.name in ('cuda:1',)", "d is kp.device('cpu')", "d.family", "d.name.startswith('cuda')", "d.info"],
)
def test_the_search_finds_a_test_of_identity(test):
    assert identity_tests(test) == [1]


def test_the_library_and_tensors_never_ask_which_device_it_is():
    paths = [*(ROOT / "kernelpy/lib").rglob("*.py"), *(ROOT / "tensor").rglob("*.py")]
    assert paths and [f"{path}:{line}" for path in paths for line in identity_tests(path.read_text("utf-8"))] == []


def test_the_manual_has_every_field():
    manual = (ROOT / "docs/devices.md").read_text("utf-8")
    assert [name for name in FIELDS if f"| `{name}` |" not in manual] == []


def test_the_record_agrees_with_the_limits(device):
    capabilities, limits = device.capabilities, device.info["limits"]
    assert capabilities.workgroup_threads == limits["guaranteed_workgroup_threads"]
    assert (capabilities.shared_bytes, capabilities.max_arrays) == (limits["shared_bytes"], limits.get("arrays"))
    assert capabilities.subgroup_size == kp.subgroup_size()
    assert capabilities.forward_progress == (kp.f16 in capabilities.matrix_dtypes) == (device.family == "cuda")
    with pytest.raises(dataclasses.FrozenInstanceError):
        capabilities.cores = 1


@pytest.mark.parametrize(
    "differences",
    [
        {"hides_latency": True, "on_chip_shared_memory": True, "host_memory": False, "cores": None},
        {"tiles_in_registers": True, "vector_bits": 0, "fast_atomics": True, "matrix_dtypes": frozenset({kp.f16})},
    ],
    ids=["a GPU's memory", "a GPU's arithmetic"],
)
def test_a_new_mixture_of_capabilities_gives_the_same_answers(differences, monkeypatch):
    device = CpuDevice()
    device.name, device.capabilities = "cuda:99", dataclasses.replace(device.capabilities, **differences)
    monkeypatch.setitem(devices._opened, ("cuda", 99), device)
    host = np.random.default_rng(0).integers(-3, 4, (40, 200)).astype(np.float32)
    x = kp.asarray(host, device=device)
    for actual, expected in [
        (kp.lib.sum(x, 1), host.sum(1)),
        (kp.lib.cumsum(x, 1), host.cumsum(1)),
        (kp.lib.sort(x), np.sort(host)),
        (kp.lib.transpose(x), host.T),
        (kp.lib.matmul(x, x.T), host @ host.T),
        (kp.lib.matmul(x[:1], x.T), host[:1] @ host.T),
    ]:
        np.testing.assert_array_equal(actual.numpy(), expected)
    table = T.zeros((3, 2), device=device, requires_grad=True)
    table[T.asarray([2, 0, 2], device=device)].sum().backward()
    assert table.grad.tolist() == [[1, 1], [0, 0], [2, 2]]
