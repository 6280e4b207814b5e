"""The parity tools, the tuner, graphs, bundles and raw kernels, on complex numbers."""

import cmath
import json
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelpy as kp
from kernelpy.testing import ParityError, array, check_parity, fuzz, output, scalar
from tests.support.devices import only_on
from tests.support.values import small_complex


@kp.kernel
def rotate(a, x, out):
    i = kp.global_id()
    out[i] = a * x[i] + cmath.exp(1j * x[i].real)


def rotated(a, x):
    return a * x + np.exp(1j * x.real)


def test_parity_compares_both_parts(device):
    arguments = 2j, small_complex(18)[::-2], output(kp.c64, 9)
    assert set(check_parity(rotate, 9, arguments, devices=device, reference=rotated).values()) == {18}


@pytest.mark.parametrize("a", [2j, np.complex64(0.1j)])
def test_a_wrong_part_is_named_and_reproduced(a, tmp_path):
    def conjugated(a, x):
        return rotated(a, x).conj()

    message = r"differ at view_as_real\(out\)\[0, 1\]"
    with pytest.raises(ParityError, match=message) as caught:
        check_parity(rotate, 9, (a, small_complex(18)[::2] / 3, output(kp.c64, 9)), devices="cpu", reference=conjugated)
    (script := tmp_path / "again.py").write_text(str(caught.value).partition("To reproduce:\n\n")[2], "utf-8")
    with pytest.raises(ParityError, match=message):
        runpy.run_path(str(script))


@pytest.mark.slow
def test_fuzz_draws_both_parts():
    @kp.kernel
    def forgetful(a, x, out):
        out[kp.global_id()] = a + x[kp.global_id()].real

    @kp.kernel
    def careful(a, x, out):
        out[kp.global_id()] = a + x[kp.global_id()]

    options = {"args": (scalar(kp.c64), array(kp.c64, "n"), output(kp.c64, "n")), "grid": "n", "devices": []}
    fuzz(careful, **options, sizes={"n": [3]}, reference=np.add, max_examples=5)
    with pytest.raises(ParityError, match="view_as_real"):
        fuzz(forgetful, **options, sizes={"n": [1]}, reference=np.add, max_examples=5)


def test_the_tuner_refuses_a_candidate_with_a_wrong_imaginary_part():
    @kp.autotune(sign=[1, -1])
    @kp.kernel
    def copy(x, out, sign: kp.Const):
        out[kp.global_id()] = complex(x[kp.global_id()].real, sign * x[kp.global_id()].imag)

    with pytest.raises(ValueError, match=r"out\[\d+\] is"):
        copy[9](small_complex(9), np.zeros(9, kp.c64))


def test_a_graph_replays(device):
    host = small_complex(9)
    x, out = kp.asarray(host, device=device), kp.zeros(9, kp.c64, device)
    with kp.capture(device) as graph:
        rotate[9](2j, x, out)
    graph.replay()
    assert_allclose(out.numpy(), rotated(2j, host), atol=1e-5)


def test_a_bundle_has_the_parts_along_a_last_axis(tmp_path):
    x, out = kp.asarray(small_complex(9)), kp.zeros(9, kp.c64)
    with kp.capture("cpu", for_export=True) as graph:
        rotate[9](2j, x, out)
    folder = kp.export(graph, to=tmp_path / "bundle", inputs={"x": x}, outputs={"out": out})
    (function,) = json.loads((folder / "manifest.json").read_text("utf-8"))["functions"]
    assert [(view["dtype"], view["shape"]) for view in function["inputs"] + function["outputs"]] == [
        ("f32", [9, 2])
    ] * 2


@only_on("cuda", "webgpu")
def test_a_raw_kernel_sees_the_parts_side_by_side(device):
    cuda = 'extern "C" __global__ void conjugate(float* z) { z[2 * threadIdx.x + 1] *= -1; }'
    wgsl = "@compute fn conjugate(@builtin(global_invocation_id) id: vec3u) { z[2 * id.x + 1] *= -1; }"

    @kp.raw_kernel(cuda=cuda, wgsl=wgsl, updates="z", workgroup=8)
    def conjugate(z): ...

    z = small_complex(8)
    conjugate[8](z, device=device)
    assert_array_equal(z, small_complex(8).conj())
