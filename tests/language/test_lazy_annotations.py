"""From Python 3.14 on, an annotation may name what only a type checker imports, with no quotes."""

import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.testing import array, check_parity, fuzz, output
from tests.support.values import assert_same

if TYPE_CHECKING:
    from numpy.typing import NDArray

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def test_the_other_annotations_of_a_kernel_and_a_struct_still_hold():
    class Pair(NamedTuple):
        x: NDArray[np.uint8]
        step: kp.u8

    def plus(x: NDArray[np.uint8], step: int) -> NDArray[np.uint8]:
        return x[0] + step

    @kp.kernel
    def k(pair: Pair, count: kp.Const, out: Annotated[NDArray, kp.Array[kp.i32, 1]], unused: NDArray | None):
        for i in kp.unroll(range(count)):
            out[i] = plus(pair.x, pair.step)

    pair, out = Pair(np.array([200], np.uint8), 100), np.zeros(2, np.int32)
    k[1](pair, 2, out, 0, device="reference")
    assert_same(out, [44, 44])
    with pytest.raises(TypeError, match="argument out"):
        k[1](pair, 2, np.zeros(2, np.float32), 0, device="reference")


def test_the_parity_tools():
    @kp.kernel
    def double(x: NDArray, out: NDArray):
        out[kp.global_id()] = 2 * x[kp.global_id()]

    def reference(x: NDArray) -> NDArray:
        return 2 * x

    def length(n: NDArray):
        return n

    options = dict(reference=reference, devices=["reference"])
    check_parity(double, grid=3, args=tuple(np.ones((2, 3), np.float32)), **options)
    fuzz(double, grid=length, args=dict(x=array(kp.f32, length), out=output(kp.f32, "n")), max_examples=3, **options)


def test_an_export_names_its_inputs(tmp_path):
    def double(picture: NDArray):
        return 2 * picture

    T.export(double, T.ones(3), to=tmp_path)
    assert '"picture"' in (tmp_path / "manifest.json").read_text()
